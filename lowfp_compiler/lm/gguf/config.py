"""A GGUF file's metadata as the config.json that transformers would have."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.families._windows import FULL, SLIDING
from lowfp_compiler.lm.families.gguf_conventions import CONVENTIONS
from lowfp_compiler.lm.families.rope import DIVISORS, ORIGINAL_CONTEXT
from lowfp_compiler.lm.gguf.metadata import GgufMetadata

# Some of the keys of a config.json.
Table = dict[str, Any]
# These tensors are settings of the rope.
ROPE_TENSORS = {
    "rope_freqs.weight": DIVISORS,
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_ROPE_KEYS = {
    "freq_base": "rope_theta",
    "scaling.factor": "factor",
    "scaling.original_context_length": ORIGINAL_CONTEXT,
    "scaling.yarn_attn_factor": "attention_factor",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_truncate": "truncate",
}
# Each changes the result, unless it has this value.
_REFUSED = {"attention.causal": True, "attention.clamp_kqv": 0, "attention.max_alibi_bias": 0, "rope.scaling.alpha": 0}
SIGMOID_GATING = 2


class GgufModel(GgufMetadata):
    """The metadata of an architecture. `keys` are those that all spell alike, and `shapes` those of the tensors."""

    def __init__(
        self, values: Mapping[str, Any], name: str, shapes: Mapping[str, tuple[int, ...]], lists: Mapping[str, Array]
    ) -> None:
        super().__init__(values, name)
        self.shapes, self.rope = shapes, _rope(self, lists)
        self.keys: Table = {"rope_parameters": self.rope} | _usual_keys(self)
        self.layers: int = self.keys["num_hidden_layers"]

    def has(self, *tensors: str) -> bool:
        """Whether some layer has any of these."""
        return any(name.endswith(f".{tensor}") for name in self.shapes for tensor in tensors)

    def with_rope(self, **settings: Any) -> Table:
        return {"rope_parameters": self.rope | settings}

    def layer_types(self, attention: str, other: str) -> list[str]:
        """A hybrid's layers without attention have no key heads."""
        return [attention if heads else other for heads in self.by_layer("attention.head_count_kv")]

    @property
    def width_by_head(self) -> int:
        return self.size("embedding_length") // self.size("attention.head_count")

    @property
    def head_size(self) -> int:
        return self.size("attention.key_length", self.width_by_head)


def _llama(model: GgufModel) -> Table:
    return {"model_type": "mixtral"} if model.get("expert_count") else {}


def _mistral3(model: GgufModel) -> Table:
    sharpness, growth = model.get("rope.scaling.yarn_log_multiplier"), model.get("attention.temperature_scale")
    return model.with_rope(mscale=1, mscale_all_dim=sharpness, llama_4_scaling_beta=growth)


def _smollm3(model: GgufModel) -> Table:
    return {"no_rope_layers": model.get("attention.rope_pattern")}


def _gemma(model: GgufModel, layers_of_27b: int) -> Table:
    """The file does not say how scores are scaled, which differs in the largest model."""
    window = model.get("attention.sliding_window")
    scalar = model.width_by_head if model.layers == layers_of_27b else model.head_size
    return {"query_pre_attn_scalar": scalar} | ({"sliding_window": window} if window else {})


def _ropes_by_kind(model: GgufModel) -> Table:
    return {FULL: model.rope, SLIDING: {"rope_theta": model.get("rope.freq_base_swa", 1e4)}}


def _gemma3(model: GgufModel) -> Table:
    kinds = {} if model.get("attention.sliding_window") else {"layer_types": [FULL] * model.layers}
    return _gemma(model, 62) | kinds | {"rope_parameters": _ropes_by_kind(model)}


def _gemma4(model: GgufModel) -> Table:
    slides = model.listed("attention.sliding_window_pattern", int, model.size("block_count"))[: model.layers]
    sizes = {False: model.size("attention.key_length"), True: model.size("attention.key_length_swa")}
    heads, widths = model.by_layer("attention.head_count_kv"), model.by_layer("feed_forward_length")
    own = {str(n): {"head_dim": sizes[bool(each)], "num_key_value_heads": heads[n]} for n, each in enumerate(slides)}
    first_full = next((n for n, each in enumerate(slides) if not each), 0)
    return {
        "sliding_window": model.get("attention.sliding_window"),
        "num_kv_shared_layers": model.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": model.get("embedding_length_per_layer_input"),
        "num_experts": model.get("expert_count"),
        "top_k_experts": model.get("expert_used_count"),
        "layer_types": [SLIDING if each else FULL for each in slides],
        "per_layer_config": own,
        "rope_parameters": _ropes_by_kind(model),
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in model.shapes,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": bool(model.get("expert_count")),
        "vocab_size_per_layer_input": model.keys["vocab_size"],
    }


