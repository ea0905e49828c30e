"""The shapes, tiles and scratch memory of one matmul's loops, as its tile attributes imply them."""

import math
from functools import cached_property

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, I32
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.loops import CACHE_LINE, WIDTH, Scratch, share
from lowfp_compiler.kernels.matmul.dot.base import MatrixDot
from lowfp_compiler.kernels.matmul.lines import lines_of
from lowfp_compiler.kernels.matmul.matrix_tile import MatrixTile
from lowfp_compiler.kernels.matmul.padding import Padding, padding_of
from lowfp_compiler.kernels.matmul.row_heights import row_heights
from lowfp_compiler.kernels.matmul.tile import OFFSET, SCALE, TermTable, Tile
from lowfp_compiler.kernels.matmul.tiling import checked_dot_kernel
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

LEAST_ROWS = 24
# With more columns than this, a copy of the rows costs little, and it keeps them out of each other's cache sets.
MOST_COLUMNS_IN_PLACE = 256
# Tiles end where a line of windows does. A shorter line leaves them so low that a copy is cheaper, for many columns.
LEAST_LINE = 12
# Rows of these lengths line up with vectors again after one or three of those.
SHORT_ROWS = (1, 2, 3, 4, 6, 8, 12)
# Weights up to this size are not worth the instructions that prefetch them.
CACHED_BYTES = 2**17


