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


def convolutions(dense_only=False):
    """Few channels, two that share their windows, and groups. Then, unless `dense_only`, depthwise and transposed."""
    graph = """(float[n, 3, h, w] x) => (float[n, c, a, b] y) {
        [stem] s = Conv<strides = [2, 3], pads = [1, 0, 0, 1]>(x, w1, b1)
        r = Relu(s)
        [left] l = Conv<auto_pad = "SAME_LOWER">(r, w2)
        [right] m = Conv<auto_pad = "SAME_LOWER">(r, w3)
        t = Mul(l, m)
        [grouped] g = Conv<group = 2, dilations = [2, 1], pads = [2, 1, 2, 1]>(t, w4)
    """
    rest = """
        [depthwise] d = Conv<group = 16, pads = [1, 1, 1, 1]>(g, w5)
        [up] y = ConvTranspose<strides = [2, 3], pads = [0, 1, 1, 0], output_padding = [1, 0]>(d, w6)
    }"""
    shapes = [(16, 3, 3, 2), (16, 16, 2, 2), (16, 16, 2, 2), (16, 8, 3, 3), (16, 1, 3, 3), (16, 5, 3, 4)]
    weights = {f"w{number}": normal(*shape, seed=number) / 6 for number, shape in enumerate(shapes, 1)}
    return onnx_model(graph + ("y = Identity(g) }" if dense_only else rest), b1=normal(16), **weights)


def attention_block():
    """As exporters spell it."""
    graph = """(float[n, t, 32] x) => (float[n, t, 32] y) {
        [query] q = MatMul(x, wq)
        [key] k = MatMul(x, wk)
        q4 = Reshape(q, split)
        k4 = Reshape(k, split)
        queries = Transpose<perm = [0, 2, 1, 3]>(q4)
        keys = Transpose<perm = [0, 2, 3, 1]>(k4)
        [attention_scores] s = MatMul(queries, keys)
        scaled = Div(s, root)
        p = Softmax(scaled)
        [value] v = MatMul(x, wv)
        v4 = Reshape(v, split)
        values = Transpose<perm = [0, 2, 1, 3]>(v4)
        [attention_mix] mixed = MatMul(p, values)
        heads = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(heads, join)
        [out] y = MatMul(joined, wo)
    }"""
    weights = {f"w{name}": normal(32, 32, seed=seed) / 6 for seed, name in enumerate("qkvo")}
    return onnx_model(graph, split=[0, 0, 4, 8], join=[0, 0, 32], root=np.float32(8**0.5), **weights)


def lstm(features=24, units=32):
    return onnx_model(
        f"""(float[steps, batch, {features}] x) => (float[steps, 1, batch, {units}] y) {{
            [lstm] y = LSTM<hidden_size = {units}>(x, w, r, b)
        }}""",
        w=normal(1, 4 * units, features) / features**0.5,
        r=normal(1, 4 * units, units, seed=1) / units**0.5,
        b=normal(1, 8 * units) / 4,
    )


def small_transformer(width=32, vocabulary=50):
    """An embedding, masked attention and an MLP, with their norms and residual sums."""
    graph = f"""(int64[n, t] ids, float[n, 1, 1, t] mask) => (float[n, t, {width}] y) {{
        x = Gather(table, ids)
        a = LayerNormalization(x, gain, bias)
        [qkv] qkv = MatMul(a, wqkv)
        heads = Reshape(qkv, split)
        q, k, v = Split<axis = 2, num_outputs = 3>(heads)
        queries = Transpose<perm = [0, 2, 1, 3]>(q)
        keys = Transpose<perm = [0, 2, 3, 1]>(k)
        values = Transpose<perm = [0, 2, 1, 3]>(v)
        s = MatMul(queries, keys)
        scaled = Div(s, root)
        masked = Add(scaled, mask)
        p = Softmax(masked)
        mixed = MatMul(p, values)
        by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(by_token, join)
        [out] attended = MatMul(joined, wo)
        r = Add(x, attended)
        b = RMSNormalization(r, gain)
        [up] h = MatMul(b, wup)
        g = Gelu(h)
        [down] m = MatMul(g, wdown)
        y = Add(r, m)
    }}"""
    shapes = {"wqkv": (width, 3 * width), "wo": (width, width), "wup": (width, 64), "wdown": (64, width)}
    weights = {name: normal(*shape) / 6 for name, shape in shapes.items()}
    weights |= {"table": normal(vocabulary, width), "gain": normal(width) / 4 + 1, "bias": normal(width, seed=1) / 4}
    return onnx_model(graph, 23, split=[0, 0, 12, width // 4], join=[0, 0, width], root=np.float32(8**0.5), **weights)


def token_feeds(rows=2, tokens=7):
    mask = np.where(np.arange(tokens) < tokens - np.arange(rows)[:, None], 0, -1e30).astype(np.float32)
    return {"ids": np.random.default_rng(0).integers(0, 50, (rows, tokens)), "mask": mask[:, None, None]}
