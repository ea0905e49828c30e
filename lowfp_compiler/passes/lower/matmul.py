"""Kernels around a matmul: each task sums a block, then runs the fused ops over it while it is in cache."""

from lowfp_compiler.codegen.code import Memory, Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.passes.lower.loops import WIDTH, LoopNest, Scratch, share, strips, tasks_for
from lowfp_compiler.passes.lower.product import Block, BlockSum, Product
from lowfp_compiler.passes.lower.reader import Reader, memory, reshape_index, store

# Multiply-adds below which a task is not worth another thread.
LEAST_WORK = 2**18
# Reading a weight from memory takes about as long as multiplying it into this many rows.
ROWS_PER_READ = 4
LEAST_ROWS = 24


class MatmulLoops(LoopNest):
    """Tasks split the batch, M and N, and never K."""

    def __init__(self, op: lowfp.ScaledMatmulOp, root: nn.TensorOp, target: Target) -> None:
        self.root, self.scratch = root, Scratch()
        self.product = product = Product(op, target, self.scratch)
        self.matrices = dims.product(product.batch_shape)
        work = self.matrices * (product.rows + ROWS_PER_READ) * product.columns * op.depth
        wanted = dims.ceil_div(tasks_for(work, LEAST_WORK, per_thread=2), self.matrices)
        self.row_tiles = dims.ceil_div(product.rows, product.tile_rows)
        self.row_parts = dims.maximum(
            dims.ceil_div(self.row_tiles, product.block_rows // product.tile_rows),
            dims.minimum(product.rows // LEAST_ROWS, wanted // product.panels),
        )
        self.column_parts = dims.maximum(
            dims.ceil_div(product.panels, product.block_panels),
            dims.minimum(product.panels, dims.ceil_div(wanted, self.row_parts)),
        )
        self.tasks = self.matrices * self.row_parts * self.column_parts

    def emit(self, reader: Reader, task: Dim, scratch: Memory, output: Val) -> None:
        code, product, root = reader.code, self.product, self.root
        parts = (self.matrices, code.settle(self.row_parts), code.settle(self.column_parts))
        matrix, row_part, column_part = map(code.settle, dims.split_index(task, parts))
        first_tile, stop_tile = share(row_part, parts[1], self.row_tiles)
        first_row = code.settle(first_tile * product.tile_rows)
        rows = code.settle(dims.minimum(stop_tile * product.tile_rows, product.rows) - first_row)
        panels = map(code.settle, share(column_part, parts[2], product.panels))
        block = BlockSum(
            product, reader, scratch, Block(dims.split_index(matrix, product.batch_shape), first_row, rows, *panels)
        )
        block.emit()

        with code.loop(0, rows) as row:
            for column, strip in strips(code, block.first_column, block.stop_column):
                sums = block.result(row, column, strip)
                reader.suppliers[product.op.result] = lambda index, strip, sums=sums: sums  # type: ignore[misc]
                index = (*block.row_index(row), column + code.lane(WIDTH))
                value = reader.read(root.result, reshape_index(index, product.op.spec.shape, root.spec.shape), strip)
                store(memory(output, root.spec.element), dims.flat_index(index, product.op.spec.shape), value, strip)
