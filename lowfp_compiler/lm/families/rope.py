"""The frequencies of the rotary embedding, from a config's settings as transformers resolves them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.families.keys import Keys

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
ORIGINAL_CONTEXT = "original_max_position_embeddings"
# GGUF stores a stretched rope as a divisor for each frequency.
DIVISORS = "frequency_divisors"


class Rope(NamedTuple):
    """A frequency for each pair of elements, which are neighbours if `interleaved`. `gain` multiplies cos and sin.

    A sequence of more than `long_after` tokens takes the `long_frequencies` for all of them.
    """

    frequencies: tuple[float, ...]
    gain: float = 1
    interleaved: bool = False
    long_after: int | None = None
    long_frequencies: tuple[float, ...] = ()


def rope_settings(keys: Keys, own: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`own` is a rope table, by default the config's. Top-level keys fill its gaps.

    The original context at the top level overrides that of the config's one table.
    """
    if own is None:
        own = keys.table("rope_scaling") or keys.table("rope_parameters")
        own = own | {key: keys[key] for key in (ORIGINAL_CONTEXT,) if key in keys}
    defaults = {"rope_type": own.get("type", "default"), "rope_theta": 10000.0, ORIGINAL_CONTEXT: keys.context}
    defaults |= {key: keys[key] for key in ("rope_theta", "partial_rotary_factor") if key in keys}
    return {**defaults, **own}


def stretched_context(keys: Keys) -> int:
    """How many positions the rope reaches. Those who stretch one often leave `max_position_embeddings` as it was."""
    settings = rope_settings(keys)
    if settings["rope_type"] not in ("linear", "yarn") or settings.get("factor") is None:
        return keys.context
    reach = int(min(_number(settings, "factor") * _number(settings, ORIGINAL_CONTEXT), 2**31))
    # A graph leaves out a window that spans `max_position_embeddings`, so it holds only up to that window.
    windows = [keys.get("attention_chunk_size"), keys.get("use_sliding_window", True) and keys.get("sliding_window")]
    return max(keys.context, min([reach, *(n for n in windows if isinstance(n, int) and n >= keys.context)]))


def long_rope_after(keys: Keys) -> int | None:
    """The length past which a sequence's rope changes, if there is one within the context."""
    settings = rope_settings(keys)
    length = int(_number(settings, ORIGINAL_CONTEXT)) if settings["rope_type"] == "longrope" else keys.context
    return length if length < keys.context else None


def partial_rope(keys: Keys, default: float) -> Rope:
    """For a family that turns only the first elements of each head."""
    share = _number({"partial_rotary_factor": default} | rope_settings(keys), "partial_rotary_factor")
    if share > 1:
        raise LowfpError(f"config.json's partial_rotary_factor is at most 1, not {share}")
    # Of an odd number, transformers turns one more.
    return rope_of(keys, int(keys.head_size * share), rope_settings(keys) | {"partial_rotary_factor": 1}, share < 1)


