"""The register tile of a matmul: a few rows by a few vectors of sums that stay in registers.

for each span of the packed operands:
    partial = dot.begin(0, or the sums so far)
    for each step: partial = dot.step(the rows' words, the columns' words, partial)
    sums = sums + dot.finish(partial) * scales if the tile promotes, or else partial
"""

from dataclasses import dataclass
from typing import NamedTuple

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val, Variable
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import F32, I32, I64, U8
from lowfp_compiler.kernels.arithmetic import fma
from lowfp_compiler.kernels.loops import CACHE_LINE
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, Terms
from lowfp_compiler.kernels.matmul.operand import times
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# Tiles prefetch in runs of this many lines, which is one row of a packed block.
RUN_LINES = 8
# The terms beside those of the dot kernel: a span's scale, and the columns' offsets or what a row multiplies them by.
SCALE, OFFSET = "scale", "offset"
# A run up to this long is written out. Where windows overlap, their rows then share loads.
MOST_UNROLLED = 8


def promote(partial: Val, total: Val, row: Terms, columns: Terms) -> Val:
    scale = times(row.get(SCALE), columns.get(SCALE))
    total = total + partial if scale is None else fma(partial, scale, total)
    return fma(row[OFFSET], columns[OFFSET], total) if OFFSET in columns else total


class TermTable(NamedTuple):
    """Lays out terms: for each run of K, each name's values for `width` columns, or for one row."""

    names: tuple[str, ...]
    width: int = 1

    @property
    def run_size(self) -> int:
        return len(self.names) * self.width

    def store(self, table: Pointer, run: Dim, terms: dict[str, Val]) -> None:
        for slot, name in enumerate(self.names):
            table.at(run * self.run_size + slot * self.width).store(terms[name].splat(self.width).bitcast(I32))

    def load(self, table: Pointer, run: Dim, lanes: int = 1) -> dict[str, Val]:
        first = table.at(run * self.run_size)
        return {
            name: first.at(slot * self.width).of(F32 if name in (SCALE, OFFSET) else I32).load(lanes)
            for slot, name in enumerate(self.names)
        }


class TileArguments(NamedTuple):
    """Each step also prefetches, in runs that begin at `ahead` and are `ahead_stride` bytes apart."""

    left: Pointer
    # Where each run of a row's steps begins, in words from `left`.
    offsets: Pointer
    right: Pointer
    sums: Pointer
    row_terms: Pointer
    column_terms: Pointer
    ahead: Pointer
    ahead_stride: Dim
    steps: Dim
    # Zero if `sums` hold nothing yet.
    continues: Dim
    # How many of the tile's rows are used.
    rows: Dim
    # How many steps of the first run lie before this call.
    steps_before: Dim = 0
    # How many of the `steps` to leave out, at their start.
    skipped: Dim = 0


