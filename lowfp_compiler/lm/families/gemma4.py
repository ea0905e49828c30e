"""Gemma 4: embeddings for each layer, late layers that read earlier caches, and experts beside a dense MLP."""

import re
from dataclasses import replace

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families import _multimodal, _usual, _windows, gemma2, gemma3
from lowfp_compiler.lm.families.description import (
    Attention,
    Description,
    ExpertNames,
    Experts,
    Layer,
    LayerEmbeddings,
    Mlp,
    MlpBesideExperts,
    SoftmaxRouter,
)
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import rope_of

FULL, SLIDING = _windows.FULL, _windows.SLIDING
DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "final_logit_softcapping": None,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "global_head_dim": 512,
}
ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
NAMES = (ExpertNames("", "router.proj"),)


def _layer_keys(keys: Keys, number: int, kind: str) -> Keys:
    """The heads of a layer with no window have a size of their own."""
    if "per_layer_config" in keys:
        by_number = {name.lstrip("0"): name for name in keys.table("per_layer_config")}
        own = Keys(keys.table("per_layer_config"), {}).table(by_number.get(str(number).lstrip("0"), "none"))
        if strange := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise LowfpError(f"config.json's per_layer_config is not supported for {min(strange)}")
        return Keys(own, keys)
    heads = keys.get("num_global_key_value_heads") if keys.flag("attention_k_eq_v") else None
    own = {"head_dim": keys.get("global_head_dim"), "num_key_value_heads": heads or keys.kv_heads}
    return Keys(own, keys) if kind == FULL else keys


def _attention(keys: Keys, kind: str) -> Attention:
    ropes = Keys(keys.table("rope_parameters") or ROPES, {})
    return _usual.attention(
        keys,
        rope_of(keys, keys.head_size, ropes.table(kind)),
        scale=1.0,
        window=_windows.length(keys) if kind == SLIDING else None,
        norms_heads=True,
        norms_values=True,
        projects_values=kind == SLIDING or not keys.flag("attention_k_eq_v"),
    )


def _mlp(keys: Keys, shares_cache: bool) -> Mlp | MlpBesideExperts:
    dense = _usual.mlp(keys, activation="hidden_activation")
    if shares_cache and keys.flag("use_double_wide_mlp"):
        dense = replace(dense, inner_width=2 * dense.inner_width)
    if not keys.flag("enable_moe_block"):
        return dense
    count, each = keys.size("num_experts", most=2**16), replace(dense, inner_width=keys.size("moe_intermediate_size"))
    router = SoftmaxRouter(has_own_norm=True)
    return MlpBesideExperts(dense, Experts(count, keys.size("top_k_experts", most=count), each, router, names=NAMES))


def describe(keys: Keys) -> Description:
    # Where only the tokens of images see each other, text is causal.
    if keys.get("use_bidirectional_attention") != "vision":
        gemma2.require_causal(keys)
    kinds = [*_windows.kinds(keys, lambda number: (number + 1) % 6 != 0)[:-1], FULL]
    first_sharing = keys.layers - keys.size("num_kv_shared_layers", 0, least=0, most=keys.layers)
    sources = {kind: number for number, kind in enumerate(kinds[:first_sharing])}
    if sources.keys() != set(kinds):
        raise LowfpError("config.json's num_kv_shared_layers leaves a kind of layer with no cache to read")
    layers = []
    for number, kind in enumerate(kinds):
        attention = _attention(_layer_keys(keys, number, kind), kind)
        if number >= first_sharing:
            attention = replace(attention, reads_cache_of=f"model.layers.{sources[kind]}.self_attn")
        layers.append(Layer(attention, _mlp(keys, number >= first_sharing)))

    def without_unused_keys(name: str) -> str | None:
        layer = re.match(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_", name)
        return None if layer and first_sharing <= int(layer[1]) < keys.layers else name

    width = keys.size("hidden_size_per_layer_input", 0, least=0)
    activation = _usual.mlp(keys, activation="hidden_activation").activation
    return replace(
        gemma2.with_layers(keys, layers),
        norm_offset=0,
        layer_embeddings=LayerEmbeddings(keys.size("vocab_size_per_layer_input"), width, activation) if width else None,
        scales_layers=True,
        rename=without_unused_keys,
    )


FAMILY = replace(gemma3.FAMILY, name="Gemma4", defaults=DEFAULTS, describe=describe, reads=("per_layer_config",))
MULTIMODAL = _multimodal.around(FAMILY, "Gemma4", is_tied=True)
