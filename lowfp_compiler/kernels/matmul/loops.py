"""Kernels with one matmul.

for each task, which is a block of rows and panels:
    sum the block into scratch: FewRows or ManyRows
    for each row and strip of the block: store the root, computed from the sums while they are in cache
"""

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.collectives import ToWireOp
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import BOOL
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.loops import (
    THREADS,
    WIDTH,
    LoopNest,
    Scratch,
    Strip,
    first_lanes,
    mirrored,
    share,
    strips,
    tasks_for,
)
from lowfp_compiler.kernels.matmul.epilogue import Epilogue
from lowfp_compiler.kernels.matmul.few_rows import FewRows
from lowfp_compiler.kernels.matmul.many_rows import ManyRows
from lowfp_compiler.kernels.matmul.plan import MatmulPlan
from lowfp_compiler.kernels.matmul.sums import BlockSums, TaskBlock
from lowfp_compiler.kernels.matmul.tiling import tiling_error
from lowfp_compiler.kernels.memory import memory
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.kernels.wire import write_blocks
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# Multiply-adds below which a task is not worth another thread.
LEAST_WORK = 2**18
# Reading a weight from memory takes about as long as multiplying it into this many rows.
ROWS_PER_READ = 4


class MatmulLoops(LoopNest):
    """Tasks split the batch, M and N, and never K."""

    def __init__(self, op: lowfp.ScaledMatmulOp, root: nn.TensorOp, target: Target) -> None:
        self.root, self.epilogue, self.scratch = root, Epilogue(op, root), Scratch()
        self.plan = plan = MatmulPlan(op, target, self.scratch)
        self.summary = str(plan)
        self.matrices = dims.product(plan.batch_shape)
        work = self.matrices * (plan.rows + ROWS_PER_READ) * plan.columns * op.depth
        wanted = dims.ceil_div(tasks_for(work, LEAST_WORK, per_thread=2), self.matrices)
        self.row_parts = plan.row_parts(dims.maximum(wanted // plan.panels, self._cheap_row_parts(wanted)))
        # The columns that share a scale on the wire must belong to one task, so tasks take this many panels together.
        self.together = max(1, root.wire.block // plan.width) if isinstance(root, ToWireOp) else 1
        if plan.block_panels % self.together:
            raise tiling_error(op, f"needs a cache-block of a multiple of {self.together * plan.width} columns")
        self.groups = dims.ceil_div(plan.panels, self.together)
        least_column_parts = dims.ceil_div(plan.panels, plan.block_panels)
        # Nine equal tasks would leave one of two threads idle for a fifth of the time.
        even = dims.ceil_div(self.row_parts * least_column_parts, THREADS) * THREADS
        wanted_parts = dims.ceil_div(dims.maximum(wanted, dims.minimum(wanted - 1, 1) * even), self.row_parts)
        self.column_parts = dims.maximum(least_column_parts, dims.minimum(self.groups, wanted_parts))
        self.tasks = self.matrices * self.row_parts * self.column_parts

    def _cheap_row_parts(self, wanted: Dim) -> Dim:
        """Each part of the rows reads all the weights again, and each part of the columns reads all the rows.

        So while the rows outweigh the weights, as in most convolutions, each thread gets equally many parts of them.
        """
        plan, depth = self.plan, self.plan.op.depth
        if not (isinstance(depth, int) and isinstance(plan.columns, int) and depth * plan.columns):
            return 0
        cheap = 2 * plan.rows * (depth + plan.columns) // (depth * plan.columns)
        even = dims.ceil_div(dims.maximum(wanted, plan.least_row_parts(plan.rows)), THREADS) * THREADS
        return dims.minimum(cheap, dims.minimum(wanted - 1, 1) * even)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, plan = emitter.code, self.plan
        parts = (self.matrices, code.materialize(self.row_parts), code.materialize(self.column_parts))
        matrix, row_part, column_part = map(code.materialize, dims.split_index(task, parts))
        if plan.left.runs:
            # The groups of a convolution share the cache lines of its input and output, so they take turns.
            row_part, matrix = map(code.materialize, dims.split_index(task // parts[2], (parts[1], parts[0])))
        if emitter.runs_backward != 0:
            # Each thread keeps the columns that it had.
            threads = code.materialize(dims.minimum(THREADS, parts[2]))
            own = share(code.materialize(((column_part + 1) * threads - 1) // parts[2]), threads, parts[2])
            column_part = code.materialize(mirrored(column_part, *own, emitter.runs_backward))
        panels = list(share(column_part, parts[2], self.groups))
        if self.together > 1:
            panels = [dims.minimum(group * self.together, plan.panels) for group in panels]
        ranges = map(code.materialize, (*plan.rows_of(row_part, parts[1], plan.rows), *panels))
        block = BlockSums(plan, emitter, scratch, TaskBlock(dims.split_index(matrix, plan.batch_shape), *ranges))
        operands = {source.result for operand in plan.op.operands for source in backward_slice(operand)}
        size = self.root.spec.size
        beside = {x: at for x, at in emitter.pointers.items() if x not in operands and spec_of(x).size == size}
        beside |= {} if isinstance(self.root, ToWireOp) else {self.root.result: output}
        if self.epilogue.order == tuple(range(plan.op.spec.rank)):
            block.epilogue_buffers = [memory(at, spec_of(x).element) for x, at in beside.items()]
        sum_block(block)
        finish_block(block, self.epilogue, output)


def sum_block(sums: BlockSums) -> None:
    code, plan, rows = sums.code, sums.plan, sums.code.dim(sums.block.rows)
    heights, is_done = () if sums.right_runs_along_k else plan.few_rows.heights, Variable(code.constant(0, BOOL))
    may_remain = not heights or plan.op.routed or not dims.at_least(plan.few_rows.most, plan.rows)
    for height in heights:
        served = plan.few_rows.served_by(height)
        with code.when((rows >= served.start) & (rows < served.stop)):
            few_rows = FewRows(sums, height)
            is_done.set(few_rows.emit())
            may_remain |= few_rows.may_fail
    if may_remain:
        with code.when(~is_done.get()):
            ManyRows(sums).emit()


def finish_block(block: BlockSums, epilogue: Epilogue, output: Val, is_summed: Val | None = None) -> None:
    """The epilogue: computes the kernel's root from a block of sums. The root has one element for each sum.

    Where `is_summed` is false, the matmul's results are zeros.
    """
    code, emitter, span = block.code, block.emitter, (block.first_column, block.stop_column)

    def result(row: Dim, column: Dim, strip: Strip) -> Val:
        if is_summed is None:
            return block.result(row, column, strip)
        found = Variable(code.constant(0, carrier(block.op.spec.element), strip.width))
        with code.when(is_summed):
            found.set(block.result(row, column, strip))
        return found.get()

    done = _finish_short_rows(block, epilogue, output) if block.plan.joined_rows and epilogue.is_elementwise else 0
    with code.loop(done, block.block.rows) as row:
        at_row = block.row_index(row)

        def read(column: Dim, strip: Strip) -> Val:
            return epilogue.read(emitter, (*at_row, column + code.lane(WIDTH)), result(row, column, strip), strip)

        if isinstance(epilogue.root, ToWireOp):
            write_blocks(code, epilogue.root, output, dims.flat_index(at_row, block.op.spec.shape[:-1]), span, read)
            return
        width = block.plan.finish_width
        for column, strip in strips(code, *span, width, part_of=block.plan.columns):
            epilogue.store(emitter, output, (*at_row, column + code.lane(width)), result(row, column, strip), strip)


def _finish_short_rows(block: BlockSums, epilogue: Epilogue, output: Val) -> Dim:
    """Lays rows end to end, such as the pixels of an image, so that they fill vectors. Returns how many it finished."""
    code, together, results = block.code, block.plan.joined_rows, block.memory["results"]
    columns, groups = dims.evaluate(block.plan.columns, {}), code.materialize(block.block.rows // together)
    with code.loop(0, groups * together) as row:
        results.at(row * columns).store(block.result(row, 0, first_lanes(code, columns, WIDTH)))
    with code.loop(0, groups) as group:
        for start in range(0, together * columns, WIDTH):
            row, column = dims.split_index(start + code.lane(WIDTH), (together, columns))
            index = *block.row_index(group * together + row), column
            result = results.at(group * together * columns + start).load(WIDTH)
            epilogue.store(block.emitter, output, index, result, Strip(WIDTH))
    return groups * together
