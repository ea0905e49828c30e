"""The layout block FP8, which is DeepSeek's: E4M3 weights, and a `weight_scale_inv` for each block."""

import glob
import re
from typing import Any

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.exports.checkpoints import vllm
from lowfp_compiler.exports.checkpoints.exporter import QuantizedLayer
from lowfp_compiler.exports.checkpoints.plan import Planned, check_blocks_of_experts, planned_layers
from lowfp_compiler.formats.catalog import E4M3
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.decoder import HEAD
from lowfp_compiler.lm.layouts.description import Layout
from lowfp_compiler.lm.layouts.unpacked import BLOCK_FP8
from lowfp_compiler.recipes.recipe import Override, Quantizer, Recipe

DEFAULT_RECIPE = "e4m3-block"
# Below this, the scales would take a large share of the file.
LEAST_BLOCK = 8
_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\..*")


def storable_recipe(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    layers = planned_layers(checkpoint, recipe, _dividing_block)
    asked, block = _asked_block(layers), _dividing_block(layers)
    if block != asked:
        warn(f"blocks of {list(asked)} do not divide the weights, so the export has {list(block)}")
    vllm.warn_of_unlike_siblings({layer.name: layer.weights for layer in layers}, {})
    vllm.warn_of_ragged_joins({layer.name: layer.shape[1] for layer in layers if layer.weights}, block[0])
    how = Quantizer(E4M3, (block[1], block[0]))
    return Recipe(layers=tuple(Override(how, match=glob.escape(layer.name)) for layer in layers if layer.weights))


def layout(layer: QuantizedLayer) -> Layout:
    return BLOCK_FP8


def config(layers: dict[nn.MatmulOp, QuantizedLayer | None], wide: list[str]) -> dict[str, Any]:
    block = next(layer.spec.block[::-1] for layer in layers.values() if layer)
    # Loaders hold all of a block's experts in one module.
    modules = sorted({_WITHIN_EXPERTS.sub("", name) for name in wide})
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return {"quantization_config": quantization | {"weight_block_size": block, "modules_to_not_convert": modules}}


def _asked_block(layers: list[Planned]) -> tuple[int, int]:
    """The one block of all quantized layers, as (N, K)."""
    quantized = [layer for layer in layers if layer.weights]
    match quantized[0].weights:
        case Quantizer(block=(int(along), int(across))) as how if how == Quantizer(E4M3, how.block):
            rows = None, Quantizer(E4M3, (1, along))
        case _:
            raise LowfpError("block FP8 is plain e4m3 in 2-D blocks; --layout compressed-tensors holds other formats")
    for layer in quantized:
        if layer.weights != how or layer.activations not in rows or layer.name == HEAD:
            raise LowfpError(
                f"{layer.name!r}: block FP8 has one format for all quantized layers, activations in e4m3 with the "
                "weights' blocks, and a wide head"
            )
    check_blocks_of_experts({layer.name: layer.weights for layer in layers if layer.is_expert})
    return across, along


def _dividing_block(layers: list[Planned]) -> tuple[int, ...]:
    """The largest block within the recipe's that divides every matrix: transformers fails on a ragged one, or worse.

    An axis that is no longer than a block is fine too, since it has only one.
    """

    def dividing(axis: int, most: int) -> int:
        lengths = {layer.shape[1 - axis] for layer in layers if layer.weights}
        return next(size for size in range(most, 0, -1) if all(n % size == 0 or n <= size for n in lengths))

    asked = _asked_block(layers)
    block = tuple(dividing(axis, size) for axis, size in enumerate(asked))
    if any(size < min(LEAST_BLOCK, wanted) for size, wanted in zip(block, asked, strict=True)):
        raise LowfpError(
            f"no block near {list(asked)} divides the weights, as transformers needs; only {list(block)}. "
            "--layout compressed-tensors with the recipe e4m3 takes any shape"
        )
    return block
