"""Kernels around a matmul: each task sums a block, then runs the fused ops over it while it is in cache."""

from lowfp_compiler.codegen.code import Memory, Val, Variable
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.collectives import ToWireOp
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import BOOL
from lowfp_compiler.passes.lower.block import Block, BlockSum
from lowfp_compiler.passes.lower.loops import WIDTH, LoopNest, Scratch, Strip, share, strips, tasks_for
from lowfp_compiler.passes.lower.many_rows import ManyRows
from lowfp_compiler.passes.lower.one_row import OneRow
from lowfp_compiler.passes.lower.reader import Reader, memory, reshape_index, store
from lowfp_compiler.passes.lower.tiling import Product
from lowfp_compiler.passes.lower.wire import write_blocks
from lowfp_compiler.passes.rewriting import cone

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
        self.plan = str(product)
        self.matrices = dims.product(product.batch_shape)
        work = self.matrices * (product.rows + ROWS_PER_READ) * product.columns * op.depth
        wanted = dims.ceil_div(tasks_for(work, LEAST_WORK, per_thread=2), self.matrices)
        self.row_parts = dims.maximum(
            product.least_row_parts, dims.minimum(product.rows // LEAST_ROWS, wanted // product.panels)
        )
        # A block that is quantized for the wire belongs to one task.
        self.together = max(1, root.wire.block // product.width) if isinstance(root, ToWireOp) else 1
        self.groups = dims.ceil_div(product.panels, self.together)
        self.column_parts = dims.maximum(
            dims.ceil_div(product.panels, product.block_panels),
            dims.minimum(self.groups, dims.ceil_div(wanted, self.row_parts)),
        )
        self.tasks = self.matrices * self.row_parts * self.column_parts

    def emit(self, reader: Reader, task: Dim, scratch: Memory, output: Val) -> None:
        code, product = reader.code, self.product
        parts = (self.matrices, code.settle(self.row_parts), code.settle(self.column_parts))
        matrix, row_part, column_part = map(code.settle, dims.split_index(task, parts))
        panels = list(share(column_part, parts[2], self.groups))
        if self.together > 1:
            panels = [dims.minimum(group * self.together, product.panels) for group in panels]
        ranges = map(code.settle, (*product.rows_of(row_part, parts[1]), *panels))
        block = BlockSum(product, reader, scratch, Block(dims.split_index(matrix, product.batch_shape), *ranges))
        operands = {source.result for operand in product.op.operands for source in cone(operand)}
        beside = {
            x: at for x, at in reader.pointers.items() if x not in operands and spec_of(x).size == self.root.spec.size
        }
        beside |= {} if isinstance(self.root, ToWireOp) else {self.root.result: output}
        block.beside = [memory(at, spec_of(x).element) for x, at in beside.items()]
        sum_block(block)
        finish_block(block, self.root, output)


def sum_block(sums: BlockSum) -> None:
    code, rows = sums.code, sums.product.rows
    if sums.right_runs_along_k or (isinstance(rows, int) and rows > 1):
        ManyRows(sums).emit()
        return
    one_row, is_done = OneRow(sums), Variable(code.constant(0, BOOL))
    with code.when(code.dim(sums.block.rows).eq(1)):
        fits = one_row.stage()
        with code.when(code.constant(1, BOOL) if fits is None else fits):
            one_row.emit()
            is_done.set(code.constant(1, BOOL))
    if rows != 1 or fits is not None:
        with code.when(~is_done.get()):
            ManyRows(sums).emit()


def finish_block(block: BlockSum, root: nn.TensorOp, output: Val) -> None:
    """Computes the kernel's root from a block of sums, which it has an element for each of."""
    code, reader, shape = block.code, block.reader, block.op.spec.shape
    value, span = (
        root.operands[0] if isinstance(root, ToWireOp) else root.result,
        (block.first_column, block.stop_column),
    )
    with code.loop(0, block.block.rows) as row:

        def index(column: Dim) -> dims.Shape:
            return (*block.row_index(row), column + code.lane(WIDTH))

        def read(column: Dim, strip: Strip) -> Val:
            reader.supply(block.op.result, block.result(row, column, strip))
            return reader.read(value, reshape_index(index(column), shape, spec_of(value).shape), strip)

        if isinstance(root, ToWireOp):
            write_blocks(code, root, output, dims.flat_index(block.row_index(row), shape[:-1]), span, read)
            return
        for column, strip in strips(code, *span):
            store(memory(output, root.spec.element), dims.flat_index(index(column), shape), read(column, strip), strip)
