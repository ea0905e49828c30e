"""The scaled matmul, one step of K at a time, exactly as docs/numerics.md defines it."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, F64, Array
from lowfp_compiler.interpreter import exact
from lowfp_compiler.interpreter.quantized import Quantized, widen
from lowfp_compiler.shapes.spec import Part

ONE = np.ones((), np.float32)


@dataclass(frozen=True)
class SteppedOperand:
    """One operand with K as its first axis, shaped so that one step of each side broadcasts to the result."""

    element: Element
    values: Array
    block_scales: Array | None
    last_scale: Array
    divisor: Array
    block_offsets: Array | None = None

    def keep(self, positions: Array, axis: int) -> "SteppedOperand":
        def take(array: Array) -> Array:
            return array.take(positions, axis) if array.ndim else array

        scales, offsets = (None if grid is None else take(grid) for grid in (self.block_scales, self.block_offsets))
        values, last_scale = take(self.values), take(self.last_scale)
        return replace(self, values=values, block_scales=scales, last_scale=last_scale, block_offsets=offsets)


def stepped_operand(op: lowfp.ScaledMatmulOp, side: int, operand: Array | Quantized) -> SteppedOperand:
    def by_step(matrix: Array) -> Array:
        return np.moveaxis(matrix, -1, 0)[..., None] if side == 0 else np.moveaxis(matrix, -2, 0)[..., None, :]

    element, placement = op.summed(side).element, op.scales[side]
    if not isinstance(operand, Quantized):
        values = widen(operand, element)
        if least := op.flushed_below(side):
            values = np.where(np.abs(values) < least, np.float32(0), values)
        return SteppedOperand(element, by_step(values), None, ONE, ONE)
    operand = operand.as_summed()
    values, last_scale, divisor = operand.unscaled(), ONE, ONE
    if placement == ScalePlacement.OPERAND:
        values = values * operand.per_element(Part.SCALES)
        values = values + operand.per_element(Part.OFFSETS) if operand.spec.offset else values
    if placement == ScalePlacement.EPILOGUE:
        one_step = list(operand.shape)
        one_step[-1 - side] = 1
        last_scale = by_step(operand.per_element(Part.SCALES, tuple(one_step)))[0]
    if operand.spec.global_scale == "multiply":
        last_scale = last_scale * operand.parts.global_scale
    if operand.spec.global_scale == "divide":
        divisor = operand.parts.global_scale
    block_scales = by_step(operand.per_element(Part.SCALES)) if placement == ScalePlacement.PER_BLOCK else None
    block_offsets = by_step(operand.per_element(Part.OFFSETS)) if side and op.adds_offsets else None
    return SteppedOperand(element, by_step(values), block_scales, np.asarray(last_scale), divisor, block_offsets)


def scaled_matmul(op: lowfp.ScaledMatmulOp, left: SteppedOperand, right: SteppedOperand, start: Array | None) -> Array:
    depth = len(left.values)
    shape = np.broadcast_shapes(left.values.shape[1:], right.values.shape[1:])
    ends = sorted({0, depth}.union(*(range(0, depth, period) for period in op.periods)))
    scale = left.last_scale * right.last_scale

    if op.accumulator.outlives_span and not op.periods:
        whole = _span_sum(op, left, right, range(depth), np.zeros(shape, np.float32))
        if op.spec.element is not F32:
            return whole
        total = (whole.astype(np.float64) * scale).astype(np.float32)
    else:
        total = np.zeros(shape, np.float32)
        for first, stop in pairwise(ends):
            initial = start if start is not None and first == 0 else np.zeros(shape, np.float32)
            partial = _span_sum(op, left, right, range(first, stop), initial).astype(np.float32)
            scales = [ONE if side.block_scales is None else side.block_scales[first] for side in (left, right)]
            total = exact.fma(partial, scales[0] * scales[1], total)
            if right.block_offsets is not None:
                row_sums = left.values[first:stop].sum(0, np.float64).astype(np.float32)
                total = exact.fma(row_sums * scales[0], right.block_offsets[first], total)
        total = total * scale
    return np.asarray(total / left.divisor / right.divisor)


def _span_sum(
    op: lowfp.ScaledMatmulOp, left: SteppedOperand, right: SteppedOperand, span: range, initial: Array
) -> Array:
    accumulator = op.accumulator
    element = accumulator.element
    partial = initial.astype(element.storage)
    if accumulator.is_aligned:
        for first in span[:: accumulator.group]:
            partial = _aligned_step(op, (left, right), slice(first, min(first + accumulator.group, span.stop)), partial)
        return partial
    if accumulator is Accumulator.BF16_AMX:
        for first in span[:: accumulator.group]:
            chains = [np.zeros_like(partial), np.zeros_like(partial)]
            for k in range(first, min(first + accumulator.group, span.stop)):
                chains[(k - first) % 2] = exact.fma(left.values[k], right.values[k], chains[(k - first) % 2])
            partial = partial + (chains[0] + chains[1])
        return partial
    if accumulator.is_fixed_point:
        return _fixed_point_sum(op, left, right, span, initial.shape)
    if element.is_integer:
        units = [op.unit(side) or 1 for side in (0, 1)]
        for k in span:
            a, b = (s.values[k] if u == 1 else s.values[k] / u for s, u in zip((left, right), units, strict=True))
            partial = partial + a.astype(element.storage) * b.astype(element.storage)
        return partial * (units[0] * units[1]) if op.spec.element is F32 else partial
    for k in sorted(span, key=lambda k: (k - span.start) ^ 1) if accumulator is Accumulator.BF16_DOT else span:
        if element is F32:
            partial = exact.fma(left.values[k], right.values[k], partial)
        else:
            product = np.multiply(left.values[k], right.values[k], dtype=np.float64)
            if element is F64:
                partial = product + partial
            else:
                partial = exact.narrow(exact.add_to_odd(product, partial.astype(np.float64)), element)
    return partial


def _exponents(values: Array, least: int) -> Array:
    """Zeros take no part in the alignment."""
    return np.where(values == 0, -1000, np.maximum(np.frexp(values)[1] - 1, least))


def _to_whole(values: Array, rounding: str) -> Array:
    whole = np.trunc(values)
    match rounding:
        case "down":
            return np.asarray(np.floor(values))
        case "nearest-even":
            return np.asarray(np.rint(values))
        case "nearest-away":
            return np.asarray(whole + np.sign(values) * (np.abs(values - whole) >= 0.5))
        case "away-from-zero":
            return np.asarray(whole + np.sign(values) * (values != whole))
    return np.asarray(whole)


def _aligned_step(op: lowfp.ScaledMatmulOp, sides: tuple[SteppedOperand, ...], group: slice, incoming: Array) -> Array:
    def rounded(values: Array, exponents: Array) -> Array:
        shift = (op.accumulator.fraction_bits or 0) - np.maximum(exponents, F32.min_exponent)
        return np.asarray(np.ldexp(_to_whole(np.ldexp(values, shift), op.accumulator.rounding), -shift))

    def with_exponents(side: int) -> tuple[Array, Array]:
        values = sides[side].values[group].astype(np.float64)
        values = values.reshape(len(values), *(1,) * (incoming.ndim + 1 - values.ndim), *values.shape[1:])
        return values, _exponents(values, op.least_exponent(side))

    (a, a_exponents), (b, b_exponents) = map(with_exponents, (0, 1))
    terms = np.concatenate([a * b, incoming[None]])
    top = np.maximum((a_exponents + b_exponents).max(0), _exponents(incoming, F32.min_exponent))
    total = rounded(terms, top).sum(0)
    return rounded(total, _exponents(total, F32.min_exponent)).astype(np.float32)


def _fixed_point_sum(
    op: lowfp.ScaledMatmulOp, left: SteppedOperand, right: SteppedOperand, span: range, shape: tuple[int, ...]
) -> Array:
    accumulator, register = op.accumulator, np.zeros(shape)
    last_bit, half = op.last_bit(accumulator), 2.0 ** ((accumulator.bits or 0) - 1)
    for k in span:
        term = _to_whole(
            np.multiply(left.values[k], right.values[k], dtype=np.float64) / last_bit, accumulator.rounding
        )
        if accumulator.overflow == "wrap":
            register = np.mod(register + half + np.fmod(term, 2 * half), 2 * half) - half
        else:
            clipped = np.clip(register + term, -half, half - 1)
            register = np.where((clipped == register + term) | (accumulator.overflow == "saturate"), clipped, np.nan)
    return np.asarray(register * last_bit)
