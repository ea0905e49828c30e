"""`+fit`: it beats nearest rounding, folds without changing the model, and survives poor data."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, matmul_model, normal, onnx_model, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Quantizer, Recipe
from lowfp_compiler.fitting import feedback, fit
from lowfp_compiler.recipes.recipe_file import find_recipe, from_json, to_json

K = 72


def rows(count, seed=0):
    """Correlated, and with a few large channels, as real activations are."""
    x = normal(count, 12, seed=seed) @ normal(12, K) + normal(count, K, seed=seed + 100) / 2
    return x * np.where(np.arange(K) % 9, 1, 8).astype("f")


def block():
    """A norm and two layers, between which only linear ops and a ReLU stand."""
    return onnx_model(
        f"""(float[n, {K}] x) => (float[n, 24] y) {{
            scaled = Mul(x, gain) [up] h = MatMul(scaled, v) biased = Add(h, bias) active = Relu(biased)
            [down] y = Gemm<transB = 1>(active, w)
        }}""",
        gain=normal(K) / 4 + 1,
        v=normal(K, 64) / 8,
        bias=normal(64),
        w=normal(24, 64) / 8,
    )


def error_of(source, recipe, data, x):
    calibration = [{"x": data}] if find_recipe(recipe).is_fitted else None
    return relative_error(lowfp.compile(source, recipe, calibration=calibration)(x), lowfp.compile(source)(x))


@pytest.mark.long
@pytest.mark.parametrize(
    "how",
    [
        Quantizer("nvfp4"),
        Quantizer("mxfp4"),
        Quantizer("int4", (32, 1), "f16"),
        Quantizer("uint4", (16, 3), "bf16"),
        Quantizer("hif8"),
        Quantizer("hif4"),
        Quantizer("q4_k"),
        Quantizer("iq4_xs"),
        Quantizer("e4m3", (None, None)),
    ],
    ids=lambda how: how.format,
)
def test_a_fit_beats_nearest_rounding_on_other_data(how):
    errors = [error_of(block(), Recipe(each), rows(512), rows(256, 1)) for each in (how.fitted(), how)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.long
@pytest.mark.parametrize("key", ["fold_smoothing", "search_scales", "error_feedback"])
def test_each_step_helps_alone(key):
    errors = [
        error_of(block(), Recipe(Quantizer("nvfp4", **keys)), rows(512), rows(256, 1)) for keys in ({key: True}, {})
    ]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.long
def test_a_fit_is_exact_cached_and_saved(empty_cache, tmp_path, monkeypatch):
    data, x = [{"x": rows(128)}], rows(5, 1)
    model = lowfp.compile(block(), "nvfp4+int8+fit", calibration=data)
    assert model.verify({"x": x}).ok and "nn.div" not in model.ir("apply-recipe") and "gain made-by fit" in model.ir()
    model.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(x), model(x))
    with monkeypatch.context() as patch:
        patch.setattr(fit, "_Fitter", None)
        assert_same_bits(lowfp.interpret(block(), {"x": x}, "nvfp4+int8+fit", calibration=data)["y"], model(x))
        with pytest.raises(TypeError):
            lowfp.compile(block(), "nvfp4+int8+fit", calibration=[{"x": rows(128, 2)}])
    (entry,) = [entry for entry in empty_cache.glob("*.lowfp-cache") if b'[[[["fitted 0.' in entry.read_bytes()]
    entry.write_bytes(entry.read_bytes()[:4100] + b"\1\2\3" + entry.read_bytes()[4103:])
    assert_same_bits(lowfp.compile(block(), "nvfp4+int8+fit", calibration=data)(x), model(x))


@pytest.mark.long
def test_static_scales_are_calibrated_on_the_smoothed_model():
    feeds = {"x": rows(512)}
    models = [lowfp.compile(block(), recipe, calibration=[feeds]) for recipe in ("int8+act+fit", "int8+act")]
    smoothed, plain = (model.trace(feeds, "up") for model in models)
    assert abs(smoothed["up.input"]).max() != abs(plain["up.input"]).max()
    assert smoothed["up.activations.scales"].item() == abs(smoothed["up.input"]).max() / np.float32(127)
    errors = [relative_error(model(**feeds), lowfp.compile(block())(**feeds)) for model in models]
    assert errors[0] < errors[1]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_folding_leaves_a_language_model_as_it_was(kind, tmp_path):
    config, tensors = random_checkpoint(kind, num_hidden_layers=1, tie_word_embeddings=True)
    tensors = {name: array.astype("f") for name, array in tensors.items()}
    tensors["model.layers.0.input_layernorm.weight"][::7] *= 20
    folder, ids = write_checkpoint(tmp_path / "lm", config, tensors), np.arange(40) * 7
    recipe = Recipe(Quantizer("int8", (2, 1), fold_smoothing=True), layers=[Override(match="*k_proj")])
    lm = lowfp.compile_lm(folder, recipe, calibration=[ids])
    smoothed = set(re.findall(r'layers\.0\.(\S+)" made-by fit', lm.model.ir("fit")))
    expected = {"input_layernorm.weight", "post_attention_layernorm.weight", "self_attn.k_proj.weight"}
    assert smoothed == expected | ({"self_attn.v_proj.bias"} if kind == "qwen2" else set())
    assert relative_error(lm.logits(ids[::-1]), lowfp.compile_lm(folder).logits(ids[::-1])) < 0.01


@pytest.mark.long
def test_a_language_model_writes_its_own_text_and_a_tied_table_stays_tied(tmp_path):
    config, tensors = random_checkpoint(num_hidden_layers=1, tie_word_embeddings=True, max_position_embeddings=16)
    folder, how, ids = write_checkpoint(tmp_path / "lm", config, tensors), Quantizer("nvfp4"), np.arange(16)
    with pytest.warns(UserWarning, match="text that the model wrote itself"):
        fitted = lowfp.compile_lm(folder, Recipe(how.fitted(), embeddings=Recipe(how.fitted())))
    nearest, wide = lowfp.compile_lm(folder, Recipe(how, embeddings=Recipe(how))), lowfp.compile_lm(folder).logits(ids)
    assert fitted.model.weight_bytes <= nearest.model.weight_bytes + 4096
    assert relative_error(fitted.logits(ids), wide) < relative_error(nearest.logits(ids), wide)


@pytest.mark.long
def test_experts_that_see_little_data_or_none():
    graph = lowfp.Graph()
    x, chosen = graph.input("x", ["n", K]), graph.input("chosen", ["n", 2], "i64")
    hidden = graph.relu(x.unsqueeze(1).routed_matmul(graph.weight("up", normal(4, K, 32)), chosen))
    graph.output("y", hidden.routed_matmul(graph.weight("down", normal(4, 32, 16)), chosen))
    data = {"x": rows(200), "chosen": np.array([[0, 1]] * 198 + [[2, 0]] * 2)}
    wide, nearest = lowfp.compile(graph), lowfp.compile(graph, "int4")
    fitted = lowfp.compile(graph, "int4+fit", calibration=[data])
    for expert, most in enumerate([0.6, 0.6, 1, 1]):
        feeds = rows(256, 1), np.full((256, 2), expert)
        assert relative_error(fitted(*feeds), wide(*feeds)) < most * relative_error(nearest(*feeds), wide(*feeds))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:fitting did no better")
@pytest.mark.parametrize(
    "data", [rows(1), np.ones((50, K), "f"), np.zeros((50, K), "f"), rows(0), rows(9) * 1e-30], ids=range(5)
)
def test_degenerate_data_is_never_worse_than_nearest_rounding(data):
    wide, nearest = lowfp.compile(block()), lowfp.compile(block(), "int4")
    fitted = lowfp.compile(block(), "int4+fit", calibration=[{"x": data}])
    assert np.linalg.norm(fitted(data) - wide(data)) <= np.linalg.norm(nearest(data) - wide(data))
    other = rows(64, 1)
    assert relative_error(fitted(other), wide(other)) < 2 * relative_error(nearest(other), wide(other))


@pytest.mark.sweep(2)
@pytest.mark.filterwarnings("ignore:fitting did no better")
@pytest.mark.parametrize("folds", [False, True], ids=["plain", "smoothed"])
@pytest.mark.parametrize("format", ["nvfp4", "int4", "mxfp4"])
def test_channels_that_calibration_barely_saw(format, folds):
    graph = lowfp.Graph()
    x, w = graph.input("x", ["n", 40]), normal(40, 64)
    graph.output("y", (x * graph.weight("gain", np.ones(40, "f")) if folds else x) @ graph.weight("w", w))
    later, independent = normal(500, 40, seed=5), normal(256, 40, seed=1)
    correlated = normal(256, 4) @ normal(4, 40) / 2 + independent / 10
    nearest = relative_error(lowfp.compile(graph, format)(later), later @ w)
    for data, quiet, size in [(independent, 30, 1e-3), (independent[:32], 39, 1e-3), (correlated, 30, 0.03)]:
        data = data * np.where(np.random.default_rng(0).permutation(40) < quiet, size, 1).astype("f")
        fitted = lowfp.compile(graph, f"{format}+fit", calibration=[{"x": data}])
        assert relative_error(fitted(later), later @ w) < 1.7 * nearest


@pytest.mark.parametrize("is_unchecked", [False, True])
def test_weights_that_round_exactly_keep_their_nearest_codes(is_unchecked, empty_cache, monkeypatch):
    """Without the limits on the weights' own error, the last comparison still finds that fitting did harm."""
    codes = np.random.default_rng(0).integers(-7, 8, (K, 24))
    codes[::32] = 7
    w, x = codes.astype("f") / 8, rows(64)
    graph = f"(float[n, {K}] x) => (float[n, 24] y) {{ scaled = Mul(x, gain) y = MatMul(scaled, w) }}"
    if is_unchecked:
        monkeypatch.setattr(fit._Fitter, "_is_mild", lambda *_: True)
    with pytest.warns(UserWarning, match="no better than nearest") if is_unchecked else nullcontext():
        model = lowfp.compile(onnx_model(graph, gain=np.ones(K, "f"), w=w), "int4+fit", calibration=[{"x": x}])
    assert_same_bits(model(x), lowfp.compile(matmul_model(w), "int4")(x))


