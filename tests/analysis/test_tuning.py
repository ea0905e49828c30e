"""`lowfp tune`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import figures, lowfp_, mlp, normal, onnx_model, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler.frontends.hub import find_file

PROSE = Path(__file__).parents[1] / "fixtures" / "prose.txt"
RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "m.onnx")


def test_the_sensitive_layer_stays_wide_and_the_other_shrinks():
    graph = "(float[n, 64] x) => (float[n, 64] y) { [loud] a = MatMul(x, v) [quiet] b = MatMul(x, w) y = Add(a, b) }"
    model = onnx_model(graph, v=normal(64, 64), w=normal(64, 64, seed=1) / 10_000)
    model.graph.node[1].name = "quiet[0]*"
    onnx.save(model, "two.onnx")
    np.savez("x.npz", x=normal(32, 64))
    found = figures("tune two.onnx --max-error 1e-4 --calibration x.npz -o r.toml")
    assert {name: choice["candidate"] for name, choice in found["layers"].items()} == {
        "loud": "wide",
        "quiet[[]0][*]": "mxfp4",
    }
    tuned, x = lowfp.compile("two.onnx", "r.toml"), normal(32, 64)[1::2]
    assert tuned.weight_bytes == found["weight_bytes"] < found["wide_bytes"]
    assert relative_error(tuned(x), lowfp.compile(model)(x)) == pytest.approx(found["held_out_error"], rel=1e-3)


def test_a_larger_budget_gives_a_smaller_model():
    found = [figures(f"tune m.onnx --max-error {budget}") for budget in (0.002, 0.03, 0.3)]
    assert found[0]["weight_bytes"] > found[1]["weight_bytes"] > found[2]["weight_bytes"]
    assert all(each["held_out_error"] <= each["max_error"] and each["is_seeded"] for each in found)


def test_candidates_may_be_chosen():
    output = lowfp_("tune m.onnx --max-error 0.2 --candidate e5m2+act")
    assert "Layers: 2 e5m2+act" in output and "seeded" in output


def test_a_language_model_is_held_to_its_kl(tmp_path):
    write_checkpoint(tmp_path / "lm", *random_checkpoint(num_hidden_layers=1))
    found = figures("tune lm --max-error 0.01 -o r.toml --candidate nvfp4 --candidate int8")
    assert found["metric"] == "KL divergence" and 0 < found["held_out_error"] <= 0.01
    assert lowfp.compile_lm("lm", "r.toml").model.weight_bytes == found["weight_bytes"] < found["wide_bytes"] / 2


@pytest.mark.parametrize(
    "options, message",
    [
        ("--max-error 1e-9 -o r.toml", "cannot be met"),
        ("--max-error 0", "must be a positive number"),
        ("--max-error nan", "must be a positive number"),
        ("--max-error 0.1 -o nowhere/r.toml", "in a folder that exists"),
        ("--max-error 0.1 --calibration one.npz", "two feeds or more"),
    ],
)
def test_refusals(options, message):
    np.savez("one.npz", x=normal(1, 200))
    assert message in lowfp_(f"tune m.onnx {options}", exit_code=1)
    assert not Path("r.toml").exists()


@pytest.mark.hub
def test_hif8_calibrated_on_text_beats_the_direct_cast_on_minilm(from_hub):
    from_hub(find_file, MINILM)
    Path("short.txt").write_text("\n".join(PROSE.read_text().split(". ")[:4]))
    feeds = {"input_ids": [[101, 2809, 1011, 2978, 24885, 2024, 2235, 1012, 102]]}
    feeds |= {"attention_mask": [[1] * 9], "token_type_ids": [[0] * 9]}
    wide, direct = (lowfp.compile(MINILM, recipe)(**feeds) for recipe in (None, RECIPES / "hif8-direct.toml"))
    searched = lowfp.compile(MINILM, RECIPES / "hif8-search.toml", calibration="short.txt")(**feeds)
    assert relative_error(searched, wide) < 0.8 * relative_error(direct, wide)
