"""Quantization spelled out in reductions, views, encode and decode."""

from collections.abc import Callable
from dataclasses import replace

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import BLOCK_FORMATS, RuleName, ScaleRule
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor, rounding_settings
from lowfp_compiler.numerics.block_scales import (
    block_amax,
    block_reach,
    dequantized,
    hif4_scaled,
    hif4_scales,
    scales_for,
    signed_scales,
    spread,
    two_level_grids,
)
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import BlockShape, Part, Parts, QuantizedSpec

# Combines this rank's amax for the scales or the global scale with those of the other ranks.
AmaxPool = Callable[[str, Tensor], Tensor]


def _own(part: str, amax: Tensor) -> Tensor:
    return amax


def quantized_spec(shape: dims.Shape, how: Quantizer, block: BlockShape) -> QuantizedSpec:
    """The type that a quantizer with dynamic scales gives."""
    use = "multiply" if how.has_global_scale else ""
    spec = QuantizedSpec(shape, how.element, block, how.scale_element, how.is_unsigned_integer, use)
    return spec.with_levels(how.block_format)


def block_format_of(spec: QuantizedSpec, axis: int) -> str | None:
    """The name of the block format that has this type, with its blocks along `axis`."""
    for name, format in BLOCK_FORMATS.items():
        block = tuple(format.block if each == axis % spec.rank else 1 for each in range(spec.rank))
        if quantized_spec(spec.shape, Quantizer(name), block) == spec:
            return name
    return None


def _input(builder: Builder, op: lowfp.QuantizeOp) -> Tensor:
    x = builder.operands(op)[0]
    return x.is_nan().select(0.0, x) if op.nan_to_zero else x


def _with_scales(builder: Builder, op: lowfp.QuantizeOp, pool: AmaxPool = _own) -> tuple[Tensor, Tensor, Parts[Tensor]]:
    """Returns the input of `op`, each block's scale times any global scale, and all parts but the codes."""
    spec = lowfp.quantized(op, op.spec)
    assert spec.scale is not None
    x, parts = _input(builder, op), Parts[Tensor](zip(op.given, builder.operands(op)[1:], strict=False))
    if op.rule == RuleName.SIGNED and not parts:
        below, above = (pool(Part.SCALES, side) for side in block_reach(x, spec.block))
        parts[Part.SCALES] = signed_scales(below, above, op.scale_rule, spec)
    if op.derives_zero_points:
        below, above = (pool(Part.SCALES, side) for side in block_reach(x, spec.block))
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
    if spec.has_levels:
        return _scaled_by_levels(_input(builder, op), op, spec)
    x, step, parts = _with_scales(builder, op)
    quotient = x / spread(step.cast(x.element), spec)
    if spec.zero_point:
        is_nearest_even = op.rounding is RoundingMode.NEAREST_EVEN
        quotient = (quotient.round() if is_nearest_even else quotient) + spread(parts.zero_points.cast(x.element), spec)
    return quotient, parts


def _scaled_by_levels(x: Tensor, op: lowfp.QuantizeOp, spec: QuantizedSpec) -> tuple[Tensor, Parts[Tensor]]:
    if op.rule == RuleName.HIF4:
        quotient, scales = hif4_scaled(x, spec, hif4_scales(x, spec, op.saturate))
        return quotient, Parts({Part.SCALES: scales})
    parts = two_level_grids(*block_reach(x, spec.block), op.target, spec)
    grids = Parts({name: spread(dequantized(part).cast(x.element), spec) for name, part in parts.items()})
    return (x - grids[Part.OFFSETS] if spec.offset else x) / grids.scales, parts
