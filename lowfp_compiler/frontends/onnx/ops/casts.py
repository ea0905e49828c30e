"""Casts and quantization, by the rules of the model's own opset."""

import math

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.catalog import E4M3, E8M0, UINT8, Element
from lowfp_compiler.formats.narrow import FloatFormat, Format, IntFormat
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import SCALE_TYPES
from lowfp_compiler.formats.wide import BOOL, F32, F64, I32, U8, Wide
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.frontends.onnx.node import CONTRIB, Node, decomposes
from lowfp_compiler.frontends.onnx.quantized import BYTE_FORMATS, as_codes, unless_zero
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import same_shape_constraints
from lowfp_compiler.shapes.spec import BlockShape, Part

# From this opset on, a saturating cast takes infinity to the largest fnuz value rather than to NaN.
FNUZ_SATURATES_INFINITY = 24
ROUND_MODES = {
    "up": RoundingMode.AWAY_FROM_ZERO,
    "down": RoundingMode.TOWARD_ZERO,
    "nearest": RoundingMode.NEAREST_AWAY,
}


@decomposes("Cast", "CastLike")
def cast(node: Node) -> Tensor:
    x = node[0]
    to = node[1].element if node.op_type == "CastLike" else types.element(node.attr("to"))
    saturate, mode = bool(node.attr("saturate", 1)), ROUND_MODES[node.choice("round_mode", *ROUND_MODES)]
    if to == x.element:
        return x
    if isinstance(x.element, IntFormat):
        x = x.cast(I32)
    if isinstance(to, Wide):
        return x.cast(to)
    if isinstance(to, IntFormat):
        # ONNX has integers wrap, and leaves floats out of range undefined; those saturate, as for wider integers.
        return x.encode(to, Rounding(RoundingMode.TOWARD_ZERO)) if x.is_float else x.cast(I32).cast(U8).bitcast(to)
    wide = x if x.is_float else x.cast(F64)
    if to == E8M0:
        in_range = (wide.widened() >= to.smallest) & (wide.widened() <= to.largest)
        return (wide if saturate else in_range.select(wide, math.nan)).encode(to, Rounding(mode))
    return _by_opset(node, wide, to, saturate).encode(to, Rounding(RoundingMode.NEAREST_EVEN, saturate))


def _by_opset(node: Node, x: Tensor, to: Element, saturate: bool) -> Tensor:
    is_fnuz = isinstance(to, FloatFormat) and to.specials == "fnuz"
    has_no_infinity = is_fnuz and saturate and node.opset < FNUZ_SATURATES_INFINITY
    return abs(x).eq(math.inf).select(math.nan, x) if has_no_infinity else x


@decomposes("BitCast")
def bit_cast(node: Node) -> Tensor:
    to = types.element(node.attr("to"))
    x = node[0].cast(U8) if node[0].element is BOOL else node[0]
    if to.bits != x.element.bits:
        raise node.unsupported(f"{node[0].element} to {to}")
    return x.bitcast(to)


def _as_data(x: Tensor) -> Tensor:
    """Makes a literal scale an argument of its kernel, so that layers that differ only in scale share one kernel."""
    if isinstance(x.op, nn.ConstantOp):
        return x.builder.emit(nn.ConstantOp, spec=x.spec, value=x.op.value, data=True)
    return _as_data(x.operands[0]).reshape(*x.shape) if isinstance(x.op, nn.ReshapeOp) else x


def _scale_grid(node: Node, x: Tensor, scale: Tensor) -> tuple[BlockShape, Tensor]:
    """The block shape for per-tensor, per-axis or blocked scales, and the scales reshaped to the rank of x."""
    axis, size = node.attr("axis", 1), node.attr("block_size", 0)
    if scale.spec.size == 1 and not size:
        return (None,) * x.rank, _as_data(scale).reshape(*(1,) * x.rank)
    axis = x.axis(axis)
    if size:
        block: BlockShape = tuple(size if a == axis else 1 for a in range(x.rank))
        grid = x.spec.resized(axis, dims.ceil_div(x.shape[axis], size)).shape
    else:
        block = tuple(1 if a == axis else None for a in range(x.rank))
        grid = (x.shape[axis],)
    if any(need.verdict is False for need in same_shape_constraints(scale.shape, grid, "")):
        raise node.error(
            f"needs scales of shape {list(grid)} for a tensor of shape {list(x.shape)}, not {list(scale.shape)}"
        )
    return block, scale if size else scale.reshape(*(x.shape[a] if a == axis else 1 for a in range(x.rank)))


def _spread(grid: Tensor, block: BlockShape, x: Tensor) -> Tensor:
    for axis, size in enumerate(block):
        grid = grid.repeat(axis, size or 1, x.shape[axis])
    return grid


def _zero_point(node: Node, position: int, scale: Tensor) -> Tensor | None:
    """The zero points in the shape of the scales. None if they are absent, or known to be 0."""
    zero = unless_zero(node, node.optional(position))
    if zero is None:
        return None
    return zero.reshape(*scale.shape) if zero.spec.size != 1 else zero.reshape().broadcast_to(scale.shape)


