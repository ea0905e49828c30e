"""Old opsets, exact indices, and defaults that a file spells out."""

import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import normal, onnx_model, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError

CONTRIB = ', "com.microsoft": 1'
HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}
POSITIONS = {
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda i, old, new: (i + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF if new > 1 else 0,
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
}


@pytest.mark.parametrize("opset", [11, 15])
def test_leaky_relu_and_prelu_in_old_opsets(opset):
    graph = "(float[2] x) => (float[2] y, float[2] z) { y = LeakyRelu<alpha = 0.5>(x) z = PRelu(x, slope) }"
    y, z = lowfp.compile(onnx_model(graph, opset, slope=np.float32([3, 3])))([-2, 2])
    assert (y.tolist(), z.tolist()) == ([-1, 2], [-6, 2])


@pytest.mark.sweep
@pytest.mark.parametrize("transform", POSITIONS)
def test_nearest_resize_to_given_sizes_is_exact(transform):
    nodes = " ".join(
        f'{name} = Resize<coordinate_transformation_mode = "{transform}", nearest_mode = "{name}">(x, , , size)'
        for name in ROUNDINGS
    )
    outputs = ", ".join(f"float[new] {name}" for name in ROUNDINGS)
    model = lowfp.compile(
        onnx_model(f"(float[old] x, float[new] like) => ({outputs}) {{ size = Shape(like) {nodes} }}")
    )
    for old, new in [(28, 36), *((old, new) for old in range(1, 50, 3) for new in range(1, 50))]:
        found = model.run({"x": np.arange(old, dtype="f"), "like": np.zeros(new, "f")})
        for name, rounded in ROUNDINGS.items():
            expected = [min(max(rounded(POSITIONS[transform](i, old, new)), 0), old - 1) for i in range(new)]
            assert found[name].tolist() == expected, (old, new, name)


def test_resize_that_keeps_the_aspect_ratio_is_exact():
    how = (
        'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor", keep_aspect_ratio_policy = "not_larger"'
    )
    model = onnx_model(f"(float[28, 28] x) => (float[a, b] y) {{ y = Resize<{how}>(x, , , s) }}", s=[36, 50])
    assert lowfp.compile(model)(np.arange(784, dtype="f").reshape(28, 28) % 28)[0, 9] == 7


@pytest.mark.parametrize("old, scale, new", [(10, 0.7, 7), (10, 0.9, 9), (100, 0.29, 29), (7, 1.5, 10)])
def test_the_length_of_a_resize_by_a_scale(old, scale, new):
    model = onnx_model(f"(float[{old}] x) => (float[n] y) {{ y = Resize(x, , s) }}", s=np.float32([scale]))
    assert len(lowfp.compile(model)(normal(old))) == len(run_onnxruntime(model, {"x": normal(old)})[0]) == new


def attention(how):
    graph = f"""(float[b, s, 32] q, float[b, s, 16] k, float[b, 1, p, 16] past, int32[b] last, int32 total,
        int64[b, s] ids) => (float[b, s, 32] y, float[b, 1, t, 16] keys, float[b, 1, t, 16] values) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1{how}>(
            q, k, k, past, past, last, total, c, n, ids)
    }}"""
    angles = normal(32, 8)
    return onnx_model(graph, 21, CONTRIB, c=np.cos(angles), n=np.sin(angles))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "ids, past", [([[0, 1, 0, 1]], 0), ([[3, 9, 9], [7, 0, 1]], 0), ([[9, 2, 5]], 4), ([[6], [1]], 3)]
)
def test_group_query_attention_takes_position_ids_as_onnxruntime_does(ids, past):
    (batch, tokens), model = np.shape(ids), attention(", smooth_softmax = 0, qk_output = 0, causal = 1")
    feeds = {"q": normal(batch, tokens, 32), "k": normal(batch, tokens, 16), "past": normal(batch, 1, past, 16)}
    feeds |= {
        "last": np.full(batch, past + tokens - 1, "i4"),
        "total": np.array(past + tokens, "i4"),
        "ids": np.array(ids),
    }
    for found, expected in zip(lowfp.compile(model).run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_other_defaults_of_group_query_attention():
    idle = ', smooth_softmax = -1, sliding_window_cache = 0, k_quant_type = "NONE", qk_norm_epsilon = 0.000001'
    assert lowfp.compile(attention(idle)).ir("import") == lowfp.compile(attention("")).ir("import")
    for name, value in (("smooth_softmax", 1), ("qk_output", 1), ("causal", 0)):
        with pytest.raises(LowfpError, match=name):
            lowfp.compile(attention(f", {name} = {value}"))
