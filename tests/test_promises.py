"""Programs written against a release keep working and keep their bits, and the files that it stored keep opening."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import released
from helpers import RUNNABLE_TARGETS

import lowfp_compiler as lowfp

FOLDER = Path(__file__).with_name("fixtures") / "0.1.0"
FACTS = json.loads((FOLDER / "facts.json").read_text())
BITS, X = FACTS["bits"], np.load(FOLDER / "x.npy")


def stored_ir(name, folder):
    shutil.copy(FOLDER / "weights.safetensors", folder / f"{name}.safetensors")
    return Path(shutil.copy(FOLDER / f"{name}.mlir", folder))


@pytest.mark.sweep
@pytest.mark.parametrize("name", BITS)
def test_recipes_give_the_released_bits(name):
    assert released.results(FOLDER)[name]() == BITS[name]


@pytest.mark.sweep
@pytest.mark.parametrize("stage", released.STAGES)
def test_released_ir_compiles(stage, tmp_path):
    path = stored_ir(stage, tmp_path)
    model = lowfp.compile(path, released.STAGED_RECIPE if stage == "import" else None)
    if stage != "lower" or "x86-64-v3" in RUNNABLE_TARGETS:
        assert released.output_bits(model, X) == BITS[released.STAGED_RECIPE]


def test_released_ir_with_paged_weights(tmp_path):
    assert released.output_bits(lowfp.compile(stored_ir("paged", tmp_path)), X) == BITS["e4m3-block"]


@pytest.mark.long
def test_released_models_open():
    assert released.output_bits(lowfp.load(FOLDER / "model.lowfp"), X) == BITS[released.STAGED_RECIPE]
    logits = lowfp.compile_lm(FOLDER / "language-model.lowfp").logits(released.TOKENS)
    assert [released.digest(logits)] == BITS["language model"]
