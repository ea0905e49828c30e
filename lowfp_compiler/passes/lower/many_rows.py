"""Many rows: both operands are staged in cache, decoded, and the shared tile runs over them."""

from collections.abc import Iterator
from contextlib import contextmanager

from lowfp_compiler.codegen.code import Memory, Val, transposed
from lowfp_compiler.dialects import dims
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.formats.wide import F32, U16, U32
from lowfp_compiler.passes.lower.block import BlockSum
from lowfp_compiler.passes.lower.loops import WIDTH, Strip, strips
from lowfp_compiler.passes.lower.tiles import CACHE_LINE, RUN_LINES


class ManyRows:
    def __init__(self, sums: BlockSum) -> None:
        self.sums, self.product, self.code, self.block = sums, sums.product, sums.code, sums.block
        self.reader, self.memory = sums.reader, sums.memory

    def emit(self) -> None:
        sums, product, code = self.sums, self.product, self.code
        if product.is_promoted:
            is_unset = code.dim(sums.op.depth).eq(0) | (not product.tile_promotes)
            with code.when(is_unset), self._each_row_and_panel() as (row, panel):
                sums.sums("totals", row, panel * product.width).store(code.constant(0, F32, product.width))
        with sums.spans() as (start, stop):
            if product.tile_promotes:
                self._step(start, stop)
                return
            for row, panel, strip, partials in self._each_partial():
                partials.store(sums.first_partial(row, panel, start, strip))
            with code.chunks(start, stop, product.stage_depth) as step:
                self._step(*step)
            for row, panel, strip, partials in self._each_partial() if product.is_promoted else ():
                totals = sums.sums("totals", row, panel * product.width)
                totals.store(
                    sums.promoted(partials.load(strip.width), totals.load(strip.width), row, panel, start, strip)
                )

    @contextmanager
    def _each_row_and_panel(self) -> Iterator[tuple[Dim, Dim]]:
        block = self.block
        with self.code.loop(0, block.rows) as row, self.code.loop(block.first_panel, block.stop_panel) as panel:
            yield row, panel

    def _each_partial(self) -> Iterator[tuple[Dim, Dim, Strip, Memory]]:
        with self._each_row_and_panel() as (row, panel):
            for strip in self.sums.panel_strips(panel):
                yield row, panel, strip, self.sums.sums("partials", row, panel * self.product.width)

    def _step(self, start: Dim, stop: Dim) -> None:
        """Adds one stage's worth of K to every sum of the block."""
        sums, product, code = self.sums, self.product, self.code
        with code.loop(0, self.block.rows) as row:
            sums.stage_left(row, start, stop, self.memory["left"].at(row * product.stage_depth))
            if product.summing.packs_pairs(code.target):
                self._pair_left(self.memory["left"].at(row * product.stage_depth), stop - start)
            scale = product.left.block_scale(self.reader, (*sums.row_index(row), start))
            if product.tile_promotes and scale is not None:
                self.memory["row scales"].at(row).store(scale)
        with code.loop(self.block.first_panel, self.block.stop_panel) as panel:
            (self._stage_transposed_right if sums.right_runs_along_k else self._stage_right)(panel, start, stop)
            if product.summing.packs_pairs(code.target):
                self._pair_right(stop - start)
            self._run_tiles(panel, start, stop)

    def _pair_left(self, row: Memory, depth: Dim) -> None:
        """Staged values are exact in bfloat16, so two go into each lane, in place. A zero fills an odd depth."""
        for k, strip in strips(self.code, 0, depth, 2 * WIDTH):
            halves = row.of(U32).at(k).load(strip.width, strip.mask) >> 16
            row.of(U16).at(k).store(halves.cast(U16))

    def _pair_right(self, depth: Dim) -> None:
        code, width = self.code, self.product.tile_columns
        with code.loop(0, dims.ceil_div(depth, 2)) as pair:
            for column in range(0, self.product.width, width):
                even, odd = (self._staged_right(2 * pair + step, column).of(U32).load(width) for step in (0, 1))
                self._staged_right(pair, column).of(U32).store(
                    even >> 16 | (code.dim(2 * pair + 1) < depth).select(odd, 0)
                )

    def _staged_right(self, k: Dim, column: Dim) -> Memory:
        """Each tile's columns lie together."""
        width = self.product.tile_columns
        return self.memory["right"].at((column // width * self.product.stage_depth + k) * width + column % width)

    def _stage_right(self, panel: Dim, start: Dim, stop: Dim) -> None:
        sums, product, code = self.sums, self.product, self.code
        for strip in sums.panel_strips(panel):
            with code.periods(start, stop, product.right.periods) as (first, last):
                read = sums.columns_from(first, panel, strip)
                with code.loop(first, last) as k:
                    for part, columns in enumerate(read(k).split(product.tile_columns)):
                        self._staged_right(k - start, part * product.tile_columns).store(columns)
            scales = product.right.block_scale(self.reader, sums.column_index(start, panel), strip)
            if product.tile_promotes and scales is not None:
                self.memory["column scales"].store(scales.splat(strip.width))

    def _stage_transposed_right(self, panel: Dim, start: Dim, stop: Dim) -> None:
        """Reads squares along K, and transposes them in registers."""
        product, code = self.product, self.code
        piece = min(WIDTH, product.tile_columns)
        with code.loop(0, product.width // WIDTH) as square:
            # Columns past the last repeat it; their sums are never used.
            first = panel * product.width + square * WIDTH
            columns = [code.settle(dims.minimum(first + lane, product.columns - 1)) for lane in range(WIDTH)]
            for k, strip in strips(code, start, stop):
                indices = [(*self.block.batch, k + code.lane(WIDTH), column) for column in columns]
                for step, row in enumerate(
                    transposed([product.right.elements(self.reader, i, strip) for i in indices])
                ):
                    for part, values in enumerate(row.split(piece)):
                        self._staged_right(k - start + step, square * WIDTH + part * piece).store(values)

    def _to_fetch(self, panel: Dim, start: Dim, stop: Dim, turn: Dim) -> tuple[Val, Val]:
        """What the tile whose `turn` it is fetches: first the weights that are staged next, and then the rows."""
        product, code, block = self.product, self.code, self.block
        more = dims.minimum(block.stop_panel - panel - 1, 1)
        k, following = more * start + (1 - more) * stop, more * (panel + 1) + (1 - more) * block.first_panel
        weights = product.right.packed_bytes(self.reader, self.sums.column_index(k, following))
        turns = dims.ceil_div(product.right.bytes_per_step, CACHE_LINE)
        run = code.dim(RUN_LINES * CACHE_LINE)
        idle = self.memory["right"].pointer
        address = (
            idle if weights is None else weights.at(dims.minimum(turn, turns - 1) * (stop - start) * CACHE_LINE).pointer
        )

        # After the last stage come the first columns of the next block's rows.
        within = dims.minimum(self.sums.op.depth - stop, 1)
        row = (turn - turns) * (product.stage_depth // RUN_LINES)
        found = product.left.row_bytes(
            self.reader, (*self.sums.row_index(row + (1 - within) * block.rows), within * stop)
        )
        if found is None:
            return address, run
        is_rows_turn = (code.dim(row) >= 0) & (code.dim(row) < block.rows) & code.dim(more).eq(0)
        return is_rows_turn.select(found[0].pointer, address), is_rows_turn.select(code.dim(found[1]), run)

    def _fetch_for_epilogue(self, first_row: Dim, rows: int, column: Dim, stop: Dim) -> None:
        """During the last stage, fetches what the fused ops will read and write beside a tile's sums."""
        sums, code = self.sums, self.code
        with code.when(code.dim(stop).eq(sums.op.depth)), code.loop(first_row, first_row + rows) as row:
            flat = dims.flat_index((*sums.row_index(row), column), sums.op.spec.shape)
            for buffer in sums.beside:
                for lane in range(0, self.product.tile_columns, CACHE_LINE // buffer.element.storage.itemsize):
                    buffer.at(flat).at(lane).prefetch(level=2)

    def _run_tiles(self, panel: Dim, start: Dim, stop: Dim) -> None:
        product, code, memory = self.product, self.code, self.memory
        with code.loop(0, product.width // product.tile_columns) as part:
            column = part * product.tile_columns
            done: Dim = 0
            for tile in product.tiles:
                count = (self.block.rows - done) // tile.rows
                name = tile.define(code.library)
                with code.loop(0, count) as number:
                    row = done + number * tile.rows
                    staged = memory["left"].at(row * product.stage_depth), self._staged_right(0, column)
                    sums = self.sums.sums(
                        "totals" if tile.promotes else "partials", row, panel * product.width + column
                    )
                    scales = memory["row scales"].at(row), memory["column scales"].at(column)
                    self._fetch_for_epilogue(row, tile.rows, panel * product.width + column, stop)
                    turn = code.settle(row // product.tile_rows + part * product.block_rows)
                    code.call(name, *staged, sums, *scales, *self._to_fetch(panel, start, stop, turn), start, stop)
                done = code.settle(done + count * tile.rows)
