"""For each op, how its operands must be split so that it gives one share of its result."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.nn.views import AxisOp
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec


@dataclass(frozen=True)
class Split:
    """A share of one axis. `length` is the axis's size, in which a ragged last block counts as a fraction."""

    axis: int
    length: Fraction

    def span(self, share: tuple[Fraction, Fraction]) -> tuple[int, int]:
        """Where a share starts, and how long it is."""
        start, stop = (math.ceil(end * self.length) for end in share)
        return start, stop - start

    def of_part(self, spec: QuantizedSpec, name: str) -> "Split | None":
        """None for a scale that all the shares have in common."""
        if name == "codes":
            return self
        size = spec.block[self.axis]
        is_split = size and name != "global-scale" and spec.varies_along(self.axis)
        return replace(self, length=self.length / size) if size and is_split else None


def operand_splits(op: nn.TensorOp, split: Split) -> list[Split | None] | None:
    """An operand that is needed whole has None. An op that cannot be split has no list."""
    axis, specs = split.axis, op.operand_specs

    def aligned(spec: Spec) -> Split | None:
        own = axis - op.spec.rank + spec.rank
        return replace(split, axis=own) if own >= 0 and spec.shape[own] != 1 else None

    match op:
        # Stochastic rounding counts positions in the whole tensor.
        case lowfp.RoundingOp() if op.key:
            return None
        case lowfp.QuantizeOp():
            return [split, *(split.of_part(lowfp.quantized(op, op.spec), name) for name in op.given)]
        case lowfp.AssembleOp():
            return [split.of_part(lowfp.quantized(op, op.spec), name) for name in op.parts]
        case lowfp.PartOp():
            block = 1 if op.named == "codes" else lowfp.quantized(op, op.source).block[axis]
            return [split] if block == 1 else None
        case lowfp.DequantizeOp():
            return [split]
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
        case AxisOp() | nn.ReduceOp() | nn.UpdateOp() if op.axis != axis:
            return list(map(aligned, specs))
        case nn.InputOp() if isinstance(op.result.get_user_of_unique_use(), nn.UpdateOp):
            return []
    return None


def _through_reshape(op: nn.ReshapeOp, split: Split) -> list[Split | None] | None:
    """A share of an axis is the same share of the outermost axis that it was made of."""
    shape, outside, size = op.source.shape, dims.product(op.spec.shape[: split.axis]), op.spec.shape[split.axis]
    for axis, length in enumerate(shape):
        if dims.product(shape[:axis]) == outside and isinstance(length, int) and length > 1:
            if length == size:
                return [replace(split, axis=axis)]
            return [Split(axis, Fraction(length))] if split.length == size else None
    return None
