"""OLMo 2: norms after each block and none before, and over all heads of the queries and keys."""

from dataclasses import replace

from lowfp_compiler.lm.families import _usual, _windows, llama
from lowfp_compiler.lm.families.description import (
    NORMS_AROUND,
    Description,
    Family,
)
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = llama.DEFAULTS | {"vocab_size": 50304, "rms_norm_eps": 1e-5}
NAMES = replace(NORMS_AROUND, before_mixer=None, before_mlp=None)


def describe(keys: Keys) -> Description:
    attention = _usual.attention(keys, norms_projections=True)
    return Description(_usual.layers(attention, _windows.nowhere(keys), _usual.mlp(keys)), names=NAMES)


FAMILY = Family("Olmo2", DEFAULTS, describe)