def rope_of(keys: Keys, size: int, own: Mapping[str, Any] | None = None, may_be_odd: bool = False) -> Rope:
    """The embedding that turns `size` elements of each head."""
    settings = rope_settings(keys, own)
    if nested := [key for key, value in settings.items() if isinstance(value, dict)]:
        raise LowfpError(f"rope settings for each kind of layer ({nested[0]!r}) are not supported in this family")
    kind = settings["rope_type"]
    if kind not in ROPE_TYPES:
        raise LowfpError(f"the rope type {kind!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    # These architectures' default rope turns the whole head, whatever the factor says.
    if kind not in ("default", "proportional") and settings.get("partial_rotary_factor", 1) != 1:
        raise LowfpError(f"a partial_rotary_factor other than 1 is not supported with the rope type {kind!r}")
    if not size or (size % 2 and not (may_be_odd and kind == "default")):
        raise LowfpError(f"config.json's heads must be of an even size, since rope turns pairs; not {size}")

    frequencies, gain = _number(settings, "rope_theta") ** -(np.arange(0, size, 2) / size), 1.0
    if kind == "linear":
        frequencies /= _number(settings, "factor")
    if kind == "llama3":
        turns = _number(settings, ORIGINAL_CONTEXT) * frequencies / (2 * math.pi)
        low, high = _number(settings, "low_freq_factor"), _number(settings, "high_freq_factor")
        kept = np.interp(turns, [low, max(low, high)], [0, 1])
        frequencies *= kept + (1 - kept) / _number(settings, "factor")
    if kind == "yarn":
        if settings.get("factor") is None:
            settings["factor"] = keys.context / _number(settings, ORIGINAL_CONTEXT)
        slowed = _yarn_ramp(settings, size)
        frequencies *= 1 - slowed + slowed / _number(settings, "factor")
        gain = _yarn_gain(settings)
    if kind == "proportional":
        settings = {"factor": 1, "partial_rotary_factor": 1} | settings
        frequencies[int(_number(settings, "partial_rotary_factor") * size // 2) :] = 0
        frequencies /= _number(settings, "factor")
    if DIVISORS in settings:
        frequencies /= _divisors(settings, DIVISORS, size)
    if kind == "longrope":
        short, long = (_rounded(frequencies / _divisors(settings, f"{n}_factor", size)) for n in ("short", "long"))
        return Rope(short, _long_rope_gain(keys, settings), False, long_rope_after(keys), long)
    return Rope(_rounded(frequencies), gain)


def _rounded(frequencies: Array) -> tuple[float, ...]:
    return tuple(np.asarray(frequencies, np.float32).tolist())


def _divisors(settings: Mapping[str, Any], key: str, size: int) -> Array:
    if not (isinstance(listed := settings.get(key), list) and len(listed) == size // 2):
        raise LowfpError(f"the rope setting {key} must be a list of {size // 2} numbers")
    return np.array([positive_number(f"each entry of the rope setting {key}", each) for each in listed])


def _long_rope_gain(keys: Keys, settings: Mapping[str, Any]) -> float:
    if settings.get("attention_factor") is not None:
        return _number(settings, "attention_factor")
    original = max(_number(settings, ORIGINAL_CONTEXT), 2)
    stretch = keys.context / original if settings.get("factor") is None else _number(settings, "factor")
    return math.sqrt(1 + math.log(max(stretch, 1), original))


def stretch_gain(settings: Mapping[str, Any], weight: str | None = None) -> float:
    """How much YaRN sharpens attention for a stretched context. `weight` names the setting that scales the effect."""
    return 1 + 0.1 * (_number(settings, weight) if weight else 1) * math.log(max(_number(settings, "factor"), 1))


def _yarn_gain(settings: Mapping[str, Any]) -> float:
    if settings.get("attention_factor") is not None:
        return _number(settings, "attention_factor")
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return stretch_gain(settings, "mscale") / stretch_gain(settings, "mscale_all_dim")
    return stretch_gain(settings)


def _yarn_ramp(settings: Mapping[str, Any], size: int) -> Array:
    """0 for a pair that turns `beta_fast` times or more in the original context, rising to 1 at `beta_slow` turns."""
    if (theta := _number(settings, "rope_theta")) == 1:
        raise LowfpError("the rope type 'yarn' needs a rope_theta other than 1")

    def pair_that_turns(key: str, default: float) -> float:
        turns = _number(settings, key) if settings.get(key) else default
        return size / 2 * math.log(_number(settings, ORIGINAL_CONTEXT) / (2 * math.pi * turns), theta)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return np.asarray(np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1))


def _number(settings: Mapping[str, Any], key: str) -> float:
    value = positive_number(f"the rope setting {key}", settings.get(key))
    # Within these bounds, no product or logarithm of the settings overflows.
    if not 1e-30 < value < 1e30:
        raise LowfpError(f"the rope setting {key} must lie between 1e-30 and 1e30, not {value}")
    return value
