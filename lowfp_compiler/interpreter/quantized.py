"""Quantizing, dequantizing, and arithmetic inside a format."""

from dataclasses import dataclass, replace

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.errors import unstorable_nan
from lowfp_compiler.formats import codec
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import RuleName, ScaleRule
from lowfp_compiler.formats.wide import F32, Array
from lowfp_compiler.interpreter import exact
from lowfp_compiler.shapes.spec import BlockShape, Part, Parts, QuantizedSpec, Spec


def widen(values: Array, element: Element) -> Array:
    if isinstance(element, Format):
        return codec.decode(values, element)
    return values.astype(np.float32) if element.is_half else values


def spread(grid: Array, block: BlockShape, shape: tuple[int, ...]) -> Array:
    """One value per block, as one per element."""
    for axis, size in enumerate(block):
        if size and size > 1:
            grid = grid.take(np.arange(shape[axis]) // size, axis)
    return np.broadcast_to(grid, shape)


@dataclass(frozen=True)
class Quantized:
    spec: QuantizedSpec
    parts: Parts[Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts.codes.shape

    def per_element(self, name: str, shape: tuple[int, ...] | None = None) -> Array:
        grid = widen(self.parts[name], self.spec.parts[name].element)
        return spread(grid, self.spec.block, shape or self.shape)

    def unscaled(self) -> Array:
        values = codec.decode(self.parts.codes, self.spec.element)
        return np.asarray(values - self.per_element(Part.ZERO_POINTS)) if self.spec.zero_point else values

    def dequantize(self) -> Array:
        values = self.unscaled()
        if self.spec.scale:
            values = values * self.per_element(Part.SCALES)
        if self.spec.offset:
            values = values + self.per_element(Part.OFFSETS)
        if self.spec.global_scale:
            scale = self.parts.global_scale
            values = values * scale if self.spec.global_scale == "multiply" else values / scale
        return np.asarray(values)


def assemble(op: lowfp.AssembleOp, operands: list[Array | Quantized]) -> Quantized:
    arrays = [part.dequantize() if isinstance(part, Quantized) else part for part in operands]
    spec = lowfp.quantized(op, op.spec)
    offset = Spec((), F32) if Part.OFFSETS in spec.nested_parts else spec.offset
    return Quantized(replace(spec, nested=None, offset=offset), Parts(zip(op.parts, arrays, strict=True)))


def quantize(op: lowfp.QuantizeOp, operands: list[Array]) -> Quantized:
    spec = lowfp.quantized(op, op.spec)
    assert spec.scale is not None
    x, parts = operands[0], Parts[Array](zip(op.given, operands[1:], strict=False))
    if op.nan_to_zero:
        x = np.where(np.isnan(x), 0, x)
    if spec.global_scale and Part.GLOBAL_SCALE not in parts:
        rule = ScaleRule(RuleName.AMAX, op.target * spec.scale.largest, op.amax_floor)
        parts[Part.GLOBAL_SCALE] = scales_for(np.abs(x).max(initial=0), rule, F32)
    if op.derives_zero_points:
        below, above = (block_amax(np.maximum(side, 0), spec.block) for side in (-x, x))
        parts[Part.SCALES] = scales_for(np.asarray(below + above), op.scale_rule, spec.scale)
        steps_below = np.asarray(below / widen(parts.scales, spec.scale))
        parts[Part.ZERO_POINTS] = codec.encode(steps_below, spec.element, Rounding(RoundingMode.NEAREST_EVEN))
    if Part.SCALES not in parts:
        parts[Part.SCALES] = scales_for(
            block_amax(x, spec.block), op.scale_rule, spec.scale, parts.get(Part.GLOBAL_SCALE)
        )

    step = widen(parts.scales, spec.scale)
    if spec.global_scale:
        step = np.asarray(np.maximum(step * parts.global_scale, np.float32(F32.smallest)))
    quotient = np.asarray(x / spread(step, spec.block, x.shape))
    if spec.zero_point:
        zeros = spread(codec.decode(parts.zero_points, spec.element), spec.block, x.shape)
        quotient = np.asarray((np.rint(quotient) if op.rounding is RoundingMode.NEAREST_EVEN else quotient) + zeros)
    parts[Part.CODES] = _codes(op, quotient, spec.element, operands)
    return Quantized(spec, parts)


def block_amax(x: Array, block: BlockShape) -> Array:
    amax = np.abs(x)
    for axis, size in enumerate(block):
        if size is None:
            amax = amax.max(axis, keepdims=True, initial=0)
        elif size > 1:
            amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], size), axis)
    return np.asarray(amax)


def scales_for(amax: Array, rule: ScaleRule, stored: Element, global_scale: Array | None = None) -> Array:
    number = amax.dtype.type
    amax = np.maximum(amax, number(rule.floor))
    target = number(rule.target if rule.name != RuleName.MX else 2.0**rule.target_exponent)
    if global_scale is not None:
        target = target * global_scale
    # Powers of two come from the exact quotient, which float64 holds closely enough to tell.
    scale = (amax / target if rule.name == RuleName.AMAX else amax.astype(np.float64) / target).astype(np.float64)
    if rule.name != RuleName.AMAX:
        mantissa, exponent = np.frexp(np.clip(scale, 2.0**-127, 2.0**127))
        rounds_up = (mantissa > 0.5) & (rule.name == RuleName.POW2)
        scale = np.ldexp(1.0, exponent - 1 + rounds_up)
    elif global_scale is None:
        scale = np.where(amax == 0, 1, scale)
    scale = np.where(np.isfinite(amax), np.clip(scale, stored.smallest, stored.largest), np.nan)
    if isinstance(stored, Format):
        return codec.encode(scale, stored, Rounding(RoundingMode.NEAREST_EVEN))
    return exact.narrow(scale, stored)


def encode(op: lowfp.EncodeOp | lowfp.ArithmeticOp, operands: list[Array]) -> Array:
    format = op.spec.element
    assert isinstance(format, Format)
    values = operands[0]
    if isinstance(op, lowfp.ArithmeticOp):
        left, right = (codec.decode(codes, format).astype(np.float64) for codes in operands[:2])
        values = exact_result(op.function, left, right)
    return _codes(op, values, format, operands)


def _codes(op: lowfp.RoundingOp, values: Array, format: Format, operands: list[Array]) -> Array:
    if op.refuses_nan and np.isnan(values).any():
        raise unstorable_nan(op.at)
    return codec.encode(values, format, op.round, int(operands[-1]) if op.key else 0)


def exact_result(function: str, left: Array, right: Array) -> Array:
    """Near enough to the exact result, in float64, to round to a narrow format as that would."""
    if function in ("add", "sub"):
        return exact.add_to_odd(left, right if function == "add" else -right)
    return np.asarray(left * right if function == "mul" else left / right)
