"""Casts and quantization, by the rules of the model's own opset."""

import math

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.catalog import E4M3, E8M0, INT8, UINT8, Element
from lowfp_compiler.formats.narrow import FloatFormat, Format, IntFormat
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import SCALE_TYPES, ScalePlacement
from lowfp_compiler.formats.wide import BOOL, F32, F64, I8, I32, U8, Wide
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, broadcast_shape
from lowfp_compiler.shapes.spec import BlockShape, Spec

# From this opset on, a saturating cast takes infinity to the largest fnuz value rather than to NaN.
FNUZ_SATURATES_INFINITY = 24
_AS_FORMAT: dict[Element, Format] = {I8: INT8, U8: UINT8}
_ROUND_MODES = {
    "up": RoundingMode.AWAY_FROM_ZERO,
    "down": RoundingMode.TOWARD_ZERO,
    "nearest": RoundingMode.NEAREST_AWAY,
}


@decomposes("Cast", "CastLike")
def cast(node: Node) -> Tensor:
    x = node[0]
    to = node[1].element if node.op_type == "CastLike" else types.element(node.attr("to"))
    saturate, mode = bool(node.attr("saturate", 1)), _ROUND_MODES[node.choice("round_mode", *_ROUND_MODES)]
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
    return (
        abs(x).eq(math.inf).select(math.nan, x) if is_fnuz and saturate and node.opset < FNUZ_SATURATES_INFINITY else x
    )


@decomposes("BitCast")
def bit_cast(node: Node) -> Tensor:
    to = types.element(node.attr("to"))
    x = node[0].cast(U8) if node[0].element is BOOL else node[0]
    if to.bits != x.element.bits:
        raise node.unsupported(f"{node[0].element} to {to}")
    return x.bitcast(to)


def _as_codes(x: Tensor) -> Tensor:
    return x.bitcast(_AS_FORMAT.get(x.element, x.element))


def _as_data(x: Tensor) -> Tensor:
    """Keeps a literal scale out of the code, so that layers that differ only in it share a kernel."""
    if isinstance(x.op, nn.ConstantOp):
        return x.builder.emit(nn.ConstantOp, spec=x.spec, value=x.op.value, data=True)
    return _as_data(x.operands[0]).reshape(*x.shape) if isinstance(x.op, nn.ReshapeOp) else x


def _scale_grid(node: Node, x: Tensor, scale: Tensor) -> tuple[BlockShape, Tensor]:
    """The block that ONNX's three granularities amount to, and the scales with one axis for each of x's."""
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
    if scale.rank != len(grid) or any(
        ShapeConstraint(a, "equals", b, "").verdict is False for a, b in zip(scale.shape, grid, strict=True)
    ):
        raise node.error(
            f"needs scales of shape {list(grid)} for a tensor of shape {list(x.shape)}, not {list(scale.shape)}"
        )
    return block, scale if size else scale.reshape(*(x.shape[a] if a == axis else 1 for a in range(x.rank)))


def _spread(grid: Tensor, block: BlockShape, x: Tensor) -> Tensor:
    for axis, size in enumerate(block):
        grid = grid.repeat(axis, size or 1, x.shape[axis])
    return grid


def _zero_point(node: Node, position: int, scale: Tensor) -> Tensor | None:
    """None where it is absent, or known to be zero."""
    zero = node.optional(position)
    known = None if zero is None else node.static.find(zero.widened())
    if zero is None or (known is not None and not known.any()):
        return None
    return zero.reshape(*scale.shape) if zero.spec.size != 1 else zero.reshape().broadcast_to(scale.shape)


def quantize(node: Node, to: Element, precision: Element) -> Tensor:
    saturate = bool(node.attr("saturate", 1))
    x = _by_opset(node, node[0], to, saturate)
    block, scale = _scale_grid(node, x, node[1])
    zero = _zero_point(node, 2, scale)
    format = _AS_FORMAT.get(to, to)
    is_plain = precision is F32 and x.element is not F64 and scale.element in SCALE_TYPES
    if is_plain and isinstance(format, Format) and (zero is None or isinstance(format, IntFormat)):
        given = {"scales": scale} | ({} if zero is None else {"zero-points": _as_codes(zero)})
        quantized = node.builder.quantize(x.cast(F32), Quantizer(format, saturate=saturate), block, given)
        return quantized.parts()["codes"].bitcast(to)

    quotient = (x.cast(precision) / _spread(scale.cast(precision), block, x)).widened()
    quotient = quotient if isinstance(format, FloatFormat) else quotient.round()
    if zero is not None:
        quotient = quotient + _spread(zero.cast(quotient.element), block, x)
    return (
        quotient.cast(to)
        if isinstance(format, Wide)
        else quotient.encode(format, Rounding(RoundingMode.NEAREST_EVEN, saturate)).bitcast(to)
    )


