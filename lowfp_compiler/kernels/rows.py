"""Kernels with no matmul.

for each row of the task:
    for each reduction along the row:
        for each strip of the row: lanes = combine(lanes, the reduced value)
        total = the lanes, combined
    for each strip of the row: store the root, computed from the totals
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.kernels.indices import broadcast_index
from lowfp_compiler.kernels.loops import WIDTH, Area, Scratch, Strip, UnitLoops, strips
from lowfp_compiler.kernels.memory import load, memory, store
from lowfp_compiler.kernels.reductions import RunningLanes
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

# A long row with no reduction is shared among tasks in pieces of this many elements.
PIECE = 4096
PREFETCH_ELEMENTS = 2048


class RowPasses:
    """The reductions along one row, in order. A value that a later pass needs again is kept in scratch."""

    def __init__(self, ops: Sequence[nn.TensorOp], scratch: Scratch, rows: int = 1) -> None:
        self.reductions = [op for op in ops if isinstance(op, nn.ReduceOp) and op.is_along_rows]
        self.kept: dict[nn.ReduceOp, dict[SSAValue, Area]] = {}
        done: set[nn.TensorOp] = set()
        for reduction in self.reductions:
            shape = reduction.source.shape

            def in_this_pass(op: nn.TensorOp, shape: Shape = shape) -> bool:
                return isinstance(op, nn.ElementwiseOp) and op.spec.shape == shape and op in ops and op not in done

            computed = list(filter(in_this_pass, backward_slice(reduction.operands[0], in_this_pass)))
            done.update(computed, [reduction])
            reused = [op for op in computed if any(use.operation not in done for use in op.result.uses)]
            size = rows * dims.round_up(shape[-1], WIDTH)
            self.kept[reduction] = {op.result: scratch.reserve(F32, size) for op in reused if op.spec.element is F32}

    def emit(
        self, emitter: ValueEmitter, rows: Sequence[Shape], scratch: Pointer, span: tuple[Dim, Dim] | None = None
    ) -> None:
        """Reduces several rows in one loop. A row alone is one chain of dependent steps, which leaves the core idle.

        The columns outside a `span`, which begins between vectors, are left out.
        """
        code = emitter.code
        for reduction in self.reductions:
            length = reduction.source.shape[-1]
            # The emitter reads an axis of size 1 at index 0, so the totals must be filed under that index too.
            rows = [broadcast_index(row, reduction.source.shape[:-1]) for row in rows]
            first, stop = span or (0, length)
            starts = {row: number * dims.round_up(stop - first, WIDTH) - first for number, row in enumerate(rows)}
            kept = {
                value: {row: area.within(scratch).at(start) for row, start in starts.items()}
                for value, area in self.kept[reduction].items()
            }
            running = {row: RunningLanes(code, reduction) for row in rows}
            for column, strip in strips(code, first, stop):
                for row, lanes in running.items():
                    index = (*row, column + code.lane(WIDTH))
                    lanes.add(emitter.read(reduction.operands[0], index, strip), strip)
                    for value, areas in kept.items():
                        areas[row].at(column).store(emitter.read(value, index, strip).splat(WIDTH))
            totals = {row: lanes.total() for row, lanes in running.items()}
            emitter.suppliers[reduction.result] = partial(_row_total, totals)
            emitter.suppliers |= {value: partial(_kept_row, areas) for value, areas in kept.items()}


def _row_total(totals: dict[Shape, Val], index: Shape, strip: Strip) -> Val | None:
    return totals.get(index[:-1])


def _kept_row(areas: dict[Shape, Pointer], index: Shape, strip: Strip) -> Val | None:
    return load(areas[index[:-1]], index[-1], strip) if index[:-1] in areas else None


class RowLoops(UnitLoops):
    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, target: Target) -> None:
        self.root, self.scratch = root, Scratch()
        self.value = root.operands[1] if isinstance(root, nn.UpdateOp) else root.result
        self.passes = RowPasses(kernel.ops, self.scratch)
        self.order = tuple(range(spec_of(self.value).rank))
        # A row has one offset, so it must lie within one index of the state's first axis.
        has_offsets, transpose = isinstance(root, nn.UpdateOp) and root.offsets is not None, self.value.owner
        if (
            isinstance(root, nn.UpdateOp)
            and isinstance(transpose, nn.TransposeOp)
            and not (has_offsets and transpose.order[0] == len(self.order) - 1)
        ):
            # In a transposed KV cache a token is a column. It is computed as a row, in vectors, and then scattered.
            self.value, self.order = transpose.operands[0], transpose.order
        shape = spec_of(self.value).shape
        joined = 1 if has_offsets else _axes_to_join(kernel, shape)
        self.outer, self.inner = shape[: len(shape) - joined], shape[len(shape) - joined :]
        self.columns = dims.product(self.inner)
        is_short = dims.at_least(PIECE, self.columns)
        self.pieces = 1 if self.passes.reductions or is_short else dims.ceil_div(self.columns, PIECE)
        # Encoding ends in operations on bytes, so it takes four registers of floats at once to fill one of bytes.
        encodes = isinstance(root, lowfp.EncodeOp) and root.key is None and len(kernel.all(nn.InputOp)) == 1
        self.width = 4 * target.lanes if encodes and not self.passes.reductions else WIDTH
        self.summary = f"rows of {self.columns} in {len(self.passes.reductions) + 1} passes"
        work = sum(op.source.size for op in kernel.all(nn.ReduceOp)) + spec_of(self.value).size * len(kernel.ops)
        self.divide(dims.product(self.outer) * self.pieces, work)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code = emitter.code
        first, stop = self.units_of(code, task)
        with code.loop(first, stop) as unit, emitter.unless_stopped() if self.passes.reductions else nullcontext():
            row = dims.split_index(unit // self.pieces, self.outer)
            self.passes.emit(emitter, [row], scratch)
            start = unit % self.pieces * PIECE
            end = self.columns if self.pieces == 1 else dims.minimum(start + PIECE, self.columns)
            self._store_row(emitter, row, (start, end), output)

    def _store_row(self, emitter: ValueEmitter, row: Shape, span: tuple[Dim, Dim], output: Val) -> None:
        code, root = emitter.code, self.root
        width = 1 if self.columns == 1 else self.width
        with self._update_start(emitter, row) as start:
            for column, strip in strips(code, *span, width, part_of=self.columns):
                index = (*row, *dims.split_index(column + code.lane(width), self.inner))
                value = emitter.read(self.value, index, strip)
                if width > WIDTH and strip.mask is None:
                    self._prefetch_source(emitter, dims.flat_index((*row, column), (*self.outer, self.columns)))
                if isinstance(root, nn.UpdateOp):
                    index = tuple(index[at] + start * (axis == root.axis) for axis, at in enumerate(self.order))
                    index = _in_tiles(index, root.tile) if root.tile else index
                store(memory(output, root.spec.element), dims.flat_index(index, root.spec.shape), value, strip)

    @contextmanager
    def _update_start(self, emitter: ValueEmitter, row: Shape) -> Iterator[Dim]:
        """Where an update writes this row along its axis. The code inside is skipped if an offset leaves the state."""
        code, root = emitter.code, self.root
        if not isinstance(root, nn.UpdateOp) or root.offsets is None:
            yield root.start if isinstance(root, nn.UpdateOp) else 0
            return
        size, count = (spec.shape[root.axis] for spec in (root.untiled, root.operand_specs[1]))
        start = emitter.read(root.offsets, (row[self.order[0]],)) + code.dim(root.start)
        fits = (start >= 0) & (start <= code.dim(size - count))
        with code.when(~fits):
            emitter.report_index(root, (start < 0).select(start, start.maximum(code.dim(size))), code.dim(size))
        with code.when(fits):
            yield code.name(start)

    def _prefetch_source(self, emitter: ValueEmitter, element: Dim) -> None:
        """Prefetches the input of an encode, for which the hardware's own prefetcher starts too late."""
        ((source, pointer),) = emitter.pointers.items()
        for part in range(0, self.width, WIDTH):
            memory(pointer, spec_of(source).element).at(element + part + PREFETCH_ELEMENTS).prefetch(level=1)


