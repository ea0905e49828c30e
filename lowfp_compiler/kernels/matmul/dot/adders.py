"""Models of other hardware's adders, as docs/numerics.md defines them: aligning ones, and fixed-point registers."""

import math
from collections.abc import Sequence

from lowfp_compiler.codegen.code import Code, Val, Variable
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, F64, Wide
from lowfp_compiler.kernels.arithmetic import binade_of
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, Operands
from lowfp_compiler.shapes.dims import Dim

# Between formats whose magnitudes lie within 2 to this power either way, no product leaves float32's normal range.
MODEST_EXPONENT = 40


class TensorCore(DotKernel):
    name = "tensor-core"
    has_long_steps = True

    def is_usable(self) -> bool:
        return self.op.accumulator.is_aligned

    @property
    def lane(self) -> Wide:
        """float32 where that holds every product and every group's sum exactly, as it does for `hopper` on FP8."""

        def is_modest(element: object) -> bool:
            if not (isinstance(element, Format) and element.fits_bfloat16):
                return False
            return max(1 / element.step, element.largest, -element.lowest) <= 2.0**MODEST_EXPONENT

        adder = self.op.accumulator
        largest_sum = (adder.group + 1) * 2.0 ** ((adder.fraction_bits or 0) + 2)
        is_narrow = largest_sum <= 2**24 and adder.rounding == "toward-zero"
        return F32 if is_narrow and all(is_modest(spec.element) for spec in self.op.operand_specs[:2]) else F64

    @property
    def variant(self) -> str:
        exponents = [str(self.op.least_exponent(side)).replace("-", "n") for side in (0, 1)]
        return "_".join([super().variant, self.lane.name, *exponents])

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        with code.chunks(start, stop, self.op.accumulator.group) as group:
            self._add_group(code, partials, *group, operands)

    def _add_group(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        """Aligns every term at the largest exponent, rounds, adds exactly, and rounds again."""
        adder, highest = self.op.accumulator, 2.0 ** (127 if self.lane is F32 else 500)
        rounding, last_bit = adder.rounding, 2.0 ** -(adder.fraction_bits or 0)

        def binade(value: Val, least_exponent: int) -> Val:
            """2 to the exponent that the adder sees. Zero takes no part, and nor need what is not finite."""
            return (abs(value) > 0).select(binade_of(value).clamp(2.0**least_exponent, highest), 0)

        tops = [Variable(binade(partial.get(), F32.min_exponent)) for partial in partials]
        with code.loop(start, stop) as k:
            for top, pair in zip(tops, operands(k), strict=True):
                left, right = (binade(value, self.op.least_exponent(side)) for side, value in enumerate(pair))
                top.set((left * right).minimum(highest).maximum(top.get()))

        steps = [top.get().clamp(2.0**F32.min_exponent, highest) * last_bit for top in tops]
        for partial, step in zip(partials, steps, strict=True):
            partial.set(_to_whole(partial.get() / step, rounding))
        with code.loop(start, stop) as k:
            for partial, (left, right), step in zip(partials, operands(k), steps, strict=True):
                partial.set(partial.get() + _to_whole(left * right / step, rounding))
        for partial, step in zip(partials, steps, strict=True):
            in_steps = partial.get()
            kept = binade(in_steps, 0).maximum(1) * last_bit
            partial.set((_to_whole(in_steps / kept, rounding) * kept * step).cast(F32).cast(self.lane))


class FixedPoint(DotKernel):
    """The register is a whole number in a float64."""

    name = "fixed-point"
    has_long_steps = True
    lane = F64

    def is_usable(self) -> bool:
        return self.op.accumulator.is_fixed_point

    @property
    def unit(self) -> float:
        return self.op.last_bit(self.op.accumulator)

    @property
    def variant(self) -> str:
        return f"{super().variant}_{math.log2(self.unit):.0f}".replace("-", "n")

    def step(self, left: Val, right: Val, partial: Val) -> Val:
        adder, term = self.op.accumulator, left * right * (1 / self.unit)
        half = 2.0 ** ((adder.bits or 0) - 1)
        term = term if adder.fraction_bits is None else _to_whole(term, adder.rounding)
        if adder.overflow == "wrap":
            total = partial + (term - (term * (0.5 / half)).floor() * (2 * half))
            return (total >= half).select(total - 2 * half, total)
        total = partial + term
        clamped = total.clamp(-half, half - 1)
        return clamped if adder.overflow == "saturate" else clamped.eq(total).select(total, math.nan)

    def finish(self, partial: Val, to: Wide = F32) -> Val:
        return (partial * self.unit).cast(to)


def _to_whole(value: Val, rounding: str) -> Val:
    if rounding in ("down", "nearest-even"):
        return value.floor() if rounding == "down" else value.round()
    size = abs(value) + 0.5 if rounding == "nearest-away" else abs(value)
    # From 2^52 on every float64 is whole, and adding a half could round it up.
    whole = size.apply("ceil", size) if rounding == "away-from-zero" else size.floor()
    whole = (size < 2.0**52).select(whole, abs(value)) if rounding == "nearest-away" else whole
    return (value < 0).select(-whole, whole)
