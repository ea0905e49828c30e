"""A compiler for low-precision tensor programs: exact and fast at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowfp_compiler.errors import LowfpError, check_platform
from lowfp_compiler.locks import COMPILING

if TYPE_CHECKING:
    from lowfp_compiler.api.arrays import QuantizedArray, fit_format, quantize
    from lowfp_compiler.api.codes import decode, encode
    from lowfp_compiler.api.interpretation import interpret
    from lowfp_compiler.api.language_model import LanguageModel, compile_lm
    from lowfp_compiler.api.model import Model, compile, load
    from lowfp_compiler.api.products import scaled_matmul
    from lowfp_compiler.api.ranks import Ranks, interpret_ranks
    from lowfp_compiler.api.trainer import Trainer
    from lowfp_compiler.formats.accumulators import Accumulator
    from lowfp_compiler.formats.custom import Codebook, TaperedFormat
    from lowfp_compiler.formats.narrow import FloatFormat
    from lowfp_compiler.frontends.graph import Graph
    from lowfp_compiler.recipes.recipe import Override, Quantizer, Recipe, Summation, Training
    from lowfp_compiler.recipes.wire import Wire
    from lowfp_compiler.traces.diff import diff
    from lowfp_compiler.traces.trace import Trace
    from lowfp_compiler.training.optimizers import SGD, AdamW

__version__ = "0.3.0"

# Each name is imported when it is first used, which keeps `import lowfp_compiler` quick.
_HOMES = {
    "api.model": ("Model", "compile", "load"),
    "api.interpretation": ("interpret",),
    "api.arrays": ("QuantizedArray", "fit_format", "quantize"),
    "api.codes": ("decode", "encode"),
    "api.products": ("scaled_matmul",),
    "traces.trace": ("Trace",),
    "traces.diff": ("diff",),
    "api.language_model": ("LanguageModel", "compile_lm"),
    "api.ranks": ("Ranks", "interpret_ranks"),
    "recipes.wire": ("Wire",),
    "api.trainer": ("Trainer",),
    "training.optimizers": ("SGD", "AdamW"),
    "frontends.graph": ("Graph",),
    "formats.accumulators": ("Accumulator",),
    "formats.custom": ("Codebook", "TaperedFormat"),
    "formats.narrow": ("FloatFormat",),
    "recipes.recipe": ("Override", "Quantizer", "Recipe", "Summation", "Training"),
}

__all__ = [
    "SGD",
    "Accumulator",
    "AdamW",
    "Codebook",
    "FloatFormat",
    "Graph",
    "LanguageModel",
    "LowfpError",
    "Model",
    "Override",
    "QuantizedArray",
    "Quantizer",
    "Ranks",
    "Recipe",
    "Summation",
    "TaperedFormat",
    "Trace",
    "Trainer",
    "Training",
    "Wire",
    "compile",
    "compile_lm",
    "decode",
    "diff",
    "encode",
    "fit_format",
    "interpret",
    "interpret_ranks",
    "load",
    "quantize",
    "scaled_matmul",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            check_platform()
            with COMPILING:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
