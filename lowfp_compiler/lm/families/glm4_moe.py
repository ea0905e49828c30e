"""GLM-4.5: DeepSeek-V3's experts, with grouped-query attention whose rope turns half of each head."""

from lowfp_compiler.lm.families import _usual, deepseek_v3
from lowfp_compiler.lm.families.description import (
    Description,
    Family,
)
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import partial_rope

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}


def describe(keys: Keys) -> Description:
    biased = ("q_proj", "k_proj", "v_proj") if keys.flag("attention_bias") else ()
    attention = _usual.attention(keys, partial_rope(keys, 0.5), biased=biased, norms_heads=keys.flag("use_qk_norm"))
    return deepseek_v3.with_experts(keys, attention)


FAMILY = Family("Glm4Moe", DEFAULTS, describe)
