"""Rewrites a frozen graph until it has only ops that linalg has too: narrow formats become bytes and tables."""

import math

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.exports.convolutions import Convolution, as_floats, rewrite_convolutions
from lowfp_compiler.exports.foreign import foreign
from lowfp_compiler.exports.linalg.text import FP8_TYPES
from lowfp_compiler.formats import codec
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import E8M0, INT8
from lowfp_compiler.formats.custom import Codebook
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.wide import F32, F64, I8, I32, I64, U8, U32, Array
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import dissolve, sweep, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.block_scales import spread
from lowfp_compiler.passes.precision.expand_quantize import expand_quantization
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec

_DETERMINISTIC = (
    RoundingMode.NEAREST_EVEN,
    RoundingMode.NEAREST_AWAY,
    RoundingMode.TOWARD_ZERO,
    RoundingMode.AWAY_FROM_ZERO,
)


def refusal(op: nn.TensorOp, what: str) -> LowfpError:
    where = f"{op.at!r}: " if op.at else ""
    return LowfpError(f"{where}linalg cannot express {what}; `lowfp build` or a .lowfp file can hold it")


def lower_to_linalg(program: Program) -> None:
    graph, tables = program.main, _Tables(program)
    for op in graph.ops:
        if isinstance(op, nn.ControlOp | nn.FindSizeOp):
            raise refusal(op, op.name)
    dissolve(graph.all(nn.AttentionOp))
    sweep(graph, nn.WeightOp, _scales_as_bytes)
    rewrite_convolutions(graph, _convolve)
    sweep(graph, lowfp.ScaledMatmulOp, _matmul)
    expand_quantization(graph)
    sweep(graph, nn.MaskOp, _mask)
    sweep(graph, nn.UpdateOp, _update)
    sweep(graph, lowfp.EncodeOp, tables.encode)
    sweep(graph, lowfp.DecodeOp, tables.decode)
    tidy(graph)


def _scales_as_bytes(builder: Builder, op: nn.WeightOp) -> Tensor | None:
    """IREE fails to fold FP8 constants together with others, as it would with NVFP4's scales."""
    is_scale = any(isinstance(use.operation, lowfp.AssembleOp) and use.index for use in op.result.uses)
    if not (is_scale and op.spec.element.name in FP8_TYPES):
        return None
    return builder.like(op, spec=Spec(op.spec.shape, U8)).bitcast(op.spec.element)


def _apart_from_scales(x: Tensor, summed_axis: int) -> tuple[Tensor, Tensor | None]:
    """Scales that are constant along K stay out of the sum, and are the second result. Others multiply the operand."""
    if not isinstance(spec := x.spec, QuantizedSpec):
        return x, None
    if spec.scale is None or spec.varies_along(summed_axis) or spec.has_levels or spec.global_scale:
        return x.dequantize(), None
    parts = x.parts()
    values = parts.codes.widened() - spread(parts.zero_points.widened(), spec) if spec.zero_point else parts.codes
    return values, spread(parts.scales.widened(), spec)


def _convolve(found: Convolution) -> Tensor | None:
    """Takes dense and depthwise ones of one or two axes, which compilers know by name."""
    is_depthwise = 1 < found.groups == found.x.shape[-1] == found.result.shape[-1]
    if len(found.slides) > 2 or not (found.groups == 1 or is_depthwise):
        return None
    x = as_floats(found.x)
    weights, scales = _apart_from_scales(found.weights, -2)
    result = found.result
    slides = found.slides
    if len(slides) == 1:
        x, result, slides = x.unsqueeze(1), result.resized(0, x.shape[0], 1), [nn.Slide(1), *slides]
    for axis, slide in enumerate(slides, 1):
        x = x.pad(axis, slide.before, slide.after)
    taps, strides, dilations, *_ = zip(*slides, strict=True)
    if is_depthwise:
        name, weights = "depthwise_conv_2d_nhwc_hwc", weights.reshape(found.groups, *taps).move_axis(0, -1)
    else:
        name, weights = "conv_2d_nhwc_hwcf", weights.reshape(*taps, x.shape[-1], weights.shape[-1])
    y = foreign(name, x, weights.widened(), spec=result, dilations=dilations, strides=strides)
    return (y if scales is None else y * scales.reshape(scales.spec.size)).reshape(*found.result.shape)


def _matmul(builder: Builder, op: lowfp.ScaledMatmulOp) -> Tensor:
    if op.accumulator.is_modelled or op.routed:
        raise refusal(op, "a routed matmul" if op.routed else f"the accumulator {op.accumulate}")
    operands, element = builder.operands(op), F64 if op.accumulator.element is F64 else op.spec.element
    (left, left_scales), (right, right_scales) = map(_apart_from_scales, operands, (-1, -2))
    if op.accumulator is Accumulator.I32 and left.element == right.element == INT8 and not op.periods:
        element, left, right = I32, left.bitcast(I8), right.bitcast(I8)
    else:
        left, right = left.cast(element), right.cast(element)
    total = foreign("matmul", left, right, spec=Spec(op.spec.shape, element)).cast(op.spec.element)
    total = total + operands[2] if op.has_start else total
    factors = [scales for scales in (left_scales, right_scales) if scales is not None]
    return total * math.prod(factors[1:], start=factors[0]) if factors else total


