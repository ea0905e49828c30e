"""Qwen3.5 and Qwen3-Next: three layers of the gated delta rule to one of gated attention, and often experts."""

from collections.abc import Callable
from dataclasses import replace

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families import _multimodal, _usual, qwen3_moe
from lowfp_compiler.lm.families.description import (
    DeltaRule,
    Description,
    ExpertNames,
    Experts,
    Family,
    Layer,
    Mlp,
)
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import partial_rope

DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MOE_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
NEXT_DEFAULTS = MOE_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
NAMES = (ExpertNames(shared="mlp.shared_expert"),)


def _delta_rule(keys: Keys) -> DeltaRule:
    _usual.require_silu(keys)
    key_heads, value_heads = keys.size("linear_num_key_heads"), keys.size("linear_num_value_heads")
    if value_heads % key_heads:
        raise LowfpError("config.json's linear_num_value_heads must be a multiple of its linear_num_key_heads")
    key_size, value_size = keys.size("linear_key_head_dim"), keys.size("linear_value_head_dim")
    return DeltaRule(
        key_heads, key_size, value_heads, value_size, keys.size("linear_conv_kernel_dim", most=_usual.MOST_TAPS)
    )


def _with_shared_expert(keys: Keys, number: int) -> Mlp | Experts:
    if isinstance(mlp := qwen3_moe.mlp(keys, number), Mlp):
        return mlp
    return replace(mlp, shared=_usual.mlp(keys, "shared_expert_intermediate_size"), gates_shared=True, names=NAMES)


def _describe(keys: Keys, mlp: Callable[[Keys, int], Mlp | Experts] = _with_shared_expert) -> Description:
    attention = _usual.attention(keys, partial_rope(keys, 0.25), norms_heads=True, is_gated=True)
    interval = keys.size("full_attention_interval", 4)
    attends = _usual.has_attention(keys, lambda number: (number + 1) % interval == 0, others=("linear_attention",))
    layers = [Layer(attention if each else _delta_rule(keys), mlp(keys, n)) for n, each in enumerate(attends)]
    return Description(layers, norm_offset=1, rename=_multimodal.text_name)


def _describe_moe(keys: Keys) -> Description:
    return _describe(Keys({"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}, keys))


_CLASSES = ("ForCausalLM", "TextModel")
FAMILY = Family("Qwen3_5", DEFAULTS, lambda keys: _describe(keys, lambda keys, _: _usual.mlp(keys)), _CLASSES)
MOE = Family("Qwen3_5Moe", MOE_DEFAULTS, _describe_moe, _CLASSES)
NEXT = Family("Qwen3Next", NEXT_DEFAULTS, _describe)
MULTIMODAL, MULTIMODAL_MOE = (_multimodal.around(text, text.name, is_tied=False) for text in (FAMILY, MOE))