def _turned_share(model: GgufModel) -> Table:
    size = model.head_size
    # The half keeps the product from being rounded down to the number before.
    return {"partial_rotary_factor": min((model.size("rope.dimension_count", size) + 0.5) / size, 1)}


def _phi3(model: GgufModel) -> Table:
    long = model.with_rope(rope_type="longrope", attention_factor=model.get("rope.scaling.attn_factor"))
    return _turned_share(model) | {
        **(long if "long_factor" in model.rope else {}),
        "sliding_window": model.get("attention.sliding_window") or None,
        ORIGINAL_CONTEXT: model.get("rope.scaling.original_context_length"),
    }


def _qwen3_moe(model: GgufModel) -> Table:
    return {"norm_topk_prob": True}


def _qwen3_5(model: GgufModel) -> Table:
    own = _turned_share(model)
    if model.get("attention.recurrent_layers") is not None:
        recurs = model.listed("attention.recurrent_layers", int)[: model.layers]
        own["layer_types"] = ["linear_attention" if each else FULL for each in recurs]
    return own | {
        "linear_value_head_dim": model.size("ssm.inner_size") // model.size("ssm.time_step_rank"),
        "full_attention_interval": model.get("full_attention_interval", 4),
        "linear_conv_kernel_dim": model.get("ssm.conv_kernel"),
        "linear_key_head_dim": model.get("ssm.state_size"),
        "linear_num_key_heads": model.get("ssm.group_count"),
        "linear_num_value_heads": model.get("ssm.time_step_rank"),
    }


def _granite_hybrid(model: GgufModel) -> Table:
    return {
        "layer_types": model.layer_types("attention", "mamba"),
        "mamba_n_heads": model.get("ssm.time_step_rank"),
        "mamba_n_groups": model.get("ssm.group_count"),
        "mamba_d_state": model.get("ssm.state_size"),
        "mamba_d_conv": model.get("ssm.conv_kernel"),
        "mamba_expand": model.size("ssm.inner_size") / model.size("embedding_length"),
        "num_local_experts": model.get("expert_count", 0),
        "shared_intermediate_size": model.get("expert_shared_feed_forward_length") or model.keys["intermediate_size"],
        "position_embedding_type": "rope" if model.get("rope.scaling.finetuned", True) else "nope",
    }


def _lfm2(model: GgufModel) -> Table:
    own = {"norm_eps": model.get("attention.layer_norm_rms_epsilon"), "conv_L_cache": model.get("shortconv.l_cache")}
    return {"layer_types": model.layer_types(FULL, "conv"), **own, "block_auto_adjust_ff_dim": False}


def _gpt_oss(model: GgufModel) -> Table:
    return model.with_rope(truncate=model.get("rope.scaling.yarn_truncate", False)) | {
        "sliding_window": model.get("attention.sliding_window"),
        "intermediate_size": model.get("expert_feed_forward_length"),
    }


def _grouped_experts(model: GgufModel) -> Table:
    if model.get("expert_gating_func", SIGMOID_GATING if model.has("exp_probs_b.bias") else None) != SIGMOID_GATING:
        raise model.error("expert_gating_func", f"{SIGMOID_GATING}, a sigmoid as in DeepSeek-V3")
    return {
        "n_shared_experts": model.get("expert_shared_count", 0),
        "first_k_dense_replace": model.get("leading_dense_block_count", 0),
        "n_group": model.get("expert_group_count") or 1,
        "topk_group": model.get("expert_group_used_count") or 1,
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "routed_scaling_factor": model.get("expert_weights_scale", 1),
    }


def _glm4_moe(model: GgufModel) -> Table:
    return _grouped_experts(model) | _turned_share(model) | {"use_qk_norm": model.has("attn_q_norm.weight")}


