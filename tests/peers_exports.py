"""Checkpoints that lowfp wrote, as transformers loads them: `make test-torch`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from checkpoints import write_checkpoint
from helpers import figures, log_softmax, lowfp_, relative_error
from peers_families import edit_config, saved
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import lowfp_compiler as lowfp
from lowfp_compiler import Override, Quantizer, Recipe
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.text.tokenizer import Text
from lowfp_compiler.lm.weights import CheckpointWeights
from lowfp_compiler.recipes.presets import find_preset
from lowfp_compiler.recipes.recipe_file import to_json

SMOLLM, PROSE = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent / "fixtures" / "prose.txt"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 32, "vocab_size": 64}
SIZES |= {"num_hidden_layers": 1, "mlp_only_layers": [], "first_k_dense_replace": 0, "layer_types": None}
SIZES |= {"q_lora_rank": 32, "qk_rope_head_dim": 32, "v_head_dim": 16, "rope_parameters": None}
INT4, BLOCKS = find_preset("", "int4").weights, Quantizer("e4m3", (32, 32))
FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "ministral", "gemma3_text", "mixtral", "qwen3_moe", "deepseek_v3"]
IDS = np.arange(48) * 5 % 64


def their_logits(folder, ids=IDS, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    if dtype == torch.float32:
        # The library decompresses at the first call, and always gives 4-bit floats in bfloat16.
        model.model.register_forward_pre_hook(lambda body, _: body.float() and None)
    with torch.no_grad():
        return model(torch.tensor(ids)[None]).logits[0].float().numpy()


def our_logits(folder, recipe=None, calibration=None):
    """The interpreter gives the compiled code's bits, and saves the compile."""
    return lowfp.interpret(folder, decoder_feeds(IDS), recipe, calibration=calibration)["logits"]


def divergence(ours, theirs):
    p, q = log_softmax(ours), log_softmax(theirs)
    return (np.exp(p) * (p - q)).sum(1).mean()


def export(source, recipe, *options, layout="compressed-tensors"):
    lowfp_(["export", source, "--recipe", to_json(recipe), "--layout", layout, *options, "-o", source / "out"])
    return source / "out"


def calibrated(source, recipe):
    """The export, and the logits of the recipe's own run."""
    np.savez(data := source / "ids.npz", ids=np.random.default_rng(0).integers(0, 64, 200))
    return export(source, recipe, "--calibration", data), our_logits(source, recipe, data)


def but(weights, match, other):
    return Recipe(weights, layers=[Override(other, match=match)])


def test_every_format_in_one_model(tmp_path):
    presets = ["nvfp4+fit", "nvfp4", "mxfp4", "mxfp8", "int4+fit", "int8", "e4m3-block", "e4m3", "int8-block"]
    kinds = [find_preset("", name).weights for name in presets]
    kinds += [Quantizer("uint4", (32, 1)), Quantizer("uint8"), Quantizer("e4m3", (None, None))]
    kinds += [Quantizer("int2", (16, 1)), None, Quantizer("e4m3", (48, 40))]
    parts = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    names = [f"model.layers.{layer}.{part}" for layer in (0, 1) for part in parts] + ["lm_head"]
    recipe = Recipe(layers=[Override(how, match=name) for how, name in zip(kinds, names, strict=True)])
    out, ours = calibrated(saved(tmp_path, "qwen2", SIZES | {"num_hidden_layers": 2}), recipe)
    assert divergence(ours, their_logits(out)) < 1e-4 < 0.01 < divergence(ours, their_logits(tmp_path))
    np.testing.assert_allclose(our_logits(out), ours, atol=1e-4)
    # With no type given, transformers takes the config's, though the source is in float32.
    assert divergence(ours, their_logits(out, dtype="auto")) < 1e-3


@pytest.mark.parametrize(
    ("name", "data"), [("e4m3+act", False), ("int8+int8", False), ("e4m3+act", True), ("int8+act", True)]
)
def test_activations_are_declared(name, data, tmp_path):
    source, preset = saved(tmp_path, "llama", SIZES), find_preset("", name)
    recipe = Recipe(preset.weights, preset.activations, preset.summation)
    out, ours = calibrated(source, recipe) if data else (export(source, recipe), our_logits(source, recipe))
    (group,) = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] != data
    assert divergence(ours, their_logits(out)) < divergence(ours, their_logits(source))


@pytest.mark.parametrize(
    "experts",
    [
        find_preset("", "int8-block").weights,
        *map(Quantizer, ("int8", "mxfp4", "e4m3")),
        Quantizer("e4m3", (None, None)),
        Quantizer("int8", (None, None)),
        Quantizer("int2", (16, 1)),
        None,
    ],
    ids=lambda how: how and f"{how.format}{how.block or ''}",
)
def test_experts_in_another_format_than_attention(experts, tmp_path):
    source, recipe = saved(tmp_path, "qwen3_moe", SIZES), but(INT4, "*.experts.*", experts)
    # transformers multiplies experts' codes in the type of their scales, which may be float16.
    assert relative_error(their_logits(export(source, recipe)), our_logits(source, recipe)) < 1e-3


