"""compressed-tensors checkpoints that lowfp wrote, as transformers loads them: `make test-torch`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import figures, log_softmax, lowfp_

import lowfp_compiler as lowfp
from lowfp_compiler import Override, Quantizer, Recipe
from lowfp_compiler.frontends.hub import find_file
from lowfp_compiler.recipes.presets import find_preset
from lowfp_compiler.recipes.recipe_file import to_json

SMOLLM, PROSE = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent / "fixtures" / "prose.txt"
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
SIZES |= {"intermediate_size": 320, "initializer_range": 0.1}
IDS = np.arange(48) * 5 % 64


def divergence(folder, ours, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        # The library decompresses at the first call, and always gives 4-bit floats in bfloat16.
        model.model.register_forward_pre_hook(lambda body, _: body.float() and None)
        p, q = log_softmax(ours.logits(ids)), log_softmax(model(torch.tensor(ids)[None]).logits[0].float().numpy())
    return (np.exp(p) * (p - q)).sum(1).mean()


def exported(config, recipe, folder, data=False):
    """How far transformers, and lowfp itself, are from the recipe's own run; and how far the source is."""
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "source")
    np.savez(folder / "ids.npz", ids=np.random.default_rng(0).integers(0, 64, 200))
    calibration = ["--calibration", folder / "ids.npz"] * data
    layout = "--layout", "compressed-tensors"
    lowfp_(["export", folder / "source", "--recipe", to_json(recipe), *layout, *calibration, "-o", folder / "out"])
    ours = lowfp.compile_lm(folder / "source", recipe, calibration=calibration[1:] or None)
    return divergence(folder / "out", ours, IDS), ours, divergence(folder / "source", ours, IDS)


def test_every_format_in_one_model(tmp_path):
    presets = ["nvfp4+fit", "nvfp4", "mxfp4", "mxfp8", "int4+fit", "int8", "e4m3-block", "e4m3", "int8-block"]
    kinds = [find_preset("", name).weights for name in presets]
    kinds += [
        Quantizer("uint4", (32, 1)),
        Quantizer("uint8"),
        Quantizer("e4m3", (None, None)),
        Quantizer("int2", (16, 1)),
        None,
    ]
    parts = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    names = [f"model.layers.{layer}.{part}" for layer in (0, 1) for part in parts]
    recipe = Recipe(layers=[Override(how, match=name) for how, name in zip(kinds, names, strict=True)])
    config = transformers.Qwen2Config(num_hidden_layers=2, **SIZES)
    theirs, ours, unquantized = exported(config, recipe, tmp_path, data=True)
    assert theirs < 1e-4 < 0.01 < unquantized
    np.testing.assert_allclose(lowfp.compile_lm(tmp_path / "out").logits(IDS), ours.logits(IDS), atol=1e-4)


@pytest.mark.parametrize(("name", "data"), [("e4m3+act", False), ("e4m3+act", True), ("int8+int8", False)])
def test_activations_are_declared(name, data, tmp_path):
    config, preset = transformers.LlamaConfig(num_hidden_layers=1, **SIZES), find_preset("", name)
    theirs, _, unquantized = exported(config, Recipe(preset.weights, preset.activations), tmp_path, data)
    (group,) = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] != data and theirs < unquantized


def test_experts(tmp_path):
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, **SIZES
    )
    theirs, ours, unquantized = exported(config, find_preset("", "int4+fit"), tmp_path, data=True)
    assert theirs < 1e-4 < 1e-3 < unquantized
    np.testing.assert_allclose(lowfp.compile_lm(tmp_path / "out").logits(IDS), ours.logits(IDS), atol=1e-4)


@pytest.mark.hub
def test_a_tuned_and_fitted_smollm(from_hub, tmp_path):
    from_hub(find_file, f"{SMOLLM}/model.safetensors")
    ids = lowfp.compile_lm(SMOLLM).text.encode(PROSE.read_text())
    for number in range(6):
        np.savez(tmp_path / f"{number}.npz", ids=ids[64 * number :][:64])
    recipe, data = ("--recipe", tmp_path / "r.toml"), ("--calibration", tmp_path)
    candidates = "--candidate", "nvfp4+fit", "--candidate", "int8"
    found = figures(
        ["tune", SMOLLM, "--for", "compressed-tensors", "--max-error", 0.04, *candidates, *data, "-o", recipe[1]]
    )
    assert found["mix"].keys() >= {"nvfp4+fit", "int8"}
    assert "vLLM" not in lowfp_(
        ["export", SMOLLM, *recipe, *data, "--layout", "compressed-tensors", "-o", tmp_path / "out"]
    )
    ours = lowfp.compile_lm(SMOLLM, recipe[1], calibration=tmp_path)
    assert divergence(tmp_path / "out", ours, ids[384:]) < 0.003
