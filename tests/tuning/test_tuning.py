"""`lowfp tune`."""

from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, random_mixture, write_checkpoint
from helpers import figures, lowfp_, mlp, normal, onnx_model, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import progress
from lowfp_compiler.files.hub import find_file
from lowfp_compiler.tuning import layer_times, sensitivity
from lowfp_compiler.tuning import search as tuning

PROSE = Path(__file__).parents[1] / "fixtures" / "prose.txt"
RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "m.onnx")


@pytest.mark.long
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


@pytest.mark.long
def test_a_larger_budget_gives_a_smaller_model():
    found = [figures(f"tune m.onnx --max-error {budget}") for budget in (0.002, 0.03, 0.3)]
    assert found[0]["weight_bytes"] > found[1]["weight_bytes"] > found[2]["weight_bytes"]
    assert all(each["held_out_error"] <= each["max_error"] and each["is_seeded"] for each in found)


@pytest.mark.long
def test_candidates_may_be_chosen():
    output = lowfp_("tune m.onnx --max-error 0.2 --candidate e5m2+act")
    assert "Layers: 2 e5m2+act" in output and "seeded" in output


@pytest.mark.long
def test_a_language_model_is_held_to_its_kl(tmp_path):
    write_checkpoint(tmp_path / "lm", *random_checkpoint(num_hidden_layers=1))
    found = figures("tune lm --max-error 0.01 -o r.toml --candidate nvfp4 --candidate int8")
    assert found["metric"] == "KL divergence" and 0 < found["held_out_error"] <= 0.01
    assert lowfp.compile_lm("lm", "r.toml").model.weight_bytes == found["weight_bytes"] < found["wide_bytes"] / 2


@pytest.mark.long
def test_a_search_for_time_takes_the_fastest_layers_within_the_budget(monkeypatch):
    """The clock is replaced, since tests do not time."""
    times = {"wide": 9.0, "int8": 7.0, "int8+int8": 2.0, "mxfp4+int8": 1.0}
    monkeypatch.setattr(layer_times, "median_seconds", lambda executables, *_: {n: times[n] for n in executables})
    options = " ".join(f"--candidate {name}" for name in list(times)[1:])
    loose, tight = (figures(f"tune m.onnx --minimize time {options} --max-error {budget}") for budget in (0.5, 0.03))
    assert (loose["mix"], tight["mix"]) == ({"mxfp4+int8": 2}, {"int8+int8": 2})
    assert loose["seconds"] > 0 < loose["wide_seconds"]


@pytest.mark.long
def test_a_fitted_recipe_for_onnxruntime_runs_there():
    np.savez("x.npz", x=normal(900, 10) @ normal(10, 200) + normal(900, 200) / 4)
    found = figures("tune m.onnx --for onnxruntime --fit --max-error 0.07 --calibration x.npz -o r.toml")
    assert "int4+fit" in found["mix"] and found["mix"].keys() <= {"int4+fit", "int8-block"}
    lowfp_("export m.onnx --recipe r.toml --calibration x.npz --layout matmul-nbits -o out.onnx")
    feeds = dict(np.load("x.npz"))
    assert relative_error(run_onnxruntime("out.onnx", feeds)[0], run_onnxruntime("m.onnx", feeds)[0]) < 0.07


@pytest.mark.long
def test_progress_is_logged_and_an_interrupt_keeps_the_best_so_far(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(tuning, "_plan", mock.Mock(side_effect=KeyboardInterrupt))
    output = lowfp_("tune m.onnx --max-error 0.1 --candidate int8 --candidate nvfp4 -o r.toml", exit_code=130)
    assert "measuring sensitivity: 1 of 2" in output and "r.toml has the best recipe so far" in output
    assert lowfp.compile("m.onnx", "r.toml").ir("apply-recipe").count("lowfp.quantize") == 2


@pytest.mark.long
@pytest.mark.parametrize(
    "options, message",
    [
        ("--max-error 1e-9 -o r.toml", "cannot be met"),
        ("--max-error 0.1 --for compressed-tensors", "a language model's checkpoint"),
        ("--max-error 0.1 --for onnxruntime --candidate hif8 --candidate nvfp4", "no candidate suits"),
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


@pytest.mark.hub
def test_a_tuned_minilm_runs_in_onnxruntime(from_hub):
    wide = from_hub(find_file, MINILM)
    Path("short.txt").write_text("\n".join(PROSE.read_text().split(". ")[:6]))
    found = figures(f"tune {MINILM} --for onnxruntime --max-error 0.1 --calibration short.txt -o r.toml")
    lowfp_(f"export {MINILM} --recipe r.toml --layout matmul-nbits -o m.onnx")
    assert found["mix"].keys() >= {"int4", "int8-block"} and Path("m.onnx").stat().st_size < 0.3 * wide.stat().st_size
    ids = np.array([[101, 2809, 1011, 2978, 24885, 2024, 2235, 1012, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (theirs,) = run_onnxruntime("m.onnx", feeds)
    assert relative_error(theirs, lowfp.compile(MINILM, "r.toml")(**feeds)) < 1e-4
    assert relative_error(theirs, run_onnxruntime(wide, feeds)[0]) < 0.15


@pytest.mark.long
def test_a_size_goes_to_the_sensitive_layer_and_is_measured_once():
    graph = "(float[n, 256] x) => (y) { [loud] a = MatMul(x, v) [quiet] b = MatMul(x, w) y = Add(a, b) }"
    onnx.save(onnx_model(graph, v=normal(256, 64), w=normal(256, 64, seed=1) / 4), "two.onnx")
    tune = "tune two.onnx --candidate int3 --candidate int4 --candidate int5 --candidate int6 --bits"
    found = figures(f"{tune} 4.6 -o r.toml")
    assert {name: each["candidate"] for name, each in found["layers"].items()} == {"loud": "int5", "quiet": "int3"}
    assert found["bits"] == 4.5 == 8 * lowfp.compile("two.onnx", "r.toml").weight_bytes / (2 * 256 * 64)
    with mock.patch.object(sensitivity.Layers, "_measured", None):
        assert figures(f"{tune} 5.5")["held_out_error"] < 0.6 * found["held_out_error"]
    assert "takes 3.50 bits a weight" in lowfp_(f"{tune} 3", 1)
    assert "either --max-error" in lowfp_(f"{tune} 4 --max-error 0.1", 1)


@pytest.mark.long
def test_a_mix_for_gguf_exports_within_its_size(tmp_path):
    config, tensors = random_mixture()
    del tensors["lm_head.weight"]
    write_checkpoint(tmp_path / "lm", config | {"tie_word_embeddings": True}, tensors)
    found = figures("tune lm --for gguf --bits 8.5 -o r.toml --candidate q4_0 --candidate q8_0 --candidate q2_k")
    assert 7 < found["bits"] <= 8.5 and "model.embed_tokens, lm_head" in found["layers"]
    assert not any(name.endswith(".gate") for name in found["layers"])
    lowfp_("export lm --recipe r.toml -o m.gguf")
    assert (tmp_path / "m.gguf").stat().st_size < found["weight_bytes"] + 4096
