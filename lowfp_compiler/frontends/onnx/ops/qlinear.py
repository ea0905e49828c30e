"""onnxruntime's QLinear ops other than products. Each dequantizes, computes in float32 and quantizes again.

A quantized input is three inputs of the node in a row: codes, scale and zero point.
"""

from dataclasses import replace

from lowfp_compiler.formats.wide import F32
from lowfp_compiler.frontends.onnx.node import CONTRIB, Node, decomposes
from lowfp_compiler.frontends.onnx.ops.reductions import softmax
from lowfp_compiler.frontends.onnx.ops.windows import average_pool, global_pool, pool_slides
from lowfp_compiler.frontends.onnx.quantized import Output, byte_input, centered, scale_input, zero_input
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.convolutions import windows
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims


def _unscaled(node: Node, position: int) -> Tensor:
    codes = byte_input(node, position)
    return centered(codes, zero_input(node, position + 2, codes.element), F32)


def _values(node: Node, position: int) -> Tensor:
    return _unscaled(node, position) * scale_input(node, position + 1)


def _steps(node: Node, position: int, output: Output) -> Tensor:
    """An input in units of the output's scale. Dividing the scales saves a division for each element."""
    return _unscaled(node, position) * (scale_input(node, position + 1) / output.scale)


@decomposes("QLinearAdd", domain=CONTRIB)
def add(node: Node) -> Tensor:
    output = Output.of(node, 6, node[0].element)
    return output.codes(_steps(node, 0, output) + _steps(node, 3, output))


@decomposes("QLinearMul", domain=CONTRIB)
def mul(node: Node) -> Tensor:
    output = Output.of(node, 6, node[0].element)
    factor = scale_input(node, 1) * scale_input(node, 4) / output.scale
    return output.codes(_unscaled(node, 0) * _unscaled(node, 3) * factor)


@decomposes("QLinearWhere", domain=CONTRIB)
def where(node: Node) -> Tensor:
    output = Output.of(node, 7, node[1].element)
    return output.codes(node[0].select(_steps(node, 1, output), _steps(node, 4, output)))


@decomposes("QLinearConcat", domain=CONTRIB)
def concat(node: Node) -> Tensor:
    if len(node.inputs) < 5 or len(node.inputs) % 3 != 2:
        raise node.error("needs the output's scale and zero point, then codes, a scale and a zero point for each part")
    output = Output.of(node, 0, node[2].element)
    parts = [output.quantize(_values(node, position)) for position in range(2, len(node.inputs), 3)]
    return node.builder.concat(parts, node.attr("axis"))


@decomposes("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=CONTRIB)
def activation(node: Node) -> Tensor:
    x, output = _values(node, 0), Output.of(node, 3, node[0].element)
    if node.op_type == "QLinearSigmoid":
        return output.quantize(composites.sigmoid(x))
    if node.op_type == "QLinearLeakyRelu":
        return output.quantize((x < 0).select(x * node.attr("alpha", 0.01), x))
    # `opset` is that of the Softmax that was quantized, whose `axis` changed its meaning in opset 13.
    attributes = {"axis": node.attr("axis", -1)}
    plain = replace(node, op_type="Softmax", opset=node.attr("opset"), inputs=[x], attributes=attributes)
    return output.quantize(softmax(plain))


@decomposes("QLinearAveragePool", "QLinearGlobalAveragePool", domain=CONTRIB)
def pool(node: Node) -> Tensor:
    x, channels_last = _values(node, 0), node.attr("channels_last", 0)
    channels_first = x.move_axis(-1, 1) if channels_last else x
    plain = replace(node, op_type=node.op_type.removeprefix("QLinear"), inputs=[channels_first])
    pooled = _average_pool(plain) if plain.op_type == "AveragePool" else global_pool(plain)
    return Output.of(node, 3, node[0].element).quantize(pooled.move_axis(1, -1) if channels_last else pooled)


def _average_pool(node: Node) -> Tensor:
    """AveragePool, with the edges that onnxruntime gives the quantized op."""
    x, auto, kernel = node[0], node.attr("auto_pad", "NOTSET"), node.attr("kernel_shape")
    if auto == "VALID":
        # `ceil_mode` applies here too.
        node = replace(node, attributes=node.attributes | {"auto_pad": "NOTSET", "pads": [0] * 2 * len(kernel)})
    elif auto != "NOTSET":
        # Windows that need less than the whole input are centred on it.
        for axis, slide in enumerate(pool_slides(node), 2):
            spare = (x.shape[axis] - 1) % slide.step + 1 - slide.size - (auto == "SAME_LOWER")
            skipped = dims.maximum(spare, 0) // 2
            x = x.slice(axis, skipped, x.shape[axis] - skipped)
        node = replace(node, inputs=[x])
    if node.attr("count_include_pad", 0):
        # What a last window overhangs under `ceil_mode` counts too.
        patches = windows(x.move_axis(1, -1), pool_slides(node))
        return patches.mean(range(x.rank - 1, patches.rank - 1), keepdims=False).move_axis(-1, 1)
    return average_pool(node)
