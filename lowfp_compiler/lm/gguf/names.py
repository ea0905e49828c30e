"""The names that transformers has for a GGUF file's tensors, which are those that recipes match."""

import re
from collections import defaultdict
from collections.abc import Container

from lowfp_compiler.lm.families.description import (
    MIXER_NAMES,
    Attention,
    DeltaRule,
    Description,
    Experts,
    LatentAttention,
    Layer,
    Mamba2,
    Mlp,
    MlpBesideExperts,
    Names,
    ShortConvolution,
)

_RECURRENT = {"ssm_a": "A", "ssm_conv1d": "conv1d", "ssm_dt.bias": "dt_bias", "ssm_norm": "norm", "ssm_out": "out_proj"}
_MIXERS = {
    Attention: {f"attn_{part}": f"{part}_proj" for part in ("q", "k", "v", "qkv")} | {"attn_sinks.weight": "sinks"},
    LatentAttention: {f"attn_{part}": f"{part}_proj" for part in ("q", "q_a", "q_b", "kv_b", "k_b", "v_b")}
    | {"attn_q_a_norm": "q_a_layernorm", "attn_kv_a_norm": "kv_a_layernorm"}
    | {"attn_kv_a_mqa": "kv_a_proj_with_mqa", "attn_output": "o_proj"},
    DeltaRule: _RECURRENT
    | {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_in": "in_proj_qkvz"}
    | {"ssm_alpha": "in_proj_a", "ssm_beta": "in_proj_b", "ssm_ba": "in_proj_ba"},
    Mamba2: _RECURRENT | {"ssm_in": "in_proj", "ssm_d": "D"},
    ShortConvolution: {f"shortconv.{part}": part for part in ("conv", "in_proj", "out_proj")},
}
_GEMMA4 = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_LAYER_EMBEDDINGS = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_PARTS = ("gate", "up", "down")


def _mlp(how: Mlp, name: str, suffix: str, is_fused: bool) -> dict[str, str]:
    """A fused layer has the name of `up`."""
    names = (how.fused, how.fused, how.names[2]) if is_fused else how.names
    return {f"ffn_{part}{suffix}": f"{name}.{own}" for part, own in zip(_PARTS, names, strict=True)}


def _experts(how: Experts, is_fused: bool) -> dict[str, str]:
    names = how.names[-1]
    block = f"{names.block}." if names.block else ""
    stacks = {f"ffn_{part}_exps": f"experts.{part}_proj.weight" for part in _PARTS}
    stacks |= dict(zip(("ffn_gate_up_exps", "ffn_down_exps"), names.fused, strict=True)) if is_fused else {}
    found = {
        f"{stack}.{kind}": block + own + end
        for stack, own in stacks.items()
        for kind, end in (("weight", ""), ("bias", "_bias"))
    }
    found |= {
        "ffn_gate_inp": block + names.router,
        "exp_probs_b.bias": f"{block}{names.router}.e_score_correction_bias",
    }
    if how.shared:
        found |= _mlp(how.shared, names.shared, "_shexp", False) | {"ffn_gate_inp_shexp": f"{names.shared}_gate"}
    return found


def _layer(layer: Layer, names: Names, has: Container[str]) -> dict[str, str | None]:
    """`has` holds the names of the layer's tensors."""
    mixer, mlp = _MIXERS[type(layer.mixer)], layer.mlp
    if isinstance(layer.mixer, Attention):
        own = layer.mixer.names
        mixer = mixer | {"attn_output": own.output, "attn_q_norm": own.query_norm, "attn_k_norm": own.key_norm}
    found: dict[str, str | None] = {key: f"{MIXER_NAMES[type(layer.mixer)]}.{own}" for key, own in mixer.items()}
    found |= {"attn_norm": names.before_mixer, "ffn_norm": names.before_mlp, "post_ffw_norm": names.after_mlp}
    found |= {"post_attention_norm": names.after_mixer or names.before_mlp, "layer_output_scale.weight": "layer_scalar"}
    for block in (mlp.dense, mlp.experts) if isinstance(mlp, MlpBesideExperts) else (mlp,):
        if isinstance(block, Experts):
            found |= _experts(block, "ffn_gate_up_exps.weight" in has)
        else:
            found |= _mlp(block, names.mlp, "", "ffn_up.weight" in has and "ffn_gate.weight" not in has)
            found |= _mlp(block, names.mlp, "_shexp", False)
    return found | _LAYER_EMBEDDINGS | (_GEMMA4 if isinstance(mlp, MlpBesideExperts) else {})


def _look_up(table: dict[str, str | None], name: str) -> str | None:
    """An entry with no suffix stands for a layer's weight and its bias."""
    stem, _, suffix = name.rpartition(".")
    return table.get(name) or (f"{table[stem]}.{suffix}" if table.get(stem) and suffix in ("weight", "bias") else None)


def transformers_names(stored: list[str], description: Description) -> dict[str, str | None]:
    """None for a tensor that the decoder has no place for."""
    outer: dict[str, str | None] = {
        "token_embd": "model.embed_tokens",
        "output": "lm_head",
        **dict.fromkeys(("output_norm", "token_embd_norm"), description.names.last_norm),
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    found, by_block = {name: _look_up(outer, name) for name in stored}, defaultdict[str, set[str]](set)
    for name in stored:
        if match := re.fullmatch(r"(blk\.\d+)\.(.*)", name):
            by_block[match[1]].add(match[2])
    for number, layer in enumerate(description.layers):
        table = _layer(layer, description.names, parts := by_block[f"blk.{number}"])
        found |= {
            f"blk.{number}.{part}": f"model.layers.{number}.{own}" for part in parts if (own := _look_up(table, part))
        }
    return found
