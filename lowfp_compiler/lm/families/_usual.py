"""The blocks as most families' keys describe them. A family changes what it does otherwise."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families.description import PROJECTIONS, Attention, Experts, Layer, Mlp
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import Rope, rope_of

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu-tanh",
    "gelu_new": "gelu-tanh",
}


def attention(keys: Keys, rope: Rope | None = None, **changes: Any) -> Attention:
    if keys.heads % keys.kv_heads:
        raise LowfpError("config.json's num_attention_heads must be a multiple of its num_key_value_heads")
    size, biased = keys.head_size, PROJECTIONS if keys.get("attention_bias") else ()
    usual = Attention(keys.heads, keys.kv_heads, size, rope or rope_of(keys, size), size**-0.5, biased=biased)
    return replace(usual, **changes)


def mlp(keys: Keys, width: str = "intermediate_size", activation: str = "hidden_act") -> Mlp:
    """`width` and `activation` name keys."""
    name = str(keys.get(activation, "silu"))
    if name not in _ACTIVATIONS:
        raise LowfpError(f"{activation} {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return Mlp(keys.size(width), _ACTIVATIONS[name])


def expert_counts(keys: Keys, *spellings: str) -> tuple[int, int]:
    """How many experts a layer has, under the first of `spellings` that is set, and how many a token goes through."""
    count = keys.size(keys.spelling(*spellings), most=2**16)
    return count, keys.size("num_experts_per_tok", most=count)


def layers(attention: Attention, windows: Iterable[int | None], mlp: Mlp | Experts) -> list[Layer]:
    """Layers that differ only in their windows."""
    return [Layer(replace(attention, window=window), mlp) for window in windows]
