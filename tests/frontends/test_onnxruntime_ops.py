"""onnxruntime's own ops and the integer ops, against onnxruntime. `LOWFP_NODES=500` tries more of each."""

import os

import numpy as np
import onnxruntime
import pytest
from helpers import assert_exact, normal, onnx_model
from random_nodes import MAKERS, random_node

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.frontends.onnx.node import CONTRIB, DECOMPOSITIONS

NODES = int(os.environ.get("LOWFP_NODES", 12))
DOMAIN = f', "{CONTRIB}": 1'
# A code near a tie can round to the next one.
TOLERANCES = {"float32": (1e-4, 1e-4), "float16": (1e-2, 1e-2), "int32": (0, 0)}
ONE_CODE = 0, 1


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(found, expected, note="", atol=0):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), note
    relative, absolute = TOLERANCES.get(found.dtype.name, ONE_CODE)
    np.testing.assert_allclose(found.astype(float), expected.astype(float), relative, absolute + atol, err_msg=note)


def test_every_op_of_onnxruntime_has_random_nodes():
    assert {op for domain, op in DECOMPOSITIONS if domain == CONTRIB} <= MAKERS.keys()


@pytest.mark.sweep(3)
@pytest.mark.filterwarnings("ignore:.*compiled anew")
@pytest.mark.parametrize("op", MAKERS)
def test_random_nodes(op):
    count, compared = NODES * (3 if op in ("GroupQueryAttention", "QLinearAveragePool") else 1), 0
    for seed in range(count):
        model, feeds = random_node(op, seed)
        try:
            expected = reference(model, feeds)
        except Exception:
            continue
        try:
            found = list(lowfp.interpret(model, feeds).values())
        except LowfpError as error:
            assert op in str(error), f"seed {seed}"
            continue
        for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if op == "GroupQueryAttention" and number and "x6" in feeds:
                # With a total length that is only data, a cache with room still grows.
                ours, spare = np.split(ours, [theirs.shape[2]], 2)
                assert not spare.any()
            # These add -10000 to masked scores, which leaves them a precision of 1e-3.
            is_masked = op in ("Attention", "MultiHeadAttention") and has_mask(model)
            assert_close(ours, theirs, f"seed {seed}", atol=2e-3 * is_masked)
        compared += 1
    assert compared >= 0.4 * count


def has_mask(model):
    (node,) = model.graph.node
    return ("x3" if node.op_type == "Attention" else "x4") in node.input


def padded_attention(how):
    graph = f"""(float[b, s, 64] qkv, int32[b] last, int32 total) => (float[b, s, 32] y) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1{how}>(
            qkv, , , , , last, total)
    }}"""
    feeds = {"qkv": normal(2, 7, 64), "last": np.int32([6, 1]), "total": np.array(7, np.int32)}
    return onnx_model(graph, 21, DOMAIN), feeds


@pytest.mark.sweep
@pytest.mark.parametrize("how", [", softcap = 2.0", ""])
def test_a_window_on_a_right_padded_batch(how):
    model, feeds = padded_attention(f", local_window_size = 2{how}")
    found = assert_exact(model, feeds, threads=[1])["y"]
    assert np.isfinite(found).all()
    assert_close(found, reference(model, feeds)[0])


@pytest.mark.parametrize("last", [-1, 7])
def test_a_length_outside_the_cache_is_an_error(last):
    model, feeds = padded_attention("")
    with pytest.raises(LowfpError, match=f"index {last} is out of range"):
        lowfp.interpret(model, feeds | {"last": np.int32([6, last])})


@pytest.mark.parametrize(
    "node",
    [
        "y = com.microsoft.RotaryEmbedding(x, ids, table, table)",
        "narrow = Cast<to = 6>(ids) y, n = com.microsoft.EmbedLayerNormalization(narrow, , table, table, , row, row)",
    ],
)
def test_a_negative_id_is_an_error(node):
    graph = f"(float[1, 2, 8] x, int64[1, 2] ids) => (float[1, 2, n] y) {{ {node} }}"
    model = onnx_model(graph, 21, DOMAIN, table=normal(5, 4), row=normal(4))
    with pytest.raises(LowfpError, match="index -1 is out of range"):
        lowfp.interpret(model, {"x": normal(1, 2, 8), "ids": np.array([[0, -1]])})


def quantized_pool(how, length=3, stride=2):
    graph = f"""(uint8[1, 1, {length}] x) => (uint8[1, 1, n] y) {{
        y = com.microsoft.QLinearAveragePool<kernel_shape = [2], strides = [{stride}]{how}>(x, one, zero, one, zero)
    }}"""
    model = onnx_model(graph, 21, DOMAIN, one=np.float32(1), zero=np.uint8(0))
    return model, {"x": np.full((1, 1, length), 200, np.uint8)}


@pytest.mark.parametrize("how, last", [(", count_include_pad = 1", 100), (', auto_pad = "VALID"', 200)])
def test_a_quantized_pools_last_window_overhangs(how, last):
    model, feeds = quantized_pool(f", ceil_mode = 1{how}")
    found = assert_exact(model, feeds, threads=[1])["y"]
    assert found.tolist() == reference(model, feeds)[0].tolist() == [[[200, last]]]


@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
def test_a_quantized_pool_centres_windows_that_need_no_padding(side):
    model, _ = quantized_pool(f', auto_pad = "SAME_{side}"', length=12, stride=6)
    feeds = {"x": np.arange(0, 120, 10, np.uint8).reshape(1, 1, 12)}
    assert lowfp.interpret(model, feeds)["y"].tolist() == reference(model, feeds)[0].tolist() != [[[5, 65]]]


def test_a_quantized_pools_window_must_fit():
    with pytest.raises(LowfpError, match="window must fit"):
        lowfp.interpret(*quantized_pool("", length=1))


def test_integer_products_of_vectors():
    graph = """(uint8[k] v, uint8[2, 3, k] m) => (int32[2] left, int32[2, 3] right, int32 both) {
        left = MatMulInteger(v, w, zero)
        right = MatMulInteger(m, v, zero, zero)
        both = MatMulInteger(v, v)
    }"""
    codes = np.random.default_rng(0).integers(0, 256, (2, 3, 5), np.uint8)
    model, feeds = onnx_model(graph, w=codes[:, 0].T.copy(), zero=np.uint8(7)), {"v": codes[1, 1], "m": codes}
    for found, expected in zip(assert_exact(model, feeds, threads=[1]).values(), reference(model, feeds), strict=True):
        assert_close(found, expected)
