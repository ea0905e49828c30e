"""One operand of a matmul, as the loops read it: its elements, and its scales according to their placement."""

from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.packed import GROUP
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.catalog import E2M2, S1P2
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import U8, Wide
from lowfp_compiler.kernels.indices import broadcast_index
from lowfp_compiler.kernels.loops import CACHE_LINE, SCALAR, Strip
from lowfp_compiler.kernels.matmul.panels import PanelLayout
from lowfp_compiler.kernels.tables import lookup
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape
from lowfp_compiler.shapes.spec import Part, Parts, QuantizedSpec

# The code of each of HiFloat4's codes times 1, then times 2, and then times 4.
_MERGED_CODES = [E2M2.values.index(abs(x) * by) | E2M2.sign_bit * (x < 0) for by in (1, 2, 4) for x in S1P2.values]


class Adjustments(NamedTuple):
    """What turns a code into an element, in this order."""

    zero: Val | None = None
    scale: Val | None = None
    offset: Val | None = None


class MatmulOperand:
    def __init__(self, op: lowfp.ScaledMatmulOp, side: int, lane: Wide) -> None:
        self.value = op.operands[side]
        self.spec, self.placement, self.lane = op.operand_specs[side], op.scales[side], lane
        # A scale on the operand takes micro-exponents along. Otherwise they go into the elements.
        self.merges = self.placement != ScalePlacement.OPERAND and self.spec != op.summed(side)
        # How many steps of K share all their micro-exponents, or 0 if there are none.
        self.micro_depth = (lowfp.block_depth(self.spec, side) or 0) if self.merges else 0
        self.spec = op.summed(side) if self.merges else self.spec
        self.parts = _parts(self.value)
        self.unit = (op.unit(side) or 1) if lane.is_integer else 1
        self.adjusts = self.placement == ScalePlacement.OPERAND or Part.ZERO_POINTS in self.parts
        self.side, self.flushed_below = side, op.flushed_below(side)
        self.block_depth = depth = lowfp.block_depth(self.spec, side)
        # Along K, the zero point and the scale on the operand change only at multiples of these.
        self.periods = [depth] if self.adjusts and depth and depth > 1 else []

    def _read(self, emitter: ValueEmitter, part: Part, index: Shape, strip: Strip) -> Val:
        index = broadcast_index(index, self.spec.shape)
        if self.merges and part == Part.SCALES:
            return emitter.read_number(*_levels(self.value, index)[-1], strip)
        values = _read_part(emitter, self.value, part, index, strip)
        for doubles in self.micro_exponents(emitter, index, strip):
            values = doubles.select(values + values, values)
        return values

    def micro_exponents(self, emitter: ValueEmitter, index: Shape, strip: Strip) -> list[Val]:
        """Whether each of those that go into an element doubles it."""
        levels = _levels(self.value, broadcast_index(index, self.spec.shape))[1:-1] if self.merges else []
        return [emitter.read(codes, at, strip).ne(0) for codes, at in levels]

    def codes(self, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val:
        codes = emitter.read(self.parts.codes, broadcast_index(index, self.spec.shape), strip).splat(strip.width)
        for doubles in self.micro_exponents(emitter, index, strip):
            codes = codes + doubles.select(emitter.code.constant(len(S1P2.values), U8), 0)
        return lookup(_MERGED_CODES, codes, U8) if self.merges else codes

    def zero_points(self, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val | None:
        return self._read(emitter, Part.ZERO_POINTS, index, strip) if Part.ZERO_POINTS in self.parts else None

    def adjustments(self, emitter: ValueEmitter, index: Shape, strip: Strip) -> Adjustments:
        zero = self.zero_points(emitter, index, strip)
        if self.placement != ScalePlacement.OPERAND:
            return Adjustments(zero)
        return Adjustments(zero, self._read(emitter, Part.SCALES, index, strip), self.offsets(emitter, index, strip))

    def offsets(self, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val | None:
        return self._read(emitter, Part.OFFSETS, index, strip) if Part.OFFSETS in self.parts else None

    @property
    def is_shifted(self) -> bool:
        """Whether the code of zero may stand for another value."""
        return Part.ZERO_POINTS in self.parts or Part.OFFSETS in self.parts

    @property
    def is_scaled_alike(self) -> bool:
        """Whether all elements have the same scale and zero point, if any."""
        return not isinstance(self.spec, QuantizedSpec) or dims.product(self.spec.grid) == 1

    @property
    def has_many_zeros(self) -> bool:
        return Part.ZERO_POINTS in self.parts and not self.is_scaled_alike

    @property
    def is_adjusted_alike(self) -> bool:
        """Whether an element's value follows from its code, wherever it lies."""
        return not self.adjusts or self.is_scaled_alike

    def elements(
        self,
        emitter: ValueEmitter,
        index: Shape,
        strip: Strip,
        adjustments: Adjustments | None = None,
    ) -> Val:
        zero, scale, offset = adjustments or self.adjustments(emitter, index, strip)
        values = self._read(emitter, Part.CODES, index, strip)
        if self.flushed_below:
            values = (abs(values) < self.flushed_below).select(0, values)
        if zero is not None:
            values = values - zero
        if scale is not None:
            values = values * scale
        if offset is not None:
            values = values + offset
        return (values if self.unit == 1 else values * (1 / self.unit)).cast(self.lane).splat(strip.width)

    def block_scale(self, emitter: ValueEmitter, index: Shape, strip: Strip = SCALAR) -> Val | None:
        return self._read(emitter, Part.SCALES, index, strip) if self.placement == ScalePlacement.PER_BLOCK else None

    def last_scale(self, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val | None:
        scale = self._read(emitter, Part.SCALES, index, strip) if self.placement == ScalePlacement.EPILOGUE else None
        return times(scale, self.global_scale(emitter, "multiply"))

    def global_scale(self, emitter: ValueEmitter, use: str) -> Val | None:
        has_it = isinstance(self.spec, QuantizedSpec) and self.spec.global_scale == use
        return emitter.read(self.parts.global_scale, ()) if has_it else None

    @property
    def panels(self) -> lowfp.UnpackOp | None:
        """The view of packed weights, if that is what the codes are."""
        return _panels(self.parts.codes)

    @property
    def layout(self) -> PanelLayout:
        return PanelLayout() if self.panels is None else PanelLayout(self.panels.interleave, self.panels.coding)

    def stored(self, emitter: ValueEmitter, index: Shape) -> Val:
        """The numbers in the row of a packed panel that holds `index`, a byte each."""
        assert self.panels is not None
        return emitter.stored_numbers(self.panels, broadcast_index(index, self.spec.shape))

    @property
    def is_stored_plainly(self) -> bool:
        """Whether the panels are a buffer of their own."""
        return self.panels is not None and isinstance(self.panels.operands[0].owner, nn.InputOp)

    @property
    def is_stored_as_bytes(self) -> bool:
        """Whether each packed number is a byte of memory."""
        return self.panels is not None and self.panels.bits == 8 and not _is_pruned(self.panels)

    @property
    def runs(self) -> nn.ReshapeOp | None:
        """The reshape that makes a left operand's K out of several axes of a view, if there is one."""
        op, depth = self.parts.codes.owner, self.spec.shape[-1]
        if not isinstance(op, nn.ReshapeOp) or isinstance(op.operands[0].owner, nn.InputOp):
            return None
        length = op.source.shape[-1] if op.source.rank else 1
        is_split = isinstance(length, int) and isinstance(depth, int) and 1 < length < depth and depth % length == 0
        return op if is_split else None

    @property
    def buffer(self) -> SSAValue | None:
        """The kernel's input that holds the codes just as they are, if one does."""
        op = nn.producer(
            self.parts.codes, behind=lambda op: isinstance(op, nn.ReshapeOp) or nn.is_function(op, "bitcast")
        )
        return op.result if isinstance(op, nn.InputOp) else None

    def row_bytes(self, emitter: ValueEmitter, index: Shape) -> tuple[Pointer, Dim] | None:
        """Where an element of the left operand is and how far on the next row's, if it is a plain buffer."""
        if (value := self.buffer) is None or value not in emitter.pointers:
            return None
        size = self.spec.element.storage.itemsize
        flat = dims.flat_index(broadcast_index(index, self.spec.shape), self.spec.shape)
        return Pointer(emitter.pointers[value], U8).at(flat * size), self.spec.shape[-1] * size

    def is_contiguous(self, emitter: ValueEmitter, index: Shape, lanes: int) -> bool:
        """Whether the codes at `index` lie side by side in a buffer."""
        place = emitter.place(self.parts.codes, broadcast_index(index, self.spec.shape))
        return place is not None and emitter.code.varying_part(place[1]) == emitter.code.lane(lanes)

    def stored_bytes(self, emitter: ValueEmitter, index: Shape) -> Pointer | None:
        """Where the first lane's code is, if the codes are only a view of a buffer."""
        if (place := emitter.place(self.parts.codes, broadcast_index(index, self.spec.shape))) is None:
            return None
        return place[0].at(place[1] - emitter.code.varying_part(place[1])).of(U8)

    def is_padded(self, width: int) -> bool:
        """Whether even the last panel can be read at full width, with no mask."""
        parts = [part for part, _ in _leaves(self.value) if spec_of(part).shape[-1:] == self.spec.shape[-1:]]
        across = (self.spec.block[-1] or 1) if isinstance(self.spec, QuantizedSpec) else 1
        is_packed = all(isinstance(part.owner, lowfp.UnpackOp) for part in parts)
        is_uniform = across == 1 or across % width == 0
        return dims.multiple(self.spec.shape[-1]) % width == 0 or (is_uniform and is_packed)

    def prefetch_scales(self, emitter: ValueEmitter, index: Shape, blocks_ahead: int = 0) -> None:
        """Prefetches per-block scales. They are packed apart from the codes, so the codes' prefetch misses them."""
        *batch, k, column = broadcast_index(index, self.spec.shape)
        for part, depth in _leaves(self.value)[1:]:
            if (panels := _panels(part)) and self.block_depth and not _is_paged(panels):
                row = broadcast_index((*batch, k // depth + blocks_ahead, column), panels.spec.shape)
                for line in range(0, _row_bytes(panels), CACHE_LINE):
                    _address(emitter, panels, row).at(line).prefetch(level=2)

    @property
    def panel_row_bytes(self) -> int:
        """How many bytes one row of a packed panel has."""
        return 0 if self.panels is None else _row_bytes(self.panels)

    def packed_bytes(self, emitter: ValueEmitter, index: Shape, may_overrun: bool = False) -> Pointer | None:
        """Where the panel that holds `index` is at that k, for prefetching. With `may_overrun`, also past the end."""
        if self.panels is None:
            return None
        return _address(emitter, self.panels, broadcast_index(index, self.spec.shape), may_overrun)


def _parts(value: SSAValue) -> Parts[SSAValue]:
    return value.owner.parts if isinstance(value.owner, lowfp.AssembleOp) else Parts({Part.CODES: value})


def _leaves(value: SSAValue, depth: int = 1) -> list[tuple[SSAValue, int]]:
    """The plain tensors that make up a right operand, codes first, each with the steps of K that one row serves."""
    if not isinstance(spec := spec_of(value), QuantizedSpec) or not isinstance(value.owner, lowfp.AssembleOp):
        return [(value, depth)]
    codes, *others = value.owner.operands
    return [(codes, depth), *(leaf for part in others for leaf in _leaves(part, depth * (spec.block[-2] or 2**31)))]


def _block_index(spec: QuantizedSpec, index: Shape) -> Shape:
    blocks = enumerate(zip(index, spec.block, strict=True))
    return tuple(at // size if size and spec.varies_along(axis) else 0 for axis, (at, size) in blocks)


def _levels(value: SSAValue, index: Shape) -> list[tuple[SSAValue, Shape]]:
    """The codes, those of each level of scales, and the outermost scales, each with its index for one element."""
    if not isinstance(spec := spec_of(value), QuantizedSpec):
        return [(value, index)]
    return [(_parts(value).codes, index), *_levels(_parts(value).scales, _block_index(spec, index))]


def _read_part(emitter: ValueEmitter, whole: SSAValue, name: str, index: Shape, strip: Strip) -> Val:
    """The number that a part has for the element of `whole` at `index`. Scales that are quantized are dequantized."""
    spec, part = spec_of(whole), _parts(whole)[name]
    if name != Part.CODES and isinstance(spec, QuantizedSpec):
        index = _block_index(spec, index)
    if not isinstance(nested := spec_of(part), QuantizedSpec):
        return emitter.read_number(part, index[: nested.rank], strip)
    values = _read_part(emitter, part, Part.CODES, index, strip)
    for other, function in nested.formula.items():
        values = values.apply(function, values, _read_part(emitter, part, other, index, strip))
    return values


def _panels(value: SSAValue) -> lowfp.UnpackOp | None:
    op = value.owner
    stored = nn.InputOp | lowfp.ExpandOp | lowfp.UnpageOp | lowfp.FieldOp
    return op if isinstance(op, lowfp.UnpackOp) and isinstance(op.operands[0].owner, stored) else None


def _is_paged(panels: lowfp.UnpackOp) -> bool:
    return isinstance(panels.operands[0].owner, lowfp.UnpageOp)


def _is_pruned(panels: lowfp.UnpackOp) -> bool:
    return isinstance(panels.operands[0].owner, lowfp.ExpandOp)


def _row_bytes(panels: lowfp.UnpackOp) -> int:
    return dims.evaluate(panels.source.shape[-1], {}) * panels.source.element.storage.itemsize


def _address(emitter: ValueEmitter, panels: lowfp.UnpackOp, index: Shape, may_overrun: bool = False) -> Pointer:
    *batch, k, column = index
    row = (*batch, column // panels.width, k // panels.interleave)
    if isinstance(pages := panels.operands[0].owner, lowfp.UnpageOp):
        return emitter.row_in_pages(pages, row)
    step = dims.flat_index(row, panels.source.shape[:-1])
    if isinstance(pruned := panels.operands[0].owner, lowfp.ExpandOp):
        group = step * (_row_bytes(panels) // GROUP)
        # Rows past the last have no offset to read.
        group = dims.minimum(group, pruned.operand_specs[2].size - 1) if may_overrun else group
        return Pointer(emitter.pointers[pruned.operands[0]], U8).at(emitter.first_stored(pruned, group))
    return Pointer(emitter.pointers[panels.operands[0]], U8).at(step * _row_bytes(panels))


def times(left: Val | None, right: Val | None) -> Val | None:
    return right if left is None else left if right is None else left * right
