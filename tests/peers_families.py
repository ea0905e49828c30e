"""Each family of decoders gives transformers' logits: `make test-torch`.

One checkpoint of each family is compiled. Other configs go through the interpreter, which gives the same bits.
"""

import json
import os
import re

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import assert_same_bits, log_softmax
from models import PROSE
from safetensors.torch import load_file, save_file

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.lm.checkpoint.config import Config, supported_config
from lowfp_compiler.lm.families.table import FAMILIES
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.model.source_files import adapted

IDS = np.random.default_rng(0).integers(3, 200, 290)
SIZES = {"vocab_size": 200, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
FULL, SLIDING = "full_attention", "sliding_attention"
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 20}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"head_dim": 16, "layer_types": ["linear_attention", FULL]}
SHARED = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 16,
}
FACTORS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 32}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1, 1.5, 2],
    "long_factor": [2, 5, 9],
}
# For each family, a config with as many of its features as go together.
CONFIGS = {
    # The rope reaches 512 tokens, and the test feeds more than this config's maximum.
    "mistral": {"sliding_window": 20, "head_dim": 16, "rope_parameters": YARN, "max_position_embeddings": 80},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 20,
        "layer_types": [SLIDING, FULL],
        "query_pre_attn_scalar": 24,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {FULL: {"rope_type": "linear", "factor": 8.0}, SLIDING: {"rope_theta": 100.0}},
    },
    "mixtral": EXPERTS | {"sliding_window": 150},
    "granitemoe": EXPERTS | FACTORS | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "gpt_oss": EXPERTS | {"head_dim": 16, "sliding_window": 20, "swiglu_limit": 1.0, "max_position_embeddings": 131072},
    "deepseek_v3": LATENT
    | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 24, "n_shared_experts": 2}
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "rms_norm_eps": 1e-2}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA | SHARED,
    "qwen3_next": DELTA | SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "gemma2": {"head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    | {"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"sliding_window": 20, "vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 8}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
    | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "granite": FACTORS | {"mlp_bias": True},
    "granitemoehybrid": EXPERTS
    | FACTORS
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "phi3": {
        "rope_parameters": LONG_ROPE,
        "original_max_position_embeddings": 400,
        "sliding_window": 150,
        "pad_token_id": 0,
    },
    "ministral3": {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "lfm2": {"layer_types": ["conv", FULL], "block_multiple_of": 8, "conv_bias": True, "norm_eps": 1e-2},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20, "pad_token_id": 0},
    "olmo2": {"attention_bias": True},
    "glm4_moe": {
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "routed_scaling_factor": 1.5,
    }
    | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
}