def _in_tiles(index: Shape, tile: Shape) -> Shape:
    *outer, row, column = index
    return *outer, row // tile[0], column // tile[1], row % tile[0], column % tile[1]


def _axes_to_join(kernel: nn.GraphOp, shape: Shape) -> int:
    """How many last axes to walk as one, so that a short last axis still fills the vectors."""
    if not shape or dims.at_least(shape[-1], 4 * WIDTH):
        return min(len(shape), 1)
    operands: list[Shape] = []
    for op in kernel.ops:
        reshapes_buffer = isinstance(op, nn.ReshapeOp) and isinstance(op.operands[0].owner, nn.InputOp)
        is_buffer = reshapes_buffer or isinstance(op, nn.InputOp | nn.OutputOp)
        if isinstance(op, nn.ElementwiseOp):
            operands += [(1,) * (len(shape) - spec.rank) + spec.shape for spec in op.operand_specs]
        elif isinstance(op, nn.ConcatOp | nn.PadOp | nn.SliceOp):
            # Only the axes after its own can be joined.
            operands.append((-1,) * len(shape) + op.spec.shape[op.axis + 1 :])
        elif isinstance(op, nn.ReduceOp) or not (is_buffer or op.spec.size == 1):
            return 1
    counts = range(len(shape), 0, -1)
    return next((n for n in counts if all(other[-n:] in (shape[-n:], (1,) * n) for other in operands)), 1)
