"""Writes a checkpoint in block-FP8, for other tools to load."""

import re
import warnings
from os import PathLike
from pathlib import Path

import ml_dtypes
import numpy as np

from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import in_pieces
from lowfp_compiler.formats.catalog import E4M3, element_of
from lowfp_compiler.formats.finite import check_values
from lowfp_compiler.formats.wide import Array, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.decoder import EMBEDDING, HEAD, Decoder
from lowfp_compiler.lm.export import LINEAR, exportable_checkpoint, write_checkpoint
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.runtime.pool import thread_count
from lowfp_compiler.shapes.spec import BlockShape

# Below this, the scales would take a large share of the file.
LEAST_BLOCK = 8


_EXPERT = re.compile(r"(?<=\.experts)\.\d+")


def _quantizing(builder: Builder, source: Wide, block: BlockShape) -> dict[str, Tensor]:
    return builder.quantize(builder.input("x", symbolic(2), source), Quantizer(E4M3), block).parts()


def _dividing_block(asked: BlockShape, matrices: dict[str, Array]) -> BlockShape:
    """The largest block within `asked` that divides every matrix: transformers fails on a ragged one, or misreads it.

    An axis that is no longer than a block is fine too, since it has only one.
    """

    def dividing(axis: int, most: int) -> int:
        lengths = [array.shape[axis] for array in matrices.values()]
        return next(size for size in range(most, 0, -1) if all(n % size == 0 or n <= size for n in lengths))

    block = tuple(dividing(axis, size or 1) for axis, size in enumerate(asked))
    if block != asked:
        if any(size < min(LEAST_BLOCK, wanted or 1) for size, wanted in zip(block, asked, strict=True)):
            raise LowfpError(
                f"no block near {list(asked)} divides the weights, as transformers needs; only {list(block)}"
            )
        warnings.warn(
            f"blocks of {list(asked)} do not divide the weights, so the export has {list(block)}", stacklevel=2
        )
    return block


def export_checkpoint(source: str | PathLike[str], recipe: Recipe, folder: Path, threads: int | None) -> None:
    """Writes DeepSeek's layout: E4M3 weights, and a `weight_scale_inv` for each block."""
    how = recipe.weights
    if how is None or not isinstance(how.block, tuple) or None in how.block or how != Quantizer(E4M3, how.block):
        raise LowfpError(
            "a block-FP8 checkpoint holds plain e4m3 in 2-D blocks; use the recipe e4m3-block, "
            "or --layout compressed-tensors"
        )
    checkpoint = exportable_checkpoint(source, folder)
    Decoder(checkpoint, recipe).program()

    tensors, left_wide = dict(checkpoint.tensors), [HEAD]
    matrices = {}
    for name, array in checkpoint.tensors.items():
        layer, stored = name.removesuffix(".weight"), element_of(array.dtype)
        override = recipe.override_for([layer, name, _EXPERT.sub("", layer)])
        is_in_model = LINEAR.search(layer) or layer in (EMBEDDING, HEAD)
        if array.ndim != 2 or not is_in_model or (layer in (EMBEDDING, HEAD) and not (override and override.weights)):
            continue
        if override and override.weights is None and not _EXPERT.search(layer):
            left_wide.append(layer)
            continue
        if (override and override.weights != how) or layer in (EMBEDDING, HEAD):
            raise LowfpError(
                f"{layer!r}: this layout has one format for all quantized layers and all experts, and a wide "
                "embedding and head"
            )
        check_values(f"the weight {name!r}", in_pieces(array), stored, finite=True)
        matrices[layer] = array

    block = _dividing_block(how.block[::-1], matrices)
    for layer, array in matrices.items():
        inputs = {"x": np.require(array, requirements=["C", "A"])}
        parts = compiled(_quantizing, element_of(array.dtype), block).run(inputs, thread_count(threads))
        tensors[f"{layer}.weight"] = parts["codes"].view(ml_dtypes.float8_e4m3fn)
        tensors[f"{layer}.weight_scale_inv"] = parts["scales"]

    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    settings = {"weight_block_size": block, "modules_to_not_convert": left_wide}
    write_checkpoint(folder, checkpoint, tensors, quantization | settings)
