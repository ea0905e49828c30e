"""Merges a LoRA adapter into a checkpoint's weights: W + alpha / rank * B @ A, in float32."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.errors import LowfpError, file_errors, positive_number
from lowfp_compiler.files.mapping import release_pages, spill
from lowfp_compiler.files.reading import parse_json
from lowfp_compiler.formats.catalog import element_of
from lowfp_compiler.formats.wide import F32, Array, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.checkpoint.adapter import PREFIX
from lowfp_compiler.lm.checkpoint.folder import ADAPTER, Checkpoint
from lowfp_compiler.progress import progress
from lowfp_compiler.runtime.limits import thread_count

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def merged(checkpoint: Checkpoint) -> Checkpoint:
    """The merged weights lie in a nameless file. Modules that the adapter saved whole replace the checkpoint's."""
    if ADAPTER not in checkpoint.texts:
        return checkpoint
    rename, keys = checkpoint.config.describe().rename or str, parse_json(checkpoint.texts[ADAPTER], ADAPTER)
    base, own, factors = dict[str, Array](), dict[str, Array](), dict[str, dict[str, Array]]()
    alphas: dict[str, float] = {}
    for stored, array in checkpoint.tensors.items():
        if name := rename(given := stored.removeprefix(PREFIX)):
            (own if stored.startswith(PREFIX) else base)[name] = array
            if ".lora_" in name:
                alphas[name.partition(".lora_")[0]] = _alpha(keys, given.partition(".lora_")[0])
    # PEFT adapts a tied table and its head apart.
    if (
        checkpoint.config.ties_embeddings
        and _TABLE in base
        and any(name.startswith(("lm_head.", "model.embed_tokens.")) for name in own)
    ):
        base.setdefault(_HEAD, base[_TABLE])
    for name, array in own.items():
        if match := _FACTOR.fullmatch(name):
            # A table's factors are those of its transpose.
            part = match[2] or {"A": "B", "B": "A"}[match[3]]
            factors.setdefault(match[1], {})[part] = array if match[2] else array.T
        else:
            _float_weights(base, name := name.replace(".base_layer.", "."), array.shape)
            base[name] = array
    texts = {name: text for name, text in checkpoint.texts.items() if name != ADAPTER}
    return replace(
        checkpoint,
        texts=texts,
        tensors=base | spill(_merged_weights(base, factors, alphas, bool(keys.get("use_rslora")))),
    )


def _float_weights(base: Mapping[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    if name not in base and not any(each.startswith(name.removesuffix("weight")) for each in base):
        raise LowfpError(f"the adapter changes {name!r}, which the checkpoint lacks; is it for another model?")
    if name not in base or not (isinstance(element := element_of(base[name].dtype), Wide) and element.is_float):
        raise LowfpError(f"the adapter changes {name!r}, which is not stored in floats; use the original checkpoint")
    if base[name].shape != shape:
        sizes = f"{list(shape)}, and the checkpoint's has {list(base[name].shape)}"
        raise LowfpError(f"the adapter's {name!r} has the shape {sizes}; is it for another model?")
    return base[name]


def _alpha(keys: Mapping[str, Any], layer: str) -> float:
    """PEFT takes the patterns as regular expressions for the end of a layer's name."""
    patterns = keys.get("alpha_pattern") or {}
    with file_errors("read", f"{ADAPTER}'s alpha_pattern", re.error, AttributeError):
        alphas = [alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer)]
    return positive_number(f"{ADAPTER}'s lora_alpha", alphas[0] if alphas else keys.get("lora_alpha", 8))


def _merged_weights(
    base: Mapping[str, Array], factors: Mapping[str, Mapping[str, Array]], alphas: Mapping[str, float], uses_root: bool
) -> Iterator[tuple[str, Array]]:
    for layer, pair in progress(factors.items(), "merging the adapter"):
        a, b = pair.get("A"), pair.get("B")
        if a is None or b is None or not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0):
            raise LowfpError(f"the adapter needs a lora_A and a lora_B of one rank for {layer!r}")
        arrays = {"w": _float_weights(base, name := f"{layer}.weight", (len(b), a.shape[1])), "a": a, "b": b}
        merge = compiled(_merging, *(element_of(array.dtype) for array in arrays.values()))
        inputs = {part: np.require(array, requirements=["C", "A"]) for part, array in arrays.items()}
        scale = np.array(alphas[layer] / (len(a) ** 0.5 if uses_root else len(a)), np.float32)
        yield name, merge.run(inputs | {"scale": scale}, thread_count(None))["merged"]
        release_pages(arrays.values())


def _merging(builder: Builder, *elements: Wide) -> dict[str, Tensor]:
    rows, columns, rank = symbolic(3)
    shapes = {"w": (rows, columns), "a": (rank, columns), "b": (rows, rank)}
    w, a, b = (
        builder.input(name, shape, element).cast(F32)
        for (name, shape), element in zip(shapes.items(), elements, strict=True)
    )
    return {"merged": w + (b @ a) * builder.input("scale", ())}
