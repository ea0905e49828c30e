"""Sums one block of a matmul's result. These loops are the same for every format and target.

Lanes run along N, so each output is one chain of additions in ascending k whatever the tiling. Many rows stage
both operands in cache, decoded, and run the shared tile over them. One row decodes straight into registers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lowfp_compiler.codegen.code import Memory, Val, Variable
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import dims, lowfp
from lowfp_compiler.dialects.dims import Dim, Shape
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.passes.lower.factors import Factor, times
from lowfp_compiler.passes.lower.loops import WIDTH, Scratch, Strip, first_lanes, strips
from lowfp_compiler.passes.lower.reader import Reader
from lowfp_compiler.passes.lower.summing import Summing
from lowfp_compiler.passes.lower.tiles import CACHE_LINE, Tile, promote, tile_shape
from lowfp_compiler.passes.pack_weights import panel_width

# A staged panel fills 32 KiB of L1. A block's sums and staged rows take about 500 KiB of L2.
STAGED_BYTES_PER_COLUMN = 512
BLOCK_ROWS = 192
BLOCK_COLUMNS = 512
PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Block:
    """The rows and panels of one matrix of a batch that one task sums."""

    batch: Shape
    first_row: Dim
    rows: Dim
    first_panel: Dim
    stop_panel: Dim


class Product:
    def __init__(
        self, op: lowfp.ScaledMatmulOp, target: Target, scratch: Scratch, block_rows: int = BLOCK_ROWS
    ) -> None:
        self.op = op
        formats = [spec.element for spec in op.operand_specs[:2] if isinstance(spec.element, Format)]
        least = tuple(format.tiers[0].first_exponent for format in formats if op.accumulator.is_tensor_core)
        self.summing = Summing(op.accumulator, least)
        lane = self.summing.lane
        self.left, self.right = Factor(op, 0, lane), Factor(op, 1, lane)

        # One right operand for the whole batch makes the batch just more rows.
        shape = op.spec.shape
        split = 0 if self.right.spec.rank == 2 else len(shape) - 2
        self.batch_shape, self.row_shape, self.columns = shape[:split], shape[split:-1], shape[-1]
        self.rows = dims.product(self.row_shape)
        self.width = panel_width(self.columns)
        self.panels = dims.ceil_div(self.columns, self.width)
        self.block_panels = BLOCK_COLUMNS // self.width
        self.tile_rows, self.tile_columns = tile_shape(target, self.summing, self.width)
        self.block_rows = block_rows
        self.stage_depth = STAGED_BYTES_PER_COLUMN // lane.storage.itemsize

        # A sum of one span in a wide accumulator is never promoted; a short float32 span is promoted by the tile.
        self.is_promoted = bool(op.periods) or not op.accumulator.outlives_span
        is_short = any(dims.at_least(self.stage_depth, span) for span in (op.depth, *op.periods))
        self.tile_promotes = lane is F32 and is_short and len(op.operands) == 2

        held_rows = dims.minimum(block_rows, self.rows) if isinstance(self.rows, int) else block_rows
        # The extra vector keeps a tile's rows out of each other's cache sets.
        self.stride = WIDTH + (
            min(self.panels * self.width, BLOCK_COLUMNS) if isinstance(self.panels, int) else BLOCK_COLUMNS
        )
        self.areas = {
            "totals": scratch.reserve(F32, held_rows * self.stride * self.is_promoted),
            "partials": scratch.reserve(lane, held_rows * self.stride * (not self.tile_promotes)),
            "left": scratch.reserve(lane, dims.maximum(held_rows * self.stage_depth, op.depth + WIDTH)),
            "right": scratch.reserve(lane, self.stage_depth * self.width),
            "row scales": scratch.reserve(F32, held_rows),
            "column scales": scratch.reserve(F32, self.width),
        }


class BlockSum:
    """Emits the sum of one block into scratch, and then supplies its results."""

    def __init__(self, product: Product, reader: Reader, scratch: Memory, block: Block) -> None:
        self.product, self.op, self.reader, self.code, self.block = product, product.op, reader, reader.code, block
        self.memory = {name: area.within(scratch) for name, area in product.areas.items()}
        self.first_column = block.first_panel * product.width
        self.stop_column = dims.minimum(block.stop_panel * product.width, product.columns)

    def row_index(self, row: Dim) -> Shape:
        return (*self.block.batch, *dims.split_index(self.block.first_row + row, self.product.row_shape))

    def _sums(self, name: str, row: Dim, column: Dim) -> Memory:
        return self.memory[name].at(row * self.product.stride + column - self.first_column)

    def _column_index(self, k: Dim, panel: Dim) -> Shape:
        return (*self.block.batch, k, panel * self.product.width + self.code.lane(self.product.width))

    def _panel_strips(self, panel: Dim) -> Iterator[Strip]:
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

    def emit(self) -> None:
        code, rows = self.code, self.product.rows
        if rows == 1:
            self._one_row()
        elif isinstance(rows, int):
            self._many_rows()
        else:
            with code.when(code.dim(self.block.rows).eq(1)):
                self._one_row()
            with code.otherwise():
                self._many_rows()

    def result(self, row: Dim, column: Dim, strip: Strip) -> Val:
        product, reader = self.product, self.reader
        total = self._sums("totals" if product.is_promoted else "partials", row, column).load(strip.width)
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

    def _first_partial(self, row: Dim, panel: Dim, span_start: Dim, strip: Strip) -> Val:
        zero = self.code.constant(0, self.product.summing.lane, strip.width)
        if len(self.op.operands) == 2:
            return zero
        start = self.reader.read(self.op.operands[2], (*self.row_index(row), self._column_index(0, panel)[-1]), strip)
        return self.code.dim(span_start).eq(0).select(start, zero)

    def _promoted(self, partial: Val, total: Val, row: Dim, panel: Dim, k: Dim, strip: Strip) -> Val:
        by_row = self.product.left.block_scale(self.reader, (*self.row_index(row), k))
        by_column = self.product.right.block_scale(self.reader, self._column_index(k, panel), strip)
        return promote(self._in_units(partial.cast(F32)), total, by_row, by_column)

    @contextmanager
    def _spans(self) -> Iterator[tuple[Dim, Dim]]:
        depth = self.op.depth
        with (
            self.code.when(self.code.dim(depth).ne(0) | (not self.product.is_promoted)),
            self.code.periods(0, depth, self.op.periods) as span,
        ):
            yield span

    def _stage_left(self, row: Dim, start: Dim, stop: Dim, into: Memory) -> None:
        for k, strip in strips(self.code, start, stop):
            index = (*self.row_index(row), k + self.code.lane(WIDTH))
            into.at(k - start).store(self.product.left.elements(self.reader, index, strip))

    # One row

    def _one_row(self) -> None:
        product, code, reader, staged = self.product, self.code, self.reader, self.memory["left"]
        self._stage_left(0, 0, self.op.depth, staged)
        with code.loop(self.block.first_panel, self.block.stop_panel) as panel:
            for strip in self._panel_strips(panel):
                total = Variable(code.constant(0, F32, strip.width))
                with self._spans() as (start, stop):
                    partial = Variable(self._first_partial(0, panel, start, strip))
                    with self._right_runs(panel, start, stop, strip) as (first, last, columns_at):

                        def factors(k: Dim) -> tuple[list[Val], Val]:
                            if packed := product.right.packed_bytes(reader, self._column_index(k, panel)):
                                for line in range(0, product.right.bytes_per_step, CACHE_LINE):
                                    packed.at(PREFETCH_BYTES + line).prefetch(level=2)
                            return [staged.at(k).load()], columns_at(k)

                        product.summing.add(code, [partial], first, last, factors)
                    if product.is_promoted:
                        total.set(self._promoted(partial.get(), total.get(), 0, panel, start, strip))
                    else:
                        self._sums("partials", 0, panel * product.width).store(partial.get())
                if product.is_promoted:
                    self._sums("totals", 0, panel * product.width).store(total.get())

    @contextmanager
    def _right_runs(
        self, panel: Dim, start: Dim, stop: Dim, strip: Strip
    ) -> Iterator[tuple[Dim, Dim, Callable[[Dim], Val]]]:
        """Runs of K over which the right operand's zero points and scales can stay in registers."""
        right, reader = self.product.right, self.reader
        with self.code.periods(start, stop, right.periods) as (first, last):
            held = right.adjustments(reader, self._column_index(first, panel), strip) if right.periods else None
            yield first, last, lambda k: right.elements(reader, self._column_index(k, panel), strip, held)

    # Many rows

    def _many_rows(self) -> None:
        product, code, block = self.product, self.code, self.block
        if product.is_promoted:
            with self._each_row_of_each_panel() as (row, panel):
                self._sums("totals", row, panel * product.width).store(code.constant(0, F32, product.width))
        with self._spans() as (span_start, span_stop):
            if not product.tile_promotes:
                with self._each_row_of_each_panel() as (row, panel):
                    for strip in self._panel_strips(panel):
                        self._sums("partials", row, panel * product.width).store(
                            self._first_partial(row, panel, span_start, strip)
                        )
            with self._stages(span_start, span_stop) as (start, stop):
                with code.loop(0, block.rows) as row:
                    self._stage_left(row, start, stop, self.memory["left"].at(row * product.stage_depth))
                    if (
                        product.tile_promotes
                        and (scale := product.left.block_scale(self.reader, (*self.row_index(row), start))) is not None
                    ):
                        self.memory["row scales"].at(row).store(scale)
                with code.loop(block.first_panel, block.stop_panel) as panel:
                    self._stage_right(panel, start, stop)
                    self._run_tiles(panel, start, stop)
            if product.is_promoted and not product.tile_promotes:
                with self._each_row_of_each_panel() as (row, panel):
                    for strip in self._panel_strips(panel):
                        totals, partials = (
                            self._sums(name, row, panel * product.width) for name in ("totals", "partials")
                        )
                        totals.store(
                            self._promoted(
                                partials.load(strip.width), totals.load(strip.width), row, panel, span_start, strip
                            )
                        )

    @contextmanager
    def _stages(self, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Dim]]:
        if self.product.tile_promotes:
            yield start, stop
        else:
            with self.code.chunks(start, stop, self.product.stage_depth) as stage:
                yield stage

    @contextmanager
    def _each_row_of_each_panel(self) -> Iterator[tuple[Dim, Dim]]:
        with (
            self.code.loop(0, self.block.rows) as row,
            self.code.loop(self.block.first_panel, self.block.stop_panel) as panel,
        ):
            yield row, panel

    def _staged_right(self, part: Dim) -> Memory:
        return self.memory["right"].at(part * self.product.tile_columns * self.product.stage_depth)

    def _stage_right(self, panel: Dim, start: Dim, stop: Dim) -> None:
        product = self.product
        for strip in self._panel_strips(panel):
            with (
                self._right_runs(panel, start, stop, strip) as (first, last, columns_at),
                self.code.loop(first, last) as k,
            ):
                for part, columns in enumerate(columns_at(k).split(product.tile_columns)):
                    self._staged_right(part).at((k - start) * product.tile_columns).store(columns)
            if (
                product.tile_promotes
                and (scales := product.right.block_scale(self.reader, self._column_index(start, panel), strip))
                is not None
            ):
                self.memory["column scales"].store(scales.splat(strip.width))

    def _run_tiles(self, panel: Dim, start: Dim, stop: Dim) -> None:
        product, code, block = self.product, self.code, self.block
        # The first tiles fetch the packed weights that will be staged next.
        more = dims.minimum(block.stop_panel - panel - 1, 1)
        following = self._column_index(
            more * start + (1 - more) * stop, more * (panel + 1) + (1 - more) * block.first_panel
        )
        ahead = product.right.packed_bytes(self.reader, following)
        lines = max(1, product.right.bytes_per_step // CACHE_LINE)
        scaled = [product.tile_promotes and side.placement == "per-block" for side in (product.left, product.right)]

        with code.loop(0, product.width // product.tile_columns) as part:
            column = part * product.tile_columns
            done: Dim = 0
            for height in sorted({product.tile_rows, min(4, product.tile_rows), 2, 1}, reverse=True):
                count = (block.rows - done) // height
                if count == 0:
                    continue
                tile = Tile(
                    product.summing,
                    height,
                    product.tile_columns,
                    product.stage_depth,
                    product.stride,
                    product.tile_promotes,
                    *scaled,
                )
                with code.loop(0, count) as number:
                    row = done + number * height
                    code.call(
                        tile.define(code.library),
                        self.memory["left"].at(row * product.stage_depth),
                        self._staged_right(part),
                        self._sums(
                            "totals" if product.tile_promotes else "partials", row, panel * product.width + column
                        ),
                        self.memory["row scales"].at(row),
                        self.memory["column scales"].at(column),
                        self._staged_right(part)
                        if ahead is None
                        else ahead.at(dims.minimum(number + part, lines - 1) * (stop - start) * CACHE_LINE),
                        stop - start,
                    )
                done = done + count * height
