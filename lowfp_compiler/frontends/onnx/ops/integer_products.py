"""Matrix products of quantized tensors."""

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.narrow import FloatFormat, Format, IntFormat
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, I32
from lowfp_compiler.frontends.onnx.node import CONTRIB, Node, decomposes
from lowfp_compiler.frontends.onnx.ops.casts import dynamic_quantize
from lowfp_compiler.frontends.onnx.quantized import Output, as_codes, byte_input, scale_input, unless_zero, zero_input
from lowfp_compiler.ir.control_flow import check_all
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import broadcast_constraints, broadcast_shape
from lowfp_compiler.shapes.spec import Spec

# Up to this K, a sum of products of bytes fits int32 whatever the zero points are.
LONGEST_EXACT_DEPTH = (2**31 - 1) // 255**2


def _operand(x: Tensor, scale: Tensor | None, zero: Tensor | None, summed_axis: int) -> Tensor:
    """A scale or zero point is one number, or one for each row (of the left operand) or column (of the right)."""

    def as_grid(part: Tensor) -> Tensor:
        return (part.unsqueeze(1) if part.rank == 1 and summed_axis == -1 else part).with_rank(x.rank)

    parts = [as_grid(part) for part in (scale, zero) if part is not None]
    if not parts:
        return as_codes(x)
    grid = broadcast_shape(*(part.shape for part in parts))
    scales, zeros = (None if part is None else as_grid(part).broadcast_to(grid) for part in (scale, zero))
    block = tuple(None if size == 1 else 1 for size in grid)
    return x.builder.assemble(as_codes(x), scales, block, None if zeros is None else as_codes(zeros))


def integer_matmul(left: Tensor, left_zero: Tensor | None, right: Tensor, right_zero: Tensor | None) -> Tensor:
    """(left - left_zero) @ (right - right_zero), in int32."""
    operands = _operand(left, None, left_zero, -1), _operand(right, None, right_zero, -2)
    return left.builder.emit(lowfp.ScaledMatmulOp, *operands, spec=Spec((), I32), scales=(ScalePlacement.NONE,) * 2)


def _as_matrices(node: Node, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """A vector becomes a row on the left, and a column on the right."""
    if not (left.rank and right.rank):
        raise node.error("cannot multiply a scalar")
    right = right.unsqueeze(1) if right.rank == 1 else right
    rank = max(left.rank, right.rank)
    return left.with_rank(rank), right if right.rank == 2 else right.with_rank(rank)


def _as_matmul_gives(product: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The product without the axes that `_as_matrices` gave to vectors."""
    *batch, rows, columns = product.shape
    return product.reshape(*batch, *[rows][: left.rank - 1], *[columns][: right.rank - 1])


def _plus_bias(node: Node, result: Tensor, position: int) -> Tensor:
    bias = node.optional(position)
    if bias is None:
        return result
    node.require(*broadcast_constraints(bias.shape, result.shape))
    return result + bias.widened()


@decomposes("MatMulInteger")
def matmul_integer(node: Node) -> Tensor:
    a, b = _as_matrices(node, node[0], node[1])
    sums = integer_matmul(a, unless_zero(node, node.optional(2)), b, unless_zero(node, node.optional(3)))
    return _as_matmul_gives(sums, node[0], node[1])


@decomposes("QLinearMatMul")
def qlinear_matmul(node: Node) -> Tensor:
    def side(codes: Tensor, scale: Tensor, zero: Tensor, summed_axis: int) -> Tensor:
        if isinstance(codes.element, FloatFormat):
            if (known := node.static.find(zero.widened())) is None:
                check_all(zero.widened().eq(0), "a float zero point other than 0 is not supported")
            elif known.any():
                raise node.unsupported("a float zero point other than 0")
            return _operand(codes, scale, None, summed_axis).dequantize()
        # In a longer sum, having zero points decides how often the sum is promoted, and so decides bits.
        is_short = dims.at_least(LONGEST_EXACT_DEPTH, codes.shape[summed_axis])
        return _operand(codes, scale, unless_zero(node, zero) if is_short else zero, summed_axis).dequantize()

    a, b = _as_matrices(node, node[0], node[3])
    product = side(a, node[1], node[2], -1) @ side(b, node[4], node[5], -2)
    scale, zero = (x.unsqueeze(1) if x.rank == 1 else x for x in (node[6], node[7]))
    format = as_codes(zero).element
    if not isinstance(format, Format):
        raise node.error(f"needs a zero point of an 8-bit type as its input number 8, not {zero.element}")
    quotient = product / scale.cast(F32)
    shifted = (quotient.round() if isinstance(format, IntFormat) else quotient) + zero.cast(F32)
    codes = shifted.encode(format, Rounding(RoundingMode.NEAREST_EVEN)).bitcast(zero.element)
    return _as_matmul_gives(codes, node[0], node[3])


@decomposes("QGemm", domain=CONTRIB)
def quantized_gemm(node: Node) -> Tensor:
    """The int32 bias joins the integer sum. With no output scale, the result is float32."""
    a, b = byte_input(node, 0), byte_input(node, 3)
    if (a.rank, b.rank) != (2, 2):
        raise node.error(f"needs two matrices, not {a.spec} and {b.spec}")
    if node.optional(6) is not None and node[6].element is not I32:
        raise node.error(f"needs an int32 bias, not {node[6].element}")
    a, b = a.transpose() if node.attr("transA", 0) else a, b.transpose() if node.attr("transB", 0) else b
    columns = b.shape[1]
    sums = integer_matmul(a, zero_input(node, 2, a.element), b, zero_input(node, 5, b.element, columns))
    total = _plus_bias(node, sums, 6).cast(F32)
    scale = scale_input(node, 1) * float(node.attr("alpha", 1.0)) * scale_input(node, 4, columns)
    if node.optional(7) is None:
        return total * scale
    output = Output.of(node, 7, a.element)
    return output.codes(total * (scale / output.scale))


def _to_float(node: Node, a: Tensor, a_scale: Tensor, a_zero: Tensor | None, scale_at: int, zero_at: int) -> Tensor:
    """`a` times the node's second input, whose scales and zero points are the inputs at `scale_at` and `zero_at`."""
    left, right = _as_matrices(node, a, byte_input(node, 1))
    columns = right.shape[-1]
    sums = integer_matmul(left, a_zero, right, zero_input(node, zero_at, right.element, columns))
    has_bias, scales = node.optional(zero_at + 1) is not None, scale_input(node, scale_at, columns)
    is_unfused = (scales.rank and node[1].rank > 2) or any(node[at].rank > 1 for at in range(2, scale_at + 1))
    if has_bias and is_unfused:
        raise node.unsupported("a bias and scales of this shape, which onnxruntime applies to the bias too,")
    return _as_matmul_gives(_plus_bias(node, sums.cast(F32) * (a_scale * scales), zero_at + 1), a, node[1])


@decomposes("MatMulIntegerToFloat", domain=CONTRIB)
def matmul_integer_to_float(node: Node) -> Tensor:
    a = byte_input(node, 0)
    result = _to_float(node, a, scale_input(node, 2), zero_input(node, 4, a.element), scale_at=3, zero_at=5)
    return result.cast(node[2].element)


@decomposes("DynamicQuantizeMatMul", domain=CONTRIB)
def dynamic_quantize_matmul(node: Node) -> Tensor:
    if node[0].element is not F32:
        raise node.error(f"needs float32 as its first input, not {node[0].element}")
    codes, scale, zero = dynamic_quantize(node)
    return _to_float(node, codes, scale, zero, scale_at=2, zero_at=3)
