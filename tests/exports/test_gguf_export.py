"""`lowfp export --layout gguf`. `peers_llama_cpp.py` has llama.cpp run the files."""

import json

import gguf
import gguf_models
import numpy as np
import pytest
from checkpoints import random_checkpoint, random_mixture, write_checkpoint
from gguf_models import FIXTURES, TEXTS, export
from helpers import assert_same_bits, lowfp_, normal, relative_error
from tokenizers_by_hand import added, byte_fallback, byte_level

import lowfp_compiler as lowfp
from lowfp_compiler.exports.gguf.blocks import to_blocks
from lowfp_compiler.exports.gguf.vocabulary import vocabulary_of
from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.lm.gguf.tokenizer import tokenizer_texts
from lowfp_compiler.lm.text.tokenizer import Text

IDS = np.arange(24) * 7


def small_llama(folder, **changes):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 256, "head_dim": 16}
    return write_checkpoint(folder, *random_checkpoint(**sizes | changes))


def kinds(path):
    return {name: kind.name for name, (_, kind) in gguf_models.read(path)[1].items()}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", TYPES)
def test_the_gguf_package_reads_our_blocks(name):
    q = lowfp.quantize(normal(3, 512) * np.exp(normal(3, 16).repeat(32, 1)), name)
    stored = to_blocks(q.parts, TYPES[name]).reshape(3, -1)
    np.testing.assert_array_equal(gguf.dequantize(stored, gguf.GGMLQuantizationType[name.upper()]), q.dequantize())


@pytest.mark.long
def test_a_mixed_file_runs_as_its_recipe_does(tmp_path):
    folder, recipe = small_llama(tmp_path / "lm", tie_word_embeddings=True), tmp_path / "r.toml"
    recipe.write_text(
        'preset = "int5"\nembeddings = { preset = "q8_0" }\n[[layers]]\nmatch = "*down*"\npreset = "q3_k"'
    )
    found = kinds(path := export(folder, tmp_path / "m.gguf", recipe))
    assert (found["token_embd.weight"], found["blk.0.attn_q.weight"], found["blk.0.ffn_down.weight"]) == (
        "Q8_0",
        "Q5_0",
        "Q3_K",
    )
    assert "output.weight" not in found and found["output_norm.weight"] == "F32"
    assert relative_error(lowfp.compile_lm(path).logits(IDS), lowfp.compile_lm(folder, recipe).logits(IDS)) < 1e-5


@pytest.mark.long
def test_fitted_experts_and_their_smoothing_are_written(tmp_path):
    folder, data = write_checkpoint(tmp_path / "lm", *random_mixture()), tmp_path / "ids.npy"
    np.save(data, np.arange(300))
    path = export(folder, tmp_path / "m.gguf", "iq4_nl+fit", "--calibration", data)
    fitted = lowfp.compile_lm(folder, "iq4_nl+fit", calibration=data)
    assert "made-by fit" in fitted.model.ir("fit") and kinds(path)["blk.0.ffn_up_exps.weight"] == "IQ4_NL"
    assert relative_error(lowfp.compile_lm(path).logits(IDS), fitted.logits(IDS)) < 1e-5


@pytest.mark.long
def test_a_tied_head_of_another_type_gets_its_own_tensor(tmp_path):
    (recipe := tmp_path / "r.toml").write_text('[[layers]]\nmatch = "lm_head"\npreset = "mxfp4"')
    found = kinds(export(small_llama(tmp_path / "lm", tie_word_embeddings=True), tmp_path / "m.gguf", recipe))
    assert (found["token_embd.weight"], found["output.weight"]) == ("BF16", "MXFP4")


@pytest.mark.long
def test_a_gguf_file_is_quantized_as_it_is_laid_out(tmp_path):
    wide = export(write_checkpoint(tmp_path / "lm", *random_mixture()), tmp_path / "wide.gguf", "none")
    path = export(wide, tmp_path / "m.gguf", "q4_1+int8")
    assert_same_bits(lowfp.compile_lm(path, "+int8").logits(IDS), lowfp.compile_lm(wide, "q4_1+int8").logits(IDS))
    fields, tensors = gguf_models.read(export(source := FIXTURES / "qwen3_next.gguf", tmp_path / "copy.gguf", "none"))
    own_fields, own_tensors = gguf_models.read(source)
    assert {key: fields[key][0] for key in own_fields} == {key: value for key, (value, _) in own_fields.items()}
    assert all(np.array_equal(tensors[name][0], array) for name, (array, _) in own_tensors.items())


@pytest.mark.parametrize("tokenizer", [byte_level(), byte_fallback()], ids=["bytes", "sentencepiece"])
def test_the_tokenizer_and_its_templates_come_back(tokenizer):
    tokenizer = tokenizer | {
        "added_tokens": [*tokenizer["added_tokens"], added(290, "<end>"), added(291, "<tag>", False)]
    }
    tokenizer["model"]["vocab"] |= {f"filler{id}": id for id in range(len(tokenizer["model"]["vocab"]), 290)}
    templates = [{"name": "default", "template": "{{ eos_token }}"}, {"name": "tool_use", "template": "tools"}]
    files = {"tokenizer": tokenizer, "tokenizer_config": {"eos_token": "<end>", "chat_template": templates}}
    texts = {f"{name}.json": json.dumps(each) for name, each in (files | {"config": {"eos_token_id": 0}}).items()}
    metadata = vocabulary_of(texts, 301)
    ours, theirs = Text(texts), Text(read := tokenizer_texts(metadata))
    assert len(metadata["tokenizer.ggml.tokens"]) == 301 and theirs.chat_templates == ours.chat_templates
    assert json.loads(read["generation_config.json"])["eos_token_id"] == [290, 0]
    assert [theirs.encode(text) for text in TEXTS] == [ours.encode(text) for text in TEXTS]


@pytest.mark.parametrize(
    ("changes", "recipe", "problem"),
    [
        ({}, "q4_k", "has rows of 64, and q4_k needs a multiple of 256; give it one of q4_0"),
        ({}, "int4+rot", "drop +rot"),
        ({}, "hif4", "GGUF has no type for hif4"),
        ({}, "mxfp4+act", "cannot state how activations are rounded"),
        ({}, "int4+int8+attn", "no place for the recipe's `attention`"),
        ({"hidden_act": "gelu"}, "int4", "cannot state this checkpoint's `activation`"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 8}, "int4", "checkpoint's `window`"),
        ({"model_type": "ministral3", "architectures": None}, "int4", "with llama.cpp's converter"),
    ],
)
def test_refusals_leave_no_file(changes, recipe, problem, tmp_path):
    assert problem in lowfp_(
        ["export", small_llama(tmp_path / "lm", **changes), "--recipe", recipe, "-o", tmp_path / "m.gguf"], 1
    )
    assert [each.name for each in tmp_path.iterdir()] == ["lm"]


def test_the_source_is_not_written_over(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(content := (FIXTURES / "llama.gguf").read_bytes())
    assert "a file that it is made from" in lowfp_(["export", path, "--recipe", "none", "-o", path], 1)
    assert path.read_bytes() == content
