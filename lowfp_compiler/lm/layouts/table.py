"""Picks each layer's layout from the tensors that it has, so that one checkpoint can mix layouts."""

from collections.abc import Callable

from lowfp_compiler.lm.layouts import fp4, unpacked
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer

# The first part that a layer has decides.
LAYOUTS: dict[str, Callable[[StoredLayer], Matrix]] = {
    "weight_blocks": fp4.gpt_oss,
    "weight_packed": fp4.compressed_tensors,
    "weight_scale_2": fp4.modelopt,
    "weight": unpacked.read,
}


def read_matrix(layer: StoredLayer) -> Matrix:
    return next((read for part, read in LAYOUTS.items() if part in layer), unpacked.read)(layer)
