"""The blocks as most families' keys describe them. A family changes what it does otherwise."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families.description import PROJECTIONS, Attention, Experts, Layer, Mlp
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import Rope, rope_of

# Each tap of a causal convolution is an op of its own.
MOST_TAPS = 32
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


def has_attention(keys: Keys, default: Callable[[int], bool], others: tuple[str, ...]) -> list[bool]:
    """For each layer of a hybrid: as `layer_types` says, or else as `default` does from the layer's number."""
    if "layer_types" not in keys:
        return list(map(default, range(keys.layers)))
    listed = keys.listed("layer_types")
    if len(listed) != keys.layers:
        raise LowfpError(f"config.json's layer_types has {len(listed)} entries, for {keys.layers} layers")
    if strange := [kind for kind in listed if kind not in ("full_attention", "attention", *others)]:
        raise LowfpError(f"layer_types has {strange[0]!r}, which is not supported")
    return [kind not in others for kind in listed]


def require_silu(keys: Keys) -> None:
    if _ACTIVATIONS.get(str(keys.get("hidden_act", "silu"))) != "silu":
        raise LowfpError(f"hidden_act {keys['hidden_act']!r} is not supported in this family; silu is")


def cap(keys: Keys, key: str) -> float | None:
    return keys.number(key) if key in keys else None
