"""One operand of a matmul, as the loops read it: its elements, and its scales at their places."""

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Memory, Val
from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.dims import Shape
from lowfp_compiler.dialects.types import QuantizedSpec
from lowfp_compiler.formats.wide import U8, Wide
from lowfp_compiler.passes.lower.loops import SCALAR, Strip
from lowfp_compiler.passes.lower.reader import Reader, broadcast_index


class Factor:
    def __init__(self, op: lowfp.ScaledMatmulOp, side: int, lane: Wide) -> None:
        operand = op.operands[side]
        self.spec, self.placement, self.lane = op.operand_specs[side], op.scales[side], lane
        self.parts: dict[str, SSAValue] = (
            operand.owner.parts if isinstance(operand.owner, lowfp.AssembleOp) else {"codes": operand}
        )
        self.unit = (op.unit(side) or 1) if lane.is_integer else 1
        adjusted = self.placement == "operand" or "zero-points" in self.parts
        depth = op.block_depth(side)
        # Along K, the zero point and the scale on the operand change only at multiples of these.
        self.periods = [depth] if adjusted and depth and depth > 1 else []

    def _read(self, reader: Reader, name: str, index: Shape, strip: Strip) -> Val:
        index = broadcast_index(index, self.spec.shape)
        if name != "codes" and isinstance(self.spec, QuantizedSpec):
            blocks = enumerate(zip(index, self.spec.block, strict=True))
            index = tuple(at // size if size and self.spec.varies_along(axis) else 0 for axis, (at, size) in blocks)
        return reader.read_number(self.parts[name], index, strip)

    def adjustments(self, reader: Reader, index: Shape, strip: Strip) -> tuple[Val | None, Val | None]:
        """The zero point to subtract from an element, and the scale to multiply it by."""
        zero = self._read(reader, "zero-points", index, strip) if "zero-points" in self.parts else None
        return zero, self._read(reader, "scales", index, strip) if self.placement == "operand" else None

    def elements(
        self, reader: Reader, index: Shape, strip: Strip, adjustments: tuple[Val | None, Val | None] | None = None
    ) -> Val:
        zero, scale = adjustments or self.adjustments(reader, index, strip)
        values = self._read(reader, "codes", index, strip)
        if zero is not None:
            values = values - zero
        if scale is not None:
            values = values * scale
        return (values if self.unit == 1 else values * (1 / self.unit)).cast(self.lane).splat(strip.width)

    def block_scale(self, reader: Reader, index: Shape, strip: Strip = SCALAR) -> Val | None:
        return self._read(reader, "scales", index, strip) if self.placement == "per-block" else None

    def last_scale(self, reader: Reader, index: Shape, strip: Strip) -> Val | None:
        scale = self._read(reader, "scales", index, strip) if self.placement == "epilogue" else None
        return times(scale, self.global_scale(reader, "multiply"))

    def global_scale(self, reader: Reader, use: str) -> Val | None:
        has_it = isinstance(self.spec, QuantizedSpec) and self.spec.global_scale == use
        return reader.read(self.parts["global-scale"], ()) if has_it else None

    @property
    def panels(self) -> lowfp.UnpackOp | None:
        """The view of packed weights, if that is what the codes are."""
        op = self.parts["codes"].owner
        return op if isinstance(op, lowfp.UnpackOp) and isinstance(op.operands[0].owner, nn.InputOp) else None

    @property
    def bytes_per_step(self) -> int:
        """How many packed bytes one panel has for each k."""
        return (
            0
            if self.panels is None
            else dims.evaluate(self.panels.source.shape[-1], {}) * self.panels.source.element.storage.itemsize
        )

    def packed_bytes(self, reader: Reader, index: Shape) -> Memory | None:
        """Where the panel that holds `index` is at that k, for prefetching."""
        if self.panels is None:
            return None
        *batch, k, column = broadcast_index(index, self.spec.shape)
        step = dims.flat_index((*batch, column // self.panels.width, k), self.panels.source.shape[:-1])
        return Memory(reader.pointers[self.panels.operands[0]], U8).at(step * self.bytes_per_step)


def times(left: Val | None, right: Val | None) -> Val | None:
    return right if left is None else left if right is None else left * right
