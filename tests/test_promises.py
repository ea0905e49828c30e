"""Programs written against a release keep working and keep their bits, and the files that it stored keep opening."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import released
from helpers import RUNNABLE_TARGETS

import lowfp_compiler as lowfp
from lowfp_compiler.cli.opt import LowfpOpt

FOLDER = Path(__file__).with_name("fixtures") / "0.1.0"
FACTS = json.loads((FOLDER / "facts.json").read_text())
BITS, X = FACTS["bits"], np.load(FOLDER / "x.npy")


def stored_ir(name, folder):
    shutil.copy(FOLDER / "weights.safetensors", folder / f"{name}.safetensors")
    return Path(shutil.copy(FOLDER / f"{name}.mlir", folder))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", BITS)
def test_recipes_give_the_released_bits(name):
    assert released.results(FOLDER)[name]() == BITS[name]


@pytest.mark.sweep
@pytest.mark.parametrize("stage", released.STAGES)
def test_released_ir_prints_unchanged_and_compiles(stage, tmp_path):
    path = stored_ir(stage, tmp_path)
    model = lowfp.compile(path, released.STAGED_RECIPE if stage == "import" else None)
    assert model.ir(stage) == path.read_text()
    if stage != "lower" or "x86-64-v3" in RUNNABLE_TARGETS:
        assert released.output_bits(model, X) == BITS[released.STAGED_RECIPE]


def test_released_ir_with_paged_weights(tmp_path):
    assert released.output_bits(lowfp.compile(stored_ir("paged", tmp_path)), X) == BITS["e4m3-block"]


@pytest.mark.long
def test_released_pass_lists_still_run(tmp_path, capsys):
    path = stored_ir("import", tmp_path)
    passes = ",".join(FACTS["stages"][1:-2]).replace("apply-recipe", 'apply-recipe{recipe="hif8"}')
    LowfpOpt(args=[str(path), "-p", passes]).run()
    path.write_text(capsys.readouterr().out)
    assert released.output_bits(lowfp.compile(path), X) == BITS["hif8"]


@pytest.mark.long
def test_released_models_open():
    assert released.output_bits(lowfp.load(FOLDER / "model.lowfp"), X) == BITS[released.STAGED_RECIPE]
    logits = lowfp.compile_lm(FOLDER / "language-model.lowfp").logits(released.TOKENS)
    assert [released.digest(logits)] == BITS["language model"]


def test_released_stages_keep_their_names_and_order():
    stages = lowfp.compile(FOLDER / "model.onnx").stages
    assert [stage for stage in stages if stage in FACTS["stages"]] == FACTS["stages"]


def test_released_functions_and_flags_remain():
    today = released.interface(FACTS["interface"])
    for name, parameters in FACTS["interface"].items():
        if name.startswith("lowfp "):
            assert set(parameters) <= set(today[name]), name
        else:
            assert today[name][: len(parameters)] == parameters, name


@pytest.mark.parametrize(
    "module, name",
    [
        ("onnx_backend", "prepare"),
        ("formats.training_presets", "TRAINING_PRESETS"),
        ("formats.narrow", "Tier"),
        ("dialects.nn", "FUNCTION_OPS"),
        ("dialects.builder", "Builder"),
        ("dialects.program", "main_graph"),
        ("dialects.tensor", "Tensor"),
        ("passes.rewriting", "sweep"),
        ("passes.rewriting", "tidy"),
    ],
)
def test_modules_that_the_released_manual_imports(module, name):
    assert hasattr(importlib.import_module(f"lowfp_compiler.{module}"), name)
