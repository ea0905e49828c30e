"""`fuse-scales`: dequantize + matmul becomes one scaled matmul, and each scale gets its place."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import INT8, UINT8
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, I8, U8, Array
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import TensorRewrite, apply_pattern, tidy, widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.dims import Dim, Shape, at_least, maximum, minimum, product
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec, axis_groups


@dataclass(frozen=True)
class FuseScales(CompilerPass):
    """Looks only through exact ops, so a scale never crosses a rounding or a nonlinearity.

    It always looks through transposes and reshapes. It looks through a convolution's padding and windows only for a
    matmul that asks for an integer sum or a custom adder, since
    summing the codes gives other bits than summing the dequantized values.
    """

    name = "fuse-scales"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)
    illegal_after = (legality.PLAIN_MATMULS,)

    def transform(self, program: Program) -> None:
        graph = program.main
        apply_pattern(graph, FuseMatmul())
        apply_pattern(graph, PoolCodes(program.weights))
        tidy(graph)


class FuseMatmul(TensorRewrite[nn.MatmulOp]):
    """A matmul becomes a scaled matmul that reads its operands from before they were dequantized or widened."""

    root = nn.MatmulOp

    def rewrite(self, builder: Builder, op: nn.MatmulOp) -> Tensor:
        operands = builder.operands(op)
        needs_codes = op.accumulate is not None and (op.accumulate is Accumulator.I32 or op.accumulate.is_custom)
        left, right = map(_codes_behind_views if needs_codes else narrowest, operands[:2])
        scales = placement(left.spec, -1, op.accumulate), placement(right.spec, -2, op.accumulate)
        op.product = op.gradient_of = op.head = None
        return builder.emit(
            lowfp.ScaledMatmulOp, left, right, *operands[2:], spec=op.spec, scales=scales, **op.settings
        )


class PoolCodes(TensorRewrite[nn.ReduceOp]):
    """A max pool of dequantized bytes becomes a max pool of the bytes, so that no float copy of its input is stored.

    The bits stay the same, because one positive scale keeps the order of the codes.
    """

    root = nn.ReduceOp

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = weights

    def rewrite(self, builder: Builder, op: nn.ReduceOp) -> Tensor | None:
        steps: list[nn.TensorOp] = []
        source = builder.tensor(op.result)
        while _is_pooling_step(source.op):
            steps.insert(0, source.op)
            source = source.operands[0]
        if not (isinstance(source.op, lowfp.DequantizeOp) and _is_whole_pool(steps)):
            return None
        q = source.operands[0]
        if q.element not in (INT8, UINT8) or not self._has_one_positive_scale(q):
            return None
        parts, byte = q.parts(), I8 if q.element == INT8 else U8
        codes = parts.pop("codes").bitcast(byte)
        for step in steps:
            fill = [builder.constant(byte.lowest, byte)] if isinstance(step, nn.PadOp) else []
            codes = builder.like(step, codes, *fill, spec=Spec(step.spec.shape, byte))
        parts = {name: part.with_rank(codes.rank) for name, part in parts.items()}
        return q.with_parts(parts | {"codes": codes.bitcast(q.element)}, block=(None,) * codes.rank).dequantize()

    def _has_one_positive_scale(self, q: Tensor) -> bool:
        spec, op = q.quantized, q.op
        given = (
            op.given_parts if isinstance(op, lowfp.QuantizeOp) else op.parts if isinstance(op, lowfp.AssembleOp) else {}
        )
        if "scales" not in given or spec.scale is not F32 or spec.global_scale or product(spec.grid) != 1:
            return False
        scale = nn.producer(given["scales"])
        while isinstance(scale, nn.ReshapeOp):
            scale = nn.producer(scale.operands[0])
        if isinstance(scale, nn.WeightOp) and scale.named in self.weights:
            return bool(0 < self.weights[scale.named].item() < math.inf)
        return isinstance(scale, nn.ConstantOp) and 0 < scale.value < math.inf


def _is_pooling_step(op: nn.TensorOp) -> bool:
    if isinstance(op, nn.PadOp):
        return isinstance(fill := nn.producer(op.operands[1]), nn.ConstantOp) and fill.value == -math.inf
    return isinstance(op, nn.WindowOp | nn.TransposeOp) or (isinstance(op, nn.ReduceOp) and op.by == "max")


def _is_whole_pool(steps: list[nn.TensorOp]) -> bool:
    """Whether the steps make windows, reduce them all, and leave no result that is only padding.

    The padding of codes is the lowest code, which must not win where minus infinity would have.
    """
    # For each axis, the longest run of padding along it, and whether it is a window's taps that are still to reduce.
    axes: list[tuple[Dim, bool]] = [(0, False)] * (steps[0].source.rank if steps else 0)
    for step in steps:
        if isinstance(step, nn.TransposeOp):
            axes = [axes[axis] for axis in step.order]
            continue
        assert isinstance(step, nn.PadOp | nn.WindowOp | nn.ReduceOp)
        padding, is_taps = axes[step.axis]
        if is_taps != isinstance(step, nn.ReduceOp) or not at_least(step.source.shape[step.axis], 1):
            return False
        if isinstance(step, nn.PadOp):
            after = step.new_size - step.old_size - step.before
            if padding != 0 or not at_least(minimum(step.before, after), 0):
                return False
            axes[step.axis] = (maximum(step.before, after), False)
        elif isinstance(step, nn.WindowOp):
            if padding != 0 and not (step.dilation == 1 and at_least(step.size - 1, padding)):
                return False
            axes[step.axis : step.axis + 1] = [(0, False), (0, True)]
        else:
            axes[step.axis] = (0, False)
    return bool(steps) and all(axis == (0, False) for axis in axes)


def placement(spec: Spec, summed_axis: int, accumulator: str | None) -> ScalePlacement:
    if not isinstance(spec, QuantizedSpec) or spec.scale is None:
        return ScalePlacement.NONE
    if not spec.varies_along(summed_axis):
        return ScalePlacement.EPILOGUE
    # A narrow scale times a narrow element is exact in float32, but dot-product instructions take the bare elements.
    named = Accumulator(accumulator or "f32")
    takes_bare_elements = named.takes_bare_elements or named.is_custom
    # A scale that changes at every k cannot be applied to a partial sum.
    is_on_operand = (isinstance(spec.scale, Format) and not takes_bare_elements) or spec.block[summed_axis] == 1
    return ScalePlacement.OPERAND if is_on_operand else ScalePlacement.PER_BLOCK


def narrowest(x: Tensor) -> Tensor:
    """`x` as it was before it was dequantized or widened, with any transposes and reshapes since then applied."""
    op = x.op
    if isinstance(op, lowfp.DequantizeOp) or widens_exactly(op):
        return x.operands[0]
    if not isinstance(op, nn.TransposeOp | nn.ReshapeOp):
        return x
    return _rearranged(x, narrowest(x.operands[0]))


def _rearranged(x: Tensor, source: Tensor) -> Tensor:
    """The transpose or reshape `x`, done on `source`, a narrower form of its operand. Gives `x` if that cannot be."""
    op = x.op
    if source.value is op.operands[0]:
        return x
    if not isinstance(source.spec, QuantizedSpec):
        return x.builder.like(op, source)
    if isinstance(op, nn.TransposeOp):
        parts = {name: part.transpose(*op.order) if part.rank else part for name, part in source.parts().items()}
        return source.with_parts(parts, block=tuple(source.quantized.block[axis] for axis in op.order))
    reshaped = _reshaped(source, x.shape)
    return x if reshaped is None else reshaped


def _codes_behind_views(x: Tensor) -> Tensor:
    """As `narrowest`, but also looks through the views that a convolution makes, and through gathers."""
    op = x.op
    if isinstance(op, nn.TransposeOp | nn.ReshapeOp):
        return _rearranged(x, _codes_behind_views(x.operands[0]))
    if not (isinstance(op, nn.PadOp | nn.WindowOp | nn.SliceOp | nn.GatherOp) or nn.is_function(op, "copy")):
        return narrowest(x)
    source = _codes_behind_views(x.operands[0])
    viewed = _viewed(x, source) if isinstance(source.spec, QuantizedSpec) else None
    return x if viewed is None else viewed


def _viewed(x: Tensor, q: Tensor) -> Tensor | None:
    """The pad, window, slice, gather or copy `x`, done on the parts of `q`. None if it would cut across blocks."""
    op, spec, parts, others = x.op, q.quantized, q.parts(), x.operands[1:]

    def view_of(part: Tensor, shape: Shape) -> Tensor:
        return x.builder.like(op, part, *others, spec=Spec(shape, part.element))

    if isinstance(op, nn.PadOp):
        fill = _code_of_zero(q)
        if fill is None or not (isinstance(constant := others[0].op, nn.ConstantOp) and constant.value == 0):
            return None
        others = [fill]
    parts["codes"] = view_of(parts["codes"], x.shape)
    if not isinstance(op, nn.PadOp | nn.WindowOp | nn.SliceOp | nn.GatherOp):
        return q.with_parts(parts)

    # The view replaces one axis by `count` axes.
    axis, count, varies = op.axis, x.rank - q.rank + 1, spec.varies_along(op.axis)
    is_pointwise = isinstance(op, nn.GatherOp) and op.pointwise
    if is_pointwise or (varies and (spec.block[axis] != 1 or isinstance(op, nn.PadOp))):
        return None
    grid = (*spec.grid[:axis], *(x.shape[axis : axis + count] if varies else (1,) * count), *spec.grid[axis + 1 :])
    for name in [name for name in parts if name in ("scales", "zero-points")]:
        parts[name] = view_of(parts[name], grid) if varies else parts[name].reshape(*grid)
    return q.with_parts(parts, block=(*spec.block[:axis], *(1 if varies else None,) * count, *spec.block[axis + 1 :]))


def _code_of_zero(q: Tensor) -> Tensor | None:
    """The scalar code that dequantizes to 0 everywhere in `q`, if there is one."""
    spec = q.quantized
    if not spec.zero_point:
        return q.builder.constant(0, spec.element) if 0 in spec.element.values else None
    return q.parts()["zero-points"].reshape() if product(spec.grid) == 1 else None


def _reshaped(q: Tensor, shape: Shape) -> Tensor | None:
    """Reshapes the parts of a quantized tensor. None if that would cut across blocks."""
    spec = q.quantized
    block: list[int | None] = []
    grid: list[Dim] = []
    for old, new in axis_groups(spec.shape, shape):
        if len(old) == len(new) == 1:
            block, grid = [*block, spec.block[old[0]]], [*grid, spec.grid[old[0]]]
        elif not any(map(spec.varies_along, old)):
            block, grid = block + [None] * len(new), grid + [1] * len(new)
        elif all(spec.grid[axis] == spec.shape[axis] for axis in old):
            block, grid = block + [1] * len(new), grid + [shape[axis] for axis in new]
        else:
            return None
    parts = {
        name: part if name == "global-scale" else part.reshape(*(shape if name == "codes" else grid))
        for name, part in q.parts().items()
    }
    return q.with_parts(parts, block=tuple(block))
