"""What each preset costs and is for, and whether a CPU has instructions for its sums."""

from dataclasses import replace
from typing import NamedTuple

from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.kernels.matmul.tiling import best_dot_kernel
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.passes.pipeline import PassOptions, advance
from lowfp_compiler.recipes.presets import PRESETS, RECOMMENDED
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.recipes.recipe_file import to_json
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Spec

# The sizes are those of a square matrix this wide.
WIDTH = 4096
_PURPOSES = {
    "bf16": "Half of float32, with no scales",
    "e4m3": "FP8, with a scale for each channel",
    "e4m3-block": "FP8 in DeepSeek's blocks of 128 x 128",
    "e5m2": "FP8 with more range and less precision",
    "hif8": "Huawei's HiFloat8",
    "hif8-adaptive": "An 8-bit float that is fitted to each layer",
    "hif4": "Huawei's HiFloat4: the fastest prompts in 4 bits",
    "int8": "int8, with a scale for each channel",
    "int8-block": "int8 in blocks of 32: the least error in 8 bits",
    "nvfp4": "NVIDIA's 4-bit checkpoints",
    **dict.fromkeys(("mxfp4", "mxfp6", "mxfp8"), "The OCP's microscaling formats"),
    **{f"int{bits}": "Integers in blocks of 32" for bits in range(2, 8)},
}


class PresetFacts(NamedTuple):
    """It `is_fast` if its `dot_kernel` sums several products in each lane of one instruction."""

    name: str
    bits_a_weight: float
    purpose: str
    dot_kernel: str
    is_fast: bool


def preset_facts(target: Target) -> list[PresetFacts]:
    facts = []
    for name, recipe in PRESETS.items():
        base, dot = name.partition("+")[0], best_dot_kernel(_matmul(recipe), target)
        purpose = RECOMMENDED.get(name) or _PURPOSES.get(base) or "GGUF files, for llama.cpp"
        assert recipe.weights
        facts.append(PresetFacts(name, _bits(recipe.weights), purpose, dot.name, dot.group > 1))
    return facts


def _bits(how: Quantizer) -> float:
    spec = Spec((WIDTH, WIDTH), how.half) if how.half else quantized_spec((WIDTH, WIDTH), how, how.block_for(0))
    return 8 * spec.packed_bytes / WIDTH**2


def _matmul(recipe: Recipe) -> lowfp.ScaledMatmulOp:
    """A layer under the recipe, without what only data could tell. That changes its values and not its kernel."""
    weights, activations = recipe.weights, recipe.activations
    weights = weights and replace(weights, adaptive=False)
    activations = replace(activations, scale=1.0) if activations and activations.scaling == "static" else activations
    builder = Builder()
    w = builder.emit(nn.WeightOp, spec=Spec((WIDTH, WIDTH), F32), named="w")
    builder.output("y", builder.input("x", [dims.symbol("rows"), WIDTH]) @ w)
    options = PassOptions(to_json(Recipe(weights, activations, recipe.summation)))
    return advance(builder.program(), options, "select-accumulator").main.all(lowfp.ScaledMatmulOp)[0]
