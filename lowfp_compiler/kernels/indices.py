"""Where an element of a view lies in its operand, and whether a vector's lanes then lie side by side."""

from collections.abc import Callable

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.kernels.loops import WIDTH
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape
from lowfp_compiler.shapes.spec import axis_groups

_LANE = dims.symbol("_lane", WIDTH)


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    return tuple(
        0 if size == 1 else position for position, size in zip(index[len(index) - len(shape) :], shape, strict=True)
    )


def reshape_index(index: Shape, shape: Shape, to: Shape) -> Shape:
    """The same element's index in another shape. Runs of axes are taken apart, so that few need a division."""
    tail = 0
    while tail < min(len(shape), len(to)) and shape[-1 - tail] == to[-1 - tail]:
        tail += 1
    moved: list[Dim] = []
    for old, new in axis_groups(shape[: len(shape) - tail], to[: len(to) - tail]):
        flat = dims.flat_index(index[old.start : old.stop], shape[old.start : old.stop])
        moved += dims.split_index(flat, to[new.start : new.stop])
    return (*moved, *index[len(shape) - tail :])


def put(index: Shape, axis: int, position: Dim, replacing: int = 1) -> Shape:
    """The index with `position` in place of `replacing` axes from `axis` on."""
    return (*index[:axis], position, *index[axis + replacing :])


def source_index(op: nn.ViewOp, index: Shape) -> Shape:
    match op:
        case nn.ReshapeOp():
            return reshape_index(index, op.spec.shape, op.source.shape)
        case nn.BroadcastOp():
            return broadcast_index(index, op.source.shape)
        case nn.TransposeOp():
            return tuple(index[op.order.index(axis)] for axis in range(len(index)))
        case nn.SliceOp():
            return put(index, op.axis, op.start + index[op.axis] * op.step)
        case nn.RepeatOp():
            return put(index, op.axis, index[op.axis] // op.times)
        case nn.WindowOp():
            return put(index, op.axis, index[op.axis] * op.step + index[op.axis + 1] * op.dilation, replacing=2)
    raise AssertionError(f"no index rule for {op.name}")


def gathered_reads(value: SSAValue, axes: range, follow: Callable[[nn.TensorOp], bool] = lambda op: True) -> int:
    """How many tensors a loop over `value` must gather from, if its lanes run along `axes`, merged into one.

    The results of the ops that `follow` rejects count as stored.
    """
    start: Shape = tuple(dims.symbol(f"_axis{n}") for n in range(spec_of(value).rank))
    merged = dims.split_index(start[axes[0]] * WIDTH + _LANE, spec_of(value).shape[axes.start : axes.stop])
    pending, seen, gathered = [(value, (*start[: axes.start], *merged, *start[axes.stop :]))], set(), set()
    while pending:
        source, index = read = pending.pop()
        if read in seen or _LANE.text not in dims.symbols(*index):
            continue
        seen.add(read)
        op = nn.producer(source)
        if follow(op) and (reads := _operand_reads(op, index)) is not None:
            pending += reads
        elif _LANE.text in dims.symbols(dims.flat_index(index, spec_of(source).shape) - _LANE):
            gathered.add(source)
    return len(gathered)


def _operand_reads(op: nn.TensorOp, index: Shape) -> list[tuple[SSAValue, Shape]] | None:
    """The operands that an element is computed from, each with an index whose lanes lie as those of the real one."""
    match op:
        case nn.IotaOp():
            return []
        case nn.ElementwiseOp():
            return [(x, broadcast_index(index, spec_of(x).shape)) for x in op.operands]
        case nn.LookupOp() | nn.ConcatOp():
            return [(x, index) for x in op.operands if spec_of(x).rank == len(index)]
        case nn.PadOp() | nn.ReduceOp():
            return [(op.operands[0], index)]
        case nn.GatherOp():
            count = 1 if op.pointwise else op.operand_specs[1].rank
            varies = _LANE.text in dims.symbols(*(index if op.pointwise else index[op.axis : op.axis + count]))
            data = op.operands[0], put(index, op.axis, 2 * _LANE if varies else 0, count)
            return [data, (op.operands[1], index)] if op.pointwise else [data]
        case nn.ViewOp() if not op.has_trait(nn.PackedView):
            return [(op.operands[0], source_index(op, index))]
    return None
