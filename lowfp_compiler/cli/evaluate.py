"""`lowfp eval`."""

from pathlib import Path
from typing import Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_result, table
from lowfp_compiler.errors import LowfpError

_HEADERS = ("recipe", "KL divergence", "perplexity", "top-1 agreement", "weights (MB)")
_FORMATS = ("", ".4f", ".3f", ".1%", ".1f")


@click.command("eval")
@options.source
@click.argument("text", type=click.Path(path_type=Path))
@options.recipes
@click.option("--context", type=int, help="The tokens in each window of the text. [default: 2048, or the model's most]")
@options.calibration
@options.threads
@options.target
@options.json
def evaluate(source: str, text: Path, names: tuple[str, ...], context: int | None, **how: Any) -> None:
    """Give a language model's perplexity on a text file, and each recipe's KL divergence and top-1 agreement.

    Recipes that need data take it from --calibration, never from TEXT.
    """
    from lowfp_compiler.api.language_model import compile_lm
    from lowfp_compiler.files.reading import read_text
    from lowfp_compiler.model.source_files import suffix_of
    from lowfp_compiler.recipes.recipe_file import find_recipe
    from lowfp_compiler.report import evaluation

    if suffix_of(source) == ".onnx":
        raise LowfpError("eval is for a language model's checkpoint; for a graph, use lowfp report")
    recipes, content = {name: find_recipe(name) for name in names}, read_text(text.expanduser())
    calibration = how.pop("calibration")
    reference = compile_lm(source, **how)
    windows, models = evaluation.text_windows(reference, content, context), {"as written": reference}
    for name, recipe in recipes.items():
        models[name] = compile_lm(source, recipe, calibration=calibration if recipe.needs_data else None, **how)
    rows = evaluation.evaluate(reference, models, windows)
    shown = table([row.values() for row in rows], _HEADERS, floatfmt=_FORMATS, disable_numparse=[0])
    echo_result({"windows": len(windows), "recipes": rows}, shown)
