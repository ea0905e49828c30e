"""Reads that may need a gather, but where a test at run time often shows that one load serves all lanes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lowfp_compiler.codegen.code import Val, Variable, join
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import I64, U64
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.indices import gathered_reads, put, source_index
from lowfp_compiler.kernels.loops import WIDTH, Strip
from lowfp_compiler.kernels.memory import stored_as
from lowfp_compiler.kernels.tables import permuted
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Shape

if TYPE_CHECKING:
    from lowfp_compiler.kernels.values import ValueEmitter

# The code of a reshape's operand is written twice, so it may have only this many ops.
MOST_OPS_TWICE = 64


def gather(emitter: "ValueEmitter", op: nn.GatherOp, index: Shape, strip: Strip) -> Val:
    code, index_axes = emitter.code, 1 if op.pointwise else op.operand_specs[1].rank
    at_indices, whole = index if op.pointwise else index[op.axis : op.axis + index_axes], code.lane(2 * WIDTH)
    if strip == Strip(2 * WIDTH) and code.varies(*at_indices) and not code.varies(*index[:-1], index[-1] - whole):
        # An epilogue takes two vectors at once, and each can be permuted out of a run of its own.
        halves = [(*index[:-1], index[-1] - whole + start + code.lane(WIDTH)) for start in (0, WIDTH)]
        return join([emitter.read(op.result, half, Strip(WIDTH)).splat(WIDTH) for half in halves])
    given = emitter.read(op.operands[1], at_indices, strip)
    result = Variable(code.constant(0, carrier(op.spec.element), strip.width))
    with _unless_permuted(emitter, op, put(index, op.axis, 0, index_axes), given, strip, result):
        position, in_range = emitter.checked_index(op, given, op.old_size, strip)
        at = put(index, op.axis, code.name(position), index_axes)
        emitter.read_where(in_range, result, op.operands[0], at, strip)
    return result.get()


@contextmanager
def _unless_permuted(
    emitter: "ValueEmitter", op: nn.GatherOp, first: Shape, position: Val, strip: Strip, result: Variable
) -> Iterator[None]:
    """Lanes that pick from a short run, as those of a resize or a reflected padding do, load it and permute it.

    With no instruction for that, only lanes that lie side by side are loaded together.
    """
    code = emitter.code
    can_permute = code.target.table_instruction(32) is not None and stored_as(op.spec.element).bits <= 32
    size = 2 * WIDTH if can_permute and dims.at_least(op.source.size - 1, op.spec.size) else WIDTH
    is_vector = position.width == WIDTH and not code.varies(*first) and not dims.at_least(size - 1, op.old_size)
    if not is_vector or gathered_reads(op.operands[0], range(op.axis, op.axis + 1)):
        yield
        return
    start = position.shuffle([0]).minimum(position.shuffle([WIDTH - 1])).minimum(code.dim(op.old_size - size))
    within = position - start
    is_far = within.bitcast(U64) >= size if can_permute else within.ne(code.constant(range(WIDTH), I64))
    with code.when(strip.only(is_far).any() | (start < 0)):
        yield
    with code.otherwise():
        run = emitter.read(op.operands[0], put(first, op.axis, code.name(start) + code.lane(size)), Strip(size))
        result.set(permuted(run.splat(size), within) if can_permute else run)


def reshaped(emitter: "ValueEmitter", op: nn.ReshapeOp, index: Shape, strip: Strip) -> Val:
    """A vector of the result may straddle two rows of the operand. If those are long, most vectors do not."""
    code, source, at = emitter.code, op.operands[0], source_index(op, index)
    start = dims.flat_index(index, op.spec.shape) - code.lane(strip.width) if code.varies(*at[:-1]) else None
    if start is None or code.varies(start) or not _has_long_rows_with_gaps(op, strip.width):
        return emitter.read(source, at, strip)
    result, length = Variable(code.constant(0, carrier(op.spec.element), strip.width)), op.source.shape[-1]
    with code.when((code.dim(start) >= 0) & (code.dim(start % length) <= code.dim(length - strip.width))):
        *row, column = dims.split_index(code.materialize(start), op.source.shape)
        result.set(emitter.read(source, (*row, column + code.lane(strip.width)), strip).splat(strip.width))
    with code.otherwise():
        result.set(emitter.read(source, at, strip).splat(strip.width))
    return result.get()


def _has_long_rows_with_gaps(op: nn.ReshapeOp, width: int) -> bool:
    """Whether lanes must gather across the operand's rows but not along one, and it is cheap to read both ways."""
    source, axes = op.operands[0], range(op.source.rank)
    if not dims.at_least(op.source.shape[-1], 4 * width):
        return False
    steps = backward_slice(source)
    is_cheap = all(isinstance(each, nn.SourceOp | nn.ViewOp | nn.ElementwiseOp) for each in steps)
    has_gaps = gathered_reads(source, axes[-2:]) > 0 and gathered_reads(source, axes[-1:]) == 0
    return is_cheap and len(steps) <= MOST_OPS_TWICE and has_gaps
