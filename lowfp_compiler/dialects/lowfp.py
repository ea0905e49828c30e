"""The `lowfp` dialect: quantized tensors, and arithmetic whose every rounding is written down."""

import math
from collections.abc import Iterator
from dataclasses import replace

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, result_def, var_operand_def

from lowfp_compiler.dialects import collectives as collectives
from lowfp_compiler.dialects.nn import ElementwiseOp, MatmulBaseOp, TensorOp
from lowfp_compiler.dialects.nn.base import ValueOp
from lowfp_compiler.dialects.packed import ExpandOp, FieldOp, RecordsOp, UnpackOp, UnpageOp  # noqa: F401
from lowfp_compiler.dialects.syntax import dialect, op_family, setting
from lowfp_compiler.dialects.types import (
    FLOAT_TENSOR,
    NARROW_TENSOR,
    PLAIN,
    PLAIN_OR_QUANTIZED,
    QUANTIZED,
    QuantizedType,
    spec_of,
    tensor_of,
)
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import E6M2, Element
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import RuleName, ScalePlacement, ScaleRule
from lowfp_compiler.formats.wide import BF16, F16, F32, F64, I64, U64, Wide
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, same_shape_constraints
from lowfp_compiler.shapes.spec import Part, Parts, QuantizedSpec, Spec

# The product of two multiples of this is zero or a normal float32.
LEAST_STEP = 2.0**-63
# An offset can wait for the sum of a block of at most this many weights, which no loop cuts.
MOST_OFFSET_DEPTH = 32


def quantized(op: TensorOp, spec: Spec) -> QuantizedSpec:
    if not isinstance(spec, QuantizedSpec):
        op.fail(f"needs a quantized tensor, not {spec}")
    return spec


def _part_constraints(op: TensorOp, parts: Parts[SSAValue]) -> Iterator[ShapeConstraint]:
    expected = op.spec.parts
    for name, spec in zip(parts, map(spec_of, parts.values()), strict=True):
        if name not in expected or replace(spec, shape=expected[name].shape) != expected[name]:
            op.fail(f"cannot take {spec} as the {name} of {op.spec}")
        yield from same_shape_constraints(spec.shape, expected[name].shape, f"the {name} must fit {op.spec}")


def block_depth(spec: Spec, side: int) -> int | None:
    """How many steps along K share a scale or zero point of a matmul's operand; None if all do."""
    return spec.block[-1 - side] if isinstance(spec, QuantizedSpec) and spec.varies_along(-1 - side) else None


def has_short_blocks(weights: QuantizedSpec) -> bool:
    return dims.at_least(MOST_OFFSET_DEPTH, weights.block[-2] or weights.shape[-2])


class RoundingOp(ValueOp):
    """Rounds to a narrow format. Stochastic rounding takes the key of its counter as a last operand."""

    rounding = setting[RoundingMode](RoundingMode)
    saturate = setting[bool](bool)
    nan_to_zero = setting[bool](bool, False)
    refuses_nan = setting[bool](bool, False)

    @property
    def can_fail(self) -> bool:
        return self.refuses_nan

    @property
    def round(self) -> Rounding:
        return Rounding(self.rounding, self.saturate, self.nan_to_zero, self.refuses_nan)

    @property
    def key(self) -> SSAValue | None:
        return self.operands[-1] if self.rounding == RoundingMode.STOCHASTIC else None

    def check_rounding(self, operands: int, source: Element) -> None:
        format = self.spec.element
        if not isinstance(format, Format) or not (isinstance(source, Wide) and source.is_float):
            self.fail(f"rounds a wide float to a narrow format, not {source} to {format}")
        keyed = self.rounding == RoundingMode.STOCHASTIC
        if len(self.operands) != operands + keyed or (keyed and self.operand_specs[-1] != Spec((), U64)):
            self.fail(f"takes {operands} operands{' and a u64 key' if keyed else ''}")
        try:
            self.round.check(format, source)
        except LowfpError as error:
            self.fail(f"cannot round: {error}")


