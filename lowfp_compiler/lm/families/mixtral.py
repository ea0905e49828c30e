"""Mixtral: a Mistral whose MLPs are experts."""

from lowfp_compiler.lm.families import _usual, _windows, mistral
from lowfp_compiler.lm.families.description import Description, ExpertNames, Experts, Family, SoftmaxRouter
from lowfp_compiler.lm.families.keys import Keys

DEFAULTS = mistral.DEFAULTS | {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
# As published, and as transformers holds them.
NAMES = ExpertNames("block_sparse_moe", separate=("w1", "w3", "w2")), ExpertNames(separate=("w1", "w3", "w2"))


def describe(keys: Keys) -> Description:
    counts = _usual.expert_counts(keys, "num_experts", "num_local_experts")
    experts = Experts(*counts, _usual.mlp(keys), SoftmaxRouter(), names=NAMES)
    return Description(_usual.layers(_usual.attention(keys, biased=()), _windows.everywhere(keys), experts))


FAMILY = Family("Mixtral", DEFAULTS, describe)
