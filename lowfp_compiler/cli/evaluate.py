"""`lowfp eval`."""

from pathlib import Path

import click

from lowfp_compiler.cli.common import calibration_option, echo_json, json_option, target_option, threads_option
from lowfp_compiler.errors import LowfpError

_HEADERS = ("recipe", "KL divergence", "perplexity", "top-1 agreement", "weights (MB)")


@click.command("eval")
@click.argument("source", metavar="MODEL")
@click.argument("text", type=click.Path(path_type=Path))
@click.option("--recipe", "names", multiple=True, metavar="RECIPE", help="A preset or a file. May be repeated.")
@click.option("--context", type=int, help="The tokens in each window of the text. [default: 2048, or the model's most]")
@calibration_option
@threads_option
@target_option
@json_option
def evaluate(
    source: str,
    text: Path,
    names: tuple[str, ...],
    context: int | None,
    calibration: tuple[str, ...],
    threads: int | None,
    target: str | None,
    as_json: bool,
) -> None:
    """Give a language model's perplexity on a text file, and each recipe's KL divergence and top-1 agreement.

    Recipes that need data take it from --calibration, never from TEXT.
    """
    from tabulate import tabulate

    from lowfp_compiler.api.language_model import compile_lm
    from lowfp_compiler.files.reading import read_text
    from lowfp_compiler.model.source_files import suffix_of
    from lowfp_compiler.recipes.recipe_file import find_recipe
    from lowfp_compiler.report import evaluation

    if suffix_of(source) == ".onnx":
        raise LowfpError("eval is for a language model's checkpoint; for a graph, use lowfp report")
    recipes, content = {name: find_recipe(name) for name in names}, read_text(text.expanduser())
    reference = compile_lm(source, None, threads, target=target)
    windows, models = evaluation.text_windows(reference, content, context), {"as written": reference}
    for name, recipe in recipes.items():
        data = calibration if calibration and recipe.needs_data else None
        models[name] = compile_lm(source, recipe, threads, target=target, calibration=data)
    rows = evaluation.evaluate(reference, models, windows)
    if as_json:
        return echo_json({"windows": len(windows), "recipes": rows})
    formats = ("", ".4f", ".3f", ".1%", ".1f")
    return click.echo(tabulate([row.values() for row in rows], _HEADERS, floatfmt=formats, disable_numparse=[0]))
