"""Kernels that read their operands along another axis than they write, such as from channels-first to channels-last.

    for each block of rows and columns of the task:
        for each strip of its rows:
            for each column: compute the strip into scratch
            transpose the scratch in registers, and store its rows

A row is one index of the axes that the lanes run along. The columns are all the axes after those.
A few columns, such as an image's three channels, need no scratch: one shuffle interleaves them.
"""

import math
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Code, Pointer, Val, join
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.kernels.indices import gathered_reads
from lowfp_compiler.kernels.loops import WIDTH, Scratch, UnitLoops, strips
from lowfp_compiler.kernels.memory import memory, stored_as
from lowfp_compiler.kernels.prefetch import prefetch
from lowfp_compiler.kernels.squares import transpose_square
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

BLOCK_ROWS, BLOCK_COLUMNS = 256, 64
# Up to this many columns are interleaved, rather than transposed as a square.
FEW_COLUMNS = 4
# Fewer rows leave most lanes idle, and a smaller tensor is not worth the longer code.
LEAST_ROWS, LEAST_SIZE = 6, 512

Span = tuple[Dim, Dim]


def _unflattened(root: nn.TensorOp) -> SSAValue:
    return nn.producer(root.result, behind=lambda op: isinstance(op, nn.ReshapeOp) or nn.is_function(op, "copy")).result


def better_lane_axes(
    root: nn.TensorOp, ops: Sequence[nn.TensorOp], follow: Callable[[nn.TensorOp], bool] = lambda op: True
) -> range | None:
    """The adjacent axes along which lanes need the fewest gathers, if those are fewer than along the last.

    `ops` are the kernel's. The results of those that `follow` rejects count as stored.
    """
    value = _unflattened(root)
    shape, reductions = spec_of(value).shape, [op for op in ops if isinstance(op, nn.ReduceOp) and op.is_along_rows]
    is_small = dims.at_least(LEAST_SIZE - 1, root.work if reductions else root.spec.size)
    if is_small or reductions not in ([], [value.owner]) or root.has_trait(nn.KernelRoot) or len(shape) < 2:
        return None
    usual = gathered_reads(reductions[0].operands[0] if reductions else value, range(len(shape))[-1:], follow)
    if not usual:
        return None
    runs = [range(first, stop) for stop in reversed(range(1, len(shape))) for first in range(stop)]
    # Axes merge only if that costs no division, as it would for a padding between them.
    merges = _moves_only(value, follow)
    runs = [run for run in runs if len(run) == 1 or merges]
    long_runs = [run for run in runs if not dims.at_least(LEAST_ROWS - 1, dims.product(shape[run.start : run.stop]))]
    gathers = {run: gathered_reads(value, run, follow) for run in long_runs}
    return min((run for run in gathers if gathers[run] < usual), key=gathers.__getitem__, default=None)


def _moves_only(value: SSAValue, follow: Callable[[nn.TensorOp], bool]) -> bool:
    ops = filter(follow, backward_slice(value, follow))
    return not any(isinstance(op, nn.PadOp | nn.ConcatOp | nn.GatherOp | nn.IotaOp) for op in ops)