def test_fitted_experts(tmp_path):
    out, ours = calibrated(saved(tmp_path, "qwen3_moe", SIZES), find_preset("", "int4+fit"))
    assert divergence(ours, their_logits(out)) < 1e-4 < 1e-3 < divergence(ours, their_logits(tmp_path))
    np.testing.assert_allclose(our_logits(out), ours, atol=1e-4)


@pytest.mark.parametrize(("layout", "weights"), [("compressed-tensors", INT4), ("block-fp8", BLOCKS)])
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family(kind, layout, weights, tmp_path):
    source = saved(tmp_path, kind, SIZES)
    recipe = but(weights, "*kv_b_proj" if kind == "deepseek_v3" else "*o_proj", None)
    theirs = their_logits(export(source, recipe, layout=layout), dtype="auto")
    assert relative_error(theirs, our_logits(source, recipe)) < 1e-3


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 32, "linear_value_head_dim": 32}),
        ("gemma4_text", {"enable_moe_block": False, "hidden_size_per_layer_input": 32}),
        ("granitemoehybrid", {"num_local_experts": 0, "shared_intermediate_size": 32}),
    ],
)
def test_layers_that_have_other_names(kind, changes, tmp_path):
    sizes = {key: SIZES[key] for key in ("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim")}
    source = saved(tmp_path, kind, sizes | changes)
    assert relative_error(their_logits(export(source, Recipe(INT4))), our_logits(source, Recipe(INT4))) < 1e-3


@pytest.mark.parametrize("name", ["int4", "e4m3-block"])
def test_latent_attentions_cut_matrix_is_exported_whole(name, tmp_path):
    source, layer = saved(tmp_path, "deepseek_v3", SIZES), "model.layers.0.self_attn.kv_b_proj"
    weights, layout = (INT4, "compressed-tensors") if name == "int4" else (BLOCKS, "block-fp8")
    out = export(edit_config(source, {"model_type": "kimi_k2"}), Recipe(weights), layout=layout)
    assert relative_error(their_logits(out), our_logits(out)) < 1e-3

    graph, wide = lowfp.Graph(), load_file(source / "model.safetensors")[f"{layer}.weight"].numpy()
    graph.output("y", graph.input("x", [32, 32]) @ graph.weight("w", wide.T.copy()))
    expected = lowfp.interpret(graph, {"x": np.eye(32, dtype="f")}, Recipe(weights))["y"]
    graph = lowfp.Graph()
    graph.output("w", CheckpointWeights(graph, read_checkpoint(out)).matrix(layer, *wide.shape))
    np.testing.assert_array_equal(lowfp.interpret(graph, {})["w"], expected.T)


def test_block_fp8_lists_the_modules_that_a_gpu_leaves_wide(tmp_path):
    """On a CPU, transformers dequantizes whatever has scales, and never reads the list."""
    source = saved(tmp_path, "qwen3_moe", SIZES | {"num_hidden_layers": 2})
    out = export(source, but(BLOCKS, "*.0.mlp.experts.*", None), layout="block-fp8")
    config = transformers.AutoConfig.from_pretrained(out)
    how = transformers.FineGrainedFP8Config(**config.quantization_config)
    model = replace_with_fp8_linear(transformers.Qwen3MoeForCausalLM(config), how.modules_to_not_convert, how)
    converted = {name for name, module in model.named_modules() if type(module).__name__.startswith("FP8")}
    scaled = [name for name in load_file(out / "model.safetensors") if name.endswith("_scale_inv")]
    assert converted == {re.sub(r"(\.\d+\.\w+)?\.weight_scale_inv", "", name) for name in scaled}
    assert {"model.layers.0.mlp.experts", "model.layers.1.mlp.gate"} < set(how.modules_to_not_convert)


@pytest.mark.hub
def test_a_tuned_and_fitted_smollm(from_hub, tmp_path):
    """Its first three layers have every kind of matrix, and tuning all thirty takes many minutes."""
    whole = from_hub(read_checkpoint, SMOLLM)
    config = json.loads(whole.texts["config.json"]) | {"num_hidden_layers": 3}
    tensors = {name: x for name, x in whole.tensors.items() if not re.search(r"layers\.([3-9]|\d\d)", name)}
    source, ids = write_checkpoint(tmp_path / "source", config, tensors), Text(whole.texts).encode(PROSE.read_text())
    for number in range(6):
        np.savez(tmp_path / f"{number}.npz", ids=ids[64 * number :][:64])
    recipe, data = ("--recipe", tmp_path / "r.toml"), ("--calibration", tmp_path)
    candidates = "--candidate", "nvfp4+fit", "--candidate", "int8"
    found = figures(
        ["tune", source, "--for", "compressed-tensors", "--max-error", 0.003, *candidates, *data, "-o", recipe[1]]
    )
    assert found["mix"].keys() >= {"nvfp4+fit", "int8"}
    out, held_out = tmp_path / "out", ids[384:]
    assert "vLLM" not in lowfp_(["export", source, *recipe, *data, "--layout", "compressed-tensors", "-o", out])
    ours = lowfp.compile_lm(source, recipe[1], calibration=tmp_path).logits(held_out)
    assert divergence(ours, their_logits(out, held_out)) < divergence(ours, their_logits(source, held_out)) / 50
