"""Small random decoders: their logits, caches, generation and checkpoint layouts."""

import json

import numpy as np
import pytest
import safetensors
from checkpoints import LAYOUTS, quantize_checkpoint, random_checkpoint, reference_logits, write_checkpoint
from click.testing import CliRunner
from helpers import assert_same_bits

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Recipe
from lowfp_compiler.cli.main import main
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.decoder import Decoder
from lowfp_compiler.lm.generation.sampling import Sampler

IDS = np.random.default_rng(0).integers(0, 301, 600)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), *random_checkpoint(max_position_embeddings=700))


@pytest.fixture(scope="module")
def lm(folder):
    return lowfp.compile_lm(folder, "e4m3")


@pytest.mark.sweep
@pytest.mark.parametrize("kind, tied, shards", [("llama", True, 1), ("qwen2", False, 3), ("qwen3", True, 2)])
def test_logits_match_a_plain_decoder(kind, tied, shards, tmp_path):
    config, tensors = random_checkpoint(kind, tie_word_embeddings=tied)
    lm = lowfp.compile_lm(write_checkpoint(tmp_path / "a model", config, tensors, shards))
    np.testing.assert_allclose(lm.logits(IDS[:70]), reference_logits(config, tensors, IDS[:70]), atol=1e-4)
    assert lm.verify(IDS[:70]).ok


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe", ["e4m3", "e4m3-block+act", Recipe("hif8", kv_cache="e4m3")], ids=["e4m3", "act", "fp8-cache"]
)
def test_decoding_gives_the_bits_of_one_prefill(folder, recipe):
    lm = lowfp.compile_lm(folder, recipe, threads=2)
    whole, session = lm.logits(IDS), lm.session()
    assert_same_bits(np.concatenate([session.feed([token]) for token in IDS]), whole)
    assert_same_bits(lm.session().feed(IDS, last_only=True), whole[-1:])
    assert lm.verify(IDS[:9]).ok


@pytest.mark.long
def test_an_fp8_cache_is_narrow_and_close(folder, lm):
    narrow = lowfp.compile_lm(folder, Recipe("e4m3", kv_cache="e4m3"))
    assert "x24x64x1xe4m3>" in narrow.model.ir()
    assert 0 < np.abs(narrow.logits(IDS[:40]) - lm.logits(IDS[:40])).mean() < 0.1


def test_greedy_generation_and_stopping(lm):
    prompt = IDS[:5].tolist()
    tokens = list(lm.generate(prompt, 12, stop=()))
    assert tokens == lm.logits(prompt + tokens[:-1])[4:].argmax(1).tolist()
    assert list(lm.generate(prompt, 12, stop=[tokens[6]])) == tokens[: tokens.index(tokens[6])]
    first, second = lm.generate(prompt, 12, stop=()), lm.generate(IDS[5:9], 12, stop=())
    assert [token for token, _ in zip(first, second, strict=True)] == tokens
    assert lm.end_tokens == {2} and list(lm.generate(prompt, 0)) == [] and lm.logits([]).shape == (0, 301)


def test_seeded_sampling(lm):
    runs = [list(lm.generate(IDS[:5], 20, stop=(), temperature=1, seed=seed)) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    "options, expected",
    [
        ((1, None, 1), [0.2, 0.5, 0.3]),
        ((0.5, None, 1), [4 / 38, 25 / 38, 9 / 38]),
        ((1, 2, 1), [0, 5 / 8, 3 / 8]),
        ((1, None, 0.4), [0, 1, 0]),
    ],
)
def test_the_sampler_follows_the_probabilities(options, expected):
    sampler, logits = Sampler(*options, seed=0), np.log(np.float32([0.2, 0.5, 0.3]))
    np.testing.assert_allclose(
        np.bincount([sampler.pick(logits) for _ in range(4000)], minlength=3) / 4000, expected, atol=0.03
    )


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantized_checkpoints_keep_their_codes_and_scales(layout, tmp_path):
    config, stored, plain = quantize_checkpoint(*random_checkpoint(num_hidden_layers=1), layout)
    lm = lowfp.compile_lm(write_checkpoint(tmp_path, config, stored), "e5m2")
    np.testing.assert_allclose(lm.logits(IDS[:20]), reference_logits(config, plain, IDS[:20]), atol=1e-4)
    assert "lowfp.quantize" not in lm.model.ir()
    assert lm.model.weight_bytes < 1.2 * sum(array.nbytes for array in stored.values())


@pytest.mark.long
def test_a_checkpoints_input_scale_serves_a_recipe_that_quantizes_activations(tmp_path):
    config, stored, _ = quantize_checkpoint(*random_checkpoint(num_hidden_layers=1), "modelopt")
    stored = {name.replace("o_proj.input_scale", "o_proj.activation_scale"): x for name, x in stored.items()}
    lm = lowfp.compile_lm(write_checkpoint(tmp_path, config, stored), "e4m3+act")
    assert lm.model.ir().count("given [scales]") == 7 and lm.verify().ok


@pytest.mark.long
def test_a_saved_language_model(lm, tmp_path):
    lm.save(tmp_path / "lm.lowfp")
    assert_same_bits(lowfp.compile_lm(tmp_path / "lm.lowfp").logits(IDS[:9]), lm.logits(IDS[:9]))


