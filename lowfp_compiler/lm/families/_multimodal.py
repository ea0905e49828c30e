"""The text part of a model that also takes images or sound."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lowfp_compiler.lm.families.description import Description, Family
from lowfp_compiler.lm.families.keys import Keys

# `mtp` predicts further tokens, for speculative decoding.
_OTHER_PARTS = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|visual|audio_tower|embed_(vision|audio)|mtp)\."
)


def text_name(name: str) -> str | None:
    if _OTHER_PARTS.match(name):
        return None
    inner = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name)
    return inner.removeprefix("model.") if inner.startswith("model.lm_head.") else inner


def _text_config(whole: Keys) -> dict[str, Any]:
    return whole.table("text_config")


def around(text: Family, name: str, is_tied: bool, inner: Callable[[Keys], dict[str, Any]] = _text_config) -> Family:
    """`inner` finds the text part's keys. The whole model says how weights are stored, and whether the head is tied."""

    def text_keys(whole: Keys) -> dict[str, Any]:
        tied, stored = whole.given.get("tie_word_embeddings", is_tied), whole.get("quantization_config")
        own = {"tie_word_embeddings": tied} | ({"quantization_config": stored} if stored else {})
        return inner(whole) | own

    def describe(keys: Keys) -> Description:
        description = text.describe(keys)
        rename = description.rename or str
        return replace(description, rename=lambda name: rename(own) if (own := text_name(name)) else None)

    return replace(
        text, name=name, describe=describe, classes=("ForConditionalGeneration", "Model"), text_keys=text_keys
    )
