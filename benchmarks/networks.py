"""Whole networks."""

import numpy as np
import onnx
import peers
from harness import Row, race
from onnx import helper

from lowfp_compiler.analysis import machine
from lowfp_compiler.frontends.hub import find_file
from lowfp_compiler.frontends.tensor_file import read_tensors

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx"


def _row(work, model, feeds, threads, target, others=()):
    ours, compiled = peers.ours(model, feeds, "e4m3", threads)
    rivals = [peers.onnx_runtime(model, feeds, threads), peers.open_vino(model, feeds, threads)]
    race([ours, *rivals, *others], rivals[0].call().astype(np.float64), threads)
    operations = sum(kernel.operations for kernel in compiled.profile(feeds, runs=1))
    limit = f"{operations / ours.seconds / machine.fma_peak(threads):.0%} of FMA peak"
    return Row(work, threads, ours, rivals, target, limit, list(others))


def minilm(threads):
    for shape in ((1, 16), (1, 128), (8, 128)):
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        int8 = peers.onnx_runtime(find_file(f"{MINILM}/model_quantized.onnx"), feeds, threads, "onnxruntime int8", 0.5)
        yield _row(
            f"MiniLM, e4m3, {shape[0]}x{shape[1]} tokens",
            find_file(f"{MINILM}/model.onnx"),
            feeds,
            threads,
            1.25,
            [int8],
        )


def resnet_model():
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


def resnet(threads):
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    yield _row("ResNet-50, e4m3, batch 1", resnet_model(), feeds, threads, 1)
