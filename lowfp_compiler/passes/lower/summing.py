"""How each accumulator adds products to its partial sums."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lowfp_compiler.codegen.code import Code, Val, Variable, join
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import simd
from lowfp_compiler.dialects.dims import Dim, ceil_div
from lowfp_compiler.formats.accumulators import TENSOR_CORE_BITS, Accumulator
from lowfp_compiler.formats.wide import BF16, F32, F64, Wide
from lowfp_compiler.passes.lower.arithmetic import add_to_odd, binade_of, fma, round_to

# For each partial sum, its factors at one k: a scalar, and a vector of columns.
Factors = Callable[[Dim], Sequence[tuple[Val, Val]]]


@dataclass(frozen=True)
class Summing:
    """`least_exponents` are those of the operands' formats, which a tensor core aligns subnormals at."""

    accumulator: Accumulator
    least_exponents: tuple[int, ...] = ()

    @property
    def lane(self) -> Wide:
        """The type of factors and partial sums in registers. Half floats are modelled in float64."""
        return F64 if self.accumulator.element.is_half else self.accumulator.element

    @property
    def name(self) -> str:
        return "_".join(
            [self.accumulator.name.replace("-", "_"), *(str(-exponent) for exponent in self.least_exponents)]
        )

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, factors: Factors) -> None:
        if self.accumulator.is_tensor_core:
            with code.chunks(start, stop, self.accumulator.group) as group:
                self._add_group(code, partials, *group, factors)
            return

        def add_step(k: Dim) -> None:
            for partial, (left, right) in zip(partials, factors(k), strict=True):
                partial.set(self.step(left, right, partial.get()))

        if not self.accumulator.in_pairs:
            with code.loop(start, stop) as k:
                add_step(k)
            return
        with code.loop(0, (stop - start) // 2) as pair:
            add_step(start + 2 * pair + 1)
            add_step(start + 2 * pair)
        with code.when(code.dim((stop - start) % 2).eq(1)):
            add_step(stop - 1)

    def packs_pairs(self, target: Target) -> bool:
        """Whether tiles take two steps of K in each lane, for an instruction that adds both."""
        return self.accumulator.in_pairs and target.bfloat16_dot is not None

    def add_packed_pairs(self, code: Code, partials: Sequence[Variable], depth: Dim, factors: Factors) -> None:
        lanes, intrinsic = code.target.lanes, code.target.bfloat16_dot
        with code.loop(0, ceil_div(depth, 2)) as pair:
            for partial, (left, right) in zip(partials, factors(pair), strict=True):
                operands = zip(partial.get().split(lanes), right.split(lanes), strict=True)
                row = left.splat(lanes).bitcast(BF16)
                partial.set(
                    join(
                        [
                            code.pure(simd.IntrinsicOp, [sums, row, columns.bitcast(BF16)], F32, lanes, named=intrinsic)
                            for sums, columns in operands
                        ]
                    )
                )

    def step(self, left: Val, right: Val, partial: Val) -> Val:
        element = self.accumulator.element
        if element is F32:
            return fma(left, right, partial)
        if not element.is_half:
            return left * right + partial
        total = add_to_odd(left * right, partial)
        rounded = round_to(abs(total).minimum(2 * element.largest), element)
        rounded = (rounded > element.largest).select(math.inf, rounded)
        return (total < 0).select(-rounded, rounded)

    def _add_group(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, factors: Factors) -> None:
        """Aligns every term at the largest exponent, truncates, adds exactly, and truncates again."""
        tops = [Variable(_binade(partial.get(), F32.min_exponent)) for partial in partials]
        with code.loop(start, stop) as k:
            for top, (left, right) in zip(tops, factors(k), strict=True):
                left_least, right_least = self.least_exponents
                top.set((_binade(left, left_least) * _binade(right, right_least)).minimum(2.0**127).maximum(top.get()))

        steps = [top.get().clamp(2.0**F32.min_exponent, 2.0**127) * 2.0**-TENSOR_CORE_BITS for top in tops]
        for partial, step in zip(partials, steps, strict=True):
            partial.set(_truncate(partial.get() / step))
        with code.loop(start, stop) as k:
            for partial, (left, right), step in zip(partials, factors(k), steps, strict=True):
                partial.set(partial.get() + _truncate(left * right / step))
        for partial, step in zip(partials, steps, strict=True):
            in_steps = partial.get()
            last_bit = _binade(in_steps, 0).clamp(1, 2.0**127) * 2.0**-TENSOR_CORE_BITS
            partial.set(_truncate(in_steps / last_bit) * last_bit * step)


def _binade(value: Val, least_exponent: int) -> Val:
    """2 to the exponent that a tensor core sees. Zero takes no part, and nor need what is not finite."""
    return (abs(value) > 0).select(binade_of(value).clamp(2.0**least_exponent, 2.0**127), 0)


def _truncate(value: Val) -> Val:
    return (value < 0).select(value.apply("ceil", value), value.floor())