@pytest.mark.parametrize(
    ("attempt", "problem"),
    [
        (lambda: lowfp.compile(block(), "int4+fit"), "needs `calibration`"),
        (lambda: lowfp.compile(block(), "int4+fit", calibration=[{"x": rows(4) * np.nan}]), "'up': its input was NaN"),
        (lambda: lowfp.compile(block(), "int4+fit", calibration=[{"x": rows(4) * 1e30}]), "NaN or huge"),
        (
            lambda: lowfp.compile(matmul_model(normal(K, 4) * np.inf), "int4+fit", calibration=[{"x": rows(4)}]),
            "infinity",
        ),
        (lambda: lowfp.Trainer(block(), "mse", "int4+fit"), "weights that stay fixed"),
        (lambda: find_recipe("f32+fit"), "narrow weights"),
        (lambda: Recipe(activations=Quantizer("int8", search_scales=True)), "only weights"),
        (lambda: Quantizer("int8", scale=1.0, error_feedback=True), "fixed scale"),
        (lambda: Quantizer("int8", search_scales="yes"), "true or false"),
    ],
)
def test_refusals(attempt, problem):
    with pytest.raises(LowfpError, match=problem):
        attempt()


def test_the_suffix_stands_for_three_keys(tmp_path):
    keys = "fold_smoothing = true, search_scales = true, error_feedback = true"
    (tmp_path / "r.toml").write_text(f'preset = "mxfp4+int8"\nweights = {{ {keys} }}')
    recipe = find_recipe("mxfp4+int8+fit")
    assert recipe == find_recipe(tmp_path / "r.toml") == find_recipe("MXFP4+fit+int8") == from_json(to_json(recipe))