@pytest.mark.long
def test_export_writes_a_block_fp8_checkpoint(tmp_path):
    def export(*arguments):
        return CliRunner().invoke(main, ["export", str(folder), *arguments], catch_exceptions=False).output

    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 32}
    folder = write_checkpoint(tmp_path / "wide", *random_checkpoint(**sizes))
    assert "Wrote" in export("-o", str(tmp_path / "out"))
    config, expected, _ = quantize_checkpoint(*random_checkpoint(**sizes), "deepseek")
    assert (
        config["quantization_config"].items()
        <= json.loads((tmp_path / "out/config.json").read_text())["quantization_config"].items()
    )
    written = dict(safetensors.deserialize((tmp_path / "out/model.safetensors").read_bytes()))
    assert {name: bytes(entry["data"]) for name, entry in written.items()} == {
        name: x.tobytes() for name, x in expected.items()
    }
    assert_same_bits(
        lowfp.compile_lm(tmp_path / "out").logits(IDS[:9]), lowfp.compile_lm(folder, "e4m3-block").logits(IDS[:9])
    )
    assert "is not empty" in export("-o", str(tmp_path / "out"))
    assert "--recipe e4m3-block" in export("-o", str(tmp_path / "other"), "--recipe", "hif8")
    assert "KV cache" in export("-o", str(tmp_path / "lm.onnx"))


def test_the_model_commands_take_a_checkpoint(folder):
    assert CliRunner().invoke(main, ["verify", str(folder), "--recipe", "e4m3"], catch_exceptions=False).exit_code == 0


def family(kind, **keys):
    return {"model_type": kind, "architectures": None, **keys}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "each kind of layer"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 16}, "sliding_window = 16"),
        ({"attention_chunk_size": 16}, "attention_chunk_size = 16"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}}, "transform"),
        ({"transformers_weights": "../other.safetensors"}, "outside the model's folder"),
        ({"hidden_act": "relu2"}, "hidden_act 'relu2'"),
        (family("qwen2", use_sliding_window=True, layer_types=["sliding_attention"]), "1 entries, for 2 layers"),
        (family("qwen2", sliding_window=8, layer_types=["sliding_attention"] * 2), "sliding_window = 8"),
        (family("mistral", sliding_window=0), "sliding_window must be"),
        (family("gemma3_text", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (family("gemma3", text_config=[]), "text_config must be an object"),
        (family("mixtral", num_experts_per_tok=9), "num_experts_per_tok must be a whole number from 1 to 8"),
        (family("mixtral"), "no tensor 'model.layers.0.block_sparse_moe.gate.weight'"),
        (family("deepseek_v3"), "num_key_value_heads"),
        (family("deepseek_v3", num_key_value_heads=6, first_k_dense_replace=0, n_group=7), "n_group"),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "no use for, such as 'model.layers.1"),
        ({"intermediate_size": 100}, "its config implies"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(changes, message, tmp_path):
    config, tensors = random_checkpoint()
    with pytest.raises(LowfpError, match=message):
        lowfp.compile_lm(write_checkpoint(tmp_path, config | changes, tensors))


def test_a_saved_models_config_is_not_held_to_what_compiling_needs():
    """Its graph is fixed already, so a file that an earlier lowfp saved must still open."""
    refused = {"is_causal": False, "rope_parameters": {"full_attention": {}}, "sliding_window": 4}
    assert Config.parse(json.dumps(random_checkpoint()[0] | refused)).vocabulary == 301


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "changes, context",
    [
        ({"rope_scaling": YARN}, 256),
        ({"rope_scaling": YARN, "max_position_embeddings": 300}, 300),
        ({"rope_scaling": YARN | {"factor": None}}, 80),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 80),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 160),
        (family("gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8}), 80),
        (family("mistral", rope_scaling=YARN, sliding_window=20), 256),
        (family("mistral", rope_scaling=YARN, sliding_window=100), 100),
        (family("qwen2", rope_scaling=YARN, sliding_window=100, use_sliding_window=False), 256),
    ],
)
def test_a_stretched_rope_lengthens_the_context(changes, context):
    assert Config.parse(json.dumps(family("llama", max_position_embeddings=80) | changes)).context == context


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    (write_checkpoint(tmp_path, *random_checkpoint()) / "adapter_config.json").write_text("{}")
    with pytest.raises(LowfpError, match="adapter"):
        lowfp.compile_lm(tmp_path)


def test_a_zero_point_that_would_be_ignored_is_refused(tmp_path):
    config, stored, _ = quantize_checkpoint(*random_checkpoint(num_hidden_layers=1), "ct-channel")
    name = "model.layers.0.mlp.up_proj.weight_zero_point"
    assert Decoder(
        read_checkpoint(write_checkpoint(tmp_path, config, stored | {name: np.zeros((272, 1), "i1")})), Recipe()
    ).program()
    with pytest.raises(LowfpError, match=name):
        lowfp.compile_lm(write_checkpoint(tmp_path, config, stored | {name: np.ones((272, 1), "i1")}))


def test_damaged_folders(tmp_path):
    write_checkpoint(tmp_path, *random_checkpoint(), shards=2)
    (tmp_path / "part-1.safetensors").write_bytes((tmp_path / "part-1.safetensors").read_bytes()[:-1])
    with pytest.raises(LowfpError, match=r"part-1\.safetensors.*cut short"):
        lowfp.compile_lm(tmp_path)
    assert read_tensors(tmp_path / "part-0.safetensors")[0]
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere.safetensors"}}')
    with pytest.raises(LowfpError, match="outside the model's folder"):
        lowfp.compile_lm(tmp_path)
    with pytest.raises(LowfpError, match="not a folder"):
        lowfp.compile_lm(tmp_path / "absent")


@pytest.mark.parametrize(
    "ids, options, message",
    [
        ([301], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([[1, 2]], {}, "one sequence"),
        ([1.5], {}, "must be int64"),
        ([], {}, "at least one token"),
        ([1] * 701, {}, "context of 700"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_prompts_are_refused_before_the_first_token(lm, ids, options, message):
    with pytest.raises(LowfpError, match=message):
        lm.generate(ids, **options)