class MatmulPlan:
    def __init__(self, op: lowfp.ScaledMatmulOp, target: Target, scratch: Scratch, cuts_rows: bool = True) -> None:
        """`cuts_rows` says that its blocks are those of `rows_of`, so that it knows how many rows tiles will leave."""
        self.op, self.dot, self.cuts_rows = op, checked_dot_kernel(op, target), cuts_rows and not op.routed
        self.left, self.right = self.dot.left, self.dot.right

        # One right operand for the whole batch makes the batch just more rows.
        shape = op.spec.shape
        split = 0 if self.right.spec.rank == 2 or op.routed else len(shape) - 2
        self.batch_shape, self.row_shape, self.columns = shape[:split], shape[split:-1], shape[-1]
        self.rows = dims.product(self.row_shape)
        self.width = self.dot.panel_width
        self.panels = dims.ceil_div(self.columns, self.width)
        self.tile_rows, self.tile_columns = op.tile
        self.block_rows, block_columns, self.block_depth = op.cache_block
        self.block_panels, self.block_steps = block_columns // self.width, self.block_depth // self.dot.group
        self._plan_spans()
        self._plan_operands()
        self.few_rows = row_heights(self.dot, self.rows)
        # Those loops pack whole rows, this many elements apart.
        self.row_pitch = dims.round_up(op.depth, self.pack_width) + self.pack_width
        self._reserve(scratch)

    def _plan_spans(self) -> None:
        op, periods = self.op, self.op.periods
        # A span that fits a block is promoted by the tile.
        is_short = any(dims.at_least(self.block_depth, span) for span in (op.depth, *periods))
        self.tile_promotes = self.op.is_promoted and is_short and not op.has_start
        self.spans_are_whole_steps = all(period % self.dot.group == 0 for period in periods)
        # Where all spans but the last are equally long, a block takes as many of them as fit.
        is_regular = self.spans_are_whole_steps and bool(periods) and math.gcd(*periods) == periods[0]
        fits_several = self.tile_promotes and is_regular and 2 * periods[0] <= self.block_depth
        self.span_depth = periods[0] if fits_several else self.block_depth
        self.block_spans = self.block_depth // self.span_depth

        def scale(placement: ScalePlacement) -> tuple[str, ...]:
            scales = (SCALE,) if self.tile_promotes and placement is ScalePlacement.PER_BLOCK else ()
            return (*scales, OFFSET) if op.adds_offsets else scales

        self.row_terms = TermTable(self.dot.row_term_names + scale(self.left.placement))
        self.column_terms = TermTable(self.dot.column_term_names + scale(self.right.placement), self.width)
        # With few rows, the runs that have terms all begin at multiples of this.
        self.run_spacing = math.gcd(self.block_depth, *periods)

    def _plan_operands(self) -> None:
        """Decides which operands tiles read without a packed copy."""
        op, dot = self.op, self.dot
        # Words are read a tile's width at a time. With gaps between those, they would use only some sets of the cache.
        self.reads_panels_in_place = dot.reads_panels_in_place and (dot.group > 1 or self.tile_columns == self.width)
        # A matrix tile reads whole rows of steps, and more rows than it uses.
        needs_copy = isinstance(dot, MatrixDot) or op.routed or not self.spans_are_whole_steps
        depth = op.depth if isinstance(op.depth, int) and op.depth % dot.group == 0 and not needs_copy else 0
        lines = lines_of(dot) if depth and self.cuts_rows else None
        line = lines.places.size if lines else 1
        is_long = self.panels == 1 or not dims.at_least(LEAST_LINE - 1, line)
        self.lines = lines if is_long and self.rows % line == 0 else None
        is_near = dims.at_least(MOST_COLUMNS_IN_PLACE, self.columns) or depth <= self.block_depth
        self.reads_rows_in_place = bool(depth and self.left.buffer) and is_near and dot.takes_as_stored(self.left)
        stride = self.lines.stride if self.lines else depth if self.reads_rows_in_place else self.block_depth
        self.left_stride, self.run_steps = stride // dot.group, self.lines.run // dot.group if self.lines else 0
        # A block is a multiple of this many rows: whole lines of windows if they fit, or else whole tiles.
        self.grain = line if self.lines and isinstance(line, int) and line <= self.block_rows else self.tile_rows

    @property
    def cuts_runs(self) -> bool:
        return self.lines is not None and any(size % self.lines.run for size in self.op.depth_cuts)

    @cached_property
    def padding(self) -> Padding | None:
        """The padding that tiles skip. It must end between their runs."""
        can_skip = self.cuts_rows and self.spans_are_whole_steps and not isinstance(self.dot, MatrixDot)
        found = padding_of(self.dot) if can_skip else None
        return None if found and self.lines and found.depth_per_tap % self.lines.run else found

    def _reserve(self, scratch: Scratch) -> None:
        dot, depth = self.dot, self.op.depth
        rows = min(self.block_rows, self.rows) if isinstance(self.rows, int) else self.block_rows
        if isinstance(dot, MatrixDot):
            # A matrix tile reads all its rows, even the unused ones.
            rows = -(-rows // self.tile_rows) * self.tile_rows
        self.most_rows, lines, rows = rows, self.lines, max(rows, self.few_rows.most)
        left = lines.outer_taps * lines.pitch(rows, self.pack_width) if lines else rows * self.block_depth
        left = dims.maximum(left, self.few_rows.most * self.row_pitch)
        panels = min(self.block_panels, self.panels) if isinstance(self.panels, int) else self.block_panels
        # The extra vector keeps a tile's rows out of each other's cache sets.
        self.stride = panels * self.width + WIDTH
        runs = dims.maximum(rows * self.block_spans, (depth // self.run_spacing + 1) * self.few_rows.most)
        self.areas = {
            "totals": scratch.reserve(F32, rows * self.stride if self.op.is_promoted else 0),
            "partials": scratch.reserve(dot.lane, 0 if self.tile_promotes else rows * self.stride),
            "left": scratch.reserve(dot.element, left + 2 * self.pack_width),
            "results": scratch.reserve(carrier(self.op.spec.element), (rows + 1) * WIDTH if self.joined_rows else 0),
            "offsets": scratch.reserve(I32, depth // lines.run if lines else 0),
            "right": scratch.reserve(dot.word, dims.round_up(self.block_steps, WIDTH) * self.width),
            "row terms": scratch.reserve(I32, runs * self.row_terms.run_size),
            "column terms": scratch.reserve(I32, self.block_spans * self.column_terms.run_size),
        }

    @property
    def joined_rows(self) -> int:
        """How many rows fill a few whole vectors, if the rows are so short that the epilogue takes them together."""
        if self.op.routed or self.columns not in SHORT_ROWS or dims.at_least(WIDTH - 1, self.rows):
            return 0
        return WIDTH // math.gcd(dims.evaluate(self.columns, {}), WIDTH)

    @property
    def finish_width(self) -> int:
        """How many sums the epilogue takes at once. Two registers of them hide each other's latencies."""
        return max(WIDTH, math.gcd(dims.multiple(self.columns), self.width, 2 * self.dot.target.lanes))

    @property
    def pack_width(self) -> int:
        """How many elements of a row are packed at once."""
        return max(WIDTH, CACHE_LINE // self.dot.element.storage.itemsize)

    @property
    def known_rows(self) -> int:
        """Tiles run over this many rows at a time, give or take whole tiles of `tile_rows`. 0 if that is not known."""
        count = self.lines.places.size if self.lines else self.rows
        is_known = self.cuts_rows and (not self.lines or count in (self.grain, self.rows))
        return count if isinstance(count, int) and is_known and not self._is_matrix(self.tile_rows) else 0

    @cached_property
    def tiles(self) -> list[Tile]:
        """The tallest tile, and lower ones for the rows that it leaves."""
        if not (count := self.known_rows):
            tallest = self._tile(self.tile_rows)
            return [tallest, *(self._tile(rows) for rows in (4, 2, 1) if rows < tallest.least_rows)]
        heights = min(self.tile_rows, count), count % self.tile_rows
        if count == self.grain or self.row_parts(self.rows) == 1:
            # No task cuts these rows, so tiles can share them evenly. A very low one would wait for its own sums.
            turns = math.ceil(count / self.tile_rows)
            heights = math.ceil(count / turns), count // turns
        return [self._tile(rows) for rows in dict.fromkeys(heights) if rows]

    def next_height(self, remaining: Val) -> Val:
        """The rows of the next tile: the tallest that the `remaining` rows are enough for."""
        code, (*taller, lowest) = remaining.code, self.tiles
        height = code.dim(lowest.rows)
        for tile in reversed(taller):
            least = tile.least_rows
            if self.known_rows % tile.rows and lowest.rows == tile.rows - 1:
                # Rows that are shared evenly end with one lower tile for each row that tall ones would lack.
                least = lowest.rows * (-self.known_rows % tile.rows) + 1
            height = (remaining >= least).select(code.dim(tile.rows), height)
        return height

    def _is_matrix(self, rows: int) -> bool:
        return isinstance(self.dot, MatrixDot) and rows == self.dot.tile_rows

    def _tile(self, rows: int) -> Tile:
        dot, is_matrix = self.dot, self._is_matrix(rows)
        # Two tiles should prefetch all of the next packed weights. A matrix's steps are too quick for two lines each.
        needs_two_lines = dot.group > 1 and self.right.panel_row_bytes > 2 * CACHE_LINE and not is_matrix
        is_cached = self.lines and dims.at_least(CACHED_BYTES, self.right.spec.nbytes)
        is_one_call = dims.at_least(self.block_depth, self.op.depth) and not (self.op.periods or self.op.has_start)
        return (MatrixTile if is_matrix else Tile)(
            dot,
            rows,
            self.tile_columns,
            left_stride=self.left_stride,
            left_width=1,
            run_steps=self.run_steps,
            right_stride=self.width if self.reads_panels_in_place else self.tile_columns,
            sums_stride=self.stride,
            promotes=self.tile_promotes,
            continues=not is_one_call,
            span_steps=self.span_depth // dot.group,
            spans=self.block_spans,
            row_terms=self.row_terms,
            column_terms=self.column_terms,
            lines_per_step=0 if is_cached else 2 if needs_two_lines else 1,
            fetches_rows=self.left.buffer is not None and not self.op.routed,
            cuts_runs=self.cuts_runs,
            skips=self.padding is not None,
        )

    def least_row_parts(self, rows: Dim) -> Dim:
        return dims.ceil_div(dims.ceil_div(rows, self.grain), self.block_rows // self.grain)

    def row_parts(self, wanted: Dim) -> Dim:
        """Into how many parts to cut the rows: as `wanted`, but none larger than a cache block or needlessly small."""
        return dims.maximum(
            self.least_row_parts(self.rows), dims.minimum(self.rows // max(LEAST_ROWS, self.grain), wanted)
        )

    def rows_of(self, part: Dim, parts: Dim, rows: Dim) -> tuple[Dim, Dim]:
        """The first row of one of the `parts` of `rows`, and how many it has: whole grains, but for the last."""
        first, stop = share(part, parts, dims.ceil_div(rows, self.grain))
        return first * self.grain, dims.minimum(stop * self.grain, rows) - first * self.grain

    def __str__(self) -> str:
        block = "x".join(map(str, self.op.cache_block))
        place = ", windows in place" if self.lines else ", rows in place" if self.reads_rows_in_place else ""
        place += ", skips padding" if self.padding else ""
        return f"{self.dot.name} tile {self.tile_rows}x{self.tile_columns} in blocks of {block}{place}"
