"""Sums that take one product at a time, in ascending k."""

import math

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.kernels.arithmetic import add_to_odd, fma, round_to
from lowfp_compiler.kernels.matmul.dot.base import DotKernel


class Fma(DotKernel):
    """float32, with one rounding a step. A CPU with no FMA gets the same bits from float64."""

    name = "fma"
    accumulators = (Accumulator.F32,)
    takes_shortcuts = True

    @property
    def has_long_steps(self) -> bool:
        return not self.target.has_fma

    def step(self, left: Val, right: Val, partial: Val) -> Val:
        return fma(left, right, partial)


class FmaIntegers(Fma):
    """An integer sum that float32 holds exactly. An FMA is faster than a multiplication of 32-bit integers."""

    name = "fma-integers"
    takes_shortcuts = False
    lane = F32

    def is_usable(self) -> bool:
        is_small = self.op.accumulator is Accumulator.I32 and self.op.largest_integer_sum <= F32.largest_whole
        return is_small and self.target.has_fma


class MultiplyAdd(DotKernel):
    """float64 and integers, with a multiplication and an addition."""

    name = "multiply-add"
    accumulators = (Accumulator.F64, Accumulator.I32, Accumulator.I64)


class NarrowSum(DotKernel):
    """float16 and bfloat16 sums, modelled in float64: each exact step is rounded once."""

    name = "narrow"
    has_long_steps = True
    lane = F64

    def is_usable(self) -> bool:
        return self.op.accumulator.element.is_half

    def step(self, left: Val, right: Val, partial: Val) -> Val:
        element = self.op.accumulator.element
        total = add_to_odd(left * right, partial)
        rounded = round_to(abs(total).minimum(2 * element.largest), element)
        rounded = (rounded > element.largest).select(math.inf, rounded)
        return (total < 0).select(-rounded, rounded)
