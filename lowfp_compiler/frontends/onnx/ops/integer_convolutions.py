"""Convolutions of 8-bit codes, summed exactly in int32."""

from dataclasses import dataclass

from lowfp_compiler.formats.wide import F32, I8, I32, U8
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.frontends.onnx.ops.integer_products import integer_matmul
from lowfp_compiler.frontends.onnx.ops.windows import convolution_slides
from lowfp_compiler.frontends.onnx.quantized import Output, as_codes, byte_input, centered, scale_input, zero_input
from lowfp_compiler.ir.convolutions import Products, convolve
from lowfp_compiler.ir.tensor import Tensor


@dataclass(frozen=True)
class IntegerProducts(Products):
    """Products of codes less their zero points. The weights have one zero point, or one for each output channel."""

    input_zero: Tensor | None
    weight_zeros: Tensor | None

    def fill(self, x: Tensor) -> Tensor:
        """The code that stands for 0."""
        return (x.builder.constant(0, U8) if self.input_zero is None else self.input_zero).bitcast(x.element)

    def matmul(self, patches: Tensor, weights: Tensor) -> Tensor:
        zeros = self.weight_zeros
        if zeros is not None and zeros.rank:
            zeros = zeros.reshape(*weights.shape[:-2], 1, weights.shape[-1])
        return integer_matmul(patches, self.input_zero, weights, zeros)


def _sums(node: Node, weights_at: int, input_zero_at: int, weight_zeros_at: int) -> Tensor:
    """The int32 sums, channels last. The arguments are positions among the node's inputs."""
    x, weights = byte_input(node, 0), byte_input(node, weights_at)
    slides = convolution_slides(node, weights)
    input_zero = zero_input(node, input_zero_at, x.element)
    products = IntegerProducts(input_zero, zero_input(node, weight_zeros_at, weights.element, weights.shape[0]))
    return convolve(as_codes(x).move_axis(1, -1), as_codes(weights), slides, node.attr("group", 1), products)


def _follows_the_standard(node: Node) -> bool:
    """Whether a ConvInteger has bytes with zero points of their own type: one for the input, a vector at most for
    the weights."""
    for position in (0, 1):
        codes, zero = node[position], node.optional(position + 2)
        if codes.element not in (I8, U8):
            return False
        if zero is not None and (zero.element != codes.element or (zero.spec.size != 1 and zero.rank != position)):
            return False
    return True


@decomposes("ConvInteger")
def conv_integer(node: Node) -> Tensor:
    if _follows_the_standard(node):
        return _sums(node, weights_at=1, input_zero_at=2, weight_zeros_at=3).move_axis(-1, 1)

    def wide(position: int) -> Tensor:
        x, zero = node[position], node.optional(position + 2)
        return centered(x, None if zero is None else zero.reshape(zero.spec.size, *(1,) * (x.rank - 1)), I32)

    slides = convolution_slides(node, node[1])
    return convolve(wide(0).move_axis(1, -1), wide(1), slides, node.attr("group", 1)).move_axis(-1, 1)


@decomposes("QLinearConv")
def qlinear_conv(node: Node) -> Tensor:
    """As in onnxruntime, the int32 bias joins the sum, and one float32 factor takes that to the output's scale."""
    sums, channels = _sums(node, weights_at=3, input_zero_at=2, weight_zeros_at=5), node[3].shape[0]
    if (bias := node.optional(8)) is not None:
        if bias.element is not I32 or bias.shape != (channels,):
            raise node.error(f"needs an int32 bias of shape [{channels}], not {bias.spec}")
        sums = sums + bias
    output = Output.of(node, 6, node[0].element)
    factor = scale_input(node, 1) * scale_input(node, 4, channels) / output.scale
    return output.codes(sums.cast(F32) * factor).move_axis(-1, 1)
