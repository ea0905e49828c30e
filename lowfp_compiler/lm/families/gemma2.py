"""Gemma 2: norms before and after each block, a window in every other layer, and caps on scores and logits."""

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families import _usual, _windows
from lowfp_compiler.lm.families.description import NORMS_AROUND, Description, Family, Layer
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}


def require_causal(keys: Keys) -> None:
    if keys.get("use_bidirectional_attention"):
        raise LowfpError("use_bidirectional_attention is not supported: each token would see those after it")


def with_layers(keys: Keys, layers: list[Layer]) -> Description:
    """What every Gemma has around its layers."""
    return Description(
        layers,
        embedding_scale=keys.size("hidden_size") ** 0.5,
        logit_cap=_usual.cap(keys, "final_logit_softcapping"),
        names=NORMS_AROUND,
        norm_offset=1,
    )


def describe(keys: Keys) -> Description:
    require_causal(keys)
    scale = keys.number("query_pre_attn_scalar", 256) ** -0.5
    attention = _usual.attention(keys, scale=scale, score_cap=_usual.cap(keys, "attn_logit_softcapping"))
    windows = _windows.by_kind(keys, lambda number: number % 2 == 0)
    return with_layers(keys, _usual.layers(attention, windows, _usual.mlp(keys, activation="hidden_activation")))


FAMILY = Family("Gemma2", DEFAULTS, describe)
