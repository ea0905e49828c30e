"""ONNX files as exporters write them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import assert_exact, assert_same_bits, mlp, normal, onnx_model, run_onnxruntime
from models import small_cnn
from onnx.reference import ReferenceEvaluator

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, onnx_backend

E4M3 = ml_dtypes.float8_e4m3fn
CONTRIB = ', "com.microsoft": 1'


def assert_matches_onnxruntime(model, *feeds, atol=1e-5):
    compiled = lowfp.compile(model)
    for each in feeds:
        for found, expected in zip(compiled.run(each).values(), run_onnxruntime(model, each), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(found, expected, atol=atol, rtol=1e-4)
    assert compiled.verify(feeds[-1]).ok
    return compiled


def test_the_backend_runs_single_nodes():
    (found,) = onnx_backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [np.float32([-1, 2])])
    assert found.tolist() == [0, 2] and onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")


def test_all_missing_ops_are_named_at_once():
    model = onnx_model(
        "(float[2, 2] x) => (float y) { [a] u = Det(x) [b] v = StringSplit(x) y = other.Thing(u, v) }",
        domains=', "other": 1',
    )
    with pytest.raises(LowfpError, match=r"Det \('a'\), StringSplit \('b'\), other::Thing"):
        lowfp.compile(model)


@pytest.mark.parametrize(
    "nodes, opset, message",
    [
        ("[n] y = Relu<alpha = 0.1>(x)", 21, "'n': Relu with alpha"),
        ("[n] y = Relu(z) z = Relu(y)", 21, "'n': nothing defines 'z'"),
        ("[n] y = MatMul(x, x)", 21, "'n'.*summed axes"),
        ("[n] y = Add(x)", 21, "'n'.*cannot take 1"),
        ("[n] y = Softmax<axis = 5>(x)", 21, "'n': there is no axis 5"),
        ("[n] y = Transpose<perm = 1.5>(x)", 21, "'n': Transpose has inputs or attributes that make no sense"),
        ("[n] y = Cast<to = 8>(x)", 21, "'n'.*STRING"),
        ("y = Softmax(x)", 9, "opset 9"),
        ("y = Relu(x)", 999, "opset 999"),
    ],
)
def test_graphs_that_make_no_sense(nodes, opset, message):
    with pytest.raises(LowfpError, match=message):
        lowfp.compile(onnx_model(f"(float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", opset))


def test_a_node_without_a_whole_size_is_named():
    graph = "(float[1, 4, 2, 2] x) => (float[1, 1, 4, 4] y) { [n] y = DepthToSpace<blocksize = 2.0>(x) }"
    with pytest.raises(LowfpError, match="'n': a size is a whole number"):
        lowfp.compile(onnx_model(graph, 21))


def test_shape_arithmetic_stays_symbolic():
    graph = """(float[b, s, 8] x) => (float[?, ?, ?] y, int64[?] steps, float[?, ?, ?] tail) {
        shape = Shape(x)
        s = Gather(shape, one)
        front = Slice(shape, zeros, twos)
        split = Concat<axis = 0>(front, twos, minus)
        heads = Reshape(x, split)
        back = Reshape(heads, shape)
        steps = Range(zero, s, one)
        count = Cast<to = 1>(s)
        y = Div(back, count)
        tail = Slice(x, minus, far, ones)
    }"""
    lists = {"zeros": [0], "ones": [1], "twos": [2], "minus": [-1], "far": [2**63 - 1]}
    model = assert_matches_onnxruntime(
        onnx_model(graph, one=1, zero=0, **lists), {"x": normal(2, 3, 8)}, {"x": normal(1, 7, 8)}
    )
    assert "[b]x[s]x8xf32" in model.ir()


def test_local_functions_branches_and_initializers_listed_as_inputs():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        graph (float[n] x, float[1] w) => (float[n] y) <float[1] w = {3.0}, bool flag = {1}> {
            h = local.Leaky<slope = 0.5>(x, w)
            y = If(flag) <then_branch = a () => (float[n] t) { t = Neg(h) },
                          else_branch = b () => (float[n] e) { e = Abs(h) }>
        }
        <domain: "local", opset_import: ["": 18]>
        Leaky<slope>(a, b) => (c) { p = Mul(a, b) c = LeakyRelu<alpha: float = @slope>(p) }""")
    assert lowfp.compile(model)([-2, 2]).tolist() == [3, -6]
    model.functions[0].node[0].CopyFrom(onnx.helper.make_node("Leaky", ["a", "b"], ["p"], domain="local"))
    with pytest.raises(LowfpError, match="call themselves"):
        lowfp.compile(model)


