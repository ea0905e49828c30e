"""DeepSeek-V3: latent attention, a few dense layers, and then experts in groups beside a shared one."""

import re
from dataclasses import replace

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families import _usual, _windows
from lowfp_compiler.lm.families.description import (
    Description,
    Experts,
    Family,
    GroupedRouter,
    LatentAttention,
    Layer,
    Mixer,
)
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import rope_of, rope_settings, stretch_gain

DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def _attention(keys: Keys) -> LatentAttention:
    if keys.kv_heads != keys.heads:
        raise LowfpError("latent attention needs config.json's num_key_value_heads to equal its num_attention_heads")
    plain, turned = keys.size("qk_nope_head_dim"), keys.size("qk_rope_head_dim", most=2**16)
    settings = rope_settings(keys)
    is_sharpened = settings["rope_type"] != "default" and settings.get("mscale_all_dim")
    return LatentAttention(
        heads=keys.heads,
        query_rank=keys.size("q_lora_rank") if "q_lora_rank" in keys else None,
        kv_rank=keys.size("kv_lora_rank"),
        plain_size=plain,
        value_size=keys.size("v_head_dim"),
        rope=rope_of(keys, turned)._replace(interleaved=keys.flag("rope_interleave")),
        scale=(plain + turned) ** -0.5 * (stretch_gain(settings, "mscale_all_dim") ** 2 if is_sharpened else 1),
        is_biased=keys.flag("attention_bias"),
        # transformers does not give rms_norm_eps to the norms of the two latent vectors.
        epsilon=1e-6,
    )


def _experts(keys: Keys) -> Experts:
    count, chosen = _usual.expert_counts(keys, "num_local_experts", "n_routed_experts")
    groups = keys.size("n_group")
    kept = keys.size("topk_group", most=groups)
    if count % groups or count < 2 * groups or kept * count < chosen * groups:
        raise LowfpError(
            f"config.json's n_group must split the {count} experts into equal groups of two or more, and its "
            "topk_group must leave at least num_experts_per_tok"
        )
    router = GroupedRouter(groups, kept, keys.flag("norm_topk_prob"), keys.number("routed_scaling_factor"))
    each, shared_count = _usual.mlp(keys, "moe_intermediate_size"), keys.size("n_shared_experts", least=0)
    shared = replace(each, inner_width=shared_count * each.inner_width) if shared_count else None
    return Experts(count, chosen, each, router, shared)


def with_experts(keys: Keys, attention: Mixer) -> Description:
    _windows.nowhere(keys)
    dense = keys.size("first_k_dense_replace", least=0)
    extra = keys.size(keys.spelling("num_nextn_predict_layers", "num_mtp_layers"), 1, least=0)

    def without_extra_layers(name: str) -> str | None:
        """The layers after the last predict further tokens, for speculative decoding."""
        layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
        return None if layer and 0 <= int(layer[1]) - keys.layers < extra else name

    layers = [Layer(attention, _usual.mlp(keys) if n < dense else _experts(keys)) for n in range(keys.layers)]
    return Description(layers, rename=without_extra_layers)


FAMILY = Family("DeepseekV3", DEFAULTS, lambda keys: with_experts(keys, _attention(keys)))
