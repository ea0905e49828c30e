"""Picks each layer's layout from the tensors that it has, so that one checkpoint can mix layouts."""

from collections.abc import Callable
from functools import partial

from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.lm.layouts import awq, compressed_tensors, fp4, gguf, gptq, unpacked
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer


def _qweight(layer: StoredLayer) -> Matrix:
    """AWQ and GPTQ use the same names. AWQ packs along N, which leaves a row for each k."""
    is_awq = layer.settings.method == "awq" or layer.shape("qweight")[:1] == (layer.columns,)
    return awq.read(layer) if is_awq else gptq.read(layer)


def _weight(layer: StoredLayer) -> Matrix:
    return fp4.mxfp4(layer) if layer.array("weight").dtype == "uint8" else unpacked.read(layer)


# The first part that a layer has decides.
LAYOUTS: dict[str, Callable[[StoredLayer], Matrix]] = {
    "qweight": _qweight,
    "weight_blocks": fp4.gpt_oss,
    "weight_packed": compressed_tensors.read,
    "weight_scale_2": fp4.nvfp4,
    "weight": _weight,
    **{f"weight_{name}": partial(gguf.read, name) for name in TYPES},
}


def read_matrix(layer: StoredLayer) -> Matrix:
    for part, read in LAYOUTS.items():
        if part in layer:
            return read(layer)
    raise layer.store.missing(layer.names("weight")[0], layer.settings.summary)
