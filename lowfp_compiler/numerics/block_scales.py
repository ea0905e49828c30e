"""The ops that derive the scales of a tensor's blocks, and that apply them."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lowfp_compiler.formats.catalog import E1M0, E6M2, E8M0, Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import RuleName, ScaleRule
from lowfp_compiler.formats.wide import BF16, F64, U8
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import GRIDS, BlockShape, Part, Parts, QuantizedSpec, Spec

# A seventh, in bfloat16. Seven is the largest code with both its micro-exponents set.
_SEVENTH = 0.142578125


def spread(grid: Tensor, spec: QuantizedSpec) -> Tensor:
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
        values = values.apply(function, values, spread(part, spec) if name in GRIDS else part)
    return values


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


def block_reach(x: Tensor, block: BlockShape) -> tuple[Tensor, Tensor]:
    """How far each block reaches below zero, and above it."""
    return block_amax((-x).maximum(0), block), block_amax(x.maximum(0), block)


def with_sign(scales: Tensor, below: Tensor, above: Tensor, format: Format) -> Tensor:
    """Negates the scales of blocks whose longer side is not the format's."""
    turns = above > below if -format.lowest >= format.largest else above < below
    return turns.select(-scales, scales)


def signed_scales(below: Tensor, above: Tensor, rule: ScaleRule, spec: QuantizedSpec) -> Tensor:
    assert spec.scale is not None
    scales = scales_for(below.maximum(above), replace(rule, name=RuleName.AMAX), spec.scale)
    return with_sign(scales.widened(), below, above, spec.element).cast(spec.scale)


def two_level_grids(
    below: Tensor, above: Tensor, target: float, spec: QuantizedSpec, shared: Mapping[str, Tensor] | None = None
) -> Parts[Tensor]:
    """The scales and offsets of a type such as GGUF's. `shared` may give the scales of each of the two."""

    def stored(name: Part, values: Tensor) -> Tensor:
        return _stored(values, spec.parts[name], (shared or {}).get(name))

    if not spec.offset:
        scales = with_sign(below.maximum(above) / target, below, above, spec.element)
        return Parts({Part.SCALES: stored(Part.SCALES, scales)})
    offsets = stored(Part.OFFSETS, -below)
    scales = (above - dequantized(offsets).cast(above.element)) / target
    return Parts({Part.SCALES: stored(Part.SCALES, scales), Part.OFFSETS: offsets})


def _stored(values: Tensor, spec: Spec, shared: Tensor | None) -> Tensor:
    if not isinstance(spec, QuantizedSpec):
        largest = spec.element.largest
        return (abs(values) < math.inf).select(values.clamp(-largest, largest), math.nan).cast(spec.element)
    if shared is None:
        rule = ScaleRule(RuleName.SIGNED, max(spec.element.largest, -spec.element.lowest))
        shared = signed_scales(*block_reach(values, spec.block), rule, spec)
    codes = (values / spread(shared.widened().cast(values.element), spec)).cast(spec.element)
    return values.builder.assemble(codes, shared, spec.block)


def hif4_scales(x: Tensor, spec: QuantizedSpec, saturate: bool = True) -> Tensor:
    scales = (block_amax(x, spec.as_summed.block) * _SEVENTH).cast(BF16).widened().maximum(E6M2.lowest)
    return scales.encode(E6M2, Rounding(RoundingMode.NEAREST_EVEN, saturate))


def hif4_scaled(x: Tensor, spec: QuantizedSpec, scales: Tensor) -> tuple[Tensor, Tensor]:
    """`x`, ready to be rounded, and the nested scales with their micro-exponents.

    As in hardware, `x` is multiplied by the scale's reciprocal in bfloat16.
    """
    _, by_four, by_eight = spec.levels
    amax, factors = block_amax(x, spec.block), (1 / scales.widened()).cast(BF16).widened().cast(x.element)
    for level, reach, limit in ((by_eight, block_amax(amax, by_four.block), 4), (by_four, amax, 2)):
        factors = spread(factors, level)
        doubles = reach * factors >= limit
        factors = doubles.select(factors * 0.5, factors)
        scales = x.builder.assemble(doubles.cast(U8).bitcast(E1M0), scales, level.block)
    return x * spread(factors, spec), scales
