"""Kernels with one routed matmul. Rows are grouped by expert, and each group is summed as a matmul of its own.

on the calling thread:
    sort the rows by expert, and list the experts that have any
    until all of those are done:
        if the experts are on disk: the host brings some of them into memory
        for each task, which is one such expert and a run of panels:  # on any thread
            for each block of the expert's rows: sum it and finish it, as in any matmul
"""

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import I64, U8, U64
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.kernels.indices import broadcast_index
from lowfp_compiler.kernels.loops import Dispatch, LoopNest, Scratch, is_running, share, tasks_for
from lowfp_compiler.kernels.matmul.epilogue import Epilogue
from lowfp_compiler.kernels.matmul.loops import LEAST_WORK, ROWS_PER_READ, finish_block, sum_block
from lowfp_compiler.kernels.matmul.plan import MatmulPlan
from lowfp_compiler.kernels.matmul.sums import BlockSums, TaskBlock
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.runtime.abi import ExpertBatch, Frame
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim


class RoutedLoops(LoopNest):
    """The rows whose index names no expert, such as those of other ranks, form a last group whose sums are zeros."""

    def __init__(self, op: lowfp.ScaledMatmulOp, root: nn.TensorOp, target: Target) -> None:
        self.op, self.root, self.scratch = op, root, Scratch()
        self.plan = plan = MatmulPlan(op, target, self.scratch)
        self.experts = plan.right.spec.shape[0]
        self.summary = f"{plan}, by expert"
        self.fields = [field for field in backward_slice(op.operands[1]) if isinstance(field, lowfp.FieldOp)]
        # The calling thread fills these in its own scratch, and every task reads them there.
        self.order = self.scratch.reserve(I64, plan.rows)
        self.starts = self.scratch.reserve(I64, self.experts + 3)
        self.batch = self.scratch.reserve(I64, ExpertBatch.GROUPS + 2 * (self.experts + 1))

        groups = dims.minimum(plan.rows, self.experts)
        wanted = tasks_for((plan.rows + groups * ROWS_PER_READ) * plan.columns * op.depth, LEAST_WORK, per_thread=4)
        self.column_parts = dims.maximum(
            dims.ceil_div(plan.panels, plan.block_panels), dims.minimum(plan.panels, dims.ceil_div(wanted, groups))
        )

    def _tables(self, emitter: ValueEmitter) -> list[Pointer]:
        shared = Pointer(emitter.frame.of(POINTER).at(Frame.SCRATCH).load(), U8)
        return [area.within(shared) for area in (self.order, self.starts, self.batch)]

    def launch(self, emitter: ValueEmitter, step: Val, dispatch: Dispatch) -> None:
        code, frame, (order, starts, batch) = emitter.code, emitter.frame, self._tables(emitter)
        count, done, ready = (batch.at(word) for word in (ExpertBatch.COUNT, ExpertBatch.DONE, ExpertBatch.READY))
        # A kernel that was skipped has left its indices unwritten.
        with code.when(is_running(frame)):
            self._sort_rows(emitter, order, starts)
            self._list_groups(emitter, starts, batch)
            done.store(0)
            with code.repeat_while(lambda: (done.load() < count.load()) & is_running(frame)):
                ready.store(count.load())
                with code.when(frame.at(Frame.FETCH).load().ne(0) & bool(self.fields)):
                    code.call(frame.of(POINTER).at(Frame.FETCH).load(), step, batch)
                is_last = (done.load() + ready.load()).eq(count.load()).cast(I64)
                dispatch(code.name(ready.load()) * self.column_parts, is_last)
                done.store(done.load() + ready.load())

    def _sort_rows(self, emitter: ValueEmitter, order: Pointer, starts: Pointer) -> None:
        """A counting sort. Afterwards the rows of group g are those from `starts[g]` to `starts[g + 1]` in `order`."""
        code, plan, indices = emitter.code, self.plan, self.op.operands[2]

        def group_of(row: Dim) -> Val:
            at = broadcast_index(dims.split_index(row, plan.row_shape), self.op.operand_specs[2].shape)
            return emitter.read(indices, at).bitcast(U64).minimum(code.dim(self.experts).bitcast(U64)).bitcast(I64)

        def increment(counter: Pointer) -> Val:
            counter.store((before := counter.load()) + 1)
            return before

        with code.loop(0, self.experts + 3) as group:
            starts.at(group).store(0)
        with code.loop(0, plan.rows) as row:
            increment(starts.at(group_of(row) + 2))
        with code.loop(2, self.experts + 3) as group:
            starts.at(group).store(starts.at(group).load() + starts.at(group - 1).load())
        with code.loop(0, plan.rows) as row:
            order.at(increment(starts.at(group_of(row) + 1))).store(row)

    def _list_groups(self, emitter: ValueEmitter, starts: Pointer, batch: Pointer) -> None:
        code, count = emitter.code, Variable(emitter.code.dim(0))
        with code.loop(0, self.experts + 1) as group, code.when(starts.at(group).load() < starts.at(group + 1).load()):
            entry = batch.at(count.get() * 2 + ExpertBatch.GROUPS)
            entry.store(group)
            for field in self.fields[:1]:
                records = Pointer(emitter.pointers[field.operands[0]], U8)
                entry.of(POINTER).at(1).store(records.at(group * field.source.shape[1]).address)
            count.set(count.get() + 1)
        batch.at(ExpertBatch.COUNT).store(count.get())

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, plan, (order, starts, batch) = emitter.code, self.plan, self._tables(emitter)
        parts = code.materialize(self.column_parts)
        number = code.materialize(task // parts)
        panels = list(map(code.materialize, share(task - number * parts, parts, plan.panels)))
        entry = batch.at(ExpertBatch.GROUPS + 2 * (code.name(batch.at(ExpertBatch.DONE).load()) + number))
        expert = code.name(entry.load())
        for field in self.fields:
            # The loops index a whole stack, so each field gets the address that its first expert would then have.
            record = Pointer(entry.of(POINTER).at(1).load(), U8)
            emitter.pointers[field.result] = record.at(field.start - expert * (field.stop - field.start)).address

        first, stop = (code.name(starts.at(expert + end).load()) for end in (0, 1))
        rows, exists = code.materialize(stop - first), code.dim(expert) < self.experts
        blocks = code.materialize(plan.least_row_parts(rows))
        with code.loop(0, blocks) as part:
            first_row, count = map(code.materialize, plan.rows_of(part, blocks, rows))
            own = TaskBlock((expert,), first + first_row, count, *panels, order=order)
            block = BlockSums(plan, emitter, scratch, own)
            with code.when(exists):
                sum_block(block)
            finish_block(block, Epilogue(self.op, self.root), output, exists)
