"""The inputs of a decoder's graph."""

import numpy as np

from lowfp_compiler.formats.wide import Array

# The number of tokens that the caches have room for.
CAPACITY = "capacity"
# The leading size of the KV caches. Only states carry it, so it is 1 unless a caller brings caches of its own.
SEQUENCES = "sequences"
# A state with a number for each sequence: how many tokens fewer than `past` it has. A sequence alone must have 0.
LAGS = "lags"


def decoder_feeds(ids: Array, past: int = 0, capacity: int | None = None, keep: int | None = None) -> dict[str, Array]:
    """The decoder's inputs. The defaults treat `ids` as a whole sequence, and keep all its logits."""
    sizes = {"past": past, CAPACITY: capacity or len(ids), "keep": len(ids) if keep is None else keep}
    return {"ids": ids} | {name: np.array(size, np.int64) for name, size in sizes.items()}