def quantize(node: Node, to: Element, precision: Element) -> Tensor:
    saturate = bool(node.attr("saturate", 1))
    x = _by_opset(node, node[0], to, saturate)
    block, scale = _scale_grid(node, x, node[1])
    zero = _zero_point(node, 2, scale)
    format = BYTE_FORMATS.get(to, to)
    is_plain = precision is F32 and x.element is not F64 and scale.element in SCALE_TYPES
    if is_plain and isinstance(format, Format) and (zero is None or isinstance(format, IntFormat)):
        given = {Part.SCALES: scale} | ({} if zero is None else {Part.ZERO_POINTS: as_codes(zero)})
        quantized = node.builder.quantize(x.cast(F32), Quantizer(format, saturate=saturate), block, given)
        return quantized.parts().codes.bitcast(to)

    quotient = (x.cast(precision) / _spread(scale.cast(precision), block, x)).widened()
    quotient = quotient if isinstance(format, FloatFormat) else quotient.round()
    if zero is not None:
        quotient = quotient + _spread(zero.cast(quotient.element), block, x)
    if isinstance(format, Wide):
        return quotient.cast(to)
    return quotient.encode(format, Rounding(RoundingMode.NEAREST_EVEN, saturate)).bitcast(to)


@decomposes("QuantizeLinear")
@decomposes("QuantizeLinear", domain=CONTRIB)
def quantize_linear(node: Node) -> Tensor:
    zero, named = node.optional(2), node.element("output_dtype", U8)
    to, precision = named if zero is None else zero.element, node.element("precision", node[1].element)
    return quantize(node, to, precision if isinstance(precision, Wide) and precision.is_float else F32)


def dequantize(node: Node, x: Tensor) -> Tensor:
    codes = as_codes(x)
    block, scale = _scale_grid(node, codes, node[1])
    zero = _zero_point(node, 2, scale)
    if isinstance(codes.element, Format) and (zero is None or isinstance(codes.element, IntFormat)):
        scale, global_scale = _two_levels(scale)
        zero = None if zero is None else as_codes(zero)
        return node.builder.assemble(codes, scale, block, zero, global_scale).dequantize()
    values = x.cast(F32) if zero is None else x.cast(F32) - _spread(zero.cast(F32), block, x)
    return values * _spread(scale.cast(F32), block, x)


def _two_levels(scale: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scales in their narrowest form. NVFP4 arrives as a DequantizeLinear whose scales come from another."""
    if isinstance(scale.op, lowfp.DecodeOp) and scale.op.source.element in SCALE_TYPES:
        return scale.operands[0], None
    if isinstance(scale.op, lowfp.DequantizeOp):
        inner = scale.operands[0]
        if inner.element == E4M3 and inner.quantized.scale is F32 and not any(inner.quantized.block):
            parts = inner.parts()
            if len(parts) == 2 and not inner.quantized.nested:
                return parts.codes, parts.scales.reshape()
        return inner, None
    return scale, None


@decomposes("DequantizeLinear")
@decomposes("DequantizeLinear", domain=CONTRIB)
def dequantize_linear(node: Node) -> Tensor:
    return dequantize(node, node[0]).cast(node.element("output_dtype", node[1].element if node[1].is_float else F32))


@decomposes("TRT_FP8QuantizeLinear", domain="trt")
def trt_quantize(node: Node) -> Tensor:
    return quantize(node, E4M3, F32)


@decomposes("TRT_FP8DequantizeLinear", domain="trt")
def trt_dequantize(node: Node) -> Tensor:
    return dequantize(node, node[0].bitcast(E4M3)).cast(node[1].element)


def _channels_last(x: Tensor) -> Tensor:
    """Moves the channels of a convolution's result back to where `sink-transposes` will store them."""
    source = x
    while isinstance(source.op, nn.FunctionOp) and (whole := [y for y in source.operands if y.shape == x.shape]):
        source = whole[0]
    is_channels_first = isinstance(source.op, nn.TransposeOp) and source.op.order[:2] == (0, x.rank - 1)
    return x.move_axis(1, -1) if is_channels_first else x


def _range_with_zero(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest of 0 and the elements of x, from one pass over x."""
    rows = _channels_last(x) if x.rank else x.reshape(1)
    # With -min and max as the two columns of one tensor, one kernel computes both.
    ends = x.builder.iota(2).eq(0).select(-rows.reduce("min", -1), rows.max(-1))
    ends = ends.max(range(rows.rank - 1), keepdims=False)
    below, above = (ends.slice(0, column, 1).reshape() for column in (0, 1))
    return (-below).minimum(0), above.maximum(0)


@decomposes("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> list[Tensor]:
    x = node[0]
    low, high = _range_with_zero(x)
    scale = high.eq(low).select(1.0, (high - low) / 255)
    zero = (0 - low / scale).encode(UINT8, Rounding(RoundingMode.NEAREST_EVEN))
    given = {Part.SCALES: scale.with_rank(x.rank), Part.ZERO_POINTS: zero.with_rank(x.rank)}
    codes = node.builder.quantize(x, Quantizer(UINT8), (None,) * x.rank, given).parts().codes
    return [codes.bitcast(U8), scale, zero.bitcast(U8)]
