"""The accumulators of x86's two bfloat16 instructions, on CPUs with and without them."""

from collections.abc import Callable, Sequence

import numpy as np

from lowfp_compiler.codegen.code import Code, Val, Variable
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BF16, F32, U16, U32
from lowfp_compiler.kernels.codecs.decode import decode_to_bfloat16
from lowfp_compiler.kernels.loops import Strip
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, Operands, PanelRun, VectorDot
from lowfp_compiler.kernels.matmul.dot.plain import Fma
from lowfp_compiler.kernels.matmul.operand import MatmulOperand
from lowfp_compiler.kernels.matmul.panels import PanelLayout
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes.dims import Dim, Shape


class FmaPairs(Fma):
    """`bf16-dot` without its instruction: each odd k is added before the even one below it."""

    name = "fma-pairs"
    accumulators = (Accumulator.BF16_DOT,)
    steps_together = 2

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        with code.loop(0, (stop - start) // 2) as pair:
            self.add_step(partials, operands(start + 2 * pair + 1))
            self.add_step(partials, operands(start + 2 * pair))
        with code.when(code.dim((stop - start) % 2).eq(1)):
            self.add_step(partials, operands(stop - 1))


class FmaChains(Fma):
    """`bf16-amx` without AMX: in each group, the even k make one chain and the odd k another."""

    name = "fma-chains"
    accumulators = (Accumulator.BF16_AMX,)

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        def every_other(first: Dim, end: Dim) -> list[Val]:
            chains = [Variable(code.constant(0, F32, partial.width)) for partial in partials]
            with code.loop(0, (end - first + 1) // 2) as pair:
                self.add_step(chains, operands(first + 2 * pair))
            return [chain.get() for chain in chains]

        # One chain at a time needs no more registers than a plain sum.
        with code.chunks(start, stop, self.op.accumulator.group) as (first, end):
            for partial, even, odd in zip(partials, every_other(first, end), every_other(first + 1, end), strict=True):
                partial.set(partial.get() + (even + odd))


class Bfloat16Pairs(DotKernel):
    """Packs both operands as words of two bfloat16."""

    group = 2
    element = U16

    @property
    def panel_layout(self) -> PanelLayout:
        is_aligned = all(period % self.group == 0 for period in self.op.periods)
        has_bare_codes = isinstance(self.right.spec.element, Format) and not (self.right.adjusts or self.right.merges)
        return PanelLayout(self.group if is_aligned and has_bare_codes else 1)

    def pack(self, operand: MatmulOperand, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val:
        if operand.spec.element is not BF16:
            return (operand.elements(emitter, index, strip).bitcast(U32) >> 16).cast(U16)
        bits, least = operand.codes(emitter, index, strip), int(np.float32(operand.flushed_below).view(np.uint32))
        return ((bits & 0x7FFF) < least >> 16).select(0, bits)

    def column_words(self, run: PanelRun) -> Callable[[Dim], Val]:
        format, layout = self.right.spec.element, self.right.layout
        if not isinstance(format, Format) or layout != self.panel_layout or layout.interleave == 1:
            return super().column_words(run)
        return lambda k: decode_to_bfloat16(self.right.stored(run.emitter, run.at(k)), format).bitcast(self.word)


class Bfloat16Dot(Bfloat16Pairs, VectorDot):
    """`vdpbf16ps`, which adds two products to each float32 lane."""

    name = "vdpbf16ps"

    def is_usable(self) -> bool:
        has_it = self.target.has_avx512 and "avx512bf16" in self.target.features
        return has_it and self.op.accumulator is Accumulator.BF16_DOT

    @property
    def is_slow_here(self) -> bool:
        return self.target.has_slow_bfloat16_dot

    def instruction(self, left: Val, right: Val, partial: Val) -> Val:
        operands = partial, left.bitcast(BF16), right.bitcast(BF16)
        return partial.code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", operands, F32, partial.width)
