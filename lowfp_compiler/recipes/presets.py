"""The named recipes for inference."""

from dataclasses import replace

from lowfp_compiler.formats.scaling import BLOCK_FORMATS
from lowfp_compiler.recipes.recipe import Quantizer, Recipe


def _presets() -> dict[str, Recipe]:
    presets = {name: Recipe(Quantizer(name)) for name in ("e4m3", "e5m2", "hif8", "int8", *BLOCK_FORMATS)}
    presets |= {f"{name}+act": replace(recipe, activations=recipe.weights) for name, recipe in presets.items()}
    presets["e4m3-block"] = Recipe(Quantizer("e4m3", (128, 128)))
    presets["e4m3-block+act"] = Recipe(Quantizer("e4m3", (128, 128)), Quantizer("e4m3", (1, 128)))
    return dict(sorted(presets.items()))


PRESETS = _presets()