@decomposes("QuantizeLinear")
def quantize_linear(node: Node) -> Tensor:
    zero, named = node.optional(2), node.attr("output_dtype", 0)
    to = zero.element if zero is not None else types.element(named) if named else U8
    precision = types.element(node.attr("precision")) if node.attr("precision", 0) else node[1].element
    return quantize(node, to, precision if isinstance(precision, Wide) and precision.is_float else F32)


def dequantize(node: Node, x: Tensor) -> Tensor:
    codes = _as_codes(x)
    block, scale = _scale_grid(node, codes, node[1])
    zero = _zero_point(node, 2, scale)
    if isinstance(codes.element, Format) and (zero is None or isinstance(codes.element, IntFormat)):
        scale, global_scale = _two_levels(scale)
        return node.builder.assemble(
            codes, scale, block, None if zero is None else _as_codes(zero), global_scale
        ).dequantize()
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
            if len(parts) == 2:
                return parts["codes"], parts["scales"].reshape()
    return scale, None


@decomposes("DequantizeLinear")
def dequantize_linear(node: Node) -> Tensor:
    named = node.attr("output_dtype", 0)
    to = types.element(named) if named else node[1].element if node[1].is_float else F32
    return dequantize(node, node[0]).cast(to)


@decomposes("TRT_FP8QuantizeLinear", domain="trt")
def trt_quantize(node: Node) -> Tensor:
    return quantize(node, E4M3, F32)


@decomposes("TRT_FP8DequantizeLinear", domain="trt")
def trt_dequantize(node: Node) -> Tensor:
    return dequantize(node, node[0].bitcast(E4M3)).cast(node[1].element)


@decomposes("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> list[Tensor]:
    x = node[0]
    low, high = x.reduce("min", keepdims=False).minimum(0), x.max(keepdims=False).maximum(0)
    scale = high.eq(low).select(1.0, (high - low) / 255)
    zero = (0 - low / scale).encode(UINT8, Rounding(RoundingMode.NEAREST_EVEN))
    given = {"scales": scale.with_rank(x.rank), "zero-points": zero.with_rank(x.rank)}
    codes = node.builder.quantize(x, Quantizer(UINT8), (None,) * x.rank, given).parts()["codes"]
    return [codes.bitcast(U8), scale, zero.bitcast(U8)]


def _matmul_operand(x: Tensor, scale: Tensor | None, zero: Tensor | None, summed_axis: int) -> Tensor:
    """A scale or zero point is one number, or one for each row (of the left operand) or column (of the right)."""

    def as_grid(part: Tensor) -> Tensor:
        return (part.unsqueeze(1) if part.rank == 1 and summed_axis == -1 else part).with_rank(x.rank)

    parts = [as_grid(part) for part in (scale, zero) if part is not None]
    if not parts:
        return _as_codes(x)
    grid = broadcast_shape(*(part.shape for part in parts))
    scales, zeros = (None if part is None else as_grid(part).broadcast_to(grid) for part in (scale, zero))
    block = tuple(None if size == 1 else 1 for size in grid)
    return x.builder.assemble(_as_codes(x), scales, block, None if zeros is None else _as_codes(zeros))


def _as_matrices(node: Node, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    if min(left.rank, right.rank) < 2:
        raise node.unsupported("a vector operand")
    rank = max(left.rank, right.rank)
    return left.with_rank(rank), right if right.rank == 2 else right.with_rank(rank)


@decomposes("MatMulInteger")
def matmul_integer(node: Node) -> Tensor:
    a, b = _as_matrices(node, node[0], node[1])
    left, right = _matmul_operand(a, None, node.optional(2), -1), _matmul_operand(b, None, node.optional(3), -2)
    return node.builder.emit(
        lowfp.ScaledMatmulOp, left, right, spec=Spec((), I32), scales=(ScalePlacement.NONE, ScalePlacement.NONE)
    )


@decomposes("QLinearMatMul")
def qlinear_matmul(node: Node) -> Tensor:
    def side(codes: Tensor, scale: Tensor, zero: Tensor, summed_axis: int) -> Tensor:
        if isinstance(codes.element, FloatFormat):
            known = node.static.value(zero.widened())
            if known.any():
                raise node.unsupported("a float zero point other than 0")
            return _matmul_operand(codes, scale, None, summed_axis).dequantize()
        return _matmul_operand(codes, scale, zero, summed_axis).dequantize()

    a, b = _as_matrices(node, node[0], node[3])
    product = side(a, node[1], node[2], -1) @ side(b, node[4], node[5], -2)
    scale, zero = (x.unsqueeze(1) if x.rank == 1 else x for x in (node[6], node[7]))
    format = _as_codes(zero).element
    assert isinstance(format, Format)
    quotient = product / scale.cast(F32)
    shifted = (quotient.round() if isinstance(format, IntFormat) else quotient) + zero.cast(F32)
    return shifted.encode(format, Rounding(RoundingMode.NEAREST_EVEN)).bitcast(zero.element)
