"""Mistral: a Llama with no biases, and a sliding window. In Ministral only some layers may have it."""

from lowfp_compiler.lm.families import _usual, _windows, llama
from lowfp_compiler.lm.families.description import Description, Family
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def describe(keys: Keys) -> Description:
    # transformers reads a Mistral that has `layer_types` as a Ministral.
    windows = _windows.by_kind(keys, lambda _: True) if "layer_types" in keys else _windows.everywhere(keys)
    return Description(_usual.layers(_usual.attention(keys, biased=()), windows, _usual.mlp(keys)))


FAMILY = Family("Mistral", DEFAULTS, describe)
MINISTRAL = Family("Ministral", DEFAULTS, describe)
