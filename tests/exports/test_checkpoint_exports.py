"""What the exports of a checkpoint refuse, say and leave on disk. `peers_exports.py` loads them in transformers."""

import json
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import random_checkpoint, random_mixture, write_checkpoint
from helpers import lowfp_

from lowfp_compiler import LowfpError, Override, Quantizer, Recipe, Summation
from lowfp_compiler.exports.checkpoints import folder as export
from lowfp_compiler.exports.checkpoints import vllm as export_vllm
from lowfp_compiler.exports.checkpoints.compressed import storable_recipe
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.decoder import Decoder
from lowfp_compiler.recipes.presets import PRESETS
from lowfp_compiler.recipes.recipe_file import find_recipe, to_json
from lowfp_compiler.tuning.constraints import CONSTRAINTS
from lowfp_compiler.tuning.sensitivity import Layers

COMPRESSED, BLOCK_FP8 = "compressed-tensors", "block-fp8"
INT4, INT8, BLOCKS = PRESETS["int4"].weights, Quantizer("int8"), Quantizer("e4m3", (32, 32))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mixture"), *random_mixture(layers=2))


def exported(source, recipe, folder, layout=COMPRESSED, exit_code=0):
    """All that the command says."""
    recipe = recipe if isinstance(recipe, str) else to_json(recipe)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        return lowfp_(["export", source, "--recipe", recipe, "--layout", layout, "-o", folder], exit_code)


def but(weights, match, other):
    return Recipe(weights, layers=[Override(other, match=match)])


@pytest.mark.parametrize(
    "recipe, message, remedy",
    [
        ("nvfp4", "loads experts right only", "int4"),
        ("nvfp4+fit", "loads experts right only", "int4+fit"),
        ("mxfp8", "loads experts right only", "int8-block"),
        ("e4m3-block", "--layout block-fp8", "int8-block"),
        ("int8+act", "loads experts right only", "int8"),
        (Recipe(Quantizer("uint4", (32, 1))), "loads experts right only", "int4"),
        (Recipe(Quantizer("e4m3", (32, 1))), "loads experts right only", "int8-block"),
        (but(INT4, "*w2", INT8), "all projections of an expert", "int4"),
        (but(INT4, "*.0.*experts*", INT8), "one format for all experts", "int4"),
        (but(INT4, "*.0.*experts*", None), "one format for all experts", "int4"),
        (but(INT4, "*.gate", INT8), "neither routers", "int4"),
        (but(INT4, "*self_attn*", INT8), "attention's own matmuls", "int4"),
        (but(INT4, "*o_proj", Quantizer("uint8", scale=0.01)), "cannot hold", "int4"),
        (but(INT4, "*o_proj", Quantizer("f16")), "a fixed narrow format", "int4"),
        ("int4+int8", "embedding table", "int4"),
        ("mxfp4+act", "holds activations only", "mxfp4"),
        ("e4m3+bf16", "how products are summed", "e4m3"),
        ("hif8", "cannot hold", "int8-block"),
        ("none", "quantizes no layer", "int8"),
        (Recipe(None, "e4m3"), "a fixed narrow format", "int8"),
        (Recipe("e4m3", Quantizer("e4m3", rounding="stochastic")), "rounding", "e4m3+act"),
        (Recipe("e4m3", Quantizer("e4m3", scaling="delayed")), "delayed", "e4m3+act"),
        (Recipe("e4m3", Quantizer("e4m3", scale_target=100)), "by amax", "e4m3+act"),
        (Recipe(INT4, kv_cache="e4m3"), "`kv_cache`", "int4"),
        (Recipe(INT8, compress_zeros=True), "`compress_zeros`", "int8"),
    ],
)
def test_compressed_tensors_refuses_with_a_recipe_that_exports(recipe, message, remedy, mixture, tmp_path):
    said = exported(mixture, recipe, tmp_path / "new/out", exit_code=1)
    assert message in said and said.rstrip().endswith(f"--recipe {remedy}")
    assert not any(tmp_path.iterdir())
    assert storable_recipe(find_recipe(remedy), read_checkpoint(mixture)) == find_recipe(remedy)


@pytest.mark.parametrize(
    "recipe, message",
    [
        (but(BLOCKS, "*o_prj", None), "unknown layer pattern"),
        (Recipe(BLOCKS, smoothing=0.5), "`smoothing`"),
        (Recipe(BLOCKS, layers=[Override(BLOCKS, smoothing=0.5, match="*o_proj")]), "`smoothing`"),
        (Recipe(BLOCKS, embeddings=Recipe(BLOCKS)), "embedding table"),
        (Recipe(BLOCKS, kv_cache="e4m3"), "`kv_cache`"),
        (Recipe(BLOCKS, summation=Summation("f16")), "how products are summed"),
        (Recipe(BLOCKS, "int8"), "activations in e4m3"),
        (Recipe(BLOCKS.fitted()), "plain e4m3"),
        (but(BLOCKS, "*o_proj", INT8), "one format for all quantized layers"),
        (but(BLOCKS, "lm_head", BLOCKS), "a wide head"),
        (but(BLOCKS, "*.gate", BLOCKS), "neither routers"),
        (but(BLOCKS, "*w2", None), "all projections of an expert"),
    ],
)
def test_block_fp8_drops_nothing(recipe, message, mixture, tmp_path):
    said = exported(mixture, recipe, tmp_path / "out", BLOCK_FP8, exit_code=1)
    assert message in said and "--recipe e4m3-block" in said and not any(tmp_path.iterdir())


