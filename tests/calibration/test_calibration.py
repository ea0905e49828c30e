"""Static scales, HiF8's search and smoothing, from each kind of data."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, lowfp_, matmul_model, mlp, normal, onnx_model, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"


def noted_amax(model):
    return tuple(map(float, re.findall(r"amax \[([^,]+),", model.ir("calibrate"))))


def calibrated_amax(x, **how):
    model = lowfp.compile(matmul_model(normal(64, 8)), Recipe(None, Quantizer(**how)), calibration=[{"x": x}])
    return noted_amax(model)[0]


def test_amax_and_percentile():
    x = normal(500, 64)
    assert calibrated_amax(x, format="e4m3") == np.abs(x).max()
    found = calibrated_amax(x, format="e4m3", calibration="percentile", percentile=99)
    assert found == pytest.approx(np.percentile(np.abs(x), 99), rel=2**-8)


def test_the_least_squared_error_beats_every_other_clip():
    x = normal(500, 64) ** 3

    def error(amax):
        return np.square(lowfp.quantize(x, "int4", scale=amax / 7).dequantize() - x).sum()

    found = calibrated_amax(x, format="int4", calibration="mse")
    assert found < np.abs(x).max() / 2
    assert error(found) <= 1.01 * min(map(error, np.linspace(1, np.abs(x).max(), 60)))


def test_the_search_picks_the_best_pair_of_powers_of_two():
    x, w = normal(40, 64) * 200, normal(64, 8) / 300

    def error(sx, sw):
        a, b = lowfp.quantize(x, "hif8", scale=sx), lowfp.quantize(w, "hif8", scale=sw)
        return relative_error(lowfp.scaled_matmul(a, b), x @ w)

    model = lowfp.compile(matmul_model(w), RECIPES / "hif8-search.toml", calibration=[{"x": x}])
    scales = 2.0 ** -np.arange(-4, 6)
    assert relative_error(model(x), x @ w) == pytest.approx(min(error(a, b) for a in scales for b in scales))
    assert relative_error(model(x), x @ w) < error(1, 1) / 2
    assert model.verify({"x": x}).ok


def test_smoothing_moves_outliers_into_the_weights_and_is_saved(tmp_path):
    x, w = normal(200, 64) * np.where(np.arange(64) % 16, 1, 100).astype(np.float32), normal(64, 8)
    w[::16] /= 100
    plain, smooth = (
        lowfp.compile(matmul_model(w), Recipe("int8", "int8", smoothing=alpha), calibration=[{"x": x}])
        for alpha in (None, 0.5)
    )
    assert relative_error(smooth(x), x @ w) < relative_error(plain(x), x @ w) / 10
    assert "smoothing factors 0" in smooth.ir("smooth") and smooth.verify({"x": x}).ok
    smooth.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(x), smooth(x))


def test_a_folder_a_file_and_a_generator_calibrate_alike(tmp_path):
    batches = [normal(4, 200, seed=seed) for seed in range(3)]
    (folder := tmp_path / "données à part").mkdir()
    np.savez(folder / "a.npz", x=batches[0], labels=np.arange(4))
    np.savez(folder / "b.npz", batches[1])
    np.save(folder / "c.npy", batches[2].astype(np.float64))
    np.savez(tmp_path / "all.npz", x=np.concatenate(batches))
    kinds = folder, str(tmp_path / "all.npz"), ({"x": x} for x in batches)
    (amax,) = {noted_amax(lowfp.compile(mlp(), "e4m3+act", calibration=data)) for data in kinds}
    assert amax[0] == np.abs(batches).max()
    onnx.save(mlp(), tmp_path / "m.onnx")
    text = lowfp_(["ir", tmp_path / "m.onnx", "--recipe=e4m3+act", "--calibration", folder, "--after=apply-recipe"])
    assert f"value {amax[0]} data true" in text


@pytest.mark.long
def test_a_language_model_calibrates_on_token_ids(tmp_path):
    write_checkpoint(tmp_path, *random_checkpoint())
    ids = list(range(40))
    lm = lowfp.compile_lm(tmp_path, RECIPES / "int8-smooth.toml", calibration=[ids, {"ids": [ids[::-1]]}])
    assert 0 < relative_error(lm.logits(ids), lowfp.compile_lm(tmp_path).logits(ids)) < 0.1


@pytest.mark.parametrize(
    "recipe, data, message",
    [
        (Recipe("int8", smoothing=0.5), None, "smoothing needs `calibration`"),
        (RECIPES / "hif8-search.toml", None, "static scales need `calibration`"),
        ("e4m3+act", [{"x": np.full((1, 200), np.inf)}], "inf during calibration"),
        ("e4m3+act", [{"z": normal(1, 200)}], "unknown input 'z'"),
        ("e4m3+act", [normal(1, 200)], "dict by name"),
        ("e4m3+act", "missing.npz", "cannot read missing.npz"),
        ("e4m3+act", RECIPES, "holds no .npz files"),
        ("e4m3+act", RECIPES / "hif8-direct.toml", "text suits a model that takes input_ids"),
    ],
)
def test_refusals(recipe, data, message):
    with pytest.raises(LowfpError, match=re.escape(message)):
        lowfp.compile(mlp(), recipe, calibration=data)


def test_other_smoothing_factors_are_another_cache_entry():
    source, x, recipe = matmul_model(normal(32, 16)), normal(4, 32), lowfp.Recipe("int4", smoothing=0.5)
    for data in (x, x * np.arange(1, 33, dtype="f")):
        found = lowfp.compile(source, recipe, calibration=[{"x": data}])(x)
        assert_same_bits(found, lowfp.interpret(source, {"x": x}, recipe, calibration=[{"x": data}])["y"])


def test_a_call_that_needs_a_compile_of_its_own_blames_the_calibration_data():
    graph = "(float[2, n] x) => (float[2, 4] y) { h = Add(x, b) y = MatMul(h, w) }"
    source, usual = onnx_model(graph, b=normal(3), w=normal(3, 4)), normal(2, 3)
    model = lowfp.compile(source, "e4m3+act", calibration=[{"x": usual}])
    before = model(usual)
    with pytest.raises(LowfpError, match=r"n = 1\)\. These shapes need a compile of their own, with any calibration"):
        model(normal(2, 1))
    with pytest.raises(LowfpError, match=r"n = 5\); use inputs of another size"):
        model(normal(2, 5))
    assert_same_bits(model(usual), before)


@pytest.mark.long
@pytest.mark.parametrize("stage", ["fit", "calibrate"])
def test_what_a_stage_found_is_in_its_text(stage, tmp_path):
    recipe, x = Recipe(Quantizer("int4", (32, 1)).fitted(), "uint8"), normal(300, 200)
    model = lowfp.compile(mlp(), recipe, calibration=[{"x": x}])
    model.save_ir(path := tmp_path / "m.mlir", stage)
    again = lowfp.compile(path, recipe, calibration=[{"x": x}] if stage == "fit" else None)
    np.testing.assert_array_equal(again(x), model(x))
    for other in ("e4m3", "mxfp4+fit"):
        with pytest.raises(lowfp.LowfpError, match="for another recipe"):
            lowfp.compile(path, other)


def test_an_edited_amax_is_used(tmp_path):
    x, path = normal(4, 64), tmp_path / "m.mlir"
    source = matmul_model(normal(64, 8))
    lowfp.compile(source, Recipe(None, "e4m3"), calibration=[{"x": x}]).save_ir(path, "calibrate")
    path.write_text(re.sub(r"amax \[[^,]+", "amax [448", path.read_text()))
    expected = lowfp.compile(source, Recipe(None, Quantizer("e4m3", scale=1)))(x)
    np.testing.assert_array_equal(lowfp.compile(path, Recipe(None, "e4m3"))(x), expected)
