"""One row: each weight is used once, so it is decoded in registers, and the memory bus sets the pace.

pack the row
for each panel, or two side by side:
    for each span:
        for each step: partial = dot.step(the row's word, the panel's words, partial)
        total += partial * scales
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lowfp_compiler.codegen.code import Val, Variable
from lowfp_compiler.formats.catalog import E8M0
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BOOL, F32
from lowfp_compiler.kernels.codecs.decode import undone
from lowfp_compiler.kernels.codecs.shortcuts import Shortcut, find_shortcut
from lowfp_compiler.kernels.loops import CACHE_LINE, WIDTH, Strip, strips
from lowfp_compiler.kernels.matmul.dot.base import PanelRun
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Part, QuantizedSpec

PREFETCH_BYTES = 6144
SCALE_ROWS_AHEAD = 8
# Independent sums that keep the multipliers busy.
CHAINS = 8


class OneRow:
    """If the weights have a decoding shortcut that leaves out a power of two, the row takes that factor instead."""

    def __init__(self, sums: BlockSums) -> None:
        self.sums, self.plan, self.code, self.dot = sums, sums.plan, sums.code, sums.plan.dot
        self.shortcut = self._find_shortcut()
        self.factor = self.shortcut.factor if self.shortcut else 1
        self.no_overflow = Variable(self.code.constant(1, BOOL))

    def _find_shortcut(self) -> Shortcut | None:
        right = self.plan.right
        format, scale = right.spec.element, right.spec.scale if isinstance(right.spec, QuantizedSpec) else None
        # Only a scale that is a power of two commutes exactly with the factor.
        is_exact = (not right.adjusts or scale == E8M0) and Part.ZERO_POINTS not in right.parts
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
        self._pack_row()
        with self.code.when(self.no_overflow.get()):
            self._sum_panels()
        return self.no_overflow.get()

    def _pack_row(self) -> None:
        sums, code, packed = self.sums, self.code, self.sums.memory["left"]
        sums.pack_row(0, 0, sums.op.depth, packed)
        if self.dot.row_term_names:
            with sums.spans(sums.op.periods) as span, self._runs(*span) as (first, last):
                sums.store_row_terms(0, first, last, packed.at(first), first // self.plan.run_spacing)
        if self.factor != 1:
            largest = Variable(code.constant(0, F32, WIDTH))
            for k, strip in strips(code, 0, sums.op.depth):
                values = packed.at(k).load(WIDTH, strip.mask) * self.factor
                packed.at(k).store(values)
                largest.set(largest.get().maximum(abs(values)))
            self.no_overflow.set(largest.get().fold(Val.maximum) <= F32.largest)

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
        has_room = CHAINS * code.target.lanes >= 2 * plan.width and not self.dot.pairs_rows
        is_streamed = plan.right.is_padded(plan.width) and plan.right.panel_row_bytes > CACHE_LINE // 2
        pairs: Dim = 0
        if has_room and is_streamed and isinstance(plan.panels, int) and plan.panels > 1:
            pairs = (block.stop_panel - block.first_panel) // 2
            with code.loop(0, pairs) as pair:
                self._sum([block.first_panel + pair, block.first_panel + pairs + pair], Strip(plan.width))
        with code.loop(block.first_panel + 2 * pairs, block.stop_panel) as panel:
            for strip in self.sums.panel_strips(panel):
                self._sum([panel], strip)

    def _sum(self, panels: Sequence[Dim], strip: Strip) -> None:
        sums, plan, code = self.sums, self.plan, self.code
        # Short of registers, LLVM would keep a total in one, and load the shortcut's constants again at every step.
        is_crowded = bool(self.shortcut) and 2 * len(panels) * strip.width >= code.target.registers * code.target.lanes
        totals = [Variable(code.constant(0, F32, strip.width), spilled=is_crowded) for _ in panels]
        with sums.emitter.unless_stopped(), sums.spans(sums.op.periods) as (start, stop):
            partials = [Variable(sums.first_partial(0, panel, start, strip)) for panel in panels]
            with self._runs(start, stop) as run:
                self._add_run([sums.panel_run(panel, strip, *run) for panel in panels], partials)
            for panel, partial, total in zip(panels, partials, totals, strict=True):
                ordered = partial.get().shuffle(undone(self.shortcut.order)) if self.shortcut else partial.get()
                if plan.op.is_promoted:
                    total.set(sums.promoted(ordered, total.get(), 0, panel, start, strip))
                else:
                    sums.sums("partials", 0, panel * plan.width).store(ordered)
        if plan.op.is_promoted:
            for panel, total in zip(panels, totals, strict=True):
                sums.sums("totals", 0, panel * plan.width).store(total.get())

    def _add_run(self, runs: Sequence[PanelRun], partials: Sequence[Variable]) -> None:
        plan, dot, memory, start = self.plan, self.dot, self.sums.memory, runs[0].start
        steps, streams = dims.ceil_div(runs[0].stop - start, dot.group), list(map(self._stream, runs))
        row_terms = plan.row_terms.load(memory["row terms"], start // plan.run_spacing) if dot.row_term_names else {}
        for run, words, partial in zip(runs, streams, partials, strict=True):
            plan.right.prefetch_scales(run.emitter, run.at(start), SCALE_ROWS_AHEAD)
            partial.set(dot.begin(partial.get(), row_terms, dot.column_terms(run, words, steps)))
        row = memory["left"].at(start).of(dot.word)
        dot.add(self.code, partials, 0, steps, lambda step: [(row.at(step).load(), words(step)) for words in streams])

    def _stream(self, run: PanelRun) -> Callable[[Dim], Val]:
        """Gives a panel's words for each step of a run, and prefetches those further on."""
        right = self.plan.right
        decoded = self._shortcut_columns(run, self.shortcut) if self.shortcut else self.dot.column_words(run)

        def words(step: Dim) -> Val:
            k = run.start + step * self.dot.group
            if packed := right.packed_bytes(run.emitter, run.at(k)):
                for line in range(0, right.panel_row_bytes * self.dot.group // right.layout.interleave, CACHE_LINE):
                    packed.at(PREFETCH_BYTES + line).prefetch(level=2)
            return decoded(k)

        return words

    def _shortcut_columns(self, run: PanelRun, shortcut: Shortcut) -> Callable[[Dim], Val]:
        right = self.plan.right

        def bare(k: Dim) -> Val:
            return shortcut.decode(right.stored(run.emitter, run.at(k)))

        def scales_at(k: Dim) -> Val | None:
            scales = right.adjustments(run.emitter, run.at(k), run.strip)[1]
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
