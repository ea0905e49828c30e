"""Recipes, calibration, export, `report` and `tune` on a mixture of experts."""

import numpy as np
import onnxruntime
import pytest
from experts import mixture, reference, rows
from helpers import assert_same_bits, figures, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import Quantizer, Recipe


@pytest.mark.long
def test_an_export_runs_in_onnxruntime_and_comes_back_routed(tmp_path):
    model, feeds, path = lowfp.compile(mixture()), rows(9), tmp_path / "m.onnx"
    model.export(path)
    assert relative_error(onnxruntime.InferenceSession(path).run(None, feeds)[0], reference(feeds["x"])) < 1e-6
    again = lowfp.compile(path)
    assert again.ir().count("routed true") == 3
    assert_same_bits(again(**feeds), model(**feeds))

    np.savez(tmp_path / "data.npz", **rows(64))
    surveyed = figures(["report", path, "--recipe", "hif8", "--calibration", tmp_path / "data.npz"])["recipes"][0]
    assert [tensor["layer"].split("_")[0] for tensor in surveyed["tensors"]] == ["gates", "up", "down"]
    assert 0.02 < surveyed["error"] < 0.1 and 0 < surveyed["full_products"] < 1
    tuned = figures(
        ["tune", path, "--max-error", "0.03", "--candidate", "int8", "--calibration", tmp_path / "data.npz"]
    )
    chosen = {name.split("_")[0]: choice["candidate"] for name, choice in tuned["layers"].items()}
    assert [chosen[name] for name in ("gates", "up", "down")] == ["int8"] * 3, chosen
    assert tuned["weight_bytes"] < tuned["wide_bytes"] / 2


@pytest.mark.long
def test_smoothing_and_static_scales_reach_the_experts_and_not_the_router():
    recipe = Recipe(Quantizer("int8"), Quantizer("int8"), smoothing=0.5)
    model = lowfp.compile(mixture(), recipe, calibration=[rows(64)])
    summed = [line for line in model.ir().splitlines() if "scaled_matmul" in line]
    assert [("routed true" in line, "accumulate i32" in line) for line in summed] == [(False, False)] + [
        (True, True)
    ] * 3
    assert "smoothing factors 1" in model.ir()
    assert relative_error(model(**rows(64)), reference(rows(64)["x"])) < 0.05
