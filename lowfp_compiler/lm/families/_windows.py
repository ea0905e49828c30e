"""Each layer's sliding window, or None where a token sees all before it.

transformers has a window in two places: the family's mask, and a cache that forgets tokens by the config alone. Where
only the cache has one, its results depend on how the tokens are fed, so that config is refused.
"""

from collections.abc import Callable

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.families.keys import Keys

FULL, SLIDING = "full_attention", "sliding_attention"
_LENGTHS = {SLIDING: "sliding_window", "chunked_attention": "attention_chunk_size"}


def nowhere(keys: Keys) -> list[int | None]:
    _check_cache(keys, keys.listed("layer_types") or [kind for kind, key in _LENGTHS.items() if key in keys][:1])
    return [None] * keys.layers


def everywhere(keys: Keys) -> list[int | None]:
    """`sliding_window` in all layers, if it is set."""
    if "sliding_window" not in keys:
        return nowhere(keys)
    _check_cache(keys, [kind for kind in keys.listed("layer_types") if kind != SLIDING])
    return [length(keys)] * keys.layers


def kinds(keys: Keys, slides: Callable[[int], bool]) -> list[str]:
    """FULL or SLIDING for each layer: as `layer_types` says, or else as `slides` does from the layer's number."""
    if "layer_types" not in keys:
        return [SLIDING if slides(number) else FULL for number in range(keys.layers)]
    listed = keys.listed("layer_types")
    _check_cache(keys, [kind for kind in listed if kind != SLIDING])
    if SLIDING not in listed:
        return [FULL] * keys.layers
    if len(listed) != keys.layers:
        raise LowfpError(f"config.json's layer_types has {len(listed)} entries, for {keys.layers} layers")
    return [SLIDING if kind == SLIDING else FULL for kind in listed]


def by_kind(keys: Keys, slides: Callable[[int], bool]) -> list[int | None]:
    return [length(keys) if kind == SLIDING else None for kind in kinds(keys, slides)]


def switched_off(keys: Keys) -> list[int | None]:
    """For a family whose `use_sliding_window` is false."""
    _check_cache(keys, keys.listed("layer_types"))
    return [None] * keys.layers


def length(keys: Keys) -> int | None:
    window = keys.size("sliding_window")
    return window if window < keys.context else None


def _check_cache(keys: Keys, unmasked: list[str]) -> None:
    """Refuses those of these kinds of layer whose cache forgets tokens within the context."""
    for kind in sorted(set(map(str, unmasked)) - {FULL, "attention"}):
        if (key := _LENGTHS.get(kind, "")) not in keys:
            raise LowfpError(f"layer_types has {kind!r}, which is not supported")
        if keys.size(key) < keys.context:
            raise LowfpError(
                f"{key} = {keys[key]} is not supported, since transformers' masks for this config ignore it; to run "
                "sequences up to that length, lower max_position_embeddings to it"
            )
