"""Kernels that read their operands along another axis than they write, such as from channels-first to channels-last.

    for each block of rows and columns of the task:
        for each strip of its rows:
            for each column: compute the strip into scratch
            transpose the scratch in registers, and store its rows

A row is one index of the axis that the lanes run along. The columns are all the axes after that one.
"""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Code, Pointer, Val, join, transposed
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.kernels.indices import gathered_reads
from lowfp_compiler.kernels.loops import WIDTH, Scratch, UnitLoops, first_lanes, strips
from lowfp_compiler.kernels.prefetch import prefetch
from lowfp_compiler.kernels.values import ValueEmitter, memory, stored_as
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

BLOCK_ROWS, BLOCK_COLUMNS = 256, 64
# Up to this many columns are interleaved, rather than transposed as a square.
FEW_COLUMNS = 4
# Fewer rows leave most lanes idle, and a smaller tensor is not worth the longer code.
LEAST_ROWS, LEAST_SIZE = 6, 512


def _unflattened(root: nn.TensorOp) -> SSAValue:
    return nn.producer(root.result, behind=lambda op: isinstance(op, nn.ReshapeOp) or nn.is_function(op, "copy")).result


def better_lane_axis(
    root: nn.TensorOp, ops: Sequence[nn.TensorOp], follow: Callable[[nn.TensorOp], bool] = lambda op: True
) -> int | None:
    """The axis along which lanes need the fewest gathers, if those are fewer than along the last.

    `ops` are the kernel's. The results of those that `follow` rejects count as stored.
    """
    value = _unflattened(root)
    shape, reductions = spec_of(value).shape, [op for op in ops if isinstance(op, nn.ReduceOp) and op.is_along_rows]
    is_small = dims.at_least(LEAST_SIZE - 1, root.work if reductions else root.spec.size)
    if is_small or reductions not in ([], [value.owner]) or root.has_trait(nn.KernelRoot) or len(shape) < 2:
        return None
    if not (usual := gathered_reads(reductions[0].operands[0] if reductions else value, len(shape) - 1, follow)):
        return None
    long_axes = [axis for axis, size in enumerate(shape[:-1]) if not dims.at_least(LEAST_ROWS - 1, size)]
    gathers = {axis: gathered_reads(value, axis, follow) for axis in reversed(long_axes)}
    return min((axis for axis in gathers if gathers[axis] < usual), key=gathers.__getitem__, default=None)


class TransposingLoops(UnitLoops):
    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, axis: int) -> None:
        self.value, self.scratch, self.element = _unflattened(root), Scratch(), root.spec.element
        shape = spec_of(self.value).shape
        self.outer, self.rows, self.inner = shape[:axis], shape[axis], shape[axis + 1 :]
        self.columns = dims.product(self.inner)
        stored = stored_as(self.element)
        self.by_column, self.by_row = (self.scratch.reserve(stored, BLOCK_COLUMNS * WIDTH) for _ in range(2))
        self.blocks = dims.ceil_div(self.rows, BLOCK_ROWS), dims.ceil_div(self.columns, BLOCK_COLUMNS)
        self.summary = f"transposes {self.rows} rows of {self.columns}"
        work = sum(op.source.size for op in kernel.all(nn.ReduceOp)) + root.spec.size * len(kernel.ops)
        self.divide(dims.product((*self.outer, *self.blocks)), work)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, by_column = emitter.code, self.by_column.within(scratch)
        with code.loop(*self.units_of(code, task)) as unit, emitter.unless_stopped():
            sizes = [code.materialize(size) for size in (dims.product(self.outer), *self.blocks)]
            matrix, row_block, column_block = map(code.materialize, dims.split_index(unit, sizes))
            outer, first = dims.split_index(matrix, self.outer), column_block * BLOCK_COLUMNS
            columns = code.materialize(dims.minimum(self.columns - first, BLOCK_COLUMNS))
            end = code.materialize(dims.minimum((row_block + 1) * BLOCK_ROWS, self.rows))
            with code.chunks(row_block * BLOCK_ROWS, end, WIDTH) as (row, stop):
                rows = WIDTH if dims.multiple(self.rows) % WIDTH == 0 else code.materialize(stop - row)
                for _, strip in strips(code, 0, rows):
                    with code.loop(0, columns) as column:
                        index = (*outer, row + code.lane(WIDTH), *dims.split_index(first + column, self.inner))
                        value = emitter.read(self.value, index, strip)
                        ahead = dims.split_index(first + column + BLOCK_COLUMNS, self.inner)
                        prefetch(emitter, self.value, (*outer, row, *ahead))
                        by_column.at(column * WIDTH).store(value.cast(by_column.element).splat(WIDTH))
                corner = memory(output, self.element).at((matrix * self.rows + row) * self.columns + first)
                if isinstance(self.columns, int) and self.columns <= FEW_COLUMNS:
                    _interleave(code, by_column, corner, rows, self.columns)
                else:
                    self._transpose(code, scratch, corner, rows, columns)

    def _transpose(self, code: Code, scratch: Pointer, corner: Pointer, rows: Dim, columns: Dim) -> None:
        by_column, by_row = self.by_column.within(scratch), self.by_row.within(scratch)
        with code.loop(0, dims.ceil_div(columns, WIDTH)) as square:
            source, destination = by_column.at(square * WIDTH * WIDTH), by_row.at(square * WIDTH)
            for number, values in enumerate(transposed([source.at(n * WIDTH).load(WIDTH) for n in range(WIDTH)])):
                destination.at(number * BLOCK_COLUMNS).store(values)
        with code.loop(0, rows) as row:
            for column, strip in strips(code, 0, columns):
                corner.at(row * self.columns + column + BLOCK_COLUMNS).prefetch(level=2)
                values = by_row.at(row * BLOCK_COLUMNS + column).load(WIDTH)
                corner.at(row * self.columns + column).store(values, strip.mask)


def _interleave(code: Code, by_column: Pointer, corner: Pointer, rows: Dim, columns: int) -> None:
    """The rows are whole, so they lie end to end."""
    values = join([by_column.at(min(column, columns - 1) * WIDTH).load(WIDTH) for column in range(FEW_COLUMNS)])
    for start in range(0, columns * WIDTH, WIDTH):
        piece = values.shuffle([at % columns * WIDTH + at // columns for at in range(start, start + WIDTH)])
        with code.when(code.dim(rows).eq(WIDTH)):
            corner.at(start).store(piece)
        with code.otherwise():
            corner.at(start).store(piece, first_lanes(code, rows * columns - start, WIDTH).mask)