class TransposingLoops(UnitLoops):
    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, axes: range) -> None:
        self.value, self.scratch, self.element = _unflattened(root), Scratch(), root.spec.element
        shape = spec_of(self.value).shape
        self.outer, self.middle, self.inner = shape[: axes.start], shape[axes.start : axes.stop], shape[axes.stop :]
        self.rows, self.columns = dims.product(self.middle), dims.product(self.inner)
        stored = stored_as(self.element)
        self.by_column, self.by_row = (self.scratch.reserve(stored, BLOCK_COLUMNS * WIDTH) for _ in range(2))
        self.blocks = dims.ceil_div(self.rows, BLOCK_ROWS), dims.ceil_div(self.columns, BLOCK_COLUMNS)
        self.summary = f"transposes {self.rows} rows of {self.columns}"
        work = sum(op.source.size for op in kernel.all(nn.ReduceOp)) + root.spec.size * len(kernel.ops)
        self.divide(dims.product((*self.outer, *self.blocks)), work)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code = emitter.code
        with code.loop(*self.units_of(code, task)) as unit, emitter.unless_stopped():
            sizes = [code.materialize(size) for size in (dims.product(self.outer), *self.blocks)]
            matrix, row_block, column_block = map(code.materialize, dims.split_index(unit, sizes))
            rows = row_block * BLOCK_ROWS, code.materialize(dims.minimum((row_block + 1) * BLOCK_ROWS, self.rows))
            result = memory(output, self.element).at(matrix * self.rows * self.columns)
            if isinstance(self.columns, int) and self.columns <= FEW_COLUMNS:
                self._interleave(emitter, matrix, rows, self.columns, result)
            else:
                self._through_scratch(emitter, matrix, rows, column_block * BLOCK_COLUMNS, scratch, result)

    def _index(self, matrix: Dim, row: Dim, column: Dim) -> Shape:
        places = zip((matrix, row, column), (self.outer, self.middle, self.inner), strict=True)
        return tuple(at for place, shape in places for at in dims.split_index(place, shape))

    def _interleave(self, emitter: ValueEmitter, matrix: Dim, rows: Span, columns: int, result: Pointer) -> None:
        """The rows are whole, so they lie end to end."""
        code, size = emitter.code, WIDTH * math.gcd(columns, FEW_COLUMNS)
        for row, strip in strips(code, *rows, part_of=self.rows):
            indices = [self._index(matrix, row + code.lane(WIDTH), column) for column in range(columns)]
            values = [emitter.read(self.value, at, strip).cast(result.element).splat(WIDTH) for at in indices]
            joined = join([values[min(column, columns - 1)] for column in range(FEW_COLUMNS)])
            for start in range(0, columns * WIDTH, size):
                places = range(start, start + size)
                piece = joined.shuffle([at % columns * WIDTH + at // columns for at in places])
                mask = None if strip.mask is None else strip.mask.shuffle([at // columns for at in places])
                result.at(row * columns + start).store(piece, mask)

    def _through_scratch(
        self, emitter: ValueEmitter, matrix: Dim, span: Span, first: Dim, scratch: Pointer, result: Pointer
    ) -> None:
        code, by_column = emitter.code, self.by_column.within(scratch)
        columns = code.materialize(dims.minimum(self.columns - first, BLOCK_COLUMNS))
        with code.chunks(*span, WIDTH) as (row, stop):
            rows = WIDTH if dims.multiple(self.rows) % WIDTH == 0 else code.materialize(stop - row)
            lanes = row + code.lane(WIDTH)
            for _, strip in strips(code, 0, rows):
                with code.loop(0, columns) as column:
                    value = emitter.read(self.value, self._index(matrix, lanes, first + column), strip)
                    if self.blocks[1] != 1:
                        prefetch(emitter, self.value, self._index(matrix, lanes, first + column + BLOCK_COLUMNS))
                    by_column.at(column * WIDTH).store(value.cast(by_column.element).splat(WIDTH))
            self._transpose(code, scratch, result.at(row * self.columns + first), rows, columns)

    def _transpose(self, code: Code, scratch: Pointer, corner: Pointer, rows: Dim, columns: Dim) -> None:
        by_column, by_row = self.by_column.within(scratch), self.by_row.within(scratch)
        with code.loop(0, dims.ceil_div(columns, WIDTH)) as square:
            transpose_square(by_column.at(square * WIDTH * WIDTH), by_row.at(square * WIDTH), BLOCK_COLUMNS)
        with code.loop(0, rows) as row:
            for column, strip in strips(code, 0, columns, part_of=self.columns):
                corner.at(row * self.columns + column + BLOCK_COLUMNS).prefetch(level=2)
                values = by_row.at(row * BLOCK_COLUMNS + column).load(WIDTH)
                corner.at(row * self.columns + column).store(values, strip.mask)
