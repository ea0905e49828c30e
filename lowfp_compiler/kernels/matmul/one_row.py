"""One row: each weight is used once, so it is decoded in registers, and the memory bus sets the pace."""

from collections.abc import Callable, Sequence

from lowfp_compiler.codegen.code import Val, Variable
from lowfp_compiler.formats.narrow import FloatFormat
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.kernels.codecs.decode import decodes_as_float16, evens_then_odds, in_order
from lowfp_compiler.kernels.loops import WIDTH, Strip, strips
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.kernels.matmul.tile import CACHE_LINE
from lowfp_compiler.shapes.dims import Dim

PREFETCH_BYTES = 6144
# Independent sums that keep the FMA units busy.
CHAINS = 8


class OneRow:
    def __init__(self, sums: BlockSums) -> None:
        self.sums, self.plan, self.code = sums, sums.plan, sums.code
        right = self.plan.right
        format, width = right.spec.element, self.plan.width
        is_plain = right.panels is not None and not right.adjusts and len(sums.op.operands) == 2
        is_plain &= self.plan.dot.takes_float16_weights and decodes_as_float16(self.code.target, format, width)
        # Such weights are read as float16, which is off by a power of two that the row can take once instead.
        self.as_float16 = format if is_plain and isinstance(format, FloatFormat) else None
        self.factor = 2.0 ** (15 - self.as_float16.bias) if self.as_float16 else 1

    def copy_row(self) -> Val | None:
        """Stages the row. Says whether it can take the factor, where that is in doubt."""
        sums, code, staged = self.sums, self.code, self.sums.memory["left"]
        sums.copy_left(0, 0, sums.op.depth, staged)
        if self.factor == 1:
            return None
        largest = Variable(code.constant(0, F32, WIDTH))
        for k, strip in strips(code, 0, sums.op.depth):
            values = staged.at(k).load(WIDTH, strip.mask) * self.factor
            staged.at(k).store(values)
            largest.set(largest.get().maximum(abs(values)))
        return largest.get().fold(Val.maximum) <= F32.largest

    def emit(self) -> None:
        plan, block, code = self.plan, self.sums.block, self.code
        # Several panels side by side give more chains, and more streams for the hardware to prefetch.
        together = max(1, CHAINS * code.target.lanes // plan.width) if plan.right.is_padded(plan.width) else 1
        together = (
            min(together, 1 if plan.right.bytes_per_step < CACHE_LINE else 2, plan.panels)
            if isinstance(plan.panels, int)
            else 1
        )
        groups = (block.stop_panel - block.first_panel) // together
        if together > 1:
            with code.loop(0, groups) as group:
                self._panels(
                    [block.first_panel + member * groups + group for member in range(together)], Strip(plan.width)
                )
        with code.loop(block.first_panel + (groups * together if together > 1 else 0), block.stop_panel) as panel:
            for strip in self.sums.panel_strips(panel):
                self._panels([panel], strip)

    def _panels(self, panels: Sequence[Dim], strip: Strip) -> None:
        sums, plan, code = self.sums, self.plan, self.code
        totals = [Variable(code.constant(0, F32, strip.width)) for _ in panels]
        with sums.spans() as (start, stop):
            partials = [Variable(sums.first_partial(0, panel, start, strip)) for panel in panels]
            with code.periods(start, stop, plan.right.periods) as (first, last):
                readers = [self._reader(first, panel, strip) for panel in panels]
                for panel in panels if plan.right.periods else ():
                    plan.right.prefetch_scales(sums.emitter, sums.column_index(first, panel))

                def operands(k: Dim) -> list[tuple[Val, Val]]:
                    for panel in panels:
                        self._prefetch(k, panel)
                    return [(sums.memory["left"].at(k).load(), read(k)) for read in readers]

                plan.dot.add(code, partials, first, last, operands)
            for panel, partial, total in zip(panels, partials, totals, strict=True):
                if plan.is_promoted:
                    total.set(sums.promoted(self._in_order(partial.get()), total.get(), 0, panel, start, strip))
                else:
                    sums.sums("partials", 0, panel * plan.width).store(partial.get())
        for panel, total in zip(panels, totals, strict=True) if plan.is_promoted else ():
            sums.sums("totals", 0, panel * plan.width).store(total.get())

    def _reader(self, first: Dim, panel: Dim, strip: Strip) -> Callable[[Dim], Val]:
        sums, right, format = self.sums, self.plan.right, self.as_float16
        if format is None:
            return sums.columns_from(first, panel, strip)
        return lambda k: evens_then_odds(right.codes(sums.emitter, sums.column_index(k, panel), strip), format)

    def _in_order(self, sums: Val) -> Val:
        return in_order(sums) if self.as_float16 else sums

    def _prefetch(self, k: Dim, panel: Dim) -> None:
        right = self.plan.right
        if packed := right.packed_bytes(self.sums.emitter, self.sums.column_index(k, panel)):
            for line in range(0, right.bytes_per_step, CACHE_LINE):
                packed.at(PREFETCH_BYTES + line).prefetch(level=2)
