"""Compiled matmuls equal the interpreter, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from helpers import (
    DISTINCT_PRESETS,
    RUNNABLE_TARGETS,
    assert_exact,
    assert_same_bits,
    matmul_model,
    mlp,
    normal,
    onnx_model,
)

import lowfp_compiler as lowfp
from lowfp_compiler import Quantizer, Recipe, Summation
from lowfp_compiler.formats.catalog import find_format


def rows(k, *counts):
    return [{"x": normal(count, k)} for count in counts]


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", [None, *DISTINCT_PRESETS])
def test_every_preset_on_ragged_and_empty_shapes(recipe):
    assert_exact(mlp(), *rows(200, 0, 1, 2, 3, 7, 8, 9, 41), recipe=recipe)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("recipe", ["e4m3", "mxfp4+int8", "e4m3+bf16", Recipe("uint4", "uint8")])
@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_a_fixed_small_number_of_rows(count, recipe):
    source = onnx_model(f"(float[{count}, 1100] x) => (y) {{ y = MatMul(x, w) }}", w=normal(1100, 150))
    assert_exact(source, *rows(1100, count), recipe=recipe)


@pytest.mark.sweep
@pytest.mark.parametrize("target", RUNNABLE_TARGETS[1:])
@pytest.mark.parametrize("recipe", ["e4m3-block+act", "e5m2", "hif8+act", "mxfp6", "nvfp4+act", "int8+act"])
def test_every_target(recipe, target):
    assert_exact(mlp(), *rows(200, 1, 19), recipe=recipe, targets=[target], threads=[1])


@pytest.mark.long
@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1", "e1m1_finite", "e2m1_fnuz", "e2m2_ieee"])
def test_one_row_decodes_every_code_into_its_own_column(format):
    values = np.float32([value for value in find_format(format).values if np.isfinite(value)])
    weights = np.resize(np.random.default_rng(0).permutation(values), (3, 96))
    recipe = Recipe(Quantizer(format, (None, None)))
    assert_exact(matmul_model(weights), *rows(3, 1), recipe=recipe, targets=RUNNABLE_TARGETS, threads=[1])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("k, n", [(0, 5), (5, 0), (1, 1), (127, 17), (129, 64), (256, 65), (40, 1100)])
@pytest.mark.parametrize("recipe", ["e4m3", "mxfp4+act"])
def test_edges_of_k_and_n(k, n, recipe):
    assert_exact(matmul_model(normal(k, n)), *rows(k, 1, 3, 200), recipe=recipe)


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["e4m3", "e4m3-block+act", "mxfp4+act"])
def test_bits_depend_on_neither_threads_nor_batch_nor_target(recipe):
    source, x = mlp(300, 700, 130), normal(450, 300)
    whole = lowfp.compile(source, recipe, threads=1)(x)
    for target in set(RUNNABLE_TARGETS) - {"x86-64-v2"}:
        for threads in (1, 2, 3):
            model = lowfp.compile(source, recipe, threads=threads, target=target)
            assert_same_bits(model(x), whole)
            assert_same_bits(model(x[77:78]), whole[77:78])
            assert_same_bits(model(x[5:18]), whole[5:18])


@pytest.mark.sweep
@pytest.mark.parametrize("interval", [1, 48, 100, 128, 200, None])
def test_promotion_intervals_that_cut_across_scale_blocks(interval):
    recipe = Recipe(Quantizer("e4m3", (96, 24)), Quantizer("e5m2", (2, 160)), Summation(promote_every=interval))
    assert_exact(matmul_model(normal(333, 50)), *rows(333, 1, 9), recipe=recipe, threads=[1])


@pytest.mark.sweep
@pytest.mark.parametrize("accumulator", ["f64", "f16", "bf16", "hopper", "ada", "bf16-dot", "bf16-amx"])
@pytest.mark.parametrize("interval", [None, 40])
def test_accumulators(accumulator, interval):
    small = {"scale_target": 8.0}
    recipe = Recipe(Quantizer("e4m3", **small), Quantizer("e5m2", **small), Summation(accumulator, interval))
    targets = [RUNNABLE_TARGETS[0], RUNNABLE_TARGETS[-1 if interval else 1]]
    assert_exact(matmul_model(normal(300, 37)), *rows(300, 1, 5), recipe=recipe, threads=[1], targets=targets)


@pytest.mark.long
@pytest.mark.parametrize("accumulator", ["bf16-dot", "bf16-amx"])
def test_bfloat16_dot_products_have_an_order_of_their_own(accumulator):
    source, feeds = matmul_model(normal(301, 70)), rows(301, 1, 23)
    paired, plain = (Recipe("hif8", "e4m3", Summation(name, 75)) for name in (accumulator, "f32"))
    found = assert_exact(source, *feeds, recipe=paired, targets=RUNNABLE_TARGETS, threads=[2])["y"]
    expected = lowfp.compile(source, plain)(**feeds[-1])
    assert (found != expected).any() and np.allclose(found, expected, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", [None, "e4m3", "hif8+act", "mxfp8+act", "nvfp4+act"])
def test_special_values_in_activations(recipe):
    x = normal(8, 200)
    x[0, 3], x[1, 5], x[2], x[3], x[4], x[5] = np.nan, np.inf, 0, x[3] * 1e-42, x[4] * 1e37, -0.0
    assert_exact(matmul_model(normal(200, 20)), *({"x": x[i : i + 1]} for i in range(6)), {"x": x}, recipe=recipe)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_e4m3_decode_does_not_move_the_point_of_underflow(target):
    model = lowfp.compile(
        matmul_model(np.full((1, 64), 1, np.float32)), Recipe(Quantizer("e4m3", scale=1)), target=target
    )
    for value in (2.0**-149, 3e38):
        for count in (1, 2):
            assert (model(np.full((count, 1), value, np.float32)) == np.float32(value)).all()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "left, right",
    [("b,m,k", "b,k,n"), ("b,1,m,k", "3,k,n"), ("k", "b,k,n"), ("b,m,k", "k"), ("m,k", "k,n")],
)
def test_both_operands_at_run_time(left, right):
    graph, feeds = lowfp.Graph(), []
    shapes = [[int(d) if d.isdigit() else d for d in side.split(",")] for side in (left, right)]
    graph.output("y", graph.input("a", shapes[0]) @ graph.input("b", shapes[1]))
    for sizes in (
        {"b": 2, "m": 1, "k": 150, "n": 70},
        {"b": 1, "m": 3, "k": 0, "n": 5},
        {"b": 3, "m": 14, "k": 33, "n": 129},
    ):
        feeds.append(
            {name: normal(*(sizes.get(d, d) for d in shape)) for name, shape in zip("ab", shapes, strict=True)}
        )
    found = assert_exact(graph, *feeds)["y"]
    np.testing.assert_allclose(found, feeds[-1]["a"] @ feeds[-1]["b"], atol=1e-4)


def test_weights_on_the_left_are_blocked_along_k():
    source = onnx_model("(float[100, n] x) => (float[20, n] y) { y = MatMul(w, x) }", w=normal(20, 100))
    assert_exact(source, {"x": normal(100, 33)}, recipe="mxfp8+act")
    assert "20x100xe4m3, block = [1, 32]" in lowfp.compile(source, "mxfp8+act").ir()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32, np.int64])
def test_other_wide_types(dtype):
    weights, x = (normal(140, 20) * 4).astype(dtype), (normal(5, 140) * 4).astype(dtype)
    graph = lowfp.Graph()
    graph.output("y", graph.input("x", ["rows", 140], dtype) @ graph.weight("w", weights, dtype))
    found = assert_exact(graph, {"x": x[:1]}, {"x": x}, threads=[1])["y"]
    np.testing.assert_allclose(found.astype(np.float64), x.astype(np.float64) @ weights.astype(np.float64), rtol=2**-8)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe, bytes_each", [("e4m3", 1), ("hif8", 1), ("mxfp4", 0.5 + 1 / 32), ("nvfp4", 0.5 + 1 / 16)]
)
def test_packed_weights_stay_narrow(recipe, bytes_each):
    stored = lowfp.compile(matmul_model(normal(1024, 256)), recipe).weight_bytes
    assert 0 <= stored - 1024 * 256 * bytes_each <= 256 * 4


def test_a_dequantized_graph_ends_in_the_same_kernel_as_a_recipe():
    weights = normal(200, 70)
    q = lowfp.quantize(weights, "e4m3", block=(None, 1))
    arrived = onnx_model(
        "(float[rows, 200] x) => (float[rows, 70] y) { w = DequantizeLinear(codes, scales) [fc] y = MatMul(x, w) }",
        codes=q.codes.view(ml_dtypes.float8_e4m3fn),
        scales=q.scales[0],
    )
    models = lowfp.compile(arrived), lowfp.compile(matmul_model(weights), "e4m3")
    kernels = [model.ir("form-kernels").partition("nn.graph named matmul")[2].partition("\n  }")[0] for model in models]
    assert kernels[0] and kernels[0] == kernels[1]
    assert_same_bits(*(model(normal(9, 200)) for model in models))


def test_bias_and_activation_are_fused_into_the_matmul():
    main = lowfp.compile(mlp(), "e4m3").ir("form-kernels").partition("named prepare")[0]
    assert [line.split(" kernel ")[1][:6] for line in main.splitlines() if "nn.call" in line] == ["matmul", "matmul"]
