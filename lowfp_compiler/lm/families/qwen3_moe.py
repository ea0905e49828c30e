"""Qwen3-MoE: Qwen3's attention, with experts in some or all layers."""

from lowfp_compiler.lm.families import _usual, _windows
from lowfp_compiler.lm.families.description import Description, Experts, Family, Layer, Mlp, SoftmaxRouter
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def mlp(keys: Keys, number: int) -> Mlp | Experts:
    count = keys.spelling("num_local_experts", "num_experts")
    is_dense = number in keys.listed("mlp_only_layers") or keys.size(count, least=0) == 0
    if is_dense or (number + 1) % keys.size("decoder_sparse_step", 1):
        return _usual.mlp(keys)
    router = SoftmaxRouter(normalizes=keys.flag("norm_topk_prob"))
    return Experts(*_usual.expert_counts(keys, count), _usual.mlp(keys, "moe_intermediate_size"), router)


def describe(keys: Keys) -> Description:
    window, *_ = _windows.everywhere(keys) if keys.get("use_sliding_window") else _windows.switched_off(keys)
    attention = _usual.attention(keys, norms_heads=True, window=window)
    return Description([Layer(attention, mlp(keys, number)) for number in range(keys.layers)])


FAMILY = Family("Qwen3Moe", DEFAULTS, describe)