@irdl_op_definition
class EncodeOp(RoundingOp, ElementwiseOp):
    name = "lowfp.encode"
    input = operand_def(FLOAT_TENSOR)
    random_key = opt_operand_def(tensor_of(U64))
    output = result_def(NARROW_TENSOR)

    def element(self) -> Element:
        self.check_rounding(1, self.source.element)
        return self.spec.element


@irdl_op_definition
class DecodeOp(ElementwiseOp):
    name = "lowfp.decode"
    input = operand_def(NARROW_TENSOR)
    output = result_def(tensor_of(F32))

    def element(self) -> Element:
        return F32


class ArithmeticOp(RoundingOp, ElementwiseOp):
    """The exact result of two elements of one format, rounded once to that format."""

    lhs = operand_def(NARROW_TENSOR)
    rhs = operand_def(NARROW_TENSOR)
    random_key = opt_operand_def(tensor_of(U64))
    output = result_def(NARROW_TENSOR)

    def element(self) -> Element:
        self.check_rounding(2, F64)
        if self.operand_specs[1].element != self.source.element:
            self.fail(f"cannot mix {self.source.element} and {self.operand_specs[1].element}")
        return self.source.element


ARITHMETIC_OPS = op_family(ArithmeticOp, "lowfp", ("add", "sub", "mul", "div"))


@irdl_op_definition
class QuantizeOp(RoundingOp):
    """codes = round(x / scale) + zero point, as in ONNX. In modes other than nearest-even, the sum is rounded.

    `given` names the parts that follow x as operands. The other scales come from `rule`, and so do all the parts of
    a type with nested scales or offsets.
    """

    name = "lowfp.quantize"
    input = operand_def(tensor_of(F32, F64))
    parts_and_key = var_operand_def(PLAIN)
    output = result_def(QUANTIZED)
    given = setting[tuple[Part, ...]](tuple, (), each=Part)
    rule = setting[RuleName | None](RuleName, None)
    target = setting[float]((int, float), 0)
    amax_floor = setting[float]((int, float), 0)

    @property
    def given_parts(self) -> Parts[SSAValue]:
        return Parts(zip(self.given, self.operands[1:], strict=False))

    @property
    def derives_zero_points(self) -> bool:
        """Whether each block's scale and zero point are to cover its range, 0 included, rather than its amax."""
        return quantized(self, self.spec).zero_point and Part.ZERO_POINTS not in self.given

    @property
    def scale_rule(self) -> ScaleRule:
        assert self.rule is not None, "all its scales are given"
        return ScaleRule(self.rule, self.target, self.amax_floor)

    def _has_rule_for(self, spec: QuantizedSpec) -> bool:
        if not spec.has_levels:
            return self.rule != RuleName.HIF4 and not (self.rule == RuleName.SIGNED and len(spec.formula) > 1)
        if self.given or spec.zero_point or spec.global_scale:
            return False
        grids = [grid for grid in spec.parts.values() if isinstance(grid, QuantizedSpec)]
        if spec.has_micro_exponents:
            return self.rule == RuleName.HIF4 and spec.as_summed.scale == E6M2
        are_plain = all([*grid.formula] == [Part.SCALES] and grid.scale in (F16, F32) for grid in grids)
        are_integers = all(isinstance(grid.element, IntFormat) and not grid.nested for grid in grids)
        return self.rule == RuleName.SIGNED and are_plain and are_integers

    def infer(self) -> Spec:
        spec = replace(quantized(self, self.spec), shape=self.source.shape)
        self.check_rounding(1 + len(set(self.given)), self.source.element)
        if spec.scale is None or len(spec.block) != self.source.rank or not self._has_rule_for(spec):
            self.fail(f"cannot turn {self.source} into {spec}")
        if Part.CODES in self.given or (Part.ZERO_POINTS in self.given and not spec.zero_point):
            self.fail("is never given its codes, or zero points that its type lacks")
        if self.derives_zero_points and (self.given or spec.global_scale or spec.element.lowest < 0):
            self.fail("is given its zero points, unless it derives them for an unsigned format with its scales")
        if Part.SCALES not in self.given or (spec.global_scale and Part.GLOBAL_SCALE not in self.given):
            if self.rule is None:
                self.fail(f"needs its scales given, or a rule: {', '.join(RuleName)}")
            try:
                self.scale_rule.check(spec.scale)
            except LowfpError as error:
                self.fail(f"cannot scale: {error}")
        if spec.global_scale == "divide":
            self.fail("makes only a global scale that multiplies")
        return spec

    def constraints(self) -> Iterator[ShapeConstraint]:
        return _part_constraints(self, self.given_parts)


