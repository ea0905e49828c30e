"""One task's block of a matmul.

Lanes run along N, so each output is one chain of additions in ascending k, whatever the tiling.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lowfp_compiler.codegen.code import Memory, Val
from lowfp_compiler.dialects import dims
from lowfp_compiler.dialects.dims import Dim, Shape
from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.passes.lower.factors import times
from lowfp_compiler.passes.lower.loops import WIDTH, Strip, first_lanes, strips
from lowfp_compiler.passes.lower.reader import Reader, broadcast_index, reshape_index
from lowfp_compiler.passes.lower.tiles import promote
from lowfp_compiler.passes.lower.tiling import Product


@dataclass(frozen=True)
class Block:
    """The rows and panels of one matrix of a batch that one task sums."""

    batch: Shape
    first_row: Dim
    rows: Dim
    first_panel: Dim
    stop_panel: Dim


class BlockSum:
    """The sums of one block in scratch: what both ways to make them share, and their results."""

    def __init__(self, product: Product, reader: Reader, scratch: Memory, block: Block) -> None:
        self.product, self.op, self.reader, self.code, self.block = product, product.op, reader, reader.code, block
        self.memory = {name: area.within(scratch) for name, area in product.areas.items()}
        # The buffers that have an element for each sum.
        self.beside: list[Memory] = []
        self.first_column = block.first_panel * product.width
        self.stop_column = dims.minimum(block.stop_panel * product.width, product.columns)

    def row_index(self, row: Dim) -> Shape:
        return (*self.block.batch, *dims.split_index(self.block.first_row + row, self.product.row_shape))

    def sums(self, name: str, row: Dim, column: Dim) -> Memory:
        return self.memory[name].at(row * self.product.stride + column - self.first_column)

    def column_index(self, k: Dim, panel: Dim) -> Shape:
        return (*self.block.batch, k, panel * self.product.width + self.code.lane(self.product.width))

    def panel_strips(self, panel: Dim) -> Iterator[Strip]:
        """The body is built once for a whole panel, and again for a ragged one that is not padded."""
        product, code, width = self.product, self.code, self.product.width
        left_over = product.columns - panel * width
        if dims.multiple(product.columns) % width == 0:
            yield Strip(width)
        elif product.right.panels is not None or product.panels == 1:
            yield first_lanes(code, left_over, width)
        else:
            with code.when(code.dim(left_over) >= width):
                yield Strip(width)
            with code.otherwise():
                yield first_lanes(code, left_over, width)

    def result(self, row: Dim, column: Dim, strip: Strip) -> Val:
        product, reader = self.product, self.reader
        total = self.sums("totals" if product.is_promoted else "partials", row, column).load(strip.width)
        if self.op.spec.element is not F32:
            return total
        right_index = (*self.block.batch, 0, column + self.code.lane(strip.width))
        scale = times(
            product.left.last_scale(reader, (*self.row_index(row), 0), strip),
            product.right.last_scale(reader, right_index, strip),
        )
        if not product.is_promoted:
            total = self._in_units(total.cast(F64))
        total = (total if scale is None else total * scale.cast(total.element)).cast(F32)
        for side in (product.left, product.right):
            if (divisor := side.global_scale(reader, "divide")) is not None:
                total = total / divisor
        return total

    def _in_units(self, total: Val) -> Val:
        unit = self.product.left.unit * self.product.right.unit
        return total if unit == 1 else total * unit

    def first_partial(self, row: Dim, panel: Dim, span_start: Dim, strip: Strip) -> Val:
        zero = self.code.constant(0, self.product.summing.lane, strip.width)
        if len(self.op.operands) == 2:
            return zero
        start = self.reader.read(self.op.operands[2], (*self.row_index(row), self.column_index(0, panel)[-1]), strip)
        return self.code.dim(span_start).eq(0).select(start, zero)

    def promoted(self, partial: Val, total: Val, row: Dim, panel: Dim, k: Dim, strip: Strip) -> Val:
        by_row = self.product.left.block_scale(self.reader, (*self.row_index(row), k))
        by_column = self.product.right.block_scale(self.reader, self.column_index(k, panel), strip)
        return promote(self._in_units(partial.cast(F32)), total, by_row, by_column)

    @contextmanager
    def spans(self) -> Iterator[tuple[Dim, Dim]]:
        depth = self.op.depth
        with (
            self.code.when(self.code.dim(depth).ne(0) | (not self.product.is_promoted)),
            self.code.periods(0, depth, self.op.periods) as span,
        ):
            yield span

    def stage_left(self, row: Dim, start: Dim, stop: Dim, into: Memory) -> None:
        """May write up to a vector past `stop`."""
        code, left, lane = self.code, self.product.left, self.code.lane(WIDTH)
        if (runs := left.runs) is None:
            for k, strip in strips(code, start, stop):
                into.at(k - start).store(left.elements(self.reader, (*self.row_index(row), k + lane), strip))
            return
        # K is several axes in memory, as a convolution's taps are, so it is read one contiguous run at a time.
        length = dims.evaluate(runs.source.shape[-1], {})
        outer = broadcast_index(self.row_index(row), left.spec.shape[:-1])
        with code.loop(start // length, dims.ceil_div(stop, length)) as run:
            index = reshape_index(
                (*outer, run), (*left.spec.shape[:-1], self.op.depth // length), runs.source.shape[:-1]
            )
            first = run * length
            for at, strip in strips(code, dims.maximum(start - first, 0), dims.minimum(stop - first, length)):
                values = self.reader.read_number(runs.operands[0], (*index, at + lane), strip)
                into.at(first + at - start).store(values.cast(left.lane).splat(WIDTH))

    @property
    def right_runs_along_k(self) -> bool:
        """Whether the right operand lies transposed in memory, as attention's keys do."""
        right = self.product.right
        index = broadcast_index((*self.block.batch, self.code.lane(WIDTH), 0), right.spec.shape)
        return right.placement != "per-block" and self.reader.stride(right.parts["codes"], index) == 1

    def columns_from(self, first: Dim, panel: Dim, strip: Strip) -> Callable[[Dim], Val]:
        """Reads a panel at any k of a run that starts at `first`. Zero points and scales are read once, here."""
        right, reader = self.product.right, self.reader
        held = right.adjustments(reader, self.column_index(first, panel), strip) if right.periods else None
        return lambda k: right.elements(reader, self.column_index(k, panel), strip, held)