@dataclass(frozen=True)
class Tile:
    """A function that all kernels share. It reads packed operands, so it knows no format.

    If it `promotes`, spans of `span_steps` begin and end within one call, and the sums in memory are float32 totals.
    Otherwise they are partial sums, which it carries on. Strides count words, sums or terms.
    """

    dot: DotKernel
    rows: int
    columns: int
    left_stride: int
    # How many words a row has for each step: one for all columns, or else one for each lane.
    left_width: int
    # If not 0, a row is runs of this many steps, which begin at the `offsets`.
    run_steps: int
    right_stride: int
    sums_stride: int
    promotes: bool
    # Whether a call may find sums that an earlier one left.
    continues: bool
    span_steps: int
    # The most spans that one call sums.
    spans: int
    row_terms: TermTable
    column_terms: TermTable
    lines_per_step: int
    # Whether it may be asked to prefetch rows. Weights alone lie in one piece, whose addresses take fewer instructions.
    fetches_rows: bool = False
    # Whether a span may begin or end inside a run.
    cuts_runs: bool = False
    # Whether it may be asked to leave out its first steps.
    skips: bool = False

    @property
    def least_rows(self) -> int:
        """The fewest rows that it is called for."""
        return self.rows

    @property
    def name(self) -> str:
        strides = self.left_stride, self.left_width, self.run_steps, self.right_stride, self.sums_stride
        sizes = *strides, self.span_steps, self.spans, self.column_terms.width
        scales = SCALE in self.row_terms.names, SCALE in self.column_terms.names, OFFSET in self.row_terms.names
        flags = self.promotes, not self.continues, *scales, self.fetches_rows, self.cuts_runs, self.skips
        letters = "".join(letter for letter, flag in zip("pfrcoaxs", flags, strict=True) if flag)
        parts = "tile", self.dot.variant, f"{self.rows}x{self.columns}", *sizes, letters, self.lines_per_step
        return "_".join(map(str, parts))

    def call(self, code: Code, arguments: TileArguments) -> None:
        if self.name not in code.library.functions:
            self._define(code.library)
        code.call(self.name, *arguments)

    def _define(self, library: Library) -> None:
        dot = self.dot
        with library.function(self.name, [*[POINTER] * 7, *[I64] * 6]) as code:
            elements = (dot.word, I32, dot.word, F32 if self.promotes else dot.lane, I32, I32, U8)
            pointers, numbers = map(Pointer, code.parameters, elements), map(code.name, code.parameters[7:])
            given = TileArguments._make((*pointers, *numbers))
            is_fresh = code.dim(given.continues if self.continues else 0).eq(0)
            first = given.skipped if self.skips else 0
            if self.spans == 1:
                self._sum_span(code, given, (first, given.steps), is_fresh)
                return
            with code.when(is_fresh):
                for row in range(self.rows):
                    given.sums.at(row * self.sums_stride).store(code.constant(0, F32, self.columns))
            with code.periods(first, given.steps, [self.span_steps]) as span:
                self._sum_span(code, given, span, None)

    def _prefetch(self, given: TileArguments, step: Dim) -> None:
        first = step * self.lines_per_step
        stride = given.ahead_stride if self.fetches_rows else RUN_LINES * CACHE_LINE
        lines = given.ahead.at(first * CACHE_LINE + first // RUN_LINES * (stride - RUN_LINES * CACHE_LINE))
        for line in range(self.lines_per_step):
            lines.at(line * CACHE_LINE).prefetch(level=2)

    def _sum_span(self, code: Code, given: TileArguments, span: tuple[Dim, Dim], is_fresh: Val | None) -> None:
        dot, number = self.dot, span[0] // self.span_steps if self.spans > 1 else 0
        rows = [given.sums.at(row * self.sums_stride) for row in range(self.rows)]

        def so_far(row: Pointer) -> Val:
            if is_fresh is None:
                # Left alone, LLVM would hold the totals in registers from span to span, and spill the partial sums.
                return row.load(self.columns, volatile=True)
            return is_fresh.select(0, row.load(self.columns))

        def terms() -> tuple[list[dict[str, Val]], dict[str, Val]]:
            by_row = [self.row_terms.load(given.row_terms, row * self.spans + number) for row in range(self.rows)]
            return by_row, self.column_terms.load(given.column_terms, number, self.columns)

        zero, (by_row, by_column) = code.constant(0, dot.lane, self.columns), terms()
        partials = [Variable(zero) for _ in rows]
        if not self.promotes and is_fresh is not None:
            # A branch, since loading sums only to discard them would wait for L2.
            with code.when(~is_fresh):
                for row, partial in zip(rows, partials, strict=True):
                    partial.set(row.load(self.columns))
        for partial, own in zip(partials, by_row, strict=True):
            partial.set(dot.begin(partial.get(), own, by_column))
        self._add(code, given, partials, *span)
        # The scales are loaded only now, so that they take no registers during the sum.
        by_row, by_column = terms()
        for row, partial, own in zip(rows, partials, by_row, strict=True):
            if self.promotes:
                row.store(promote(dot.finish(partial.get()), so_far(row), own, by_column))
            else:
                row.store(partial.get())

    def _add(self, code: Code, given: TileArguments, partials: list[Variable], start: Dim, stop: Dim) -> None:
        dot, length, width = self.dot, self.run_steps, self.left_width

        def operands(words: Pointer, within: Dim, step: Dim) -> list[tuple[Val, Val]]:
            self._prefetch(given, step)
            columns = given.right.at(step * self.right_stride).load(self.columns)
            rows = (words.at(within * width).at(row * self.left_stride * width) for row in range(self.rows))
            return [(row.load(min(width, self.columns)), columns) for row in rows]

        def run_at(number: Dim) -> Pointer:
            return given.left.at(given.offsets.at(number).load().cast(I64) * width)

        has_room = self.columns == dot.columns_per_vector
        if not length:
            dot.add(code, partials, start, stop, lambda step: operands(given.left, step, step))
        elif self.cuts_runs:
            before = given.steps_before
            with code.loop((before + start) // length, dims.ceil_div(before + stop, length)) as run:
                first, words = run * length - before, run_at(run)
                low, high = map(code.materialize, (dims.maximum(first, start), dims.minimum(first + length, stop)))
                dot.add(code, partials, low, high, lambda n: operands(words, n - first, n))
        elif length % dot.steps_together:
            dot.add(code, partials, start, stop, lambda step: operands(run_at(step // length), step % length, step))
        else:
            with code.loop(start // length, stop // length) as run:
                words, first = run_at(run), run * length
                if length <= MOST_UNROLLED and has_room and dot.steps_together == 1 and not dot.has_long_steps:
                    for step in range(length):
                        dot.add(code, partials, step, step + 1, lambda n: operands(words, n, first + n))
                else:
                    dot.add(code, partials, 0, length, lambda n: operands(words, n, first + n))
