"""Decides whether the steps of an attention fit the one kernel that holds a few rows of its scores at a time."""

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.passes.schedule._fusion import MAX_DEPTH
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape


def is_one_kernel(attention: nn.AttentionOp) -> bool:
    """Whether each row of float32 scores becomes the same row of weights, which can then take its place."""
    if len(attention.results) > 1 or not 2 < len(attention.steps) <= MAX_DEPTH:
        return False
    scores, *between, mix = attention.steps
    if not all(isinstance(op, lowfp.ScaledMatmulOp) and not op.routed for op in (scores, mix)):
        return False
    shape = scores.spec.shape
    return (
        (scores.spec.element, mix.source.shape, mix.spec.shape[:-1]) == (F32, shape, shape[:-1])
        and (mix.spec.element, attention.reads) == (F32, [mix.result])
        and [x.owner.parent is mix.parent for x in mix.operands] == [True, False]
        and _stays_in_rows(between, shape)
    )


def _stays_in_rows(steps: list[nn.TensorOp], shape: Shape) -> bool:
    """Whether the steps are elementwise and reduce whole rows, after which they may round the rows in equal blocks."""
    reductions = [op for op in steps if isinstance(op, nn.ReduceOp)]
    of_rows = [op for op in reductions if op.source.shape == shape]
    blocks = {op.source.shape[-2:] for op in reductions if op not in of_rows}
    if not of_rows or reductions[: len(of_rows)] != of_rows or len(blocks) > 1:
        return False
    count, size = next(iter(blocks), (1, None))
    ends: list[Shape] = [shape[-1:], (1,)]
    if size is not None:
        if not isinstance(size, int) or size % nn.REDUCTION_LANES or count != dims.ceil_div(shape[-1], size):
            return False
        ends += [(count,), (count * size,), (count, size), (count, 1)]
    shapes, grid = {(*shape[:-1], *end) for end in ends}, (*shape[:-1], count)
    return all(op.spec.shape in shapes and _is_row_step(op, grid, size) for op in steps)


def _is_row_step(op: nn.TensorOp, grid: Shape, block: Dim | None) -> bool:
    """`grid` is the shape with one value for each `block` of a row, or for each row."""
    match op:
        case nn.ReduceOp():
            return op.is_along_rows
        case lowfp.AssembleOp():
            return all(spec_of(part).shape == grid for part in op.operands[1:] if part.owner.parent is op.parent)
        case nn.RepeatOp():
            return (op.source.shape, op.axis, op.times) == (grid, len(grid) - 1, block) and op.spec.element.bits <= 32
        case nn.PadOp():
            return block is not None and (op.axis, op.before) == (len(grid) - 1, 0)
    return isinstance(op, nn.ElementwiseOp) or (isinstance(op, nn.ReshapeOp) and block is not None)
