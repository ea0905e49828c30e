"""Qwen2: a Llama with biases on its queries, keys and values, and optional windows in its later layers."""

from lowfp_compiler.lm.families import _usual, _windows, llama
from lowfp_compiler.lm.families.description import Description, Family
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def windows(keys: Keys) -> list[int | None]:
    first = keys.size("max_window_layers", 0, least=0)
    if not keys.get("use_sliding_window"):
        return _windows.switched_off(keys)
    return _windows.by_kind(keys, lambda number: "sliding_window" in keys and number >= first)


def describe(keys: Keys) -> Description:
    attention = _usual.attention(keys, biased=("q_proj", "k_proj", "v_proj"))
    return Description(_usual.layers(attention, windows(keys), _usual.mlp(keys)))


FAMILY = Family("Qwen2", DEFAULTS, describe)
