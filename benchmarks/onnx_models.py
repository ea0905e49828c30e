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


class _Cnn:
    """Writes nodes as torch.onnx does, batch norms folded in, but with no need for PyTorch."""

    def __init__(self, repository):
        self.tensors, self.nodes, self.weights = (
            read_tensors(find_file(f"hf:{repository}/model.safetensors"))[0],
            [],
            {},
        )

    def node(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"{op}{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, name, norm, x, stride=1):
        parts = ("weight", "bias", "running_mean", "running_var")
        scale, shift, mean, variance = (self.tensors[f"{norm}.{part}"] for part in parts)
        factor, kernel = scale / np.sqrt(variance + 1e-5), self.tensors[f"{name}.weight"]
        self.weights |= {f"{name}.w": kernel * factor[:, None, None, None], f"{name}.b": shift - mean * factor}
        return self.node("Conv", x, f"{name}.w", f"{name}.b", strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    def pool(self, x):
        return self.node("MaxPool", self.node("Relu", x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def classifier(self, name, x):
        self.weights |= {part: self.tensors[f"{name}.{part}"] for part in ("weight", "bias")}
        y = self.node("Gemm", self.node("Flatten", self.node("GlobalAveragePool", x)), "weight", "bias", transB=1)
        shapes = ("x", [3, 224, 224]), (y, [1000])
        ports = ([helper.make_tensor_value_info(port, 1, ["batch", *shape])] for port, shape in shapes)
        weights = [onnx.numpy_helper.from_array(w, name) for name, w in self.weights.items()]
        graph = helper.make_graph(self.nodes, "resnet", *ports, weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def resnet():
    net = _Cnn("microsoft/resnet-50")

    def conv(name, x, stride=1):
        return net.conv(f"{name}.convolution", f"{name}.normalization", x, stride)

    x = net.pool(conv("resnet.embedder.embedder", "x", 2))
    for stage, depth in enumerate((3, 4, 6, 3)):
        for layer in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{layer}", 2 if stage and not layer else 1
            inner = net.node("Relu", conv(f"{name}.layer.1", net.node("Relu", conv(f"{name}.layer.0", x)), stride))
            ends = conv(f"{name}.layer.2", inner), x if layer else conv(f"{name}.shortcut", x, stride)
            x = net.node("Relu", net.node("Add", *ends))
    return net.classifier("classifier.1", x)


def resnet18():
    net = _Cnn("timm/resnet18.a1_in1k")
    x = net.pool(net.conv("conv1", "bn1", "x", 2))
    for stage in range(1, 5):
        for layer in range(2):
            name, stride = f"layer{stage}.{layer}", 2 if stage > 1 and not layer else 1
            inner = net.node("Relu", net.conv(f"{name}.conv1", f"{name}.bn1", x, stride))
            inner = net.conv(f"{name}.conv2", f"{name}.bn2", inner)
            shortcut = x if stride == 1 else net.conv(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
            x = net.node("Relu", net.node("Add", inner, shortcut))
    return net.classifier("fc", x)
