"""Qwen3: normalises each head of its queries and keys, and has Qwen2's windows."""

from lowfp_compiler.lm.families import _usual, qwen2
from lowfp_compiler.lm.families.description import Description, Family
from lowfp_compiler.lm.families.keys import Keys


def describe(keys: Keys) -> Description:
    return Description(_usual.layers(_usual.attention(keys, norms_heads=True), qwen2.windows(keys), _usual.mlp(keys)))


FAMILY = Family("Qwen3", qwen2.DEFAULTS | {"head_dim": 128}, describe)
