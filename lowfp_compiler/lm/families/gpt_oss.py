"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation."""

from lowfp_compiler.lm.families import _usual, _windows
from lowfp_compiler.lm.families.description import (
    ClampedSwiglu,
    Description,
    ExpertNames,
    Experts,
    Family,
    Mlp,
    SoftmaxRouter,
)
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import ORIGINAL_CONTEXT, rope_of

DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096}


def describe(keys: Keys) -> Description:
    # Unlike other keys, the rope table takes its default even if it is null.
    rope = rope_of(Keys(keys, {"rope_parameters": YARN}), keys.head_size)
    activation = ClampedSwiglu(keys.number("swiglu_alpha", 1.702), keys.number("swiglu_limit", 7))
    experts = Experts(
        *_usual.expert_counts(keys, "num_experts", "num_local_experts"),
        Mlp(keys.size("intermediate_size"), activation, is_biased=True),
        SoftmaxRouter(is_biased=True),
        names=(ExpertNames(router="router"),),
        interleaved=True,
    )
    windows = _windows.by_kind(keys, lambda number: number % 2 == 0)
    return Description(_usual.layers(_usual.attention(keys, rope, has_sinks=True), windows, experts))


FAMILY = Family("GptOss", DEFAULTS, describe)