@irdl_op_definition
class AssembleOp(ValueOp):
    """A quantized tensor from its parts: codes, then the scales, zero points, offsets and global scale it has."""

    name = "lowfp.assemble"
    codes = operand_def(NARROW_TENSOR)
    other_parts = var_operand_def(PLAIN_OR_QUANTIZED)
    output = result_def(QUANTIZED)

    @property
    def parts(self) -> Parts[SSAValue]:
        return Parts(zip(self.spec.parts, self.operands, strict=True))

    @property
    def quantize(self) -> QuantizeOp | None:
        """The op that this one only puts together again, as ONNX's DequantizeLinear does after a QuantizeLinear."""
        parts = self.parts
        codes = parts.pop(Part.CODES).owner
        if not (isinstance(codes, PartOp) and codes.named == Part.CODES):
            return None
        source = codes.operands[0].owner
        is_same = isinstance(source, QuantizeOp) and (source.spec, source.given_parts) == (self.spec, parts)
        return source if isinstance(source, QuantizeOp) and is_same else None

    def infer(self) -> Spec:
        spec = quantized(self, self.spec)
        if len(self.operands) != len(spec.parts):
            self.fail(f"takes these operands: {', '.join(spec.parts)}")
        given = Parts(zip(spec.parts, (replace(each, shape=()) for each in self.operand_specs), strict=True))
        spec = replace(spec, offset=given.get(Part.OFFSETS))
        if isinstance(scales := given.get(Part.SCALES), QuantizedSpec):
            return replace(spec, scale=F32, nested=scales)
        return replace(spec, nested=None)

    def constraints(self) -> Iterator[ShapeConstraint]:
        return _part_constraints(self, self.parts)


@irdl_op_definition
class PartOp(ValueOp):
    name = "lowfp.part"
    input = operand_def(QUANTIZED)
    output = result_def(PLAIN_OR_QUANTIZED)
    named = setting[Part](Part)

    def infer(self) -> Spec:
        parts = self.source.parts
        if self.named not in parts:
            self.fail(f"finds no {self.named} in {self.source}")
        return parts[self.named]


@irdl_op_definition
class DequantizeOp(ValueOp):
    name = "lowfp.dequantize"
    input = operand_def(QUANTIZED)
    output = result_def(tensor_of(F32))

    def infer(self) -> Spec:
        return Spec(quantized(self, self.source).shape, F32)