@pytest.mark.parametrize("layout", [COMPRESSED, BLOCK_FP8])
def test_a_nan_is_not_exported(layout, tmp_path):
    config, tensors = random_checkpoint(num_hidden_layers=1, hidden_size=48, intermediate_size=48)
    tensors["model.layers.0.mlp.up_proj.weight"][3, 4] = np.nan
    source = write_checkpoint(tmp_path / "source", config, tensors)
    assert "up_proj.weight' holds NaN" in exported(source, "e4m3-block", tmp_path / "out", layout, exit_code=1)


def test_an_export_has_the_sources_files_but_no_stale_ones(tmp_path):
    config, tensors = random_mixture()
    config |= {"auto_map": {"AutoConfig": "own.Config"}}
    source = write_checkpoint(tmp_path / "source", config, tensors | {"extra.eh_proj.weight": np.ones((8, 8), "f")}, 2)
    (source / "additional_chat_templates").mkdir()
    kept = {"tokenizer.model": b"\xff\0", "additional_chat_templates/rag.jinja": b"a", "chat_template.jinja": b"b"}
    for name, content in (kept | {"hf_quant_config.json": b"{}", "quantize_config.json": b"{}"}).items():
        (source / name).write_bytes(content)
    exported(source, Recipe(BLOCKS), out := tmp_path / "new/out", BLOCK_FP8)
    files = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    written = json.loads(files.pop("config.json"))
    assert files.pop("model.safetensors") and files == kept and "auto_map" not in written
    wide = ["extra.eh_proj", "lm_head", "model.embed_tokens", "model.layers.0.block_sparse_moe.gate"]
    assert written["quantization_config"]["modules_to_not_convert"] == wide


@pytest.mark.parametrize("layout", [COMPRESSED, BLOCK_FP8])
def test_an_export_does_not_replace_its_source(layout, mixture):
    for output in (mixture, mixture / "absent/.."):
        assert "is not empty" in exported(mixture, "e4m3-block", output, layout, exit_code=1)


def test_a_file_that_appears_during_an_export_is_kept(mixture, tmp_path):
    checkpoint = export.exportable_checkpoint(mixture, tmp_path)
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(LowfpError, match="is not empty"):
        export.write_checkpoint(tmp_path, checkpoint, checkpoint.tensors, {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_source_that_changes_during_an_export_is_an_error(tmp_path):
    source = write_checkpoint(tmp_path / "source", *random_mixture())
    checkpoint = export.exportable_checkpoint(source, tmp_path / "out")
    with (source / "model.safetensors").open("ab") as file:
        file.write(b"more")
    with pytest.raises(LowfpError, match="written over"):
        export.write_checkpoint(tmp_path / "out", checkpoint, {"made": np.ones(1)}, {})
    assert not (tmp_path / "out").exists()


def test_a_failed_write_leaves_nothing(mixture, tmp_path, monkeypatch):
    def full_disk(path):
        raise OSError("no space left")

    monkeypatch.setattr(export, "atomic_write", full_disk)
    checkpoint = export.exportable_checkpoint(mixture, tmp_path)
    with pytest.raises(LowfpError, match="no space left"):
        export.write_checkpoint(tmp_path / "new/out", checkpoint, checkpoint.tensors, {})
    assert not any(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe, layout, message",
    [
        ("e4m3", COMPRESSED, "FP8 experts need FP8 activations"),
        ("e4m3+act", COMPRESSED, None),
        (but(None, "*[qkv]_proj", Quantizer("nvfp4")), COMPRESSED, "one global scale for .*q_proj"),
        (but(None, "*o_proj", Quantizer("int8", (None, None))), COMPRESSED, "no pack-quantized kernel"),
        (but(BLOCKS, "*k_proj", None), BLOCK_FP8, "one format for .*q_proj"),
        (Recipe(Quantizer("e4m3", (32, 96))), BLOCK_FP8, "whole blocks of 96 outputs in .*k_proj"),
    ],
)
def test_what_vllm_cannot_load_is_said(recipe, layout, message, mixture, tmp_path):
    said = exported(mixture, recipe, tmp_path, layout)
    assert re.search(f"vLLM.*{message}", said) if message else "vLLM" not in said


def test_vllm_joins_the_first_projections_of_latent_attention():
    with pytest.warns(UserWarning, match=r"one format for a\.q_a_proj, a\.kv_a_proj_with_mqa"):
        export_vllm.warn_of_unlike_siblings({"a.q_a_proj": INT4, "a.kv_a_proj_with_mqa": INT8}, {})


def test_tuning_for_the_layout_gives_all_experts_one_format_that_loads(mixture):
    subject = SimpleNamespace(program=Decoder(read_checkpoint(mixture), Recipe()).program())
    candidates = {name: PRESETS[name] for name in ("nvfp4", "int8", "int8+int8", "e4m3+bf16")}
    allowed = Layers(subject, candidates, CONSTRAINTS[COMPRESSED]).allowed
    assert [(len(unit), names) for unit, names in allowed.items() if ".experts." in unit[0]] == [(6, ["int8"])]
    assert allowed["model.layers.0.self_attn.o_proj",] == ["nvfp4", "int8", "int8+int8"]
