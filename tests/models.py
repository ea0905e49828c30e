"""Models that several test files share."""

from pathlib import Path

import numpy as np
from helpers import normal, onnx_model

import lowfp_compiler as lowfp

SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).with_name("fixtures") / "prose.txt"


def small_cnn():
    graph = """(float[n, 3, h, w] x) => (float[n, 5] y) {
        [stem] a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w1, b1)
        b = BatchNormalization(a, b1, b1, b1, variance)
        c = Relu(b)
        d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(c)
        [depthwise] e = Conv<group = 16, auto_pad = "SAME_UPPER">(d, w2)
        [grouped] f = Conv<group = 4, dilations = [2, 1], pads = [2, 0, 2, 1]>(e, w3)
        g = Add(f, d)
        i = Resize<mode = "linear">(g, , scales)
        j = AveragePool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>(i)
        k = GlobalAveragePool(j)
        l = Flatten(k)
        [classify] y = Gemm(l, w4)
    }"""
    weights = {"w1": normal(16, 3, 3, 3), "w2": normal(16, 1, 3, 3), "w3": normal(16, 4, 3, 2), "w4": normal(16, 5)}
    scaled = {name: array / 4 for name, array in weights.items()}
    return onnx_model(graph, b1=normal(16), variance=normal(16) ** 2 + 1, scales=np.float32([1, 1, 2, 2]), **scaled)


def assorted_ops():
    graph = lowfp.Graph()
    x, ids = graph.input("x", ["m", "n"]), graph.input("ids", ["m"], np.int64)
    graph.output("product", graph.softmax(x @ x.transpose()) @ x)
    graph.output("joined", graph.concat([x.pad(1, 2, 1), x.gather(ids, 1), x.cast("f16").cast("f32")], 1))
    graph.output("picked", x.gather(ids, 0).pad(0, 1, 1).sum(0))
    graph.output("codes", graph.quantize(x, lowfp.Quantizer("mxfp4"), (1, 32)).parts()["codes"])
    return graph
