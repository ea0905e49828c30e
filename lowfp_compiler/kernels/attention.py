"""Attention: a matmul, row reductions and a second matmul in one kernel. The whole matrix of scores is never stored.

for each block of rows of the task:
    scores = the first matmul, into scratch
    for each few rows: reduce them, and overwrite their scores by their weights
    the second matmul of those weights, and its epilogue
"""

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.kernels.loops import WIDTH, LoopNest, Scratch, Strip, share, strips, tasks_for
from lowfp_compiler.kernels.matmul.epilogue import Epilogue
from lowfp_compiler.kernels.matmul.loops import LEAST_WORK, ROWS_PER_READ, finish_block, sum_block
from lowfp_compiler.kernels.matmul.plan import MatmulPlan
from lowfp_compiler.kernels.matmul.sums import BlockSums, TaskBlock
from lowfp_compiler.kernels.matmul.tiling import tiling_error
from lowfp_compiler.kernels.memory import load
from lowfp_compiler.kernels.rows import RowPasses
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

ROWS_TOGETHER = 3


class AttentionLoops(LoopNest):
    """Each step is the code that it would be in a kernel of its own, so the bits are the same."""

    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, target: Target) -> None:
        first, second = kernel.all(lowfp.ScaledMatmulOp)
        self.root, self.scratch = root, Scratch()
        self.scores, self.mix = (MatmulPlan(op, target, self.scratch, op is first) for op in (first, second))
        if self.scores.block_rows != self.mix.block_rows:
            problem = "shares its rows with the matmul before it, so both need as many in a cache-block"
            raise tiling_error(second, problem)
        self.rows_together = ROWS_TOGETHER if target.has_avx512 else 2
        self.passes = RowPasses(kernel.ops, self.scratch, self.rows_together)
        self.stride = dims.round_up(self.scores.columns, WIDTH) + WIDTH
        self.held = self.scratch.reserve(F32, dims.minimum(self.scores.rows, self.scores.block_rows) * self.stride)
        self.summary = f"{self.scores}; then {self.mix}"

        matrices, rows = dims.product(self.scores.batch_shape), self.scores.rows
        work = matrices * (rows + ROWS_PER_READ) * self.scores.columns * (first.depth + self.mix.columns)
        wanted = tasks_for(work, LEAST_WORK, per_thread=2)
        self.row_parts = self.scores.row_parts(dims.ceil_div(wanted, matrices))
        self.units = matrices * self.row_parts
        self.tasks = dims.minimum(self.units, 1 + (wanted - 1) * self.units)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code = emitter.code
        row_parts, held = code.materialize(self.row_parts), self.held.within(scratch)
        with code.loop(*share(task, code.materialize(self.tasks), code.materialize(self.units))) as unit:
            matrix = code.materialize(unit // row_parts)
            own_rows = self.scores.rows_of(unit - matrix * row_parts, row_parts, self.scores.rows)
            first_row, rows = map(code.materialize, own_rows)
            batch = dims.split_index(matrix, self.scores.batch_shape)

            def block_sum(plan: MatmulPlan, panels: tuple[Dim, Dim]) -> BlockSums:
                block = BlockSums(plan, emitter, scratch, TaskBlock(batch, first_row, rows, *panels))
                sum_block(block)
                return block

            def from_held(index: dims.Shape, strip: Strip) -> Val:
                return load(held, (index[-2] - first_row) * self.stride + index[-1], strip)

            with code.chunks(0, self.scores.panels, self.scores.block_panels) as panels:
                block = block_sum(self.scores, panels)
                with code.loop(0, rows) as row:
                    for column, strip in strips(code, block.first_column, block.stop_column):
                        held.at(row * self.stride + column).store(block.result(row, column, strip))

            # Each row of scores is overwritten by its weights.
            weights = self.mix.op.operands[0]
            emitter.suppliers[self.scores.op.result] = from_held
            with code.chunks(0, rows, self.rows_together) as (first, stop):
                # A last group that is short repeats a row, so each row is read before any is written.
                group = [code.materialize(dims.minimum(first + n, stop - 1)) for n in range(self.rows_together)]
                self.passes.emit(emitter, [(*batch, first_row + row) for row in group], scratch)
                for column, strip in strips(code, 0, self.scores.columns):
                    lanes = column + code.lane(WIDTH)
                    values = {row: emitter.read(weights, (*batch, first_row + row, lanes), strip) for row in group}
                    for row, value in values.items():
                        held.at(row * self.stride + column).store(value.splat(WIDTH))

            emitter.suppliers = {weights: from_held}
            with code.chunks(0, self.mix.panels, self.mix.block_panels) as panels:
                finish_block(block_sum(self.mix, panels), Epilogue(self.mix.op, self.root), output)
