"""Takes a max pool of dequantized bytes on the bytes themselves."""

import math
from collections.abc import Mapping
from typing import cast

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.catalog import INT8, UINT8
from lowfp_compiler.formats.wide import F32, I8, U8, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.calls import behind_reshapes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.dims import Dim, at_least, maximum, minimum, product
from lowfp_compiler.shapes.spec import Part, Spec


def pool_codes(weights: Mapping[str, Array], builder: Builder, op: nn.ReduceOp) -> Tensor | None:
    """A max pool of dequantized bytes becomes a max pool of the bytes, so that no float copy of its input is stored.

    The bits stay the same, because one positive scale keeps the order of the codes.
    """
    steps: list[nn.TensorOp] = []
    source = builder.tensor(op.result)
    while _is_pooling_step(source.op):
        steps.insert(0, source.op)
        source = source.operands[0]
    if not (isinstance(source.op, lowfp.DequantizeOp) and _is_whole_pool(steps)):
        return None
    q = source.operands[0]
    if q.element not in (INT8, UINT8) or not _has_one_positive_scale(q, weights):
        return None
    byte = I8 if q.element == INT8 else U8

    def pooled(codes: Tensor) -> Tensor:
        codes = codes.bitcast(byte)
        for step in steps:
            fill = [builder.constant(byte.lowest, byte)] if isinstance(step, nn.PadOp) else []
            codes = builder.like(step, codes, *fill, spec=Spec(step.spec.shape, byte))
        return codes.bitcast(q.element)

    parts = q.parts().mapped(pooled, lambda part: part.with_rank(op.spec.rank))
    return q.with_parts(parts, block=(None,) * op.spec.rank).dequantize()


def _has_one_positive_scale(q: Tensor, weights: Mapping[str, Array]) -> bool:
    spec, op = q.quantized, q.op
    given = op.given_parts if isinstance(op, lowfp.QuantizeOp) else cast(lowfp.AssembleOp, op).parts
    if Part.SCALES not in given or spec.scale is not F32 or spec.global_scale or product(spec.grid) != 1:
        return False
    scale = behind_reshapes(given.scales).owner
    if isinstance(scale, nn.WeightOp) and scale.named in weights:
        return bool(0 < weights[scale.named].item() < math.inf)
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
            if padding != 0 or not at_least(minimum(step.before, step.after), 0):
                return False
            axes[step.axis] = (maximum(step.before, step.after), False)
        elif isinstance(step, nn.WindowOp):
            if padding != 0 and not (step.dilation == 1 and at_least(step.size - 1, padding)):
                return False
            axes[step.axis : step.axis + 1] = [(0, False), (0, True)]
        else:
            axes[step.axis] = (0, False)
    return bool(steps) and all(axis == (0, False) for axis in axes)
