"""Granite MoE: a Llama with experts, and with constant factors on its embedding, scores, residuals and logits."""

from lowfp_compiler.lm.families import _usual, _windows, llama
from lowfp_compiler.lm.families.description import Description, ExpertNames, Experts, Family, SoftmaxRouter
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
# As published, and as transformers holds them.
NAMES = (
    ExpertNames("block_sparse_moe", "router.layer", fused=("input_linear.weight", "output_linear.weight")),
    ExpertNames("block_sparse_moe", "router"),
)


def describe(keys: Keys) -> Description:
    attention = _usual.attention(keys, scale=keys.number("attention_multiplier", 1))
    experts = Experts(*_usual.expert_counts(keys, "num_local_experts"), _usual.mlp(keys), SoftmaxRouter(), names=NAMES)
    return Description(
        _usual.layers(attention, _windows.nowhere(keys), experts),
        embedding_scale=keys.number("embedding_multiplier", 1),
        residual_scale=keys.number("residual_multiplier", 1),
        logit_divisor=keys.number("logits_scaling", 1),
    )


FAMILY = Family("GraniteMoe", DEFAULTS, describe)
