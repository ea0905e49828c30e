"""The range and worst-case error of a scaled matmul's sum, from its formats alone."""

import math
from dataclasses import dataclass

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.accumulators import TENSOR_CORE_BITS, Accumulator
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, Wide
from lowfp_compiler.shapes.spec import QuantizedSpec

UNIT_ROUNDOFF = 2.0**-24
# Two roundings in the per-block scales, and up to six in the last scales and global scales.
SCALE_ROUNDINGS = 8


def _magnitudes(op: lowfp.ScaledMatmulOp, side: int) -> tuple[float, float]:
    """The largest magnitude that an operand brings to the sum, and the step between its values."""
    spec = op.operand_specs[side]
    largest, step = op.largest_element(side), spec.element.smallest
    if isinstance(spec, QuantizedSpec) and spec.scale and op.scales[side] == ScalePlacement.OPERAND:
        largest, step = largest * spec.scale.largest, step * spec.scale.smallest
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
        if self.accumulator.is_tensor_core or self.op.has_start:
            return False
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
        return not self.is_span_exact and (element.is_integer or (element.is_half and not self._is_in_range(element)))

    def _is_in_range(self, element: Wide) -> bool:
        return self.largest_partial <= element.largest and self.step >= element.smallest

    @property
    def error(self) -> float:
        """Relative to the sum of the products' magnitudes, while nothing overflows or underflows."""
        accumulator = self.accumulator
        if self.is_span_exact or accumulator.element.is_integer:
            in_span = 0.0
        elif accumulator.is_tensor_core:
            in_span = math.ceil(self.span / accumulator.group) * (accumulator.group + 2) * 2.0**-TENSOR_CORE_BITS
        else:
            in_span = (self.span + 1) * 2.0 ** -(accumulator.element.mantissa_bits + 1)
        if self.op.spec.element is not F32:
            return in_span
        scaled = any(isinstance(spec, QuantizedSpec) for spec in self.op.operand_specs)
        first_order = in_span + (self.spans + 1 + SCALE_ROUNDINGS * scaled) * UNIT_ROUNDOFF
        return math.expm1(min(first_order, 700))
