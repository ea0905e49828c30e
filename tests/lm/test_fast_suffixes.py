"""The suffixes `+int8`, `+bf16` and `+amx` on language models, wide and quantized already."""

import re
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import LAYOUTS, quantize_checkpoint, random_checkpoint, reference_logits, write_checkpoint
from helpers import assert_same_bits, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.recipes.recipe_file import find_recipe

IDS = np.random.default_rng(0).integers(0, 301, 20)


def sums_by_layer(lm):
    found = re.findall(r"lowfp.scaled_matmul .*? accumulate (\S+) .* at \"?([\w.]+)", lm.model.ir("select-accumulator"))
    return {layer.rpartition(".")[2]: accumulator for accumulator, layer in found}


@pytest.mark.long
@pytest.mark.parametrize("tied", [True, False])
def test_the_head_and_its_table_become_int8_in_blocks_of_32(tied, tmp_path):
    config, tensors = random_checkpoint(num_hidden_layers=1, tie_word_embeddings=tied)
    lm = lowfp.compile_lm(write_checkpoint(tmp_path, config, tensors), "mxfp4+int8")
    text, sums = lm.model.ir("fuse-scales"), sums_by_layer(lm)
    assert "301x144xint8, block = [1, 32], scale = f16" in text and "144x301xint8, block = [32, 1], scale = f16" in text
    assert sums.pop("self_attn") == "f32" and set(sums.values()) == {"i32"} and "lm_head" in sums
    session = lm.session()
    assert_same_bits(np.concatenate([session.feed([token]) for token in IDS]), lm.logits(IDS))
    assert lm.verify(IDS).ok


@pytest.mark.long
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("ct-tensor", "modelopt-channel")])
def test_a_quantized_checkpoint_takes_the_suffix_that_fits_it(layout, tmp_path):
    config, stored, plain = quantize_checkpoint(*random_checkpoint(num_hidden_layers=1), layout)
    recipe, accumulator = ("mxfp4+int8", "i32") if "nvfp4" in layout else ("hif8+bf16", "bf16-dot")
    lm = lowfp.compile_lm(write_checkpoint(tmp_path, config, stored), recipe)
    assert {found for layer, found in sums_by_layer(lm).items() if layer.endswith("_proj")} == {accumulator}
    # The stored weights are kept, so only the activations, and under +int8 the head, add any error.
    assert relative_error(lm.logits(IDS), reference_logits(config, plain, IDS)) < 0.04
    assert "e8m0" in layout or not re.search("hif8|e8m0", lm.model.ir())
    assert lm.verify(IDS).ok


def test_an_fp8_checkpoint_refuses_int8_and_names_bf16(tmp_path):
    config, stored, _ = quantize_checkpoint(*random_checkpoint(num_hidden_layers=1), "deepseek")
    with pytest.raises(LowfpError, match=r"use the suffix \+bf16"):
        lowfp.compile_lm(write_checkpoint(tmp_path, config, stored), "int8-block+int8")


@pytest.mark.parametrize("preset", ["int8-block+int8", "e4m3+bf16", "e4m3+amx"])
def test_a_quantized_kv_cache_leaves_attentions_sums_in_float32(preset, tmp_path):
    config, tensors = random_checkpoint(num_hidden_layers=1)
    recipe = replace(find_recipe(preset), kv_cache="e4m3")
    logits = lowfp.interpret(write_checkpoint(tmp_path, config, tensors), decoder_feeds(IDS), recipe)["logits"]
    assert relative_error(logits, reference_logits(config, tensors, IDS)) < 0.1
