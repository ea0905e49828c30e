"""Scales of every granularity, type and rule."""

import math

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_exact, assert_same_bits, matmul_model, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler import FloatFormat, LowfpError, Quantizer, Recipe


def hard_matrix():
    x = normal(37, 70) * np.exp(normal(37, 1) * 8)
    x[0], x[1, :40], x[2], x[3, 5], x[4, 60], x[5] = 0, 0, x[2] * 1e-41, np.nan, np.inf, 3e38
    return x


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "how, block",
    [
        (Quantizer("e4m3"), (None, None)),
        (Quantizer("e5m2", scale_type="f16"), (1, None)),
        (Quantizer("hif8", scale_type="bf16", nan_to_zero=True), (None, 1)),
        (Quantizer("int8", scale_type="e4m3"), (1, 24)),
        (Quantizer("e4m3", scale_rule="pow2", amax_floor=1e-4), (16, 32)),
        (Quantizer("mxfp8"), (1, 32)),
        (Quantizer("mxfp4", scale_rule="pow2", rounding="toward-zero"), (32, 1)),
        (Quantizer("nvfp4"), (1, 16)),
        (Quantizer("e2m3", saturate=False), (1, 1)),
    ],
    ids=lambda value: getattr(value, "format", str(value)),
)
def test_compiled_quantize_equals_the_interpreter(how, block, dtype):
    graph = lowfp.Graph()
    q = graph.quantize(graph.input("x", ["m", "n"], dtype), how, block)
    for name, part in q.parts().items():
        graph.output(name, part)
    graph.output("values", q.dequantize())
    x = hard_matrix().astype(dtype)
    assert_exact(graph, *({"x": part} for part in (x, x[6:], x[:3], x[:0], x[:1], x[2:3], x[9:, :1])), threads=[1])


def test_amax_scales_divide():
    x = normal(5, 300)
    q = lowfp.quantize(x, "e4m3", block=(1, None))
    assert_same_bits(q.scales, np.abs(x).max(1, keepdims=True) / np.float32(448))
    assert (q.codes == (x / q.scales).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)).all()
    assert_same_bits(q.dequantize(), lowfp.decode(q.codes, "e4m3") * q.scales)


def test_hif8_scales_into_its_precise_middle():
    assert float(lowfp.quantize([30.0, 1], "hif8").scales) == 2


@pytest.mark.parametrize(
    "scale, x, expected", [(0.25, [100, 0.001], [96, 0.0009765625]), (4, [1000, 0.001], [1024, 0])]
)
def test_a_given_scale(scale, x, expected):
    assert lowfp.quantize(x, "e4m3", scale=scale).dequantize().tolist() == expected


def test_a_scale_is_rounded_before_it_is_used():
    x = normal(4, 64)
    q = lowfp.quantize(x, "e4m3", block=(1, None), scale_type="bfloat16")
    assert_same_bits(q.scales, (np.abs(x).max(1, keepdims=True) / 448).astype(ml_dtypes.bfloat16).astype(np.float32))
    assert (q.codes == lowfp.encode(x / q.scales, "e4m3")).all()


@pytest.mark.parametrize("name, oracle", [("mxfp8", "mxfp8_e4m3"), ("mxfp6", "mxfp6_e2m3"), ("mxfp4", "mxfp4_e2m1")])
def test_mx_agrees_with_gfloat(name, oracle):
    x = normal(40, 32) * np.exp(normal(40, 1) * 10)
    info = getattr(gfloat.formats, f"format_info_{oracle}")
    expected = [gfloat.quantize_block(info, row.astype(np.float64), gfloat.compute_scale_amax) for row in x]
    np.testing.assert_array_equal(lowfp.quantize(x, name).dequantize(), expected)


def test_nvfp4_has_two_levels():
    x = normal(6, 64) * np.exp(normal(6, 1) * 2)
    q = lowfp.quantize(x, "nvfp4")
    g = np.abs(x).max() / np.float32(2688)
    scales = np.maximum(np.abs(x).reshape(6, 4, 16).max(2) / (6 * g), 2**-9).astype(ml_dtypes.float8_e4m3fn)
    assert q.global_scale == g
    assert_same_bits(q.scales, scales.astype(np.float32))
    assert_same_bits(q.dequantize(), lowfp.decode(q.codes, "e2m1") * np.repeat(q.scales, 16, 1) * g)


def test_a_nan_makes_its_block_nan_and_no_other():
    x = np.ones(64, np.float32)
    x[3] = math.nan
    assert np.isnan(lowfp.quantize(x, "mxfp4").dequantize()).tolist() == [True] * 32 + [False] * 32


@pytest.mark.parametrize(
    "name, block, size",
    [("e4m3", (128, 128), 65536 + 16), ("mxfp4", None, 32768 + 2048), ("nvfp4", None, 32768 + 4096 + 4)],
)
def test_nbytes(name, block, size):
    assert lowfp.quantize(normal(256, 256), name, block).nbytes == size


def test_a_format_of_ones_own_needs_no_further_code():
    e3m4 = FloatFormat(3, 4, "fn", bias=2)
    assert_exact(mlp(), {"x": normal(3, 200)}, recipe=Recipe(e3m4, e3m4), threads=[1])
    assert lowfp.decode(lowfp.encode([1.0625, 1000], e3m4), "e3m4_fn_b2").tolist() == [1.0625, 60]


def test_static_scales_come_from_calibration():
    weights, feeds = normal(64, 16), [{"x": normal(4, 64, seed=seed)} for seed in range(3)]
    model = lowfp.compile(matmul_model(weights), "e4m3+act", calibration=iter(feeds))
    scale = max(np.abs(each["x"]).max() for each in feeds) / np.float32(448)
    x = normal(5, 64, seed=9) * 2
    expected = lowfp.scaled_matmul(lowfp.quantize(x, "e4m3", scale=scale), lowfp.quantize(weights, "e4m3", (None, 1)))
    assert_same_bits(model(x), expected)
    with pytest.raises(LowfpError, match="calibration"):
        lowfp.compile(matmul_model(weights), Recipe(activations=Quantizer("e4m3", scaling="static")))


def test_delayed_scales_come_from_earlier_calls():
    recipe = Recipe(activations=Quantizer("e4m3", scaling="delayed", history=2, margin=2))
    model, x = lowfp.compile(matmul_model(np.eye(2, dtype=np.float32)), recipe), np.array([[1, 0.3]], np.float32)
    for factor, remembered in ((7, 7), (100, 7), (1, 100), (math.inf, 100), (5, 1)):
        assert model.verify({"x": x}).ok
        expected = lowfp.quantize(x * factor, "e4m3", scale=np.float32(2 * remembered) / 448).dequantize()
        assert_same_bits(model(x * factor), expected)


def test_stochastic_recipes_match_the_interpreter():
    how = Quantizer("e4m3", rounding="stochastic", seed=11)
    assert_exact(mlp(), {"x": normal(50, 200)}, recipe=Recipe(how, how))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"block": (2,)}, "one entry for each"),
        ({"block": (0, 1)}, "block size"),
        ({"scale": 0}, "between"),
        ({"scale": math.nan}, "between"),
        ({"scale": [1, 2, 3], "block": (1, None)}, "one for each block"),
        ({"scale_type": "int8"}, "unknown scale type"),
        ({"scale_type": "e8m0", "scale_rule": "amax"}, "powers of two"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(LowfpError, match=message):
        lowfp.quantize(normal(2, 4), "e4m3", **options)
