"""Quantization spelled out in reductions, views, encode and decode."""

import math
from collections.abc import Callable
from dataclasses import replace

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.catalog import E8M0, Element
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import RuleName, ScaleRule
from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor, rounding_settings
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import GRIDS, BlockShape, Part, Parts, QuantizedSpec

# Combines this rank's amax for the scales or the global scale with those of the other ranks.
AmaxPool = Callable[[str, Tensor], Tensor]


def _own(part: str, amax: Tensor) -> Tensor:
    return amax


def quantized_spec(shape: dims.Shape, how: Quantizer, block: BlockShape) -> QuantizedSpec:
    """The type that a quantizer with dynamic scales gives."""
    use = "multiply" if how.has_global_scale else ""
    return QuantizedSpec(shape, how.element, block, how.scale_element, how.is_unsigned_integer, use)


def _spread(grid: Tensor, spec: QuantizedSpec) -> Tensor:
    """One value per block, in a shape that broadcasts against the elements."""
    # Stored scales have a fixed shape, which may equal the symbolic one only at run time.
    grid = grid.reshape(*(size if size == 1 else wanted for size, wanted in zip(grid.shape, spec.grid, strict=True)))
    for axis, size in enumerate(spec.block):
        if size and spec.varies_along(axis):
            grid = grid.repeat(axis, size, spec.shape[axis])
    return grid


def dequantized(q: Tensor) -> Tensor:
    if not isinstance(spec := q.spec, QuantizedSpec):
        return q.widened()
    parts = q.parts()
    values = parts.codes.widened()
    for name, function in spec.formula.items():
        part = dequantized(parts[name])
        values = values.apply(function, values, _spread(part, spec) if name in GRIDS else part)
    return values


def _with_scales(builder: Builder, op: lowfp.QuantizeOp, pool: AmaxPool = _own) -> tuple[Tensor, Tensor, Parts[Tensor]]:
    """Returns the input of `op`, each block's scale times any global scale, and all parts but the codes."""
    spec = lowfp.quantized(op, op.spec)
    assert spec.scale is not None
    x, *others = builder.operands(op)
    parts = Parts[Tensor](zip(op.given, others, strict=False))
    if op.nan_to_zero:
        x = x.is_nan().select(0.0, x)
    if op.derives_zero_points:
        below, above = (pool(Part.SCALES, block_amax(side.maximum(0), spec.block)) for side in (-x, x))
        scales = scales_for(below + above, op.scale_rule, spec.scale)
        zeros = (below / scales.widened().cast(x.element)).encode(spec.element, Rounding(RoundingMode.NEAREST_EVEN))
        return x, scales.widened(), Parts({Part.SCALES: scales, Part.ZERO_POINTS: zeros})
    amax = block_amax(x, spec.block)
    if spec.global_scale and Part.GLOBAL_SCALE not in parts:
        rule = ScaleRule(RuleName.AMAX, op.target * spec.scale.largest, op.amax_floor)
        parts[Part.GLOBAL_SCALE] = scales_for(pool(Part.GLOBAL_SCALE, amax.max(keepdims=False)), rule, F32)
    if Part.SCALES not in parts:
        parts[Part.SCALES] = scales_for(
            pool(Part.SCALES, amax), op.scale_rule, spec.scale, parts.get(Part.GLOBAL_SCALE)
        )

    step = parts.scales.widened()
    if spec.global_scale:
        step = (step * parts.global_scale).maximum(F32.smallest)
    return x, step, parts


def with_given_scales(builder: Builder, op: lowfp.QuantizeOp, pool: AmaxPool = _own) -> Tensor:
    """The same quantization, with its scales derived by ops of the graph."""
    x, _, parts = _with_scales(builder, op, pool)
    key = builder.operands(op)[-1:] if op.key else []
    settings = rounding_settings(replace(op.round, nan_to_zero=False))
    return builder.emit(lowfp.QuantizeOp, x, *parts.values(), *key, spec=op.spec, given=tuple(parts), **settings)


def scaled(builder: Builder, op: lowfp.QuantizeOp) -> tuple[Tensor, Parts[Tensor]]:
    """Returns the scaled input of `op`, ready to be rounded to its format, and all parts but the codes."""
    spec = lowfp.quantized(op, op.spec)
    x, step, parts = _with_scales(builder, op)
    quotient = x / _spread(step.cast(x.element), spec)
    if spec.zero_point:
        is_nearest_even = op.rounding is RoundingMode.NEAREST_EVEN
        quotient = (quotient.round() if is_nearest_even else quotient) + _spread(
            parts.zero_points.cast(x.element), spec
        )
    return quotient, parts


def block_amax(x: Tensor, block: BlockShape) -> Tensor:
    amax = x
    for axis, size in reversed(list(enumerate(block))):
        length = x.shape[axis]
        if size == 1 or length == 1:
            continue
        # Only the first reduction takes magnitudes. That of an empty axis gives -inf, which abs would make +inf.
        magnitudes = abs if amax is x else lambda same: same
        count = dims.ceil_div(length, size) if size else 1
        if count != 1:
            assert size is not None
            amax = amax.pad(axis, 0, count * size - length)
            amax = amax.reshape(*amax.spec.resized(axis, count, size).shape)
            amax = magnitudes(amax).max(axis + 1, keepdims=False)
        else:
            amax = magnitudes(amax).max(axis)
    return abs(x) if amax is x else amax


def scales_for(amax: Tensor, rule: ScaleRule, stored: Element, global_scale: Tensor | None = None) -> Tensor:
    amax = amax.maximum(rule.floor)
    target = amax.builder.constant(2.0**rule.target_exponent if rule.name == RuleName.MX else rule.target, amax.element)
    if global_scale is not None:
        target = target * global_scale.cast(amax.element)
    if rule.name == RuleName.AMAX:
        scale = amax / target if global_scale is not None else amax.eq(0).select(1.0, amax / target)
    else:
        direction = Rounding(RoundingMode.AWAY_FROM_ZERO if rule.name == RuleName.POW2 else RoundingMode.TOWARD_ZERO)
        scale = (amax.cast(F64) / target.cast(F64)).encode(E8M0, direction).widened()
    scale = (amax < math.inf).select(scale.clamp(stored.smallest, stored.largest), math.nan)
    return scale.cast(stored)
