"""The compiled step, its recipes, loss scales and checkpoints."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_same_bits, lowfp_, matmul_model, mlp, normal, onnx_model, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import SGD, AdamW, LowfpError, Quantizer, Recipe, Trainer, Training
from lowfp_compiler.recipes.recipe_file import find_recipe, to_json
from lowfp_compiler.recipes.training_presets import TRAINING_PRESETS
from lowfp_compiler.training.loss_scale import LossScale

ROOT = Path(__file__).parents[2]


def batch(seed=0, rows=24):
    x = normal(rows, 200, seed=seed)
    return {"x": x, "labels": x[:, :10].argmax(1)}


def assert_same_state(trainer, state):
    for name, array in state.items():
        assert_same_bits(trainer.model.state[name], array)


@pytest.mark.long
@pytest.mark.parametrize("name", TRAINING_PRESETS)
def test_each_preset_verifies_and_learns(name):
    trainer = Trainer(mlp(), recipe=name, optimizer=AdamW(0.01), clip_norm=1.0)
    steps = [trainer.step(batch()) for _ in range(30)]
    assert steps[-1].loss < steps[0].loss / 20 and set(steps[0].layers) == {"fc1", "fc2"}
    assert trainer.verify(batch(1)).ok
    assert (
        find_recipe(to_json(trainer.recipe)) == find_recipe(f'{{"preset": "train-{name}"}}') == TRAINING_PRESETS[name]
    )


@pytest.mark.long
def test_each_of_a_layers_three_matmuls_is_scaled(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    command = [tmp_path / "m.onnx", "--train", "cross-entropy", "--recipe", "fp8"]
    text = lowfp_(["ir", *command, "--after", "select-accumulator"])
    products = [
        line.split('because "')[1][:11] for line in text.splitlines() if "scaled_matmul" in line and "at fc2" in line
    ]
    assert products == ["e4m3 x e4m3", "e5m2 x e4m3", "e4m3 x e5m2"]
    assert "\nverified" in lowfp_(["verify", *command])
    tiered = Trainer(mlp(), recipe="hif8-tiered")
    assert "bf16 x hif8, K = 10" in tiered.model.ir() and "hif8 x hif8, K = rows" in tiered.model.ir()
    assert tiered.weights["w1"].dtype.name == "bfloat16"


@pytest.mark.long
def test_the_backward_matmul_rounds_as_the_recipe_says():
    x, w, targets = normal(160, 40), normal(40, 24), normal(160, 24)
    found = Trainer(matmul_model(w), "mse", "fp8-block").gradients({"x": x, "targets": targets})["w"]
    y = lowfp.compile(matmul_model(w), "e4m3-block+act")(x)
    half = np.float32(1) / np.float32(y.size) * (y - targets)
    operands = lowfp.quantize(x.T, "e4m3", (1, 128)), lowfp.quantize(half + half, "e4m3", (128, 1))
    assert_same_bits(found, lowfp.scaled_matmul(*operands))


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", [SGD(0.1, 0.8, 0.05), SGD(0.1, 0), AdamW(0.1, 0.7, 0.9, 1e-3, 0.05)], ids=str)
def test_clipping_and_the_update(optimizer):
    x, w, targets = normal(16, 8), normal(8, 4).astype(np.float64), normal(16, 4)
    trainer, mean, square = Trainer(matmul_model(normal(8, 4)), "mse", None, optimizer, clip_norm=2.0), 0, 0
    for t in range(1, 8):
        gradient = 2 * x.T @ (x @ w - targets) / targets.size
        assert trainer.step({"x": x, "targets": targets}).gradient_norm == pytest.approx(np.linalg.norm(gradient), 1e-5)
        gradient *= min(1, 2 / np.linalg.norm(gradient))
        if isinstance(optimizer, SGD):
            mean = optimizer.momentum * mean + gradient + optimizer.weight_decay * w
            w = w - 0.1 * mean
        else:
            mean, square = 0.7 * mean + 0.3 * gradient, 0.9 * square + 0.1 * gradient**2
            w = w - 0.1 * (mean / (1 - 0.7**t) / (np.sqrt(square / (1 - 0.9**t)) + 1e-3) + 0.05 * w)
    assert relative_error(trainer.weights["w"], w) < 1e-6


def test_a_step_that_overflows_changes_nothing_and_health_names_the_remedy():
    recipe = Recipe(gradients=Quantizer("e5m2", scale=1.0, saturate=False), training=Training(loss_scale="dynamic"))
    x, w = np.eye(8, dtype=np.float32), np.zeros((8, 1), np.float32)
    trainer = Trainer(matmul_model(w), "mse", recipe)
    feeds = {"x": x, "targets": 4 * np.float32([[1.5, 1, 2**-31, 2**-31, 2**-31, 2**-40, 0.25, 0]]).T}
    step = trainer.step(feeds)
    assert step.skipped and step.layers["fc"] == (2 / 8, 1 / 8, 3 / 8, 8) and "lower the loss scale" in step.warnings[0]
    assert not any(array.any() for name, array in trainer.model.state.items() if name != "step count")
    step = trainer.step(feeds)
    assert (step.number, step.loss_scale, step.skipped) == (1, 2**15, False) and trainer.weights["w"].any()
    assert ["raise the loss scale" in warning for warning in step.warnings] == [True, True]
    before = trainer.weights
    with pytest.warns(UserWarning, match="changed nothing; the loss is nan"):
        assert all(trainer.step(feeds | {"x": x * np.nan}).skipped for _ in range(70))
    assert_same_state(trainer, before)


def run_policy(name, skips=(), share=0.0, steps=0, **settings):
    scale = LossScale.start(Training(loss_scale=name, **settings))
    for was_skipped in [*[False] * steps, *skips]:
        scale.update(was_skipped, share)
    return scale.value, scale.window


def test_the_loss_scale_policies():
    assert run_policy("constant", [True], initial_loss_scale=8)[0] == 8
    assert [run_policy("dynamic", steps=n)[0] for n in (1999, 2000)] == [2**16, 2**17]
    assert run_policy("dynamic", [True, False], steps=1999)[0] == 2**15
    assert [run_policy("adaptive", steps=n) for n in (59, 60, 210)] == [(2**34, 20), (2**35, 50), (2**38, 100)]
    assert run_policy("adaptive", [True] * 3) == (2**29, 1)
    assert run_policy("adaptive", [True, True, *[False] * 20, True]) == (2**30, 20)
    rates = [run_policy("overflow-rate", share=share, steps=1000)[0] for share in (0.009, 0.03, 0.051)]
    assert rates == [1.2, 1, 0.8] and run_policy("overflow-rate", steps=20_000)[0] == 4


def test_a_scale_is_refreshed_only_so_often():
    how = Quantizer("e4m3", scaling="delayed", history=1, refresh=3)
    model = lowfp.compile(matmul_model(np.ones((1, 1), np.float32)), Recipe(None, how))
    assert [model([[x]]).item() for x in (448.0, 896.0, 1792.0, 3584.0, 3584.0)] == [448, 448, 448, 1792, 1792]


@pytest.mark.long
def test_stochastic_rounding_draws_afresh_and_a_resumed_run_has_the_same_bits(tmp_path):
    fp8 = TRAINING_PRESETS["fp8"]
    recipe = replace(fp8, gradients=replace(fp8.gradients, rounding="stochastic", refresh=4))
    trainer = Trainer(mlp(), recipe=replace(recipe, training=Training(loss_scale="adaptive", window=1)), threads=2)
    assert len({trainer.step(batch(), learning_rate=0).gradient_norm for _ in range(3)}) == 3
    for seed in range(6):
        trainer.step(batch(seed))
    trainer.save(tmp_path / "run.lowfp")
    resumed = Trainer.resume(tmp_path / "run.lowfp", threads=1)
    assert [resumed.step(batch(seed)) for seed in range(9)] == [trainer.step(batch(seed)) for seed in range(9)]
    assert_same_state(resumed, trainer.model.state)


def test_a_version_1_checkpoint_resumes():
    trainer = Trainer.resume(ROOT / "tests/fixtures/checkpoint-1.lowfp")
    expected = np.load(ROOT / "tests/fixtures/checkpoint-1-next.npz")
    assert trainer.step({"x": expected["x"], "targets": expected["targets"]}).number == 3
    assert_same_bits(trainer.weights["w"].astype(np.float32), expected["w"])


@pytest.mark.long
def test_the_trained_graph_compiles_and_exports(tmp_path):
    trainer, feeds = Trainer(mlp(), optimizer=AdamW(0.02), frozen=["b*"]), batch()
    for _ in range(20):
        trainer.step(feeds)
    model = lowfp.compile(trainer.graph(), "e4m3")
    assert list(trainer.weights) == ["w1", "w2"] and (model(feeds["x"]).argmax(1) == feeds["labels"]).all()
    trainer.save(tmp_path / "run.lowfp")
    lowfp_(["export", tmp_path / "run.lowfp", "--recipe", "e4m3", "-o", tmp_path / "m.onnx"])
    assert relative_error(run_onnxruntime(tmp_path / "m.onnx", {"x": feeds["x"]})[0], model(feeds["x"])) < 1e-5


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: Trainer(mlp(), "hinge"), "unknown loss"),
        (lambda: Trainer(mlp(), recipe="fp9"), "did you mean 'fp8'"),
        (lambda: Trainer(mlp(), optimizer="adam"), "the optimizer is"),
        (lambda: Trainer(mlp(), frozen=["w3"]), "unknown weight pattern"),
        (lambda: Trainer(mlp(), frozen="*"), "nothing to train"),
        (lambda: SGD(momentum=1), "under 1"),
        (lambda: Trainer(mlp()).step({"x": normal(1, 200)}), "'labels' is missing"),
        (lambda: Trainer(mlp()).step({"x": normal(1, 200), "labels": [10]}), "index 10 is out of range"),
        (lambda: Trainer(mlp()).step({"x": normal(1, 200), "labels": [-100]}), "-100 is negative"),
        (lambda: Trainer(mlp()).step(batch(), learning_rate=float("nan")), "positive number"),
        (lambda: Trainer.resume(ROOT / "tests/fixtures/version-1.lowfp"), "not a training checkpoint"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(LowfpError, match=message):
        attempt()


@pytest.mark.long
def test_the_digits_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_digits.py", "--json"])
    runpy.run_path(str(ROOT / "examples/train_digits.py"), run_name="__main__")
    accuracy = json.loads(capsys.readouterr().out)
    assert accuracy["float32"] >= 0.96 and all(abs(each - accuracy["float32"]) <= 0.01 for each in accuracy.values())


@pytest.mark.long
def test_the_resnet_example(capsys):
    runpy.run_path(str(ROOT / "examples/train_resnet.py"), run_name="__main__")
    exact, *narrow = (float(line.split()[1].rstrip("%")) for line in capsys.readouterr().out.splitlines()[2:])
    assert exact >= 98 and len(narrow) == 2 and all(abs(each - exact) <= 1 for each in narrow)


@pytest.mark.long
def test_the_transformer_example(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--steps", "60", "--recipes", "float32", "-o", str(tmp_path / "loss.png")])
    runpy.run_path(str(ROOT / "examples/train_characters.py"), run_name="__main__")
    assert float(capsys.readouterr().out.splitlines()[2].split("|")[2]) < 3.2 and (tmp_path / "loss.png").exists()


def test_batch_norms_statistics_are_not_trained(tmp_path):
    graph = "(float[n, 4] x) => (float[n, 4] y) { y = BatchNormalization(x, scale, bias, mean, variance) }"
    source = onnx_model(graph, scale=normal(4), bias=normal(4), mean=normal(4), variance=abs(normal(4)))
    trainer = lowfp.Trainer(source, "mse")
    trainer.step({"x": normal(8, 4), "targets": normal(8, 4, seed=1)})
    trainer.save(tmp_path / "t.lowfp")
    assert set(trainer.weights) == set(lowfp.Trainer.resume(tmp_path / "t.lowfp").weights) == {"scale", "bias"}
