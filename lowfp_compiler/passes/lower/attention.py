"""Matmul, row reductions and matmul in one kernel. A task holds a few rows of scores, never the whole matrix."""

from lowfp_compiler.codegen.code import Memory, Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.passes.lower.block import Block, BlockSum
from lowfp_compiler.passes.lower.loops import WIDTH, LoopNest, Scratch, Strip, share, strips, tasks_for
from lowfp_compiler.passes.lower.matmul import LEAST_ROWS, LEAST_WORK, ROWS_PER_READ, finish_block, sum_block
from lowfp_compiler.passes.lower.reader import Reader, load
from lowfp_compiler.passes.lower.rows import RowPasses
from lowfp_compiler.passes.lower.tiling import Product

# Enough rows to pay for staging the keys and values again.
BLOCK_ROWS = 132
ROWS_TOGETHER = 3


class AttentionLoops(LoopNest):
    """Each step is the code that it would be in a kernel of its own, so the bits are the same."""

    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, target: Target) -> None:
        first, second = kernel.all(lowfp.ScaledMatmulOp)
        self.root, self.scratch = root, Scratch()
        self.scores, self.mix = (Product(op, target, self.scratch, BLOCK_ROWS) for op in (first, second))
        self.rows_together = ROWS_TOGETHER if target.has_avx512 else 2
        self.passes = RowPasses(kernel.ops, self.scratch, self.rows_together)
        self.stride = dims.round_up(self.scores.columns, WIDTH) + WIDTH
        self.held = self.scratch.reserve(F32, dims.minimum(self.scores.rows, BLOCK_ROWS) * self.stride)
        self.plan = f"{self.scores}; then {self.mix}"

        matrices, rows = dims.product(self.scores.batch_shape), self.scores.rows
        work = matrices * (rows + ROWS_PER_READ) * self.scores.columns * (first.depth + self.mix.columns)
        wanted = tasks_for(work, LEAST_WORK, per_thread=2)
        self.row_parts = dims.maximum(
            self.scores.least_row_parts, dims.minimum(rows // LEAST_ROWS, dims.ceil_div(wanted, matrices))
        )
        self.units = matrices * self.row_parts
        self.tasks = dims.minimum(self.units, 1 + (wanted - 1) * self.units)

    def emit(self, reader: Reader, task: Dim, scratch: Memory, output: Val) -> None:
        code = reader.code
        row_parts, held = code.settle(self.row_parts), self.held.within(scratch)
        with code.loop(*share(task, code.settle(self.tasks), code.settle(self.units))) as unit:
            matrix = code.settle(unit // row_parts)
            first_row, rows = map(code.settle, self.scores.rows_of(unit - matrix * row_parts, row_parts))
            batch = dims.split_index(matrix, self.scores.batch_shape)

            def block_sum(product: Product, panels: tuple[Dim, Dim]) -> BlockSum:
                block = BlockSum(product, reader, scratch, Block(batch, first_row, rows, *panels))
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
            reader.suppliers[self.scores.op.result] = from_held
            with code.chunks(0, rows, self.rows_together) as (first, stop):
                # A last group that is short repeats a row, so each row is read before any is written.
                group = [code.settle(dims.minimum(first + n, stop - 1)) for n in range(self.rows_together)]
                self.passes.emit(reader, [(*batch, first_row + row) for row in group], scratch)
                for column, strip in strips(code, 0, self.scores.columns):
                    lanes = column + code.lane(WIDTH)
                    values = {row: reader.read(weights, (*batch, first_row + row, lanes), strip) for row in group}
                    for row, value in values.items():
                        held.at(row * self.stride + column).store(value.splat(WIDTH))

            reader.suppliers = {weights: from_held}
            with code.chunks(0, self.mix.panels, self.mix.block_panels) as panels:
                finish_block(block_sum(self.mix, panels), self.root, output)
