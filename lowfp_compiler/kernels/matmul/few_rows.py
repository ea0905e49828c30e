"""A few rows: each weight is used only a few times, so it is decoded in registers, and the memory bus sets the pace.

pack the rows
for each panel, or for one row two side by side:
    for each span, for each `height` rows:
        for each step: partial = dot.step(each row's word, the panel's words, partial)
        total += partial * scales
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.formats.catalog import E8M0
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BOOL, F32
from lowfp_compiler.kernels.codecs.decode import inverse_order
from lowfp_compiler.kernels.codecs.shortcuts import Shortcut, find_shortcut
from lowfp_compiler.kernels.loops import CACHE_LINE, WIDTH, Strip, mirrored, strips
from lowfp_compiler.kernels.matmul.dot.base import PanelRun, Terms
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.kernels.matmul.tile import promote
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import QuantizedSpec

PREFETCH_BYTES = 6144
SCALE_ROWS_AHEAD = 8
# Independent sums that keep the multipliers busy.
CHAINS = 8
# A second stream of weights starts cold, whereas the kernel before has prefetched the first. It pays with this many.
LONG_STREAM = 2**25


class FewRows:
    """Sums `height` rows at a time. Where those go past the block's last row, they repeat it.

    If the weights have a decoding shortcut that leaves out a power of two, the rows take that factor instead.
    """

    def __init__(self, sums: BlockSums, height: int) -> None:
        self.sums, self.plan, self.code, self.dot = sums, sums.plan, sums.code, sums.plan.dot
        self.height, repeats = height, self.plan.few_rows.served_by(height)[-1] > height
        self.turns = self.code.materialize(dims.ceil_div(sums.block.rows, height)) if repeats else 1
        self.shortcut = self._find_shortcut()
        self.factor = self.shortcut.factor if self.shortcut else 1
        self.no_overflow = Variable(self.code.constant(1, BOOL))

    def _find_shortcut(self) -> Shortcut | None:
        right = self.plan.right
        format, scale = right.spec.element, right.spec.scale if isinstance(right.spec, QuantizedSpec) else None
        # Only a scale that is a power of two commutes exactly with the factor.
        is_exact = (not right.adjusts or scale == E8M0) and not (right.is_shifted or right.merges)
        is_plain = right.panels is not None and right.layout.interleave == 1 and not self.sums.op.has_start
        if is_exact and is_plain and self.dot.takes_shortcuts and isinstance(format, Format):
            return find_shortcut(self.code.target, format, right.layout.coding, self.plan.width)
        return None

    @property
    def may_fail(self) -> bool:
        """Whether the factor can change what overflows. If it does, the loops for many rows must take over."""
        return self.factor != 1

    def emit(self) -> Val:
        """Gives a flag that says whether the sums are right."""
        with self.code.loop(0, self.turns * self.height) as row:
            self._pack_row(row)
        with self.code.when(self.no_overflow.get()):
            self._sum_panels()
        return self.no_overflow.get()

    def _source_row(self, row: Dim) -> Dim:
        return dims.minimum(row, self.sums.block.rows - 1) if self.height > 1 else 0

    def _packed(self, row: Dim, k: Dim) -> Pointer:
        return self.sums.memory["left"].at(row * self.plan.row_pitch + k - self.sums.start)

    def _terms_of(self, row: Dim, k: Dim) -> Dim:
        """The number of a row's run in the table of terms."""
        return k // self.plan.run_spacing * self.plan.few_rows.most + row

    def _pack_row(self, row: Dim) -> None:
        sums, code, source = self.sums, self.code, self.code.materialize(self._source_row(row))
        sums.pack_row(source, sums.start, sums.stop, self._packed(row, sums.start))
        if self.dot.row_term_names or sums.op.adds_offsets:
            with sums.spans(sums.op.periods) as span, self._runs(*span) as (first, last):
                sums.store_row_terms(source, first, last, self._packed(row, first), self._terms_of(row, first))
        if self.factor != 1:
            largest = Variable(code.constant(0, F32, WIDTH))
            for k, strip in strips(code, sums.start, sums.stop):
                values = self._packed(row, k).load(WIDTH, strip.mask) * self.factor
                self._packed(row, k).store(values)
                largest.set(largest.get().maximum(abs(values)))
            self.no_overflow.set(self.no_overflow.get() & (largest.get().fold(Val.maximum) <= F32.largest))

    @contextmanager
    def _runs(self, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Cuts a span where the scale on the operand changes, or else into pieces that have terms of their own."""
        plan, dot, code = self.plan, self.dot, self.code
        has_terms = dot.row_term_names or dot.column_term_names
        if has_terms and not any(dims.at_least(plan.block_depth, span) for span in plan.op.periods):
            runs = code.chunks(start, stop, plan.block_depth)
        else:
            runs = code.periods(start, stop, plan.right.periods if dot.group == 1 else [])
        with runs as run:
            yield run

    def _sum_panels(self) -> None:
        plan, block, code = self.plan, self.sums.block, self.code
        # Two panels side by side give more chains, and more streams for the hardware to prefetch.
        has_room = CHAINS * code.target.lanes >= 2 * self.height * plan.width and not self.dot.pairs_rows
        is_streamed = plan.right.is_padded(plan.width) and plan.right.panel_row_bytes > CACHE_LINE // 2
        is_worth_it = self.dot.group == 1 or dims.at_least(plan.right.spec.size, LONG_STREAM)
        pairs: Dim = 0
        if has_room and is_streamed and is_worth_it and isinstance(plan.panels, int) and plan.panels > 1:
            pairs = (block.stop_panel - block.first_panel) // 2
            with self._in_turn(0, pairs) as pair:
                self._sum([block.first_panel + pair, block.first_panel + pairs + pair], Strip(plan.width))
        with self._in_turn(block.first_panel + 2 * pairs, block.stop_panel) as panel:
            for strip in self.sums.panel_strips(panel):
                self._sum([panel], strip)

    @contextmanager
    def _in_turn(self, start: Dim, stop: Dim) -> Iterator[Dim]:
        backward = self.sums.emitter.runs_backward
        with self.code.loop(start, stop) as number:
            yield number if backward == 0 else self.code.materialize(mirrored(number, start, stop, backward))

    def _total(self, row: Dim, panel: Dim) -> Pointer:
        return self.sums.sums("totals" if self.plan.op.is_promoted else "partials", row, panel * self.plan.width)

    def _sum(self, panels: Sequence[Dim], strip: Strip) -> None:
        sums, code, is_promoted = self.sums, self.code, self.plan.op.is_promoted
        if is_promoted:
            with code.loop(0, self.turns * self.height) as row:
                for panel in panels:
                    self._total(row, panel).store(code.constant(0, F32, strip.width))
        with sums.emitter.unless_stopped(), sums.spans(sums.op.periods) as span, code.loop(0, self.turns) as turn:
            rows = [turn * self.height + number for number in range(self.height)]
            partials = {
                (row, panel): Variable(sums.first_partial(self._source_row(row), panel, span[0], strip))
                for row, panel in product(rows, panels)
            }
            with self._runs(*span) as run:
                self._add_run({panel: sums.panel_run(panel, strip, *run) for panel in panels}, partials)
            for (row, panel), partial in partials.items():
                found = partial.get().shuffle(inverse_order(self.shortcut.order)) if self.shortcut else partial.get()
                if is_promoted:
                    # Left alone, LLVM would hold the totals in registers that the loop needs.
                    total = self._total(row, panel).load(strip.width, volatile=True)
                    columns = sums.column_scales(panel, span[0], strip)
                    found = promote(self.dot.finish(found), total, self._row_scale(row, span[0]), columns)
                self._total(row, panel).store(found)

    def _row_scale(self, row: Dim, k: Dim) -> Terms:
        if self.plan.op.adds_offsets:
            return self.plan.row_terms.load(self.sums.memory["row terms"], self._terms_of(row, k))
        return self.sums.row_scale(self._source_row(row), k)

    def _add_run(self, runs: Mapping[Dim, PanelRun], partials: Mapping[tuple[Dim, Dim], Variable]) -> None:
        """`runs` has each panel's, and `partials` one for each row and panel."""
        plan, dot, (start, stop) = self.plan, self.dot, next((run.start, run.stop) for run in runs.values())
        steps, streams, terms = dims.ceil_div(stop - start, dot.group), {}, {}
        for panel, run in runs.items():
            plan.right.prefetch_scales(run.emitter, run.at(start), SCALE_ROWS_AHEAD)
            streams[panel] = self._stream(run)
            terms[panel] = dot.column_terms(run, streams[panel], steps)
        for (row, panel), partial in partials.items():
            table, number = self.sums.memory["row terms"], self._terms_of(row, start)
            own = plan.row_terms.load(table, number) if dot.row_term_names else {}
            partial.set(dot.begin(partial.get(), own, terms[panel]))

        def operands(step: Dim) -> list[tuple[Val, Val]]:
            words = {panel: stream(step) for panel, stream in streams.items()}
            return [(self._packed(row, start).of(dot.word).at(step).load(), words[panel]) for row, panel in partials]

        dot.add(self.code, list(partials.values()), 0, steps, operands)

    def _stream(self, run: PanelRun) -> Callable[[Dim], Val]:
        """Gives a panel's words for each step of a run, and prefetches those further on."""
        right = self.plan.right
        row_bytes = right.panel_row_bytes or self.plan.width * right.spec.element.storage.itemsize
        step_bytes = row_bytes * self.dot.group // right.layout.interleave
        decoded = self._shortcut_columns(run, self.shortcut) if self.shortcut else self.dot.column_words(run)

        def words(step: Dim) -> Val:
            k = run.start + step * self.dot.group
            if packed := right.packed_bytes(run.emitter, run.at(k)) or right.stored_bytes(run.emitter, run.at(k)):
                for line in range(0, step_bytes, CACHE_LINE):
                    packed.at(PREFETCH_BYTES + line).prefetch(level=2)
            return decoded(k)

        return words

    def _shortcut_columns(self, run: PanelRun, shortcut: Shortcut) -> Callable[[Dim], Val]:
        right = self.plan.right

        def bare(k: Dim) -> Val:
            return shortcut.decode(right.stored(run.emitter, run.at(k)))

        def scales_at(k: Dim) -> Val | None:
            scales = right.adjustments(run.emitter, run.at(k), run.strip).scale
            if scales is not None and self.may_fail:
                # Without the factor, a weight could stay finite although its true value overflows.
                self.no_overflow.set(
                    self.no_overflow.get() & ~(scales > F32.largest / right.spec.element.largest).any()
                )
            return None if scales is None else scales.splat(run.strip.width).shuffle(shortcut.order)

        held = scales_at(run.start) if right.periods else None

        def columns(k: Dim) -> Val:
            scales = scales_at(k) if held is None else held
            return bare(k) if scales is None else bare(k) * scales

        return columns
