"""The frequencies of the rotary embedding, from a config's settings as transformers resolves them."""

import math
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number
from lowfp_compiler.formats.wide import Array

ROPE_TYPES = ("default", "linear", "llama3")
ORIGINAL_CONTEXT = "original_max_position_embeddings"


def rope_settings(config: dict[str, Any], own: dict[str, Any], context: int) -> dict[str, Any]:
    """`own` is the config's rope table. Top-level keys fill its gaps, but the original context overrides it."""
    defaults = {"rope_type": own.get("type", "default"), "rope_theta": 10000.0, ORIGINAL_CONTEXT: context}
    defaults |= {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return defaults | own | {key: config[key] for key in (ORIGINAL_CONTEXT,) if key in config}


def rotary_frequencies(rope: dict[str, Any], head_size: int) -> Array:
    if nested := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise LowfpError(f"rope settings for each kind of layer ({nested[0]!r}) are not supported")
    kind = rope["rope_type"]
    if kind not in ROPE_TYPES:
        raise LowfpError(f"the rope type {kind!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    # These architectures' default rope turns the whole head, whatever the factor says.
    if kind != "default" and rope.get("partial_rotary_factor", 1) != 1:
        raise LowfpError(f"a partial_rotary_factor other than 1 is not supported with the rope type {kind!r}")

    def number(key: str) -> float:
        return positive_number(f"the rope setting {key}", rope.get(key))

    frequencies = number("rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "linear":
        frequencies /= number("factor")
    if kind == "llama3":
        turns, low = number(ORIGINAL_CONTEXT) * frequencies / (2 * math.pi), number("low_freq_factor")
        kept = np.interp(turns, [low, max(low, number("high_freq_factor"))], [0, 1])
        frequencies *= kept + (1 - kept) / number("factor")
    return np.asarray(frequencies, np.float32)