def test_a_layer_may_end_in_a_scalar():
    graph = "(float[1, 40] x) => (float y) { h = MatMul(x, w) one = Squeeze(h) y = Neg(one) }"
    source, x = onnx_model(graph, w=normal(40, 1)), normal(1, 40)
    model = lowfp.compile(source, "int8-block+fit", calibration=[{"x": x}])
    assert relative_error(model(x), lowfp.compile(source)(x)) < 0.05


def test_a_large_matrix_is_factored_in_halves():
    x = normal(400, 171)
    matrix, factor = x.T @ x / 400 + np.eye(171, dtype="f"), np.zeros((171, 171), "f")
    feedback._inverse_factor(matrix, factor, 1)
    assert not np.tril(factor, -1).any()
    np.testing.assert_allclose(factor.T @ factor @ matrix, np.eye(171), atol=1e-5)


def test_a_layer_that_is_too_deep_to_fit_is_refused():
    with pytest.raises(LowfpError, match="'fc' sums 1,048,576 products, too many to fit"):
        lowfp.compile(matmul_model(normal(2**20, 1)), "int4+fit", calibration=[{"x": normal(1, 2**20)}])


@pytest.mark.long
def test_a_rotation_spreads_outliers_and_is_exact(tmp_path):
    w = np.random.default_rng(0).standard_t(3, (96, 40)).astype("f")
    source, x, data = matmul_model(w), normal(64, 96), [{"x": normal(256, 96, seed=1)}]
    plain, turned = (lowfp.compile(source, f"int3+int8{suffix}") for suffix in ("", "+rot"))
    fitted = lowfp.compile(source, "int3+int8+rot+fit", calibration=data)
    errors = [relative_error(model(x), x @ w) for model in (plain, turned, fitted)]
    assert errors[2] < errors[1] < 0.8 * errors[0] and turned.weight_bytes <= plain.weight_bytes + 4096
    assert turned.verify({"x": x}).ok and fitted.verify({"x": x}).ok and "accumulate i32" in fitted.ir()
    fitted.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(x), fitted(x))
    with pytest.raises(LowfpError, match="static scale does not fit rotated"):
        lowfp.compile(source, "int8+act+rot", calibration=data)
