"""A recipe does what it says, or says that it cannot."""

import json
from pathlib import Path

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_exact, assert_same_bits, lowfp_, matmul_model, mlp, normal, onnx_model, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["uint8", "uint4"])
def test_unsigned_weights_keep_the_digits_model(format):
    data = np.load(EXAMPLES / "digits_held_out.npz")
    model = lowfp.compile(EXAMPLES / "digits.onnx", Recipe(format))
    assert (model(data["pixels"]).argmax(1) == data["labels"]).mean() > 0.95
    assert model.verify().ok


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe, error",
    [
        (Recipe("uint8", "uint8"), 0.02),
        (Recipe(Quantizer("uint4", (32, 1), "f16"), Quantizer("uint8", "weights")), 0.12),
        (Recipe(Quantizer("uint8", scaling="static", rounding="stochastic", seed=1)), 0.02),
        (Recipe(Quantizer("uint8", (16, 3), "e8m0", "pow2", rounding="nearest-away")), 0.02),
    ],
)
def test_unsigned_formats_get_zero_points(recipe, error, tmp_path):
    weights, x = normal(100, 40) + 1, normal(9, 100, seed=1) - 1
    assert relative_error(assert_exact(matmul_model(weights), {"x": x}, recipe=recipe)["y"], x @ weights) < error
    model = lowfp.compile(matmul_model(weights), recipe)
    model.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(x), model(x))
    assert model.verify({"x": x}).ok


def test_values_that_are_not_negative_keep_the_zero_point_0():
    weights = abs(normal(20, 8))
    plain = lowfp.quantize(weights, "uint8", (None, 1))
    assert plain.zero_points is None
    found = lowfp.compile(matmul_model(weights), Recipe("uint8"))(x := normal(3, 20))
    assert_same_bits(found, lowfp.scaled_matmul(x, plain))


def test_quantize_gives_signed_values_zero_points():
    q = lowfp.quantize(np.float32([-1, 0, 2]), "uint4")
    assert (q.codes.tolist(), q.zero_points.item()) == ([0, 5, 15], 5)
    np.testing.assert_allclose(q.dequantize(), [-1, 0, 2], rtol=1e-6)


def test_unsigned_weights_may_hold_no_infinity():
    with pytest.raises(LowfpError, match="infinity"):
        lowfp.compile(matmul_model(np.float32([[1, -np.inf]])), Recipe("uint8"))


@pytest.mark.parametrize("how", [Quantizer("uint8", scale=0.1), Quantizer("e8m0", scale_target=1)])
def test_a_format_that_would_lose_signs_says_so(how):
    with pytest.warns(UserWarning, match="holds no negative value at 'fc'"):
        lowfp.compile(matmul_model(normal(8, 8)), Recipe(None, how))


def test_a_kv_cache_cannot_be_unsigned(tmp_path):
    with pytest.raises(LowfpError, match="signed"):
        lowfp.compile_lm(write_checkpoint(tmp_path, *random_checkpoint()), Recipe(kv_cache="uint8"))


@pytest.mark.parametrize(
    "graph, weights, why",
    [
        ("(float[4] x) => (float[4] y) { y = Relu(x) }", {}, "no matmul"),
        ("(float[4, 4] x) => (float[4, 4] y) { y = MatMul(x, x) }", {}, "no matmul has constant weights"),
        ("(double[4, 4] x) => (double[4, 4] y) { y = MatMul(x, w) }", {"w": np.eye(4)}, "in f64"),
        (
            "(float[4, 4] x) => (float[4, 4] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }",
            {"q": np.eye(4, dtype="i1"), "s": np.float32(2)},
            "quantized already",
        ),
    ],
)
def test_a_recipe_that_quantizes_nothing_says_why(graph, weights, why):
    with pytest.warns(UserWarning, match=f"quantizes no layer.*{why}"):
        lowfp.compile(onnx_model(graph, **weights), "e4m3")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["f32", "float32", "none"])
def test_f32_is_the_graph_as_written(name):
    assert lowfp_(["ir", EXAMPLES / "digits.onnx", "--recipe", name]) == lowfp_(["ir", EXAMPLES / "digits.onnx"])


def test_formats_whose_products_leave_float32():
    for format in ("e7m0_fn_b63", "e6m1_fn_b0"):
        with pytest.raises(LowfpError, match="scale_target"):
            lowfp.compile(mlp(), Recipe(format, format))
    how, x = Quantizer("e7m0_fn_b63", scale_target=1), normal(4, 200)
    assert relative_error(lowfp.compile(mlp(), Recipe(how, how))(x), lowfp.compile(mlp())(x)) < 0.5


@pytest.mark.long
def test_the_profiles_shares_mean_something(tmp_path):
    """Rows of a large quantized table are gathered, and the rest of it is never read."""
    graph = "(int64[3] ids) => (float[3, 64] y) { w = DequantizeLinear(q, s) y = Gather(w, ids) }"
    model = lowfp.compile(onnx_model(graph, q=np.ones((50000, 64), "i1"), s=np.float32(2)))
    (kernel,) = model.profile({"ids": [1, 2, 3]})
    assert kernel.moved == 3 * 8 + 3 * 64 + 3 * 64 * 4
    for recipe, has_peak in (("int8+act", True), (tmp_path / "hopper.toml", False)):
        (tmp_path / "hopper.toml").write_text('preset = "e4m3+act"\nsummation.accumulator = "hopper"\n')
        output = lowfp_(["bench", EXAMPLES / "digits.onnx", "--recipe", recipe, "--profile", "--json"])
        shares = [layer["% of peak"] for layer in json.loads(output)["layers"] if layer["kernel"].startswith("matmul")]
        assert shares and all(bool(share) == has_peak for share in shares)


def test_ranks_share_the_range_of_an_unsigned_row():
    feeds, recipe = {"x": normal(3, 200)}, Recipe("uint8", "uint8")
    (shared, _) = lowfp.interpret_ranks(2, lambda ranks: lowfp.interpret(mlp(), feeds, recipe, ranks=ranks)["y"])
    assert relative_error(shared, lowfp.interpret(mlp(), feeds, recipe)["y"]) < 1e-6
