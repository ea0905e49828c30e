"""Many rows: both operands are packed into cache, and register tiles run over them.

for each block along K, unless it is all padding:
    for each row: pack it
    for each panel:
        pack it, unless the weights are words already
        for each tile of rows and columns: tile(...)
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lowfp_compiler.codegen.code import Pointer, Val, Variable, join
from lowfp_compiler.formats.wide import F32, U8
from lowfp_compiler.kernels.loops import CACHE_LINE, WIDTH, Strip, strips
from lowfp_compiler.kernels.matmul.left import left_rows
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.kernels.matmul.tile import RUN_LINES, Tile, TileArguments, promote
from lowfp_compiler.kernels.squares import transposed
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim


class ManyRows:
    def __init__(self, sums: BlockSums) -> None:
        self.sums, self.plan, self.code, self.block = sums, sums.plan, sums.code, sums.block
        self.emitter, self.memory, self.dot = sums.emitter, sums.memory, sums.plan.dot
        self.left = left_rows(sums)

    def emit(self) -> None:
        self.left.begin()
        with self.dot.enabled(self.code):
            self._sum_spans()

    def _sum_spans(self) -> None:
        sums, plan, code, op = self.sums, self.plan, self.code, self.sums.op
        if plan.op.is_promoted:
            is_unset = code.dim(sums.stop).eq(0) | (not plan.tile_promotes)
            with code.when(is_unset), self._each_row_and_panel() as (row, panel):
                sums.sums("totals", row, panel * plan.width).store(code.constant(0, F32, plan.width))
        if plan.tile_promotes:
            with sums.spans([plan.block_spans * plan.span_depth] if plan.block_spans > 1 else op.periods) as block:
                self._add_block(*block, continues=block[0] - sums.start)
            return
        # Tiles can start a sum from zero themselves, if there is anything to add.
        is_preset = op.has_start or not dims.at_least(op.depth, 1)
        with sums.spans(op.periods) as (start, stop):
            if is_preset:
                for row, panel, strip, partials in self._each_partial():
                    partials.store(sums.first_partial(row, panel, start, strip))
            with code.chunks(start, stop, plan.block_depth) as block:
                self._add_block(*block, continues=1 if is_preset else block[0] - start)
            if plan.op.is_promoted:
                for row, panel, strip, partials in self._each_partial():
                    totals = sums.sums("totals", row, panel * plan.width)
                    partial, total = partials.load(strip.width), totals.load(strip.width)
                    terms = sums.row_scale(row, start), sums.column_scales(panel, start, strip)
                    totals.store(promote(self.dot.finish(partial), total, *terms))

    @contextmanager
    def _each_row_and_panel(self) -> Iterator[tuple[Dim, Dim]]:
        block = self.block
        with self.code.loop(0, block.rows) as row, self.code.loop(block.first_panel, block.stop_panel) as panel:
            yield row, panel

    def _each_partial(self) -> Iterator[tuple[Dim, Dim, Strip, Pointer]]:
        with self._each_row_and_panel() as (row, panel):
            for strip in self.sums.panel_strips(panel):
                yield row, panel, strip, self.sums.sums("partials", row, panel * self.plan.width)

    def _each_span(self, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Dim, Dim]]:
        """The number, start and stop of each span of a block."""
        depth = self.plan.span_depth
        if self.plan.block_spans == 1:
            yield 0, start, stop
            return
        with self.code.loop(0, dims.ceil_div(stop - start, depth)) as number:
            first, is_whole = start + number * depth, dims.multiple(self.sums.stop) % depth == 0
            yield number, first, first + depth if is_whole else dims.minimum(first + depth, stop)

    def _add_block(self, start: Dim, stop: Dim, continues: Dim) -> None:
        """Adds the products from `start` to `stop` to every sum."""
        if self.plan.padding is None:
            self._pack_and_sum(start, stop, continues)
            return
        _, count = self._needed(0, self.block.rows, start, stop)
        with self.code.when(self.code.dim(count).ne(0) | self.code.dim(continues).eq(0)):
            self._pack_and_sum(start, stop, continues)

    def _needed(self, row: Dim, rows: Dim, start: Dim, stop: Dim) -> tuple[Dim, Dim]:
        """How much of a block along K these rows skip as padding, and how much they then sum."""
        code, plan = self.code, self.plan
        if plan.padding is None:
            return 0, stop - start
        first_row = code.materialize(self.sums.first_row_of_all + row)
        first, last = (dims.minimum(dims.maximum(k, start), stop) for k in plan.padding.needed_depth(first_row, rows))
        may_skip = plan.padding.adds_nothing(self.dot, self.emitter)
        skipped = code.name(may_skip.select(code.dim(first - start), 0))
        return skipped, code.name(may_skip.select(code.dim(last - first), code.dim(stop - start)))

    def _pack_and_sum(self, start: Dim, stop: Dim, continues: Dim) -> None:
        sums, plan, code = self.sums, self.plan, self.code
        self.left.pack(start, stop)
        if plan.row_terms.names:
            with code.loop(0, self.block.rows) as row:
                for number, first, last in self._each_span(start, stop):
                    packed = self.left.row(row, start).at(first - start)
                    sums.store_row_terms(row, first, last, packed, row * plan.block_spans + number)
        with code.loop(self.block.first_panel, self.block.stop_panel) as panel, self.emitter.unless_stopped():
            if sums.right_runs_along_k:
                self._pack_transposed_panel(panel, start, stop)
            elif not plan.reads_panels_in_place:
                self._pack_panel(panel, start, stop)
            if plan.column_terms.names:
                self._store_column_terms(panel, start, stop)
            self._run_tiles(panel, start, stop, continues)

    # The right operand

    def _words(self, panel: Dim, start: Dim, step: Dim, column: Dim) -> Pointer:
        """Where tiles find a column's word, for a step of the block that begins at `start`."""
        plan, width = self.plan, self.plan.tile_columns
        stored = plan.right.packed_bytes(self.emitter, self.sums.column_index(start, panel))
        if stored is not None and plan.reads_panels_in_place:
            return stored.of(self.dot.word).at(step * plan.width + column)
        # In a copy, each tile's columns lie together.
        steps = dims.round_up(plan.block_steps, WIDTH)
        return self.memory["right"].at((column // width * steps + step) * width + column % width)

    def _pack_panel(self, panel: Dim, start: Dim, stop: Dim) -> None:
        sums, plan, code, group = self.sums, self.plan, self.code, self.dot.group
        for strip in sums.panel_strips(panel):
            with code.periods(start, stop, plan.right.periods if group == 1 else []) as (first, last):
                words = self.dot.column_words(sums.panel_run(panel, strip, first, last))
                with code.loop(0, dims.ceil_div(last - first, group)) as step:
                    for part, columns in enumerate(words(first + step * group).split(plan.tile_columns)):
                        self._words(panel, start, first - start + step, part * plan.tile_columns).store(columns)

    def _pack_transposed_panel(self, panel: Dim, start: Dim, stop: Dim) -> None:
        """Reads squares of words along K, and transposes them in registers."""
        plan, code, dot = self.plan, self.code, self.dot
        piece = min(WIDTH, plan.tile_columns)

        def words(k: Dim, column: Dim, strip: Strip) -> Val:
            elements = dot.pack(dot.right, self.emitter, (*self.block.batch, k + code.lane(strip.width), column), strip)
            return (strip.select(elements, 0) if dot.group > 1 else elements).bitcast(dot.word)

        with code.loop(0, plan.width // WIDTH) as square:
            # Columns past the last repeat it; their sums are never used.
            first = panel * plan.width + square * WIDTH
            columns = [code.materialize(dims.minimum(first + lane, plan.columns - 1)) for lane in range(WIDTH)]
            for k, strip in strips(code, start, stop, WIDTH * dot.group):
                for step, row in enumerate(transposed([words(k, column, strip) for column in columns])):
                    for part, values in enumerate(row.split(piece)):
                        at = (k - start) // dot.group + step, square * WIDTH + part * piece
                        self._words(panel, start, *at).store(values)

    def _store_column_terms(self, panel: Dim, start: Dim, stop: Dim) -> None:
        sums, plan, group = self.sums, self.plan, self.dot.group
        following_k, following_panel = self._following(panel, start, stop)
        for strip in sums.panel_strips(panel):
            for number, first, last in self._each_span(start, stop):
                run, skipped = sums.panel_run(panel, strip, first, last), (first - start) // group

                def words(step: Dim, skipped: Dim = skipped) -> Val:
                    parts = range(0, plan.width, plan.tile_columns)
                    return join([self._words(panel, start, skipped + step, at).load(plan.tile_columns) for at in parts])

                terms = dict(self.dot.column_terms(run, words, dims.ceil_div(last - first, group)))
                if scales := sums.column_scales(panel, first, strip):
                    terms |= scales
                    following = sums.column_index(following_k + first - start, following_panel)
                    plan.right.prefetch_scales(self.emitter, following)
                plan.column_terms.store(self.memory["column terms"], number, terms)

    # Prefetching

    def _following(self, panel: Dim, start: Dim, stop: Dim) -> tuple[Dim, Dim]:
        """The k and the panel that are summed next."""
        more = dims.minimum(self.block.stop_panel - panel - 1, 1)
        return more * start + (1 - more) * stop, more * (panel + 1) + (1 - more) * self.block.first_panel

    def _to_fetch(self, tile: Tile, panel: Dim, start: Dim, stop: Dim, turn: Dim) -> tuple[Pointer, Dim]:
        """What a panel's tile number `turn` prefetches: the next weights for the first few, then the next rows."""
        plan, code, block = self.plan, self.code, self.block
        if not tile.lines_per_step:
            return self.memory["right"].of(U8), 0
        following = self.sums.column_index(*self._following(panel, start, stop))
        weights = plan.right.packed_bytes(self.emitter, following, may_overrun=True)
        step_bytes, run = tile.lines_per_step * CACHE_LINE, RUN_LINES * CACHE_LINE
        turns = dims.ceil_div(plan.right.panel_row_bytes * self.dot.group // plan.right.layout.interleave, step_bytes)
        ahead = self.memory["right"].of(U8)
        if weights is not None:
            ahead = weights.at(dims.minimum(turn, turns - 1) * ((stop - start) // self.dot.group) * step_bytes)

        if not tile.fetches_rows:
            return ahead, run
        # After the last block along K come the first columns of the next task's rows.
        within = dims.minimum(self.sums.op.depth - stop, 1)
        row = (turn - turns) * (plan.block_steps * tile.lines_per_step // RUN_LINES)
        rows = plan.left.row_bytes(self.emitter, (*self.sums.row_index(row + (1 - within) * block.rows), within * stop))
        if rows is None:
            return ahead, run
        is_rows_turn = (code.dim(row) >= 0) & (code.dim(row) < block.rows) & code.dim(panel + 1).eq(block.stop_panel)
        stride = code.name(is_rows_turn.select(code.dim(rows[1]), run))
        return Pointer(is_rows_turn.select(rows[0].address, ahead.address), U8), stride

    def _fetch_for_epilogue(self, first_row: Dim, rows: Dim, column: Dim, stop: Dim) -> None:
        """During the last block along K, prefetches what the fused ops will read and write beside a tile's sums."""
        sums, code = self.sums, self.code
        with code.when(code.dim(stop).eq(sums.op.depth)), code.loop(first_row, first_row + rows) as row:
            flat = dims.flat_index((*sums.row_index(row), column), sums.op.spec.shape)
            for buffer in sums.epilogue_buffers:
                for lane in range(0, self.plan.tile_columns, CACHE_LINE // buffer.element.storage.itemsize):
                    buffer.at(flat).at(lane).prefetch(level=2)

    # Tiles

    def _run_tiles(self, panel: Dim, start: Dim, stop: Dim, continues: Dim) -> None:
        plan, code, memory, group = self.plan, self.code, self.memory, self.dot.group
        parts: Dim = plan.width // plan.tile_columns
        if dims.multiple(plan.columns) % plan.width:
            parts = dims.minimum(parts, dims.ceil_div(plan.columns - panel * plan.width, plan.tile_columns))
        with code.loop(0, parts) as part:
            column = part * plan.tile_columns
            first_column, turn = panel * plan.width + column, Variable(code.dim(part * plan.block_rows))
            for words, row, rows, height in self._each_tile(start):
                self._fetch_for_epilogue(row, rows, first_column, stop)
                ahead, ahead_stride = self._to_fetch(plan.tiles[0], panel, start, stop, code.name(turn.get()))
                skipped, count = self._needed(row, rows, start, stop)
                run = start // plan.lines.run if plan.lines else 0
                arguments = TileArguments(
                    left=words,
                    offsets=memory["offsets"].at(run),
                    right=self._words(panel, start, 0, column),
                    sums=self.sums.sums("totals" if plan.tile_promotes else "partials", row, first_column),
                    row_terms=memory["row terms"].at(row * plan.block_spans * plan.row_terms.run_size),
                    column_terms=memory["column terms"].at(column),
                    ahead=ahead,
                    ahead_stride=ahead_stride,
                    steps=code.materialize(dims.ceil_div(skipped + count, group)),
                    continues=code.materialize(continues),
                    rows=rows,
                    steps_before=start // group - run * plan.run_steps if plan.cuts_runs else 0,
                    skipped=code.materialize(skipped // group),
                )
                for tile in plan.tiles:
                    with code.when(height.eq(tile.rows)):
                        tile.call(code, arguments)
                # A tile prefetches only while it sums.
                turn.set(turn.get() + (code.dim(count).minimum(1) if plan.padding else 1))

    def _each_tile(self, start: Dim) -> Iterator[tuple[Pointer, Dim, Dim, Val]]:
        """The words, first row, rows and height of each tile."""
        code = self.code
        for each in self.left.each_rows(start):
            left_over = Variable(code.dim(each.size))
            with code.repeat_while(left_over.is_positive):
                remaining = left_over.get()
                row, height = code.name(code.dim(each.size) - remaining), self.plan.next_height(remaining)
                rows = code.name(remaining.minimum(height))
                yield each.words.at(row * self.plan.left_stride), each.first + row, rows, height
                left_over.set(remaining - code.dim(rows))
