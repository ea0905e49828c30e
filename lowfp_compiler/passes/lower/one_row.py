"""One row: each weight is used once, so it is decoded in registers, and the memory bus sets the pace."""

from collections.abc import Callable, Sequence

from lowfp_compiler.codegen.code import Val, Variable
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.formats.narrow import FloatFormat
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.passes.lower.block import BlockSum
from lowfp_compiler.passes.lower.decode import decodes_as_float16, evens_then_odds, in_order
from lowfp_compiler.passes.lower.loops import WIDTH, Strip, strips
from lowfp_compiler.passes.lower.tiles import CACHE_LINE

PREFETCH_BYTES = 6144
# Independent sums that keep the FMA units busy.
CHAINS = 8


class OneRow:
    def __init__(self, sums: BlockSum) -> None:
        self.sums, self.product, self.code = sums, sums.product, sums.code
        right = self.product.right
        format, width = right.spec.element, self.product.width
        is_plain = right.panels is not None and not right.adjusts and len(sums.op.operands) == 2
        is_plain &= self.product.summing.accumulator.name == "f32" and decodes_as_float16(
            self.code.target, format, width
        )
        # Such weights are read as float16, which is off by a power of two that the row can take once instead.
        self.as_float16 = format if is_plain and isinstance(format, FloatFormat) else None
        self.factor = 2.0 ** (15 - self.as_float16.bias) if self.as_float16 else 1

    def stage(self) -> Val | None:
        """Stages the row. Says whether it can take the factor, where that is in doubt."""
        sums, code, staged = self.sums, self.code, self.sums.memory["left"]
        sums.stage_left(0, 0, sums.op.depth, staged)
        if self.factor == 1:
            return None
        largest = Variable(code.constant(0, F32, WIDTH))
        for k, strip in strips(code, 0, sums.op.depth):
            values = staged.at(k).load(WIDTH, strip.mask) * self.factor
            staged.at(k).store(values)
            largest.set(largest.get().maximum(abs(values)))
        return largest.get().fold(Val.maximum) <= F32.largest

    def emit(self) -> None:
        product, block, code = self.product, self.sums.block, self.code
        # Several panels side by side give more chains, and more streams for the hardware to prefetch.
        together = max(1, CHAINS * code.target.lanes // product.width) if product.right.is_padded(product.width) else 1
        together = (
            min(together, 1 if product.right.bytes_per_step < CACHE_LINE else 2, product.panels)
            if isinstance(product.panels, int)
            else 1
        )
        groups = (block.stop_panel - block.first_panel) // together
        if together > 1:
            with code.loop(0, groups) as group:
                self._panels(
                    [block.first_panel + member * groups + group for member in range(together)], Strip(product.width)
                )
        with code.loop(block.first_panel + (groups * together if together > 1 else 0), block.stop_panel) as panel:
            for strip in self.sums.panel_strips(panel):
                self._panels([panel], strip)

    def _panels(self, panels: Sequence[Dim], strip: Strip) -> None:
        sums, product, code = self.sums, self.product, self.code
        totals = [Variable(code.constant(0, F32, strip.width)) for _ in panels]
        with sums.spans() as (start, stop):
            partials = [Variable(sums.first_partial(0, panel, start, strip)) for panel in panels]
            with code.periods(start, stop, product.right.periods) as (first, last):
                readers = [self._reader(first, panel, strip) for panel in panels]
                for panel in panels if product.right.periods else ():
                    product.right.prefetch_scales(sums.reader, sums.column_index(first, panel))

                def factors(k: Dim) -> list[tuple[Val, Val]]:
                    for panel in panels:
                        self._prefetch(k, panel)
                    return [(sums.memory["left"].at(k).load(), read(k)) for read in readers]

                product.summing.add(code, partials, first, last, factors)
            for panel, partial, total in zip(panels, partials, totals, strict=True):
                if product.is_promoted:
                    total.set(sums.promoted(self._in_order(partial.get()), total.get(), 0, panel, start, strip))
                else:
                    sums.sums("partials", 0, panel * product.width).store(partial.get())
        for panel, total in zip(panels, totals, strict=True) if product.is_promoted else ():
            sums.sums("totals", 0, panel * product.width).store(total.get())

    def _reader(self, first: Dim, panel: Dim, strip: Strip) -> Callable[[Dim], Val]:
        sums, right, format = self.sums, self.product.right, self.as_float16
        if format is None:
            return sums.columns_from(first, panel, strip)
        return lambda k: evens_then_odds(right.codes(sums.reader, sums.column_index(k, panel), strip), format)

    def _in_order(self, sums: Val) -> Val:
        return in_order(sums) if self.as_float16 else sums

    def _prefetch(self, k: Dim, panel: Dim) -> None:
        right = self.product.right
        if packed := right.packed_bytes(self.sums.reader, self.sums.column_index(k, panel)):
            for line in range(0, right.bytes_per_step, CACHE_LINE):
                packed.at(PREFETCH_BYTES + line).prefetch(level=2)