@irdl_op_definition
class ScaledMatmulOp(MatmulBaseOp):
    """A matmul of quantized or plain operands, defined bit for bit in docs/numerics.md.

    `scales` says where each operand's scale is applied. Unless it is `routed`, a third operand starts the first partial
    sum. If `shard` has split K among the ranks, `whole_depth` is what it was. One that `convolves` was an
    `nn.conv`'s, and its kernel is named so. If it has `finite_weights`, products with its padding may be skipped.

    `select-tiles` adds what decides only speed: the `dot` kernel, the rows and columns of the register `tile`, and
    the rows, columns and depth of the `cache_block`.
    """

    name = "lowfp.scaled_matmul"
    lhs = operand_def(PLAIN_OR_QUANTIZED)
    rhs = operand_def(PLAIN_OR_QUANTIZED)
    start_or_experts = opt_operand_def(tensor_of(F32, I64))
    scales = setting[tuple[ScalePlacement, ...]](tuple, each=ScalePlacement)
    because = setting[str](str, "")
    convolves = setting[bool](bool, False)
    finite_weights = setting[bool](bool, False)
    whole_depth = setting[int | None](int, None)
    dot = setting[str | None](str, None)
    tile = setting[tuple[int, ...]](tuple, (), each=int)
    cache_block = setting[tuple[int, ...]](tuple, (), each=int)
    tiled_because = setting[str](str, "")

    @property
    def accumulator(self) -> Accumulator:
        assert self.accumulate is not None, "select-accumulator has not run"
        return self.accumulate

    @property
    def depth(self) -> dims.Dim:
        return self.source.shape[-1]

    def summed(self, side: int) -> Spec:
        return spec_of(self.operands[side]).as_summed

    @property
    def interval(self) -> int | None:
        """The promotion interval, or None for never."""
        return self.promote_every if isinstance(self.promote_every, int) else None

    def block_depth(self, side: int) -> int | None:
        return block_depth(self.summed(side), side)

    @property
    def scale_periods(self) -> list[int]:
        return [self.block_depth(side) or 2**31 for side in (0, 1) if self.scales[side] == ScalePlacement.PER_BLOCK]

    @property
    def adds_offsets(self) -> bool:
        """Whether each span also adds its weights' offset, times the sum of the row's elements."""
        weights = self.operand_specs[1]
        return (
            isinstance(weights, QuantizedSpec) and bool(weights.offset) and self.scales[1] == ScalePlacement.PER_BLOCK
        )

    @property
    def periods(self) -> list[int]:
        """A span of K ends at each multiple of any of these."""
        promotions = [self.interval] if self.interval and not dims.at_least(self.interval, self.depth) else []
        return sorted({*self.scale_periods, *promotions})

    @property
    def depth_cuts(self) -> list[int]:
        """The loops of a tiled matmul cut K at the multiples of these."""
        return [size for size in (self.cache_block[2], *self.periods) if not dims.at_least(size, self.depth)]

    @property
    def is_promoted(self) -> bool:
        """A sum of one span in a wide accumulator never is."""
        return bool(self.periods) or not self.accumulator.outlives_span

    def unit(self, side: int) -> float | None:
        """What every element of an operand is a whole multiple of, if it can enter an integer sum."""
        element = self.summed(side).element
        if isinstance(element, Wide):
            return 1 if element.is_integer else None
        has_specials = element.nan_code is not None or element.infinity_code is not None
        return None if has_specials or self.scales[side] == ScalePlacement.OPERAND else element.step

    def last_bit(self, accumulator: Accumulator) -> float:
        """What the last bit of a fixed-point sum is worth."""
        left, right = (self.summed(side).element.step for side in (0, 1))
        return left * right if accumulator.fraction_bits is None else 2.0**-accumulator.fraction_bits

    def least_exponent(self, side: int) -> int:
        """Where an aligning adder places an operand's subnormals: at the exponent of the smallest normal number."""
        element = self.summed(side).element
        return element.tiers[0].first_exponent if isinstance(element, Format) and element.tiers else F32.min_exponent

    def largest_element(self, side: int) -> float:
        """The largest magnitude of an operand's elements, once any zero point is subtracted."""
        spec = self.summed(side)
        element, has_zero_point = spec.element, isinstance(spec, QuantizedSpec) and spec.zero_point
        return element.largest - element.lowest if has_zero_point else max(element.largest, -element.lowest)

    @property
    def largest_integer_sum(self) -> float:
        """A bound on the magnitude of one span's sum, counted in the operands' units."""
        span = min([dims.bounds(self.depth)[1], *self.periods])
        return span * math.prod(self.largest_element(side) / (self.unit(side) or 1) for side in (0, 1))

    def flushed_below(self, side: int) -> float:
        """The magnitude below which an operand's elements count as zero.

        Hardware flushes subnormal products and sums of bfloat16. With these elements gone, there are none.
        """
        own, other = (self.operand_specs[each].element for each in (side, 1 - side))
        if not self.accumulator.takes_bfloat16 or own is not BF16:
            return 0
        other_step = LEAST_STEP if other is BF16 else min(other.step, 1)
        return 2.0 ** (F32.min_exponent + BF16.mantissa_bits) / other_step

    def objection(self, accumulator: Accumulator) -> str | None:
        """Why these operands cannot be summed in `accumulator`."""
        elements, result = [spec.element for spec in self.operand_specs[:2]], self.spec.element
        if result is not F32 and accumulator.element is not result:
            return f"its result is {result}"
        if accumulator.element.is_integer and None in (self.unit(0), self.unit(1)):
            is_fp8 = any(isinstance(element, Format) and element.nan_code is not None for element in elements)
            hint = "; with FP8 weights, use the suffix +bf16" if is_fp8 else ""
            return "an integer sum needs operands with no NaN, no infinity and no scale on the operand" + hint
        if self.adds_offsets and accumulator is not Accumulator.I32:
            return "offsets are added for each block only to a sum in i32"
        is_narrow = all(isinstance(element, Format) for element in elements)
        if accumulator.is_custom and (not is_narrow or ScalePlacement.OPERAND in self.scales):
            return "this adder takes a narrow format on both sides, with no scale on the operand"
        if accumulator.is_fixed_point and self.has_start:
            return "a fixed-point sum starts from zero"
        is_exact_in_bfloat16 = all(
            element is BF16 or (isinstance(element, Format) and element.fits_bfloat16 and element.step >= LEAST_STEP)
            for element in elements
        )
        is_bare = ScalePlacement.OPERAND not in self.scales and not self.has_start
        if accumulator.takes_bfloat16 and not (is_exact_in_bfloat16 and is_bare):
            return "a bfloat16 dot product takes values that bfloat16 holds on both sides, with no scale on the operand"
        return None

    def infer(self) -> Spec:
        if len(self.scales) != 2:
            self.fail(f"takes a place for each operand's scale: {', '.join(ScalePlacement)}")
        tiling = self.dot is not None, len(self.tile), len(self.cache_block)
        if tiling not in ((False, 0, 0), (True, 2, 3)) or min((1, *self.tile, *self.cache_block)) < 1:
            self.fail("is tiled by a dot kernel, a tile of 2 positive sizes and a cache-block of 3, all together")
        result = super().infer()
        for side, (spec, placement) in enumerate(zip(self.operand_specs, self.scales, strict=False)):
            scaled = isinstance(spec, QuantizedSpec) and spec.scale is not None
            if scaled == (placement == ScalePlacement.NONE):
                self.fail(f"cannot place the scales of {spec} as {placement}")
            if placement == ScalePlacement.EPILOGUE and self.block_depth(side):
                self.fail("cannot move a scale that varies along K to the epilogue")
            if isinstance(spec, QuantizedSpec) and spec.offset:
                may_wait = side and placement == ScalePlacement.PER_BLOCK and has_short_blocks(spec)
                if not (may_wait or placement == ScalePlacement.OPERAND):
                    self.fail(f"cannot place the offsets of {spec} as {placement}")
            fits_f32 = isinstance(spec.element, Format) or (spec.element.is_float and spec.element is not F64)
            if not (fits_f32 if result.element is F32 else not scaled):
                self.fail(f"cannot give {result.element} from {spec}")
        if self.accumulate and (objection := self.objection(self.accumulator)):
            self.fail(f"cannot accumulate in {self.accumulate}: {objection}")
        if result.element is not F32 and self.periods:
            self.fail(f"cannot promote a sum whose result is {result.element}")
        return result

    def constraints(self) -> Iterator[ShapeConstraint]:
        yield from super().constraints()
        if self.has_start:
            if self.accumulate and self.accumulator.element is not F32:
                self.fail("starts only a float32 sum, from float32 values")
            start = self.operand_specs[2].shape
            yield from same_shape_constraints(start, self.spec.shape, "the start must have the result's shape")


LOWFP = dialect("lowfp", [QuantizedType])
