"""Granite: a Llama with constant factors on its embedding, scores, residuals and logits.

Granite MoE has experts. The hybrids have Mamba-2 in most layers, a shared expert, and often no rope.
"""

import math
from dataclasses import replace

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families import _usual, _windows, llama
from lowfp_compiler.lm.families.description import (
    Attention,
    Description,
    ExpertNames,
    Experts,
    Family,
    Layer,
    Mamba2,
    Names,
    SoftmaxRouter,
)
from lowfp_compiler.lm.families.keys import Keys

MOE_DEFAULTS = llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
HYBRID_DEFAULTS = MOE_DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
# As published, and as transformers holds them.
NAMES = (
    ExpertNames(
        "block_sparse_moe", "router.layer", fused=("input_linear.weight", "output_linear.weight"), shared="shared_mlp"
    ),
    ExpertNames("block_sparse_moe", "router", shared="shared_mlp"),
)


def _with_factors(keys: Keys, layers: list[Layer]) -> Description:
    return Description(
        layers,
        embedding_scale=keys.number("embedding_multiplier", 1),
        residual_scale=keys.number("residual_multiplier", 1),
        logit_divisor=keys.number("logits_scaling", 1),
    )


def _attention(keys: Keys) -> Attention:
    return _usual.attention(keys, scale=keys.number("attention_multiplier", 1))


def _experts(keys: Keys) -> Experts:
    return Experts(*_usual.expert_counts(keys, "num_local_experts"), _usual.mlp(keys), SoftmaxRouter(), names=NAMES)


def _mamba(keys: Keys) -> Mamba2:
    _usual.require_silu(keys)
    heads, groups = keys.size("mamba_n_heads"), keys.size("mamba_n_groups")
    width = round(min(keys.number("mamba_expand"), 2**16) * keys.size("hidden_size"))
    if heads % groups or width % heads or keys.get("mamba_d_head", "auto") not in ("auto", width // heads):
        raise LowfpError("config.json's mamba_n_groups, mamba_n_heads and mamba_d_head must divide the layer evenly")
    # transformers writes infinity as {"__float__": "Infinity"}.
    limits = [math.inf if isinstance(each, dict) else each for each in keys.listed("time_step_limit")] or [0, math.inf]
    if len(limits) != 2 or not all(isinstance(each, int | float) for each in limits):
        raise LowfpError(f"config.json's time_step_limit must be two numbers, not {limits}")
    sizes = heads, width // heads, groups, keys.size("mamba_d_state"), keys.size("mamba_d_conv", most=_usual.MOST_TAPS)
    return Mamba2(*sizes, keys.flag("mamba_proj_bias"), keys.flag("mamba_conv_bias"), (limits[0], limits[1]))


def _describe_dense(keys: Keys) -> Description:
    mlp = replace(_usual.mlp(keys), is_biased=keys.flag("mlp_bias"))
    return _with_factors(keys, _usual.layers(_attention(keys), _windows.nowhere(keys), mlp))


def _describe_moe(keys: Keys) -> Description:
    return _with_factors(keys, _usual.layers(_attention(keys), _windows.nowhere(keys), _experts(keys)))


def _describe_hybrid(keys: Keys) -> Description:
    attention = (
        _attention(keys) if keys.get("position_embedding_type") == "rope" else replace(_attention(keys), rope=None)
    )
    shared = _usual.mlp(keys, "shared_intermediate_size")
    shared = replace(shared, names=(*shared.names[:2], "output_linear"), fused="input_linear")
    mlp = replace(_experts(keys), shared=shared) if keys.size("num_local_experts", least=0) else shared
    attends = _usual.has_attention(keys, lambda _: False, others=("mamba", "linear_attention"))
    layers = [Layer(attention if each else _mamba(keys), mlp) for each in attends]
    return replace(_with_factors(keys, layers), names=Names(mlp="shared_mlp"))


FAMILY = Family("Granite", llama.DEFAULTS, _describe_dense)
MOE = Family("GraniteMoe", MOE_DEFAULTS, _describe_moe)
HYBRID = Family("GraniteMoeHybrid", HYBRID_DEFAULTS, _describe_hybrid)
