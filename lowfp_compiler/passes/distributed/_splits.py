"""Sharding rules: for each op, how to split its operands so that it computes one rank's share of its result."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.nn.views import AxisOp
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, QuantizedSpec, Spec


@dataclass(frozen=True)
class Split:
    """A split of one axis among the ranks.

    `length` is the axis's size. For scales it counts blocks, so a partial last block makes it a fraction.
    """

    axis: int
    length: Fraction

    def span(self, share: tuple[Fraction, Fraction]) -> tuple[int, int]:
        """The start and length in elements of a share, which is given as two fractions of the axis."""
        start, stop = (math.ceil(end * self.length) for end in share)
        return start, stop - start

    def of_part(self, spec: QuantizedSpec, name: str) -> "Split | None":
        """The split of one part (codes, scales, ...) of a quantized tensor. None if every rank needs all of it."""
        if name == Part.CODES:
            return self
        size = spec.block[self.axis]
        is_split = size and name != Part.GLOBAL_SCALE and spec.varies_along(self.axis)
        return replace(self, length=self.length / size) if size and is_split else None

    def block_counts(self, spec: Spec) -> list[Fraction]:
        """How many blocks the axis has, for a tensor's scales and for the scales of those."""
        if not (isinstance(spec, QuantizedSpec) and (grid := self.of_part(spec, Part.SCALES))):
            return []
        return [grid.length, *(count for name in spec.nested_parts for count in grid.block_counts(spec.parts[name]))]


def operand_splits(op: nn.TensorOp, split: Split) -> list[Split | None] | None:
    """The split of each operand, or None for one that is needed whole. Returns None if `op` cannot be split."""
    axis, specs = split.axis, op.operand_specs

    def aligned(spec: Spec) -> Split | None:
        own = axis - op.spec.rank + spec.rank
        return replace(split, axis=own) if own >= 0 and spec.shape[own] != 1 else None

    match op:
        # Stochastic rounding draws from each element's index in the whole tensor, so a share would round differently.
        case lowfp.RoundingOp() if op.key:
            return None
        case lowfp.QuantizeOp() if _shares_a_level(lowfp.quantized(op, op.spec), split):
            return None
        case lowfp.QuantizeOp():
            return [split, *(split.of_part(lowfp.quantized(op, op.spec), name) for name in op.given)]
        case lowfp.AssembleOp():
            return [split.of_part(lowfp.quantized(op, op.spec), name) for name in op.parts]
        case lowfp.PartOp():
            block = 1 if op.named == Part.CODES else lowfp.quantized(op, op.source).block[axis]
            return [split] if block == 1 else None
        case lowfp.DequantizeOp() | nn.CompositeOp():
            return [split]
        case nn.SoftmaxOp() if axis != op.spec.rank - 1:
            return list(map(aligned, specs))
        case lowfp.ScaledMatmulOp() if len(specs) == 2 and axis != op.spec.rank - 2:
            return [None if axis == op.spec.rank - 1 else aligned(specs[0]), aligned(specs[1])]
        case nn.ElementwiseOp() | nn.BroadcastOp():
            return list(map(aligned, specs))
        case nn.TransposeOp():
            return [replace(split, axis=op.order[axis])]
        case nn.ReshapeOp():
            return _through_reshape(op, split)
        case nn.RepeatOp() if op.axis == axis:
            return [replace(split, length=split.length / op.times)]
        case nn.GatherOp() | nn.WindowOp():
            return None
        case nn.UpdateOp() if op.offsets is not None and op.axis != axis:
            return [split, split, split if axis == 0 else None]
        case AxisOp() | nn.ReduceOp() | nn.ScanOp() | nn.UpdateOp() if op.axis != axis:
            return list(map(aligned, specs))
        case nn.InputOp() if isinstance(op.result.get_user_of_unique_use(), nn.UpdateOp):
            return []
    return None


def _shares_a_level(spec: QuantizedSpec, split: Split) -> bool:
    """Whether the ranks would have to agree on more than one plain scale."""
    return spec.has_levels and not all(split.of_part(level, Part.SCALES) for level in spec.levels)


def _through_reshape(op: nn.ReshapeOp, split: Split) -> list[Split | None] | None:
    """Maps a split of the result's axis to the operand's axis whose outer axes have the same total size, if any."""
    shape, outside, size = op.source.shape, dims.product(op.spec.shape[: split.axis]), op.spec.shape[split.axis]
    for axis, length in enumerate(shape):
        if dims.product(shape[:axis]) == outside and isinstance(length, int) and length > 1:
            if length == size:
                return [replace(split, axis=axis)]
            return [Split(axis, Fraction(length))] if split.length == size else None
    return None
