"""Llama, and the models that share its layout, such as SmolLM2."""

from dataclasses import replace

from lowfp_compiler.lm.families import _usual, _windows
from lowfp_compiler.lm.families.description import Description, Family
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def describe(keys: Keys) -> Description:
    mlp = replace(_usual.mlp(keys), is_biased=bool(keys.get("mlp_bias")))
    return Description(_usual.layers(_usual.attention(keys), _windows.nowhere(keys), mlp))


FAMILY = Family("Llama", DEFAULTS, describe)
