"""A GGUF file's metadata as the config.json that transformers would have."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.families._windows import FULL, SLIDING
from lowfp_compiler.lm.families.gguf_conventions import CONVENTIONS
from lowfp_compiler.lm.families.rope import DIVISORS, ORIGINAL_CONTEXT
from lowfp_compiler.lm.gguf.metadata import Metadata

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


class GgufModel(NamedTuple):
    """`keys` are those that all architectures spell alike, and `tensors` the names in the file."""

    metadata: Metadata
    keys: Table
    tensors: Mapping[str, object]

    @property
    def layers(self) -> int:
        return int(self.keys["num_hidden_layers"])

    def has(self, tensor: str) -> bool:
        return any(name.endswith(f".{tensor}") for name in self.tensors)

    def with_rope(self, **settings: Any) -> Table:
        return {"rope_parameters": self.keys["rope_parameters"] | settings}

    def renamed(self, **names: str) -> Table:
        return {name: self.metadata.get(key) for name, key in names.items()}

    def layer_types(self, attention: str, other: str) -> Table:
        """A hybrid's layers without attention have no key heads."""
        return {
            "layer_types": [
                attention if heads else other for heads in self.metadata.by_layer("attention.head_count_kv")
            ]
        }


def _llama(model: GgufModel) -> Table:
    return {"model_type": "mixtral"} if model.keys.get("num_local_experts") else {}


def _mistral3(model: GgufModel) -> Table:
    sharpness = model.metadata.get("rope.scaling.yarn_log_multiplier")
    return model.with_rope(
        mscale=1, mscale_all_dim=sharpness, llama_4_scaling_beta=model.metadata.get("attention.temperature_scale")
    )


def _smollm3(model: GgufModel) -> Table:
    return model.renamed(no_rope_layers="attention.rope_pattern")


def _gemma(model: GgufModel, layers_of_27b: int) -> Table:
    """The file does not say how scores are scaled, which differs in the largest model."""
    metadata, window = model.metadata, model.metadata.get("attention.sliding_window")
    by_width = metadata.size("embedding_length") // metadata.size("attention.head_count")
    scalar = by_width if model.layers == layers_of_27b else metadata.size("attention.key_length", by_width)
    return {"query_pre_attn_scalar": scalar} | ({"sliding_window": window} if window else {})


def _ropes_by_kind(model: GgufModel) -> Table:
    return {FULL: model.keys["rope_parameters"], SLIDING: {"rope_theta": model.metadata.get("rope.freq_base_swa", 1e4)}}


def _gemma3(model: GgufModel) -> Table:
    kinds = {} if model.metadata.get("attention.sliding_window") else {"layer_types": [FULL] * model.layers}
    return _gemma(model, 62) | kinds | {"rope_parameters": _ropes_by_kind(model)}


def _gemma4(model: GgufModel) -> Table:
    metadata = model.metadata
    slides = metadata.listed("attention.sliding_window_pattern", int, metadata.size("block_count"))[: model.layers]
    sizes = {False: metadata.size("attention.key_length"), True: metadata.size("attention.key_length_swa")}
    heads, widths = metadata.by_layer("attention.head_count_kv"), metadata.by_layer("feed_forward_length")
    own = {str(n): {"head_dim": sizes[bool(each)], "num_key_value_heads": heads[n]} for n, each in enumerate(slides)}
    first_full = next((n for n, each in enumerate(slides) if not each), 0)
    return model.renamed(
        sliding_window="attention.sliding_window",
        num_kv_shared_layers="attention.shared_kv_layers",
        hidden_size_per_layer_input="embedding_length_per_layer_input",
        num_experts="expert_count",
        top_k_experts="expert_used_count",
    ) | {
        "layer_types": [SLIDING if each else FULL for each in slides],
        "per_layer_config": own,
        "rope_parameters": _ropes_by_kind(model),
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in model.tensors,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": bool(metadata.get("expert_count")),
        "vocab_size_per_layer_input": model.keys["vocab_size"],
    }


def _turned_share(model: GgufModel) -> Table:
    size = model.metadata.size(
        "attention.key_length", model.metadata.size("embedding_length") // model.metadata.size("attention.head_count")
    )
    # The half keeps the product from being rounded down to the number before.
    return {"partial_rotary_factor": min((model.metadata.size("rope.dimension_count", size) + 0.5) / size, 1)}


def _phi3(model: GgufModel) -> Table:
    long = {"rope_type": "longrope", "attention_factor": model.metadata.get("rope.scaling.attn_factor")}
    rope = model.with_rope(**long) if "long_factor" in model.keys["rope_parameters"] else {}
    own = {"sliding_window": model.metadata.get("attention.sliding_window") or None}
    return (
        _turned_share(model) | rope | own | model.renamed(**{ORIGINAL_CONTEXT: "rope.scaling.original_context_length"})
    )


def _qwen3_moe(model: GgufModel) -> Table:
    return {"norm_topk_prob": True}


