"""The families, by the `model_type` of their config.json."""

from lowfp_compiler.lm.families import (
    deepseek_v3,
    gemma3,
    gpt_oss,
    granite_moe,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
)

FAMILIES = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral": mistral.MINISTRAL,
    "gemma3_text": gemma3.FAMILY,
    "gemma3": gemma3.MULTIMODAL,
    "mixtral": mixtral.FAMILY,
    "granitemoe": granite_moe.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "kimi_k2": deepseek_v3.FAMILY,
}