def _deepseek(model: GgufModel) -> Table:
    """Older files lack the sizes that end in `_mla`, and have those under the plain names."""
    turned = model.size("rope.dimension_count")
    sharpness = 10 * model.one("rope.scaling.yarn_log_multiplier", float, 0.0)
    return _grouped_experts(model) | {
        "qk_nope_head_dim": model.size("attention.key_length_mla", model.get("attention.key_length")) - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": model.size("attention.value_length_mla", model.get("attention.value_length")),
        "q_lora_rank": model.get("attention.q_lora_rank") or None,
        "kv_lora_rank": model.get("attention.kv_lora_rank"),
        "num_key_value_heads": model.keys["num_attention_heads"],
        **model.with_rope(mscale=sharpness, mscale_all_dim=sharpness),
    }


class Architecture(NamedTuple):
    """`own_keys` adds to the usual ones. The converter may have moved the pairs that rope turns next to each other, and
    the value heads that share a key head apart.
    """

    model_type: str
    own_keys: Callable[[GgufModel], Table] = lambda model: {}
    interleaves_rope: bool = False
    tiles_heads: bool = False


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaves_rope=True),
    "mistral3": Architecture("ministral3", _mistral3, interleaves_rope=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaves_rope=True),
    "granite": Architecture("granite", interleaves_rope=True),
    "granitemoe": Architecture("granitemoe", interleaves_rope=True),
    "granitehybrid": Architecture("granitemoehybrid", _granite_hybrid, interleaves_rope=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3next": Architecture("qwen3_next", _qwen3_5),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, tiles_heads=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5, tiles_heads=True),
    "gemma2": Architecture("gemma2", lambda model: _gemma(model, 46)),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "phi3": Architecture("phi3", _phi3),
    "olmo2": Architecture("olmo2"),
    "lfm2": Architecture("lfm2", _lfm2),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "glm4moe": Architecture("glm4_moe", _glm4_moe),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
}


def _rope(metadata: GgufMetadata, lists: Mapping[str, Array]) -> Table:
    given = {name: value for key, name in _ROPE_KEYS.items() if (value := metadata.get(f"rope.{key}")) is not None}
    kind = metadata.one("rope.scaling.type", str, "linear" if given.get("factor") else "none")
    settings = {"rope_type": "default" if kind == "none" else kind, "rope_theta": 1e4} | given
    return settings | {ROPE_TENSORS[name]: array.tolist() for name, array in lists.items()}


def _usual_keys(model: GgufModel) -> Table:
    """The blocks after the last layer predict further tokens, for speculative decoding."""
    if "token_embd.weight" not in model.shapes:
        raise LowfpError("the GGUF file has no tensor 'token_embd.weight'; is it only a vocabulary?")
    blocks = model.size("block_count", most=2**14)
    heads = model.size("attention.head_count")
    return {name: value for key, name in _KEYS.items() if (value := model.get(key)) is not None} | {
        "num_hidden_layers": blocks - model.size("nextn_predict_layers", 0, least=0, most=blocks - 1),
        "num_attention_heads": heads,
        "num_key_value_heads": max(model.by_layer("attention.head_count_kv", heads)),
        "intermediate_size": model.by_layer("feed_forward_length", 0)[0],
        "vocab_size": model.shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in model.shapes,
        "attention_bias": model.has("attn_q.bias", "attn_qkv.bias"),
        "mlp_bias": model.has("ffn_up.bias"),
    }


def config_keys(
    values: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], rope_lists: Mapping[str, Array]
) -> Table:
    general = GgufMetadata(values, "general")
    if (kind := general.one("type", str, "model")) != "model":
        raise LowfpError(f"this GGUF file is of the type {kind!r}, and no model; open the model's own file")
    if (architecture := ARCHITECTURES.get(name := general.one("architecture", str))) is None:
        raise LowfpError(f"the GGUF architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    metadata = GgufMetadata(values, name)
    refused = [f"{name}.{key}" for key, idle in _REFUSED.items() if metadata.get(key, idle) != idle]
    if refused := refused or [key for key in values if "hadamard" in key]:
        raise LowfpError(f"the GGUF file's {refused[0]} is not supported")
    model = GgufModel(values, name, shapes, rope_lists)
    conventions = {"interleaves_rope": architecture.interleaves_rope, "tiles_heads": architecture.tiles_heads}
    keys = {"model_type": architecture.model_type} | model.keys | architecture.own_keys(model)
    return keys | {CONVENTIONS: conventions}
