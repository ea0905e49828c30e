"""Gemma 3: norms before and after each block, and windowed layers that have a rope of their own."""

from lowfp_compiler.lm.families import _multimodal, _usual, _windows, gemma2
from lowfp_compiler.lm.families.description import Description, Family, Layer
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import Rope, rope_of

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def _rope(keys: Keys, kind: str) -> Rope:
    tables = Keys(keys.table("rope_parameters"), {})
    own = tables.table(kind) or {"rope_type": "default"}
    if kind == _windows.FULL:
        own = own | keys.table("rope_scaling")
    theta = keys.get("rope_theta" if kind == _windows.FULL else "rope_local_base_freq")
    # transformers looks for `truncate` beside the kinds' tables, and not in them.
    return rope_of(keys, keys.head_size, {"rope_theta": theta} | own | {"truncate": tables.get("truncate", True)})


def describe(keys: Keys) -> Description:
    gemma2.require_causal(keys)

    def slides(number: int) -> bool:
        return (number + 1) % keys.size("sliding_window_pattern", 6) != 0

    scale, mlp = keys.number("query_pre_attn_scalar", 256) ** -0.5, _usual.mlp(keys, activation="hidden_activation")
    kinds = _windows.kinds(keys, slides)
    ropes = {kind: _rope(keys, kind) for kind in sorted(set(kinds))}
    layers = [
        Layer(_usual.attention(keys, ropes[kind], scale=scale, window=window, norms_heads=True), mlp)
        for kind, window in zip(kinds, _windows.by_kind(keys, slides), strict=True)
    ]
    return gemma2.with_layers(keys, layers)


# Gemma's `max_position_embeddings` has its rope's stretch in it already.
FAMILY = Family("Gemma3", DEFAULTS, describe, ("ForCausalLM", "TextModel"), context=lambda keys: keys.context)
# The whole model caps no logits.
MULTIMODAL = _multimodal.around(
    FAMILY, "Gemma3", True, lambda keys: keys.table("text_config") | {"final_logit_softcapping": None}
)
