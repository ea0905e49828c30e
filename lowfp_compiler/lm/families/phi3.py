"""Phi-3 and Phi-4: fused projections, and a rope that may turn part of a head and change for long sequences."""

from typing import Any

from lowfp_compiler.lm.families import _usual, _windows, llama
from lowfp_compiler.lm.families.description import (
    Description,
    Family,
)
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import ORIGINAL_CONTEXT, partial_rope, rope_settings

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    ORIGINAL_CONTEXT: 4096,
    "rms_norm_eps": 1e-5,
}


def _usual_keys(keys: Keys) -> dict[str, Any]:
    """Early configs have other names for longrope."""
    settings = rope_settings(keys)
    return {"rope_scaling": settings | {"rope_type": "longrope"}} if settings["rope_type"] in ("su", "yarn") else {}


def describe(keys: Keys) -> Description:
    attention = _usual.attention(keys, partial_rope(keys, 1), biased=())
    return Description(_usual.layers(attention, _windows.everywhere(keys), _usual.mlp(keys)))


FAMILY = Family("Phi3", DEFAULTS, describe, usual_keys=_usual_keys)
