"""How far a scaled matmul may lie from the ideal product of the same operands."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, Array, Wide
from lowfp_compiler.interpreter.quantized import Quantized, widen
from lowfp_compiler.interpreter.routed import ideal_matmul
from lowfp_compiler.interpreter.run import Value
from lowfp_compiler.numerics.sum_bounds import UNIT_ROUNDOFF, SumBounds
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part

# The reference itself rounds each dequantized operand up to twice, and its result once.
REFERENCE_ERROR = 5 * UNIT_ROUNDOFF


def matmul_bound(op: lowfp.ScaledMatmulOp, operands: list[Any], sizes: Mapping[str, int], shares: int = 0) -> Array:
    """The error bound of each element. It is infinite where the sum may overflow its accumulator.

    `shares` is how many ranks each sum a part of K.
    """
    element, depth = op.accumulator.element, dims.evaluate(op.depth, sizes)
    if not isinstance(op.spec.element, Wide) or not op.spec.element.is_float:
        return np.zeros(())
    bounds = SumBounds(op, depth, op.accumulator, op.interval)
    left, left_scale, left_scaled = _magnitudes(op, 0, operands[0])
    right, right_scale, right_scaled = _magnitudes(op, 1, operands[1])
    product = partial(ideal_matmul, experts=operands[2] if op.routed else None)
    unscaled = product(left, right)
    total = product(left_scaled, right_scaled) + (np.abs(operands[2]) if op.has_start else 0)
    # Each addition can also underflow, by up to the smallest number of its type.
    underflow = (bounds.rounds_products + (element.smallest if element.is_float else 0)) * product(
        np.broadcast_to(left_scale, left.shape), np.broadcast_to(right_scale, right.shape)
    )
    relative = bounds.error + (REFERENCE_ERROR if op.spec.element is F32 else depth * 2.0**-52)
    relative += shares * UNIT_ROUNDOFF
    bound = relative * total + underflow + (depth + 1) * op.spec.element.smallest
    # So can a product of scales, or a dequantized operand of the reference, and the rest then multiplies that.
    if op.spec.element is F32:
        bound += 2 * F32.smallest * product(left + left_scaled + 1, right + right_scaled + 1)
    if any(flushed := [op.flushed_below(side) for side in (0, 1)]):
        lost = [np.where(x < least, x, 0) for x, least in zip((left, right), flushed, strict=True)]
        bound += product(lost[0] * left_scale, right_scaled)
        bound += product(left_scaled, lost[1] * right_scale)
    in_range = (total * (1 + relative) < op.spec.element.largest) & (
        element.is_integer | (unscaled * (1 + relative) < element.largest)
    )
    if op.accumulator.is_fixed_point:
        in_range &= unscaled + bounds.span * bounds.rounds_products < bounds.register_range
    return np.where(in_range, bound, np.inf)


def _magnitudes(op: lowfp.ScaledMatmulOp, side: int, operand: Value) -> tuple[Array, Array, Array]:
    """The magnitudes of an operand as it enters the sum, of the scales that are applied after the sum, and of both.

    In the last, an offset that is added after the sum counts as a term of its own, since the two may cancel.
    """
    element, scale, offset = op.operand_specs[side].element, np.ones(()), np.zeros(())
    if isinstance(operand, Quantized):
        operand = operand.as_summed()
        values = np.abs(operand.unscaled(), dtype=np.float64)
        scale = operand.per_element(Part.SCALES).astype(np.float64) if operand.spec.scale else scale
        offset = operand.per_element(Part.OFFSETS).astype(np.float64) if operand.spec.offset else offset
        if op.scales[side] == ScalePlacement.OPERAND:
            values, scale, offset = values * np.abs(scale) + np.abs(offset), np.ones(()), np.zeros(())
        if operand.spec.global_scale:
            factor = float(operand.parts.global_scale) ** (1 if operand.spec.global_scale == "multiply" else -1)
            scale, offset = scale * factor, offset * factor
    else:
        values = np.abs(widen(operand, element), dtype=np.float64)
    if op.accumulator.is_aligned:
        # A tensor core aligns a subnormal as if it were the smallest normal number.
        values = np.where(values == 0, 0, np.maximum(values, 2.0 ** op.least_exponent(side)))
    return values, np.abs(scale), values * np.abs(scale) + np.abs(offset)
