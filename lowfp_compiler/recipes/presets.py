"""The named recipes for inference."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.formats.scaling import BLOCK_FORMATS
from lowfp_compiler.recipes.recipe import Precision, Quantizer, Recipe, Summation

_WEIGHTS = {
    **{name: Quantizer(name) for name in ("e4m3", "e5m2", "hif8", "int8", "bf16", *BLOCK_FORMATS)},
    "e4m3-block": Quantizer("e4m3", (128, 128)),
    "hif8-adaptive": Quantizer("hif8", adaptive=True),
    "int4": Quantizer("int4", (32, 1), "f16"),
    **{f"int{bits}": Quantizer(f"int{bits}", (32, 1), "f16", "signed") for bits in (2, 3, 5, 6, 7)},
    "int8-block": Quantizer("int8", (32, 1), "f16"),
}
# Those that most people should use, and what for.
RECOMMENDED = {
    "int8-block+int8": "Most models: fast, with almost no loss",
    "hif4+int8": "Language models at half that size; add +fit for less error",
    "e4m3+bf16": "FP8 checkpoints",
    "int8-static": "CNNs, and export to onnxruntime; needs calibration data",
}
_ADVICE = f"start with one of {', '.join(RECOMMENDED)}, or see `lowfp recipes`"
_WEIGHT_SUFFIXES: dict[str, tuple[str, Callable[[Quantizer], Quantizer]]] = {
    "+fit": ("chooses the codes of", Quantizer.fitted),
    "+rot": ("spreads the outliers of", partial(replace, rotate=True)),
}
# Each promotion takes the sums out of AMX's registers, so a span is as long as a packed block.
AMX_SPAN = 256


def _fast_suffix(weights: Quantizer) -> str:
    """Values that are small multiples of one step suit integer instructions. The others need bfloat16's range."""
    return "+int8" if not weights.half and weights.element.largest / weights.element.step < 128 else "+bf16"


def _in_integers(weights: Quantizer) -> Precision:
    return Precision(weights, Quantizer("int8", "weights"), Summation("i32"))


def _presets() -> dict[str, Recipe]:
    presets = {}
    for name, weights in _WEIGHTS.items():
        presets[name] = Recipe(weights)
        rows = weights.block and (1, weights.block_for(0)[0])
        # No accelerator has activations in GGUF's own types.
        if name == "mxfp4" or name not in TYPES:
            presets[f"{name}+act"] = Recipe(weights, replace(weights, block=rows, adaptive=False))
        if _fast_suffix(weights) == "+int8":
            embeddings = _in_integers(_WEIGHTS["int8-block"])
            presets[f"{name}+int8"] = Recipe(**vars(_in_integers(weights)), embeddings=embeddings)
        else:
            presets[f"{name}+bf16"] = Recipe(weights, Quantizer("bf16"), Summation("bf16-dot"))
            presets[f"{name}+amx"] = Recipe(weights, Quantizer("bf16"), Summation("bf16-amx", AMX_SPAN))
    # Weights of at most 64 cannot saturate the 16-bit sums of other runtimes' kernels for AVX2.
    full_integer = Quantizer("int8", scale_target=64), Quantizer("uint8", scaling="static"), Summation("i32")
    presets["int8-static"] = Recipe(*full_integer, round_results=True)
    return dict(sorted(presets.items()))


PRESETS = _presets()


def _weights_named(spelling: str) -> str:
    """`_` and `-` stand for each other."""
    return next((name for name in _WEIGHTS if name.replace("_", "-") == spelling.replace("_", "-")), spelling)


def find_preset(what: str, name: object, presets: dict[str, Recipe] = PRESETS, advice: str = _ADVICE) -> Recipe:
    spelling, find = str(name).strip().lower(), partial(find_preset, what, presets=presets, advice=advice)
    if spelling.startswith("+int8") and "int8-block" in presets:
        # For weights that are quantized already. Any that are still floats need codes too.
        return find(f"int8-block{spelling}")
    for suffix, (purpose, amended) in _WEIGHT_SUFFIXES.items():
        if f"{suffix}+" in f"{spelling}+":
            preset = find(spelling.replace(suffix, "", 1))
            if preset.weights is None or preset.weights.half:
                raise LowfpError(f"there is no {spelling}: {suffix} {purpose} narrow weights, as in mxfp4{suffix}")
            return replace(preset, weights=amended(preset.weights))
    if "+attn+" in f"{spelling}+":
        preset = find(plain := spelling.replace("+attn", "", 1))
        if (how := preset.activations) is None:
            plain = _weights_named(plain)
            hint = plain + _fast_suffix(_WEIGHTS[plain]) if plain in _WEIGHTS else "int8+int8"
            raise LowfpError(f"there is no {spelling}: +attn takes the activations' type, as in {hint}+attn")
        return replace(preset, attention=how.format if how.half else how.element)
    base, _, suffix = spelling.partition("+")
    base = _weights_named(base)
    if base in _WEIGHTS and suffix in ("int8", "bf16", "amx") and f"{base}+{suffix}" not in PRESETS:
        why = "do not fit an 8-bit integer" if suffix == "int8" else "are integers, which sum faster and exactly"
        raise LowfpError(
            f"there is no {base}+{suffix}, since the values of {base} {why}; use {base}{_fast_suffix(_WEIGHTS[base])}"
        )
    return presets[choose(what, name, presets, advice)]