def save(folder, config, **options):
    """A seeded model, as transformers saves it."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder, **options)
    return folder


def saved(folder, kind, changes=None, **options):
    keys = json.loads(json.dumps(SIZES | CONFIGS.get(kind, {}) | (changes or {})))
    return save(folder, transformers.AutoConfig.for_model(kind, **keys), **options)


def edit_config(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))
    return folder


def edit_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def their_logits(source, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    with torch.no_grad():
        return model(torch.tensor(np.array([ids]))).logits[0].numpy()


def assert_interpreted_like_theirs(folder):
    ours = lowfp.interpret(folder, decoder_feeds(IDS[:40]))["logits"]
    np.testing.assert_allclose(ours, their_logits(folder, IDS[:40]), rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("error:config.json has no use")
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_family(kind, tmp_path):
    lm = lowfp.compile_lm(saved(tmp_path, kind), threads=2)
    whole, session, expected = lm.logits(IDS), lm.session(), their_logits(tmp_path, IDS)
    print(f"{kind}: logits differ by at most {np.abs(whole - expected).max():.1e}")
    assert_same_bits(np.concatenate([session.feed([token]) for token in IDS]), whole)
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-4)

    prompts, found = [IDS[:170], IDS[9:12], IDS[50:90]], [[], [], []]
    for index, token in lm.generate_many(prompts, 8, stop=(), temperature=1, seed=0):
        found[index].append(token)
    assert found == [list(lm.generate(prompt, 8, stop=(), temperature=1, seed=0)) for prompt in prompts]


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("mistral", {"sliding_window": None, "rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 4}}),
        ("mistral", {"layer_types": [FULL, SLIDING], "rope_parameters": YARN | {"factor": None, "truncate": False}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "rope_parameters": YARN}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 1, "layer_types": [SLIDING, FULL], "head_dim": 16}),
        ("gemma3_text", {"attention_bias": True, "attn_logit_softcapping": 0.5, "hidden_activation": "gelu"}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8, "num_experts_per_tok": 1}),
        ("gpt_oss", {"attention_bias": False, "layer_types": [FULL, SLIDING], "swiglu_alpha": 1.0}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_group": 2}),
        ("deepseek_v3", {"attention_bias": True, "rope_parameters": None, "n_shared_experts": 0}),
        ("qwen3_5_text", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "linear_conv_kernel_dim": 2}),
        ("qwen3_next", {"layer_types": None, "full_attention_interval": 2, "linear_num_value_heads": 2}),
        ("gemma4_text", {"num_kv_shared_layers": 0, "enable_moe_block": False, "hidden_size_per_layer_input": 0}),
        ("gemma4_text", {"attention_k_eq_v": False, "attention_bias": True, "use_bidirectional_attention": "vision"}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True}),
        ("granitemoehybrid", {"time_step_limit": [0.5, 1.0], "mamba_conv_bias": False, "mamba_n_groups": 1}),
        ("phi3", {"original_max_position_embeddings": 30, "tie_word_embeddings": True}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [0], "block_auto_adjust_ff_dim": False, "conv_L_cache": 1}),
        ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": False}),
        ("glm4_moe", {"use_qk_norm": False, "n_group": 2, "rope_parameters": {"partial_rotary_factor": 0.2}}),
    ],
    ids=str,
)
def test_other_configs(kind, changes, tmp_path):
    assert_interpreted_like_theirs(saved(tmp_path, kind, changes))


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "deepseek_v3", "qwen3_5_moe_text", "granitemoehybrid"])
def test_experts_under_the_names_that_transformers_holds_them_by(kind, tmp_path):
    saved(tmp_path, kind, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_interpreted_like_theirs(tmp_path)


@pytest.mark.parametrize(
    "kind, published, without",
    [
        (
            "gemma3_text",
            {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 900.0}
            | {"rope_scaling": YARN | {"truncate": False}},
            ["layer_types", "rope_parameters"],
        ),
        ("qwen3_moe", {"num_experts": 6, "rope_theta": 50.0}, ["num_local_experts", "rope_parameters"]),
        ("gpt_oss", {"rope_scaling": None, "experts_per_token": 1}, ["layer_types", "rope_parameters"]),
    ],
    ids=["gemma3", "qwen3_moe", "gpt_oss"],
)
def test_published_spellings_of_keys(kind, published, without, tmp_path):
    assert_interpreted_like_theirs(edit_config(saved(tmp_path, kind), published, without))


@pytest.mark.filterwarnings("error:config.json has no use")
def test_deepseeks_extra_layer_is_skipped(tmp_path):
    def with_extra(tensors):
        return tensors | {name.replace("layers.1", "layers.2"): x for name, x in tensors.items()}

    assert_interpreted_like_theirs(edit_tensors(saved(tmp_path, "deepseek_v3"), with_extra))
    with pytest.raises(LowfpError, match="num_hidden_layers"):
        lowfp.compile_lm(edit_config(tmp_path, {"num_nextn_predict_layers": 0}))


@pytest.mark.filterwarnings("error:config.json has no use")
@pytest.mark.parametrize("names", ["published", "saved", "held"])
def test_the_text_part_of_a_multimodal_gemma(names, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=json.loads(json.dumps(SIZES | CONFIGS["gemma3_text"])),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        tie_word_embeddings=names != "published",
    )

    def as_published(tensors):
        inner = r"^(model\.)?language_model\.(model\.)?(?!lm_head)"
        return {re.sub(inner, "language_model.model.", name): x for name, x in tensors.items()}

    expected = their_logits(save(tmp_path, config, save_original_format=names != "held"), IDS[:40])
    edit_tensors(tmp_path, as_published if names == "published" else dict)
    np.testing.assert_allclose(lowfp.interpret(tmp_path, decoder_feeds(IDS[:40]))["logits"], expected, atol=1e-4)


def test_kimi_k2_is_a_deepseek(tmp_path):
    expected = their_logits(saved(tmp_path, "deepseek_v3", {"n_group": 1, "topk_group": 1}), IDS[:40])
    ours = lowfp.interpret(edit_config(tmp_path, {"model_type": "kimi_k2"}), decoder_feeds(IDS[:40]))["logits"]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind in transformers.CONFIG_MAPPING])
def test_absent_keys_take_transformers_defaults(kind):
    ours = supported_config(json.dumps({"model_type": kind}))
    theirs = Config.parse(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    for field in ("layers", "vocabulary", "width", "context", "epsilon", "ties_embeddings"):
        assert getattr(ours, field) == getattr(theirs, field), field
    assert ours.describe().layers == theirs.describe().layers


@pytest.mark.skipif(not os.environ.get("LOWFP_LARGE_TESTS"), reason="downloads 7.8 GB; set LOWFP_LARGE_TESTS=1")
@pytest.mark.parametrize("model", ["granite-3.1-1b-a400m-instruct", "granite-3.3-2b-instruct"])
def test_granites_kl_from_transformers(model):
    name = f"ibm-granite/{model}"
    lm, tokenizer = lowfp.compile_lm(f"hf:{name}"), transformers.AutoTokenizer.from_pretrained(name)
    text, messages = PROSE.read_text(encoding="utf-8"), [{"role": "user", "content": "What is 12 + 30?"}]
    assert lm.text.encode(text) == tokenizer(text)["input_ids"]
    assert lm.text.chat(messages) == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids, session = lm.text.encode(text)[:512], lm.session()
    ours, expected = lm.logits(ids), their_logits(name, ids)
    p, q = log_softmax(expected), log_softmax(ours)
    divergence = (np.exp(p) * (p - q)).sum(1).mean()
    print(f"KL {divergence:.1e}; logits differ by at most {np.abs(ours - expected).max():.1e}")
    assert divergence < 1e-4
    assert_same_bits(np.concatenate([session.feed([token]) for token in ids[:20]]), ours[:20])


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}


@pytest.mark.filterwarnings("error:config.json has no use")
@pytest.mark.parametrize(
    "kind, text, vision",
    [
        ("qwen3_5", "qwen3_5_text", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", QWEN_VISION),
        ("gemma4", "gemma4_text", VISION | {"num_key_value_heads": 2, "position_embedding_size": 16}),
        ("mistral3", "ministral3", VISION | {"head_dim": 8, "model_type": "pixtral"}),
        ("mistral3", "mistral", VISION | {"head_dim": 8, "model_type": "pixtral"}),
    ],
)
def test_the_text_part_of_a_multimodal_model(kind, text, vision, tmp_path):
    keys = json.loads(json.dumps(SIZES | CONFIGS[text] | {"model_type": text}))
    config = transformers.AutoConfig.for_model(kind, text_config=keys, vision_config=dict(vision))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model.eval()(torch.tensor(IDS[None, :40][:, IDS[:40] > 10])).logits[0]
    found = lowfp.interpret(tmp_path, decoder_feeds(IDS[:40][IDS[:40] > 10]))["logits"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("mistral", {"target_modules": ["q_proj", "down_proj"], "alpha_pattern": {r"1\.mlp.down_proj": 3}}),
        (
            "gemma3_text",
            {"target_modules": ["embed_tokens", "v_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 2}},
        ),
        ("olmo2", {"target_modules": ["k_proj"], "bias": "all", "modules_to_save": ["lm_head"]}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(kind, settings, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(source := saved(tmp_path / "base", kind))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, **settings))
    with torch.no_grad():
        for tensor in (each for each in model.parameters() if each.requires_grad):
            tensor += 0.05 * torch.randn_like(tensor)
        expected = model.eval()(torch.tensor(IDS[None, :40])).logits[0].numpy()
    model.save_pretrained(tmp_path / "adapter")
    found = lowfp.interpret(adapted(source, tmp_path / "adapter"), decoder_feeds(IDS[:40]))["logits"]
    assert np.abs(their_logits(source, IDS[:40]) - expected).max() > 0.05
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
