"""The range and worst-case error of a scaled matmul's sum, from its formats alone."""

import math
from dataclasses import dataclass

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, Wide
from lowfp_compiler.shapes.spec import QuantizedSpec

UNIT_ROUNDOFF = 2.0**-24
# Two roundings in the per-block scales, and up to six in the last scales and global scales.
SCALE_ROUNDINGS = 8
# What a K that is known only at run time counts as.
LONGEST_DEPTH = 2**31


def _magnitudes(op: lowfp.ScaledMatmulOp, side: int) -> tuple[float, float]:
    """The largest magnitude that an operand brings to the sum, and the step between its values."""
    spec = op.summed(side)
    largest, step = op.largest_element(side), spec.element.step
    if isinstance(spec, QuantizedSpec) and spec.scale and op.scales[side] == ScalePlacement.OPERAND:
        largest, step = largest * spec.scale.largest, step * spec.scale.smallest
        if spec.offset:
            largest, step = largest + spec.offset.element.largest, min(step, spec.offset.element.smallest)
    return largest, step


@dataclass(frozen=True)
class SumBounds:
    """One way to sum `depth` products. `interval` is the promotion interval, None for never."""

    op: lowfp.ScaledMatmulOp
    depth: int
    accumulator: Accumulator
    interval: int | None

    @property
    def _periods(self) -> list[int]:
        return [*self.op.scale_periods, *([self.interval] if self.interval else [])]

    @property
    def span(self) -> int:
        return max(1, min([self.depth, *self._periods]))

    @property
    def spans(self) -> int:
        """An upper bound on the number of spans."""
        periods = {period for period in self._periods if all(period % p or p == period for p in self._periods)}
        return 1 + sum((max(self.depth, 1) - 1) // period for period in periods)

    @property
    def largest_partial(self) -> float:
        return _magnitudes(self.op, 0)[0] * _magnitudes(self.op, 1)[0] * self.span

    @property
    def step(self) -> float:
        return _magnitudes(self.op, 0)[1] * _magnitudes(self.op, 1)[1]

    @property
    def bits(self) -> int:
        """The width, sign aside, that holds every partial sum exactly."""
        return math.floor(math.log2(self.largest_partial) - math.log2(self.step)) + 1

    @property
    def is_span_exact(self) -> bool:
        element = self.accumulator.element
        if self.accumulator.is_aligned or self.op.has_start:
            return False
        if self.accumulator.is_fixed_point:
            return not (self.rounds_products or self.may_leave_range)
        if element.is_integer:
            return self.bits < element.bits
        return self.bits <= element.mantissa_bits + 1 and self._is_in_range(element)

    @property
    def is_exact(self) -> bool:
        return self.is_span_exact and self.spans == 1

    @property
    def may_leave_range(self) -> bool:
        """Whether a partial sum can overflow or underflow where float32 would not."""
        element = self.accumulator.element
        if self.accumulator.is_fixed_point:
            return self.largest_partial + self.span * self.rounds_products >= self.register_range
        return not self.is_span_exact and (element.is_integer or (element.is_half and not self._is_in_range(element)))

    @property
    def rounds_products(self) -> float:
        """The last bit of a fixed-point sum, if products are rounded to it, and otherwise 0."""
        last_bit = self.op.last_bit(self.accumulator)
        return last_bit if self.accumulator.is_fixed_point and last_bit > self.step else 0.0

    @property
    def register_range(self) -> float:
        """The magnitude at which a fixed-point sum overflows."""
        return 2.0 ** ((self.accumulator.bits or 0) - 1) * self.op.last_bit(self.accumulator)

    def _is_in_range(self, element: Wide) -> bool:
        return self.largest_partial <= element.largest and self.step >= element.smallest

    @property
    def error(self) -> float:
        """Relative to the sum of the products' magnitudes, while nothing overflows or underflows.

        If a fixed-point sum `rounds_products`, each may be off by that much besides.
        """
        accumulator = self.accumulator
        if self.is_span_exact or accumulator.element.is_integer or accumulator.is_fixed_point:
            in_span = 0.0
        elif accumulator.fraction_bits is not None:
            last_bit = 2.0**-accumulator.fraction_bits
            in_span = math.ceil(self.span / accumulator.group) * (accumulator.group + 2) * last_bit
        else:
            in_span = (self.span + 1) * 2.0 ** -(accumulator.element.mantissa_bits + 1)
        if self.op.spec.element is not F32:
            return in_span
        scaled = any(isinstance(spec, QuantizedSpec) for spec in self.op.operand_specs)
        additions = self.spans * (2 if self.op.adds_offsets else 1)
        first_order = in_span + (additions + 1 + SCALE_ROUNDINGS * scaled) * UNIT_ROUNDOFF
        return math.expm1(min(first_order, 700))
