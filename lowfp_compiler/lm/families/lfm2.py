"""LFM2: a gated short convolution in most layers, and attention in the others."""

import math
from typing import Any

from lowfp_compiler.lm.families import _usual
from lowfp_compiler.lm.families.description import (
    AttentionNames,
    Description,
    Family,
    Layer,
    Mlp,
    Names,
    ShortConvolution,
)
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}
NAMES = Names(before_mixer="operator_norm", before_mlp="ffn_norm", mlp="feed_forward", last_norm="model.embedding_norm")
_SPELLINGS = {"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding", "intermediate_size": "block_ff_dim"}


def _inner_width(keys: Keys) -> int:
    if not keys.flag("block_auto_adjust_ff_dim"):
        return keys.size("intermediate_size")
    width, multiple = 2 * keys.size("intermediate_size") // 3, keys.size("block_multiple_of")
    if "block_ffn_dim_multiplier" not in keys:
        return width
    return math.ceil(int(min(keys.number("block_ffn_dim_multiplier"), 2**16) * width) / multiple) * multiple


def describe(keys: Keys) -> Description:
    names = AttentionNames("out_proj", "q_layernorm", "k_layernorm")
    attention = _usual.attention(keys, biased=(), norms_heads=True, names=names)
    convolution = ShortConvolution(keys.size("conv_L_cache", most=_usual.MOST_TAPS), keys.flag("conv_bias"))
    mlp = Mlp(_inner_width(keys), "silu", names=("w1", "w3", "w2"))
    numbers = keys.listed("full_attn_idxs") if "full_attn_idxs" in keys else range(keys.layers)
    attends = _usual.has_attention(keys, numbers.__contains__, others=("conv",))
    return Description([Layer(attention if each else convolution, mlp) for each in attends], names=NAMES)


def _usual_keys(keys: Keys) -> dict[str, Any]:
    return {usual: keys[own] for usual, own in _SPELLINGS.items() if own in keys}


FAMILY = Family("Lfm2", DEFAULTS, describe, usual_keys=_usual_keys)