def _mask(builder: Builder, op: nn.MaskOp) -> Tensor:
    scores, keys, positions = builder.operands(op)
    is_seen = (keys <= positions) & (positions - keys < op.window) if op.window else keys <= positions
    return is_seen.select(scores, -math.inf)


def _update(builder: Builder, op: nn.UpdateOp) -> Tensor:
    state, values, *offsets = builder.operands(op)
    whole = state.move_axis(-2, -3).reshape(*op.untiled.shape) if op.tile else state
    place, count = composites.positions(whole, op.axis) - op.start, values.shape[op.axis]
    place = place - offsets[0].reshape(-1, *(1,) * (whole.rank - 1)) if offsets else place
    # One more element gives every place something to read, even if there are no values.
    new = builder.concat([values, whole.slice(op.axis, 0, 1)], op.axis).gather(
        place.clamp(0, count).broadcast_to(whole.shape), op.axis, pointwise=True
    )
    updated = ((place >= 0) & (place < count)).select(new, whole)
    return updated.reshape(*state.move_axis(-2, -3).shape).move_axis(-2, -3) if op.tile else updated


def _in_float32(x: Tensor) -> Tensor:
    """A scale rule divides two float32 in float64. In float32, the quotient lies between the same powers of two."""
    if not (nn.is_function(x.op, "div") and all(nn.is_function(each.op, "cast") for each in x.operands)):
        return x
    amax, target = (each.operands[0] for each in x.operands)
    return amax / target if amax.element is target.element is F32 else x


class _Tables:
    """Turns floats into codes and back. `arith.truncf` is not used: it leaves overflow open, and IREE's rounds
    the values just below the least normal number to zero."""

    def __init__(self, program: Program) -> None:
        self._weights = program.weights

    def _look_up(self, name: str, table: Array, indices: Tensor) -> Tensor:
        builder = indices.builder
        self._weights[name := f"lowfp table: {name}"] = table
        spec = Spec(table.shape, U8 if table.dtype == np.uint8 else F32)
        return builder.emit(
            nn.GatherOp, builder.emit(nn.WeightOp, spec=spec, named=name), indices.cast(I64), axis=0, wraps=False
        )

    def decode(self, builder: Builder, op: lowfp.DecodeOp) -> Tensor | None:
        (codes,), format = builder.operands(op), op.source.element
        assert isinstance(format, Format)
        if format.name in FP8_TYPES and not nn.is_function(codes.op, "bitcast"):
            return None
        if isinstance(format, IntFormat):
            spare = 8 - format.bits
            whole = codes.bitcast(I8 if format.is_signed else U8)
            return (whole << spare >> spare if spare else whole).cast(F32)
        return self._look_up(f"values of {format}", np.array(format.values, np.float32), codes.bitcast(U8))

    def encode(self, builder: Builder, op: lowfp.EncodeOp) -> Tensor:
        x, format, rounding = builder.operands(op)[0].widened(), op.spec.element, op.round
        assert isinstance(format, Format)
        if format == E8M0 and rounding.mode in (RoundingMode.TOWARD_ZERO, RoundingMode.AWAY_FROM_ZERO):
            x = _in_float32(x)
        if rounding.mode not in _DETERMINISTIC or isinstance(format, Codebook) or x.element is F64:
            to = "a codebook" if isinstance(format, Codebook) else format
            raise refusal(op, f"{rounding.mode} rounding from {x.element} to {to}")
        if rounding.mode is RoundingMode.NEAREST_EVEN and isinstance(format, IntFormat):
            return x.round().clamp(format.lowest, format.largest).cast(I8 if format.is_signed else U8).bitcast(format)
        return self._encoded_by_table(x, format, rounding)

    def _encoded_by_table(self, x: Tensor, format: Format, rounding: Rounding) -> Tensor:
        """A code depends on a float's sign, its exponent, one more bit than the format keeps, and whether any lower
        bit is set."""
        dropped = F32.mantissa_bits - 2 - max((tier.mantissa_bits for tier in format.tiers), default=format.bits)
        # The smallest scales are float32 subnormals, whose leading bit lies in the mantissa.
        dropped -= format.smallest < 2.0**F32.min_exponent
        sources = (np.arange(2 ** (32 - dropped), dtype=np.uint32) << dropped).view(np.float32)
        bits = x.bitcast(U32)
        indices = bits >> dropped | (bits & 2**dropped - 1).ne(0).cast(U32)
        name = f"codes of {format}, {rounding.mode}, {rounding.saturate}, {rounding.nan_to_zero}"
        return self._look_up(name, codec.encode(sources, format, rounding), indices).bitcast(format)
