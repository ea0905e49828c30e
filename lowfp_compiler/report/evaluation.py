"""Perplexity, KL divergence and top-1 agreement of language models, over a text of any length."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lowfp_compiler.api.language_model import LanguageModel
from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.lm.text.tokenizer import first_tokens
from lowfp_compiler.progress import progress
from lowfp_compiler.verify.distance import Predictions

USUAL_CONTEXT = 2048
# Logits are compared this many tokens at a time, which bounds their memory.
PIECE = 256


def text_windows(reference: LanguageModel, text: str, context: int | None) -> list[list[int]]:
    """Runs of tokens that each end with the next one's first, so that all but the text's first are predicted once."""
    most, first = reference.config.context, first_tokens(reference.model.texts)
    size = min(USUAL_CONTEXT, most) if context is None else whole_number("context", context, len(first) + 1, most)
    ids, step = reference.text.encode(text, add_special_tokens=False), max(size - len(first), 1)
    if len(ids) < 2:
        raise LowfpError("the text has fewer than two tokens, so there is nothing to predict")
    return [[*first, *ids[start : start + step + 1]] for start in range(0, len(ids) - 1, step)]


def evaluate(
    reference: LanguageModel, models: Mapping[str, LanguageModel], windows: list[list[int]]
) -> list[dict[str, Any]]:
    """A row of figures for each model. The reference may be among them."""
    found = {name: Predictions(reference.model.threads) for name in models}
    skipped = len(first_tokens(reference.model.texts))
    for window in progress(windows, "evaluating"):
        sessions = {model: model.session() for model in (reference, *models.values())}
        if skipped:
            for session in sessions.values():
                session.feed(window[:skipped], last_only=True)
        for start in range(skipped, len(window) - 1, PIECE):
            tokens = np.array(window[start : start + PIECE + 1], np.int64)
            wanted = sessions[reference].feed(tokens[:-1])
            for name, model in models.items():
                logits = wanted if model is reference else sessions[model].feed(tokens[:-1])
                found[name].add({"logits": logits}, {"logits": wanted}, tokens[1:])
    return [
        {"recipe": name, "kl": each.error, **each.figures, "weight_mb": models[name].model.weight_bytes / 1e6}
        for name, each in found.items()
    ]
