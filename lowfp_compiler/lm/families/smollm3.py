"""SmolLM3: a Llama in which every fourth layer has no rope."""

from dataclasses import replace

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families import _usual, _windows, llama
from lowfp_compiler.lm.families.description import (
    Description,
    Family,
    Layer,
)
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def describe(keys: Keys) -> Description:
    # Despite its name, this key is 1 for the layers that have a rope.
    turns = keys.listed("no_rope_layers") or [
        (n + 1) % keys.size("no_rope_layer_interval", 4) for n in range(keys.layers)
    ]
    if len(turns) < keys.layers:
        raise LowfpError(f"config.json's no_rope_layers has {len(turns)} entries, for {keys.layers} layers")
    slides = keys.flag("use_sliding_window") and "sliding_window" in keys
    windows = _windows.by_kind(keys, lambda number: not turns[number]) if slides else _windows.switched_off(keys)
    usual, mlp = _usual.attention(keys), replace(_usual.mlp(keys), is_biased=keys.flag("mlp_bias"))
    attentions = (
        replace(usual, window=window, rope=usual.rope if turns[n] else None) for n, window in enumerate(windows)
    )
    return Description([Layer(attention, mlp) for attention in attentions])


FAMILY = Family("SmolLM3", DEFAULTS, describe)
