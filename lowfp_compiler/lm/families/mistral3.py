"""Mistral 3: a Mistral or a Ministral 3 beside a vision tower. The latter sharpens its queries as a sequence grows."""

from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families import _multimodal, _usual, _windows, mistral
from lowfp_compiler.lm.families.description import (
    Description,
    Family,
    QueryGrowth,
)
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import ORIGINAL_CONTEXT, rope_settings

DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL_CONTEXT: 16384}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
SMALL: dict[str, Any] = {"vocab_size": 131072, "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40}
SMALL |= {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": None}


def describe(keys: Keys) -> Description:
    keys = Keys(keys, {"rope_parameters": YARN})
    rope = Keys(rope_settings(keys), {})
    rate = rope.get("llama_4_scaling_beta") and rope.number("llama_4_scaling_beta")
    growth = QueryGrowth(rate, rope.size(ORIGINAL_CONTEXT)) if rate else None
    attention = _usual.attention(keys, biased=(), query_growth=growth)
    return Description(_usual.layers(attention, _windows.everywhere(keys), _usual.mlp(keys)))


def _text_keys(whole: Keys) -> dict[str, Any]:
    """The text part names its own family. With no such part, it is Mistral Small 3.1."""
    given = whole.table("text_config") or SMALL
    if (kind := str(given.get("model_type", "mistral"))) not in _TEXTS:
        raise LowfpError(f"a text_config of the model_type {kind!r} is not supported; these are: {', '.join(_TEXTS)}")
    return {**_TEXTS[kind].defaults, **given}


def _describe_text(keys: Keys) -> Description:
    return _TEXTS[keys.get("model_type", "mistral")].describe(keys)


MINISTRAL = Family("Ministral3", DEFAULTS, describe)
_TEXTS = {"mistral": mistral.FAMILY, "ministral3": MINISTRAL}
FAMILY = _multimodal.around(Family("Mistral3", {}, _describe_text), "Mistral3", True, _text_keys)
