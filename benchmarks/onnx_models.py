"""The ONNX models that the benchmarks build."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

import lowfp_compiler as lowfp
from lowfp_compiler.files.hub import find_file
from lowfp_compiler.files.tensor_file import read_tensors


def parse(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def _ports(weights):
    k, n = weights.shape
    return f"(float[m, {k}] x) => (float[m, {n}] y)"


def matmul(weights):
    return parse(f"{_ports(weights)} {{ y = MatMul(x, w) }}", w=weights)


def fp8_matmul(weights):
    """The weights are stored as E4M3, with a scale for each column."""
    q = lowfp.quantize(weights, "e4m3", (None, 1))
    return parse(
        f"{_ports(weights)} {{ w = DequantizeLinear(q, s) y = MatMul(x, w) }}",
        q=q.codes.view(ml_dtypes.float8_e4m3fn),
        s=q.scales[0],
    )


def resnet():
    """microsoft/resnet-50 as torch.onnx writes it, batch norms folded in, but with no need for PyTorch."""
    tensors = read_tensors(find_file("hf:microsoft/resnet-50/model.safetensors"))[0]
    nodes, weights = [], {name: tensors[f"classifier.1.{name}"] for name in ("weight", "bias")}

    def node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{op}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(name, x, stride=1):
        scale, shift, mean, variance = (
            tensors[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        factor, kernel = scale / np.sqrt(variance + 1e-5), tensors[f"{name}.convolution.weight"]
        weights.update({f"{name}.w": kernel * factor[:, None, None, None], f"{name}.b": shift - mean * factor})
        return node("Conv", x, f"{name}.w", f"{name}.b", strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    x = node(
        "MaxPool",
        node("Relu", conv("resnet.embedder.embedder", "x", 2)),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
    )
    for stage, depth in enumerate((3, 4, 6, 3)):
        for layer in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{layer}", 2 if stage and not layer else 1
            inner = node("Relu", conv(f"{name}.layer.1", node("Relu", conv(f"{name}.layer.0", x)), stride))
            x = node(
                "Relu", node("Add", conv(f"{name}.layer.2", inner), x if layer else conv(f"{name}.shortcut", x, stride))
            )
    y = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "weight", "bias", transB=1)
    ports = (
        [helper.make_tensor_value_info(name, 1, ["batch", *shape])]
        for name, shape in (("x", [3, 224, 224]), (y, [1000]))
    )
    graph = helper.make_graph(
        nodes, "resnet", *ports, [onnx.numpy_helper.from_array(w, name) for name, w in weights.items()]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
