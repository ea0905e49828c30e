"""Attention: a matmul, row reductions and a second matmul in one kernel. The whole matrix of scores is never stored.

for each block of rows of the task:
    find the span of keys that any of them sees
    scores = the first matmul, into scratch
    overwrite the scores by their weights
    the second matmul of those weights, and its epilogue
"""

import math

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.kernels.attention_weights import AttentionWeights
from lowfp_compiler.kernels.indices import broadcast_index
from lowfp_compiler.kernels.loops import LoopNest, Scratch, share, strips, tasks_for
from lowfp_compiler.kernels.matmul.epilogue import Epilogue
from lowfp_compiler.kernels.matmul.loops import LEAST_WORK, ROWS_PER_READ, finish_block, sum_block
from lowfp_compiler.kernels.matmul.panels import PANEL_WIDTHS
from lowfp_compiler.kernels.matmul.plan import MatmulPlan
from lowfp_compiler.kernels.matmul.sums import BlockSums, TaskBlock
from lowfp_compiler.kernels.matmul.tiling import tiling_error
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape


class AttentionLoops(LoopNest):
    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, target: Target) -> None:
        first, second = matmuls = kernel.all(lowfp.ScaledMatmulOp)
        self.root, self.scratch = root, Scratch()
        self.scores, self.mix = (MatmulPlan(op, target, self.scratch, op is first) for op in matmuls)
        if self.scores.block_rows != self.mix.block_rows:
            problem = "shares its rows with the matmul before it, so both need as many in a cache-block"
            raise tiling_error(second, problem)
        matrices, rows = dims.product(self.scores.batch_shape), self.scores.rows
        self.weights = AttentionWeights(matmuls, self.scratch, dims.minimum(rows, self.scores.block_rows), target)
        keeps_zeros = not self.mix.left.is_shifted and second.accumulator.ignores_zeros
        self.mask = next((op for op in kernel.all(nn.MaskOp) if op.finite_values and keeps_zeros), None)
        self.summary = f"{self.scores}; then {self.mix}" + (", skips masked keys" if self.mask else "")

        work = matrices * (rows + ROWS_PER_READ) * self.scores.columns * (first.depth + self.mix.columns)
        wanted = tasks_for(work, LEAST_WORK, per_thread=2)
        self.row_parts = self.scores.row_parts(dims.ceil_div(wanted, matrices))
        self.units = matrices * self.row_parts
        self.tasks = dims.minimum(self.units, 1 + (wanted - 1) * self.units)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code = emitter.code
        row_parts = code.materialize(self.row_parts)
        with code.loop(*share(task, code.materialize(self.tasks), code.materialize(self.units))) as unit:
            matrix = code.materialize(unit // row_parts)
            own_rows = self.scores.rows_of(unit - matrix * row_parts, row_parts, self.scores.rows)
            first_row, rows = map(code.materialize, own_rows)
            batch = dims.split_index(matrix, self.scores.batch_shape)
            span = self._seen_keys(emitter, (*batch, first_row), rows)

            def block_sum(plan: MatmulPlan, panels: tuple[Dim, Dim], depth: tuple[Dim, Dim] | None) -> BlockSums:
                block = BlockSums(plan, emitter, scratch, TaskBlock(batch, first_row, rows, *panels, depth=depth))
                sum_block(block)
                return block

            held, width = self.weights.held_scores(scratch, first_row, span), self.scores.finish_width
            with code.chunks(
                span[0] // self.scores.width, dims.ceil_div(span[1], self.scores.width), self.scores.block_panels
            ) as panels:
                block = block_sum(self.scores, panels, None)
                with code.loop(0, rows) as row:
                    for column, strip in strips(code, block.first_column, block.stop_column, width):
                        held.at(first_row + row, column).store(block.result(row, column, strip))
            self.weights.emit(emitter, scratch, (*batch, first_row), rows, span)
            with code.chunks(0, self.mix.panels, self.mix.block_panels) as panels:
                finish_block(block_sum(self.mix, panels, span), Epilogue(self.mix.op, self.root), output)

    def _seen_keys(self, emitter: ValueEmitter, first: Shape, rows: Dim) -> tuple[Dim, Dim]:
        """A span of keys outside which these rows see none. It cuts no panel, block or sum, and is never empty."""
        code, keys = emitter.code, self.scores.columns
        if self.mask is None:
            return 0, keys
        earliest, latest = Variable(code.constant(I64.largest, I64)), Variable(code.constant(0, I64))
        with code.loop(first[-1], first[-1] + rows) as row:
            index = broadcast_index((*first[:-1], row, 0), self.mask.operand_specs[2].shape)
            position = emitter.read(self.mask.positions, index).clamp(0, code.dim(dims.maximum(keys - 1, 0)))
            earliest.set(earliest.get().minimum(position))
            latest.set(latest.get().maximum(position))
        step = math.lcm(PANEL_WIDTHS[-1], self.weights.block)
        stop = code.materialize(dims.minimum((code.name(latest.get()) // step + 1) * step, keys))
        if self.mask.window is None:
            return 0, stop
        step = math.lcm(step, *self.mix.op.periods)
        return code.materialize(dims.maximum(code.name(earliest.get()) + 1 - self.mask.window, 0) // step) * step, stop
