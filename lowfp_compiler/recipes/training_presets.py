"""The named recipes for training."""

from dataclasses import replace

from lowfp_compiler.recipes.recipe import Quantizer, Recipe, Training


def _presets() -> dict[str, Recipe]:
    e4m3, tiles = Quantizer("e4m3", scaling="delayed"), Quantizer("e4m3", (1, 128))
    # A gradient that saturated would go unnoticed. E5M2 has the range to spare for a margin.
    e5m2 = Quantizer("e5m2", scaling="delayed", margin=16, saturate=False)
    forward = Quantizer("hif8", scale_rule="pow2", scaling="delayed", history=10, refresh=10)
    hif8 = Recipe(
        forward, forward, gradients=replace(forward, saturate=False), training=Training(loss_scale="adaptive")
    )
    bf16, hif4 = Quantizer("bf16"), Quantizer("hif4")
    return {
        "float32": Recipe(),
        "bfloat16": Recipe(bf16, bf16, gradients=bf16),
        "fp8": Recipe(e4m3, e4m3, gradients=e5m2, training=Training(loss_scale="dynamic")),
        "fp8-block": Recipe(Quantizer("e4m3", (128, 128)), tiles, gradients=tiles),
        "hif8": hif8,
        "hif8-tiered": replace(hif8, training=replace(hif8.training, master="bf16", first_gradient="bf16")),
        # Rounded to nearest, the small gradients of a block would always vanish.
        "hif4": Recipe(hif4, hif4, gradients=Quantizer("hif4", rounding="stochastic", saturate=False, seed=0)),
    }


TRAINING_PRESETS = _presets()
