"""LoRA adapters. `peers_families.py` checks the merged weights against PEFT's."""

import json

import numpy as np
import pytest
from checkpoints import quantize_checkpoint, random_checkpoint, write_checkpoint
from gguf_models import EVERY_TYPE
from helpers import assert_same_bits, lowfp_, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.files.tensor_file import read_tensors, write_tensors

LAYER, IDS = "model.layers.0.mlp.up_proj", [5, 9, 200]
# Small integers, so that the order of a sum does not matter.
A, B = np.rint(normal(4, 144)) / 16, np.rint(normal(272, 4, seed=1)) / 16


def write_adapter(folder, a=A, b=B, layer=LAYER, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | keys))
    factors = {f"base_model.model.{layer}.lora_{part}.weight": x for part, x in (("A", a), ("B", b)) if x is not None}
    write_tensors(folder / "adapter_model.safetensors", factors, {})
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), *random_checkpoint(num_hidden_layers=1))


def merged_by_hand(factor=2):
    config, tensors = random_checkpoint(num_hidden_layers=1)
    return config, tensors | {f"{LAYER}.weight": tensors[f"{LAYER}.weight"].astype(np.float32) + factor * (B @ A)}


@pytest.mark.long
def test_the_recipe_rounds_the_merged_weights(base, tmp_path):
    # The later starts come from the cache, which must tell the adapters apart.
    for alpha in (8, 12, 8):
        lm = lowfp.compile_lm(base, "int4+int8", adapter=write_adapter(tmp_path / "adapter", lora_alpha=alpha))
        expected = lowfp.compile_lm(write_checkpoint(tmp_path / str(alpha), *merged_by_hand(alpha // 4)), "int4+int8")
        assert_same_bits(lm.logits(IDS), expected.logits(IDS))
    lm.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.compile_lm(tmp_path / "m.lowfp").logits(IDS), expected.logits(IDS))


@pytest.mark.long
def test_an_export_holds_the_merged_weights(base, tmp_path):
    lowfp_(f"export {base} --adapter {write_adapter(tmp_path / 'adapter')} --layout compressed-tensors -o {tmp_path}/a")
    lowfp_(
        f"export {write_checkpoint(tmp_path / 'merged', *merged_by_hand())} --layout compressed-tensors -o {tmp_path}/b"
    )
    first, second = (read_tensors(tmp_path / name / "model.safetensors")[0] for name in "ab")
    assert first.keys() == second.keys() and all(first[name].tobytes() == second[name].tobytes() for name in first)
    assert not (tmp_path / "a" / "adapter_config.json").exists()


@pytest.mark.parametrize(
    "changes, problem",
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"lora_alpha": "x"}, "lora_alpha"),
        ({"layer": "model.layers.7.mlp.up_proj"}, "another model"),
        ({"a": normal(4, 100)}, "another model"),
        ({"b": None}, "needs a lora_A and a lora_B"),
    ],
    ids=str,
)
def test_other_adapters_are_refused_by_name(base, changes, problem, tmp_path):
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile_lm(base, adapter=write_adapter(tmp_path, **changes))


def test_an_adapter_needs_float_weights(tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    config, stored, _ = quantize_checkpoint(*random_checkpoint(num_hidden_layers=1), "ct-block")
    quantized = write_checkpoint(tmp_path / "quantized", config, stored)
    for source, problem in (
        (quantized, "not stored in floats"),
        (EVERY_TYPE, "GGUF"),
        ("m.lowfp", "checkpoint folder"),
    ):
        with pytest.raises(LowfpError, match=problem):
            lowfp.compile_lm(source, adapter=adapter)
    with pytest.raises(LowfpError, match="is an adapter; open its base model"):
        lowfp.compile_lm(adapter)