def _qwen3_5(model: GgufModel) -> Table:
    metadata, kinds = model.metadata, {}
    if metadata.get("attention.recurrent_layers") is not None:
        recurs = metadata.listed("attention.recurrent_layers", int)[: model.layers]
        kinds = {"layer_types": ["linear_attention" if each else FULL for each in recurs]}
    value_size = {"linear_value_head_dim": metadata.size("ssm.inner_size") // metadata.size("ssm.time_step_rank")}
    return (
        _turned_share(model)
        | kinds
        | value_size
        | {"full_attention_interval": metadata.get("full_attention_interval", 4)}
        | model.renamed(
            linear_conv_kernel_dim="ssm.conv_kernel",
            linear_key_head_dim="ssm.state_size",
            linear_num_key_heads="ssm.group_count",
            linear_num_value_heads="ssm.time_step_rank",
        )
    )


def _granite_hybrid(model: GgufModel) -> Table:
    metadata = model.metadata
    return (
        model.layer_types("attention", "mamba")
        | model.renamed(
            mamba_n_heads="ssm.time_step_rank",
            mamba_n_groups="ssm.group_count",
            mamba_d_state="ssm.state_size",
            mamba_d_conv="ssm.conv_kernel",
        )
        | {
            "mamba_expand": metadata.size("ssm.inner_size") / metadata.size("embedding_length"),
            "num_local_experts": metadata.get("expert_count", 0),
            "shared_intermediate_size": metadata.get("expert_shared_feed_forward_length")
            or model.keys["intermediate_size"],
            "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", True) else "nope",
        }
    )


def _lfm2(model: GgufModel) -> Table:
    own = model.renamed(norm_eps="attention.layer_norm_rms_epsilon", conv_L_cache="shortconv.l_cache")
    return model.layer_types(FULL, "conv") | own | {"block_auto_adjust_ff_dim": False}


def _gpt_oss(model: GgufModel) -> Table:
    rope = model.with_rope(truncate=model.metadata.get("rope.scaling.yarn_truncate", False))
    return rope | model.renamed(
        sliding_window="attention.sliding_window", intermediate_size="expert_feed_forward_length"
    )


def _grouped_experts(model: GgufModel) -> Table:
    metadata = model.metadata
    if metadata.get("expert_gating_func", SIGMOID_GATING if model.has("exp_probs_b.bias") else None) != SIGMOID_GATING:
        raise metadata.error("expert_gating_func", f"{SIGMOID_GATING}, a sigmoid as in DeepSeek-V3")
    return {
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "first_k_dense_replace": metadata.get("leading_dense_block_count", 0),
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale", 1),
    }


def _glm4_moe(model: GgufModel) -> Table:
    return _grouped_experts(model) | _turned_share(model) | {"use_qk_norm": model.has("attn_q_norm.weight")}


def _deepseek(model: GgufModel) -> Table:
    """Older files lack the sizes that end in `_mla`, and have those under the plain names."""
    metadata, turned = model.metadata, model.metadata.size("rope.dimension_count")
    key, value = (
        metadata.size(f"attention.{part}_length_mla", metadata.get(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    sharpness = 10 * metadata.one("rope.scaling.yarn_log_multiplier", float, 0.0)
    sizes = {"qk_nope_head_dim": key - turned, "qk_rope_head_dim": turned, "v_head_dim": value}
    ranks = {
        "q_lora_rank": metadata.get("attention.q_lora_rank") or None,
        "kv_lora_rank": metadata.get("attention.kv_lora_rank"),
    }
    heads = {"num_key_value_heads": model.keys["num_attention_heads"]}
    return _grouped_experts(model) | sizes | ranks | heads | model.with_rope(mscale=sharpness, mscale_all_dim=sharpness)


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


def _rope(metadata: Metadata, lists: Mapping[str, Array]) -> Table:
    given = {name: value for key, name in _ROPE_KEYS.items() if (value := metadata.get(f"rope.{key}")) is not None}
    kind = metadata.one("rope.scaling.type", str, "linear" if given.get("factor") else "none")
    settings = {"rope_type": "default" if kind == "none" else kind, "rope_theta": 1e4} | given
    return settings | {ROPE_TENSORS[name]: array.tolist() for name, array in lists.items()}


def _usual_keys(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> Table:
    """The blocks after the last layer predict further tokens, for speculative decoding."""
    if "token_embd.weight" not in shapes:
        raise LowfpError("the GGUF file has no tensor 'token_embd.weight'; is it only a vocabulary?")
    blocks = metadata.size("block_count", most=2**14)
    heads = metadata.size("attention.head_count")
    return {name: value for key, name in _KEYS.items() if (value := metadata.get(key)) is not None} | {
        "num_hidden_layers": blocks - metadata.size("nextn_predict_layers", 0, least=0, most=blocks - 1),
        "num_attention_heads": heads,
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv", heads)),
        "intermediate_size": metadata.by_layer("feed_forward_length", 0)[0],
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in shapes),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in shapes),
    }


def config_keys(
    values: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], rope_lists: Mapping[str, Array]
) -> Table:
    general = Metadata(values, "general")
    if (kind := general.one("type", str, "model")) != "model":
        raise LowfpError(f"this GGUF file is of the type {kind!r}, and no model; open the model's own file")
    if (architecture := ARCHITECTURES.get(name := general.one("architecture", str))) is None:
        raise LowfpError(f"the GGUF architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    metadata = Metadata(values, name)
    refused = [f"{name}.{key}" for key, idle in _REFUSED.items() if metadata.get(key, idle) != idle]
    if refused := refused or [key for key in values if "hadamard" in key]:
        raise LowfpError(f"the GGUF file's {refused[0]} is not supported")
    keys = {"model_type": architecture.model_type, "rope_parameters": _rope(metadata, rope_lists)} | _usual_keys(
        metadata, shapes
    )
    conventions = {"interleaves_rope": architecture.interleaves_rope, "tiles_heads": architecture.tiles_heads}
    return keys | architecture.own_keys(GgufModel(metadata, keys, shapes)) | {CONVENTIONS: conventions}
