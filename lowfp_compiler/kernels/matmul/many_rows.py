"""Many rows: both operands are staged in cache, decoded, and the shared tile runs over them."""

from collections.abc import Iterator
from contextlib import contextmanager

from lowfp_compiler.codegen.code import Pointer, Val, transposed
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.kernels.loops import WIDTH, Strip, strips
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.kernels.matmul.tile import CACHE_LINE, RUN_LINES
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim


class ManyRows:
    def __init__(self, sums: BlockSums) -> None:
        self.sums, self.plan, self.code, self.block = sums, sums.plan, sums.code, sums.block
        self.emitter, self.memory = sums.emitter, sums.memory

    def emit(self) -> None:
        sums, plan, code = self.sums, self.plan, self.code
        if plan.is_promoted:
            is_unset = code.dim(sums.op.depth).eq(0) | (not plan.tile_promotes)
            with code.when(is_unset), self._each_row_and_panel() as (row, panel):
                sums.sums("totals", row, panel * plan.width).store(code.constant(0, F32, plan.width))
        with sums.spans() as (start, stop):
            if plan.tile_promotes:
                self._step(start, stop)
                return
            for row, panel, strip, partials in self._each_partial():
                partials.store(sums.first_partial(row, panel, start, strip))
            with code.chunks(start, stop, plan.block_depth) as step:
                self._step(*step)
            for row, panel, strip, partials in self._each_partial() if plan.is_promoted else ():
                totals = sums.sums("totals", row, panel * plan.width)
                totals.store(
                    sums.promoted(partials.load(strip.width), totals.load(strip.width), row, panel, start, strip)
                )

    @contextmanager
    def _each_row_and_panel(self) -> Iterator[tuple[Dim, Dim]]:
        block = self.block
        with self.code.loop(0, block.rows) as row, self.code.loop(block.first_panel, block.stop_panel) as panel:
            yield row, panel

    def _each_partial(self) -> Iterator[tuple[Dim, Dim, Strip, Pointer]]:
        with self._each_row_and_panel() as (row, panel):
            for strip in self.sums.panel_strips(panel):
                yield row, panel, strip, self.sums.sums("partials", row, panel * self.plan.width)

    def _step(self, start: Dim, stop: Dim) -> None:
        """Adds one stage's worth of K to every sum of the block."""
        sums, plan, code = self.sums, self.plan, self.code
        with code.loop(0, self.block.rows) as row:
            sums.copy_left(row, start, stop, self.memory["left"].at(row * plan.block_depth))
            plan.dot.pack_row(self.memory["left"].at(row * plan.block_depth), stop - start)
            scale = plan.left.block_scale(self.emitter, (*sums.row_index(row), start))
            if plan.tile_promotes and scale is not None:
                self.memory["row scales"].at(row).store(scale)
        with code.loop(self.block.first_panel, self.block.stop_panel) as panel:
            (self._copy_transposed_right if sums.right_runs_along_k else self._copy_right)(panel, start, stop)
            for column in range(0, plan.width, plan.tile_columns):
                plan.dot.pack_columns(self._packed_right(0, column), plan.tile_columns, stop - start)
            self._run_tiles(panel, start, stop)

    def _packed_right(self, k: Dim, column: Dim) -> Pointer:
        """Each tile's columns lie together."""
        width = self.plan.tile_columns
        return self.memory["right"].at((column // width * self.plan.block_depth + k) * width + column % width)

    def _copy_right(self, panel: Dim, start: Dim, stop: Dim) -> None:
        sums, plan, code = self.sums, self.plan, self.code
        for strip in sums.panel_strips(panel):
            with code.periods(start, stop, plan.right.periods) as (first, last):
                read = sums.columns_from(first, panel, strip)
                with code.loop(first, last) as k:
                    for part, columns in enumerate(read(k).split(plan.tile_columns)):
                        self._packed_right(k - start, part * plan.tile_columns).store(columns)
            scales = plan.right.block_scale(self.emitter, sums.column_index(start, panel), strip)
            if plan.tile_promotes and scales is not None:
                self.memory["column scales"].store(scales.splat(strip.width))

    def _copy_transposed_right(self, panel: Dim, start: Dim, stop: Dim) -> None:
        """Reads squares along K, and transposes them in registers."""
        plan, code = self.plan, self.code
        piece = min(WIDTH, plan.tile_columns)
        with code.loop(0, plan.width // WIDTH) as square:
            # Columns past the last repeat it; their sums are never used.
            first = panel * plan.width + square * WIDTH
            columns = [code.materialize(dims.minimum(first + lane, plan.columns - 1)) for lane in range(WIDTH)]
            for k, strip in strips(code, start, stop):
                indices = [(*self.block.batch, k + code.lane(WIDTH), column) for column in columns]
                for step, row in enumerate(transposed([plan.right.elements(self.emitter, i, strip) for i in indices])):
                    for part, values in enumerate(row.split(piece)):
                        self._packed_right(k - start + step, square * WIDTH + part * piece).store(values)

    def _to_fetch(self, panel: Dim, start: Dim, stop: Dim, turn: Dim) -> tuple[Val, Val]:
        """What the tile whose `turn` it is fetches: first the weights that are staged next, and then the rows."""
        plan, code, block = self.plan, self.code, self.block
        more = dims.minimum(block.stop_panel - panel - 1, 1)
        k, following = more * start + (1 - more) * stop, more * (panel + 1) + (1 - more) * block.first_panel
        weights = plan.right.packed_bytes(self.emitter, self.sums.column_index(k, following))
        turns = dims.ceil_div(plan.right.bytes_per_step, CACHE_LINE)
        run = code.dim(RUN_LINES * CACHE_LINE)
        idle = self.memory["right"].address
        address = (
            idle if weights is None else weights.at(dims.minimum(turn, turns - 1) * (stop - start) * CACHE_LINE).address
        )

        # After the last stage come the first columns of the next block's rows.
        within = dims.minimum(self.sums.op.depth - stop, 1)
        row = (turn - turns) * (plan.block_depth // RUN_LINES)
        found = plan.left.row_bytes(
            self.emitter, (*self.sums.row_index(row + (1 - within) * block.rows), within * stop)
        )
        if found is None:
            return address, run
        is_rows_turn = (code.dim(row) >= 0) & (code.dim(row) < block.rows) & code.dim(more).eq(0)
        return is_rows_turn.select(found[0].address, address), is_rows_turn.select(code.dim(found[1]), run)

    def _fetch_for_epilogue(self, first_row: Dim, rows: int, column: Dim, stop: Dim) -> None:
        """During the last stage, fetches what the fused ops will read and write beside a tile's sums."""
        sums, code = self.sums, self.code
        with code.when(code.dim(stop).eq(sums.op.depth)), code.loop(first_row, first_row + rows) as row:
            flat = dims.flat_index((*sums.row_index(row), column), sums.op.spec.shape)
            for buffer in sums.beside:
                for lane in range(0, self.plan.tile_columns, CACHE_LINE // buffer.element.storage.itemsize):
                    buffer.at(flat).at(lane).prefetch(level=2)

    def _run_tiles(self, panel: Dim, start: Dim, stop: Dim) -> None:
        plan, code, memory = self.plan, self.code, self.memory
        with code.loop(0, plan.width // plan.tile_columns) as part:
            column = part * plan.tile_columns
            done: Dim = 0
            for tile in plan.tiles:
                count = (self.block.rows - done) // tile.rows
                name = tile.define(code.library)
                with code.loop(0, count) as number:
                    row = done + number * tile.rows
                    staged = memory["left"].at(row * plan.block_depth), self._packed_right(0, column)
                    sums = self.sums.sums("totals" if tile.promotes else "partials", row, panel * plan.width + column)
                    scales = memory["row scales"].at(row), memory["column scales"].at(column)
                    self._fetch_for_epilogue(row, tile.rows, panel * plan.width + column, stop)
                    turn = code.materialize(row // plan.tile_rows + part * plan.block_rows)
                    code.call(name, *staged, sums, *scales, *self._to_fetch(panel, start, stop, turn), start, stop)
                done = code.materialize(done + count * tile.rows)