def test_external_data(tmp_path):
    path, x = tmp_path / "m.onnx", normal(2, 200)
    onnx.save(mlp(), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_same_bits(lowfp.compile(path, "e4m3")(x), lowfp.compile(mlp(), "e4m3")(x))
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(LowfpError, match="pass its path"):
        lowfp.compile(model)
    (tmp_path / "m.data").write_bytes(b"short")
    with pytest.raises(LowfpError, match="too short"):
        lowfp.compile(path)
    for location in ("../m.data", str(tmp_path / "m.data")):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(LowfpError, match="outside the model's folder"):
            lowfp.compile(path)


@pytest.mark.long
def test_a_cnn_with_symbolic_sizes():
    assert_matches_onnxruntime(small_cnn(), {"x": normal(1, 3, 16, 16)}, {"x": normal(2, 3, 21, 13)}, atol=1e-4)


@pytest.mark.long
def test_recipes_apply_to_convolutions():
    assert_exact(small_cnn(), {"x": normal(2, 3, 21, 13)}, recipe="e4m3+act", threads=[2])
    text = lowfp.compile(small_cnn(), "e4m3").ir()
    assert [name for name in ("stem", "depthwise", "grouped", "classify") if f"448.0 at {name} " in text] == [
        "stem",
        "grouped",
        "classify",
    ]


def test_a_quantized_convolution_keeps_its_codes():
    graph = "(float[1, 8, 5, 5] x) => (float[1, 4, 3, 3] y) { w = DequantizeLinear<axis = 0>(q, s) y = Conv(x, w) }"
    model = assert_matches_onnxruntime(
        onnx_model(graph, q=normal(4, 8, 3, 3).astype(E4M3), s=normal(4)), {"x": normal(1, 8, 5, 5)}
    )
    assert "72x4xe4m3, block = [*, 1]" in model.ir()


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_graphs(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    graph = f"({name}[n, 40] x) => ({name}[n, 24] y) {{ h = MatMul(x, w) g = Gelu(h) y = LayerNormalization(g, s) }}"
    model, feeds = (
        onnx_model(graph, w=normal(40, 24).astype(dtype), s=np.ones(24, dtype)),
        {"x": normal(3, 40).astype(dtype)},
    )
    found = assert_exact(model, feeds)["y"]
    wide = onnx_model(graph.replace(name, "float"), w=normal(40, 24).astype(dtype).astype("f"), s=np.ones(24, "f"))
    np.testing.assert_allclose(found.astype("f"), run_onnxruntime(wide, {"x": feeds["x"].astype("f")})[0], atol=0.03)
    assert lowfp.compile(model, "e4m3").verify(feeds).ok


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    "how, grid", [("axis = 1", ()), ("axis = -1", (20,)), ("axis = 0", (70,)), ("axis = 0, block_size = 32", (3, 20))]
)
def test_integer_pairs_with_zero_points(dtype, how, grid):
    graph = f"""(float[n, 70] x, float[70, 20] v) => (float[n, 20] y, float[70, 20] w) {{
        q = QuantizeLinear<{how}>(v, s, z) w = DequantizeLinear<{how}>(q, s, z) y = MatMul(x, w) }}"""
    model = onnx_model(graph, s=np.abs(normal(*grid)) / 8 + 0.01, z=(np.abs(normal(*grid)) * 2 + 1).astype(dtype))
    feeds = {"x": normal(3, 70), "v": normal(70, 20)}
    found, (y, w) = (
        assert_exact(model, feeds | {"x": normal(1, 70)}, feeds, threads=[1]),
        ReferenceEvaluator(model).run(None, feeds),
    )
    np.testing.assert_array_equal(found["w"], w)
    np.testing.assert_allclose(found["y"], y, atol=1e-4)


def test_dynamic_quantization_into_an_integer_matmul():
    graph = (
        "(float[n, 300] x) => (int32[n, 20] y) { q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, z, wz) }"
    )
    model = onnx_model(graph, w=(normal(300, 20) * 30 + 128).astype(np.uint8), wz=np.arange(118, 138, dtype=np.uint8))
    assert (
        "accumulate i32" in assert_matches_onnxruntime(model, {"x": normal(1, 300)}, {"x": normal(9, 300)}, atol=0).ir()
    )


def test_qlinear_matmul_in_fp8():
    graph = "(float8e4m3fn[2, 8] a) => (float8e4m3fn[2, 3] y) { y = QLinearMatMul(a, s, z, b, s, z, out, z) }"
    a, b = normal(2, 8).astype(E4M3), normal(8, 3).astype(E4M3)
    model = onnx_model(graph, b=b, s=np.float32(2), out=np.float32(0.5), z=np.zeros((), E4M3))
    assert_same_bits(assert_exact(model, {"a": a})["y"], (a.astype("d") @ b.astype("d") * 8).astype("f").astype(E4M3))


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_qlinear_matmul_refuses_a_wide_result(dtype):
    graph = "(uint8[2, 2] a) => (uint8[2, 2] y) { y = QLinearMatMul(a, s, z, a, s, z, s, wide) }"
    with pytest.raises(LowfpError, match="needs a zero point of an 8-bit type"):
        lowfp.compile(onnx_model(graph, s=np.float32(2), z=np.uint8(0), wide=dtype(0)))


def test_modelopt_fp8_and_nvfp4():
    graph = """(float[n, 32] x) => (float[n, 4] y) {
        q = trt.TRT_FP8QuantizeLinear(x, s)
        a = trt.TRT_FP8DequantizeLinear(q, s)
        scales = DequantizeLinear(block_scales, g)
        w = DequantizeLinear<axis = -1, block_size = 16>(codes, scales)
        t = Transpose(w)
        y = MatMul(a, t)
    }"""
    q, x = lowfp.quantize(normal(4, 32), "nvfp4"), normal(3, 32)
    parts = {
        "codes": q.codes.view(ml_dtypes.float4_e2m1fn),
        "block_scales": q.scales.astype(E4M3),
        "g": np.float32(q.global_scale),
    }
    model = onnx_model(graph, 23, ', "trt": 1', s=np.float32(0.01), **parts)
    expected = lowfp.quantize(x, "e4m3", scale=0.01).dequantize() @ q.dequantize().T
    np.testing.assert_allclose(assert_exact(model, {"x": x})["y"], expected, atol=1e-5)
    assert "scales [epilogue, operand]" in lowfp.compile(model).ir()


@pytest.mark.parametrize(
    "op, inputs", [("SkipLayerNormalization", "g, b, b"), ("SkipSimplifiedLayerNormalization", "g")]
)
def test_skip_layer_norms(op, inputs):
    graph = f"""(float[b, s, 16] x) => (float[b, s, 16] y, float[b, s, 16] t) {{
        y, , , t = com.microsoft.{op}<epsilon = 0.001>(x, x, {inputs}) }}"""
    assert_matches_onnxruntime(
        onnx_model(graph, 21, CONTRIB, g=normal(16), b=normal(16, seed=1)), {"x": normal(2, 3, 16)}
    )


ANGLES = np.outer(np.arange(32), 0.7 ** np.arange(8)).astype(np.float32)


@pytest.mark.parametrize(
    "how, pairs", [("interleaved = 0", 8), ("interleaved = 1", 8), ("rotary_embedding_dim = 8, num_heads = 2", 4)]
)
def test_contrib_rotary_embedding(how, pairs):
    graph = f"""(float[b, s, 32] x, int64[b, s] p) => (float[b, s, 32] y) {{
        y = com.microsoft.RotaryEmbedding<{how}>(x, p, c, n) }}"""
    model = onnx_model(graph, 21, CONTRIB, c=np.cos(ANGLES[:, :pairs]), n=np.sin(ANGLES[:, :pairs]))
    assert_matches_onnxruntime(
        model,
        {"x": normal(2, 3, 32), "p": np.array([[0, 1, 2], [7, 8, 9]])},
        {"x": normal(1, 1, 32), "p": np.array([[5]])},
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    "how",
    [
        "",
        ", do_rotary = 1",
        ", do_rotary = 1, rotary_interleaved = 1, scale = 0.3",
        ", local_window_size = 2, softcap = 3.0",
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_group_query_attention(how, packed):
    graph = f"""(float[b, s, 64] q, float[b, s, 32] k, float[b, 2, p, 16] past, int32[b] last, int32 total)
        => (float[b, s, 64] y, float[b, 2, t, 16] keys, float[b, 2, t, 16] values) {{
        v = Neg(k)
        all = Concat<axis = 2>(q, k, v)
        older = Neg(past)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{how}>(
            {"all, , " if packed else "q, k, v"}, past, older, last, total{", c, n" * ("rotary" in how)})
    }}"""

    def feeds(batch, tokens, past):
        tensors = {"q": normal(batch, tokens, 64), "k": normal(batch, tokens, 32), "past": normal(batch, 2, past, 16)}
        return tensors | {
            "last": np.full(batch, past + tokens - 1, np.int32),
            "total": np.array(past + tokens, np.int32),
        }

    model = onnx_model(graph, 21, CONTRIB, c=np.cos(ANGLES), n=np.sin(ANGLES))
    assert_matches_onnxruntime(model, feeds(2, 5, 0), feeds(2, 1, 6), feeds(1, 3, 4))


def test_group_query_attention_as_published_decoders_wire_it():
    graph = """(float[b, s, 64] qkv, float[b, 1, p, 16] past, int64[b, t] mask)
        => (float[b, s, 32] y, float[b, 1, u, 16] keys) {
        count = ReduceSum<keepdims = 0>(mask, ones)
        index = Sub(count, one)
        last = Cast<to = 6>(index)
        shape = Shape(mask)
        length = Gather(shape, one)
        total = Cast<to = 6>(length)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            qkv, , , past, past, last, total)
    }"""
    room = np.concatenate([normal(1, 1, 4, 16), np.zeros((1, 1, 6, 16), np.float32)], 2)
    feeds = [
        {"qkv": normal(1, 1, 64), "past": past, "mask": np.ones((1, 5), np.int64)}
        for past in (room[:, :, :4].copy(), room)
    ]
    assert_matches_onnxruntime(onnx_model(graph, 21, CONTRIB, one=1, ones=[1]), *feeds)
