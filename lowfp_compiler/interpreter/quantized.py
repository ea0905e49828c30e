"""Quantizing, dequantizing, and arithmetic inside a format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.errors import unstorable_nan
from lowfp_compiler.formats import codec
from lowfp_compiler.formats.catalog import E6M2, Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import RuleName, ScaleRule
from lowfp_compiler.formats.wide import BF16, F32, Array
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
    """`parts` are the type's `plain_parts`."""

    spec: QuantizedSpec
    parts: Parts[Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts.codes.shape

    def part(self, name: str) -> "Array | Quantized":
        spec = self.spec.parts[name]
        return Quantized(spec, self.parts.within(name)) if isinstance(spec, QuantizedSpec) else self.parts[name]

    def per_element(self, name: str, shape: tuple[int, ...] | None = None) -> Array:
        return spread(numbers_of(self.part(name), self.spec.parts[name].element), self.spec.block, shape or self.shape)

    def as_summed(self) -> "Quantized":
        """With no nested parts: micro-exponents are multiplied into the codes, and others are dequantized."""
        spec = self.spec
        if spec.has_micro_exponents:
            *_, outermost = spec.plain_parts
            ones = _narrowed(np.ones(self.parts[outermost].shape), spec.plain_parts[outermost].element)
            values = Quantized(spec, Parts(self.parts | {outermost: ones})).dequantize()
            codes = _narrowed(values, spec.as_summed.element)
            return Quantized(spec.as_summed, Parts(codes=codes, scales=self.parts[outermost]))
        parts = {name: self.part(name) for name in spec.parts}
        offset = Spec((), F32) if Part.OFFSETS in spec.nested_parts else spec.offset
        arrays = Parts({name: x.dequantize() if isinstance(x, Quantized) else x for name, x in parts.items()})
        return Quantized(replace(spec, nested=None, offset=offset), arrays)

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


def numbers_of(part: Array | Quantized, element: Element) -> Array:
    return part.dequantize() if isinstance(part, Quantized) else widen(part, element)


def _narrowed(values: Array, element: Element, saturate: bool = True) -> Array:
    if isinstance(element, Format):
        return codec.encode(np.asarray(values), element, Rounding(RoundingMode.NEAREST_EVEN, saturate))
    return exact.narrow(np.asarray(values, np.float64), element)


def assembled(spec: QuantizedSpec, parts: Mapping[str, Array | Quantized]) -> Quantized:
    ordered = Parts[Any]({name: parts[name] for name in spec.parts})
    return Quantized(spec, ordered.flattened(lambda part: part.parts if isinstance(part, Quantized) else None))


def quantize(op: lowfp.QuantizeOp, operands: list[Array]) -> Quantized:
    spec = lowfp.quantized(op, op.spec)
    assert spec.scale is not None
    x, parts = operands[0], Parts[Array](zip(op.given, operands[1:], strict=False))
    if op.nan_to_zero:
        x = np.where(np.isnan(x), 0, x)
    if spec.has_levels:
        quotient, grids = _hif4(x, spec, op.saturate) if op.rule == RuleName.HIF4 else _two_levels(x, spec, op.target)
        return assembled(spec, grids | {Part.CODES: _codes(op, np.asarray(quotient), spec.element, operands)})
    if op.rule == RuleName.SIGNED and not parts:
        parts[Part.SCALES] = _signed_scales(x, spec, op.scale_rule)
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


def _turned(x: Array, spec: QuantizedSpec, scales: Array) -> Array:
    """Gives each scale the sign that takes its block's largest magnitude to the format's longer side."""
    below, above = (block_amax(np.maximum(side, 0), spec.block) for side in (-x, x))
    return np.where(above > below if -spec.element.lowest >= spec.element.largest else above < below, -scales, scales)


def _signed_scales(x: Array, spec: QuantizedSpec, rule: ScaleRule) -> Array:
    assert spec.scale is not None
    magnitudes = scales_for(block_amax(x, spec.block), replace(rule, name=RuleName.AMAX), spec.scale)
    return _narrowed(_turned(x, spec, widen(magnitudes, spec.scale)), spec.scale)


def _two_levels(x: Array, spec: QuantizedSpec, target: float) -> tuple[Array, dict[str, Array | Quantized]]:
    grids: dict[str, Array | Quantized] = {}

    def store(name: Part, values: Array) -> Array:
        """Gives the values as they are stored."""
        own, largest = spec.parts[name], spec.parts[name].element.largest
        if isinstance(own, QuantizedSpec) and own.scale:
            shared = _signed_scales(values, own, ScaleRule(RuleName.SIGNED, max(largest, -own.element.lowest)))
            codes = _narrowed(values / spread(widen(shared, own.scale), own.block, values.shape), own.element)
            grids[name] = Quantized(own, Parts(codes=codes, scales=shared))
        else:
            grids[name] = _narrowed(np.where(np.isfinite(values), values.clip(-largest, largest), np.nan), own.element)
        return numbers_of(grids[name], own.element)

    if spec.offset:
        offsets = store(Part.OFFSETS, -block_amax(np.maximum(-x, 0), spec.block))
        scales = (block_amax(np.maximum(x, 0), spec.block) - offsets) / x.dtype.type(target)
        x = x - spread(offsets, spec.block, x.shape)
    else:
        scales = _turned(x, spec, block_amax(x, spec.block) / x.dtype.type(target))
    return x / spread(store(Part.SCALES, scales), spec.block, x.shape), grids


def _hif4(x: Array, spec: QuantizedSpec, saturate: bool) -> tuple[Array, dict[str, Array | Quantized]]:
    def in_bfloat16(values: Array) -> Array:
        return widen(_narrowed(values, BF16), BF16)

    _, by_four, by_eight = spec.levels
    fours = block_amax(x, spec.block)
    eights = block_amax(fours, by_four.block)
    wanted = in_bfloat16(block_amax(eights, by_eight.block) * in_bfloat16(np.array(1 / 7)))
    scales = _narrowed(np.maximum(wanted, E6M2.lowest), E6M2, saturate)
    factors = spread(in_bfloat16(1 / widen(scales, E6M2)), by_eight.block, eights.shape)
    doubles_eight = eights * factors >= 4
    factors = spread(np.where(doubles_eight, factors / 2, factors), by_four.block, fours.shape)
    doubles_four = fours * factors >= 2
    factors = spread(np.where(doubles_four, factors / 2, factors), spec.block, x.shape)
    upper = Quantized(by_eight, Parts(codes=doubles_eight.astype(np.uint8), scales=scales))
    return x * factors, {Part.SCALES: assembled(by_four, {"codes": doubles_four.astype(np.uint8), "scales": upper})}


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
    return _narrowed(np.where(np.isfinite(amax), np.clip(scale, stored.smallest, stored.largest), np.nan), stored)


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
