"""`lowfp report`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_result, table
from lowfp_compiler.errors import LowfpError, file_errors

DEFAULT_RECIPES = ("int8-block+int8", "hif4+int8", "e4m3+bf16", "hif8")
_LAST_HEADERS = ("weights (MB)", "time (ms)", "lowest SNR (dB)", "tensors with a warning")


@click.command()
@options.source
@options.recipes
@options.output("The HTML page to write.")
@click.option(
    "--layers",
    "named_layers",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    help="How many of the layers that cause the error to print. Finding them runs the model once for each; 0 skips it.",
)
@options.calibration
@options.threads
@options.target
@options.json
def report(source: str, names: tuple[str, ...], output: Path | None, named_layers: int, **how: Any) -> None:
    """Compare recipes, and show where each one's error comes from.

    int8 and the model as written are always shown. Without --recipe, so are int8-block+int8, hif4+int8, e4m3+bf16
    and hif8.
    """
    from lowfp_compiler.files.writing import atomic_write, check_suffix
    from lowfp_compiler.model.settings import resolved_recipe
    from lowfp_compiler.recipes.recipe_file import find_recipe
    from lowfp_compiler.report.blame import error_shares
    from lowfp_compiler.report.survey import survey
    from lowfp_compiler.tuning.study import open_subject

    if output:
        # Report a missing extra or output folder now, before the slow runs.
        from lowfp_compiler.report.page import render

        check_suffix(output, "a report", ".html")
        if not output.parent.is_dir():
            raise LowfpError(f"cannot write {output}: there is no such folder")
    recipes = {name: resolved_recipe(find_recipe(name)) for name in (*(names or DEFAULT_RECIPES), "int8")}
    if any(recipe.kv_cache or recipe.attention for recipe in recipes.values()):
        raise LowfpError("a report compares weights and activations; drop kv_cache and +attn from the recipe")
    subject = open_subject(source, fits=any(recipe.is_fitted for recipe in recipes.values()), **how)
    surveys = survey(subject, recipes | {"as written": find_recipe(None)})
    if named_layers:
        shares = error_shares(subject, recipes)
        surveys = [replace(each, error_shares=shares.get(each.name, {})) for each in surveys]
    predictions = ["perplexity", "top-1 agreement"] if subject.is_language_model else []
    headers = ["recipe", subject.metric, *predictions, *_LAST_HEADERS]
    lines = [table([each.summary.values() for each in surveys], headers, floatfmt=".3g", disable_numparse=[0])]
    if blamed := [
        [each.name if not place else "", f"{share:.0%}", layer]
        for each in surveys
        for place, (layer, share) in enumerate(list(each.error_shares.items())[:named_layers])
    ]:
        lines += ["", table(blamed, ["recipe", "share of its error", "layer"], disable_numparse=True)]
    if subject.is_seeded:
        lines.append("The inputs were seeded; pass real ones with --calibration.")
    if output:
        page = render(source, subject, surveys)
        with file_errors("write", output), atomic_write(output) as file:
            file.write(page.encode(errors="replace"))
        lines.append(f"Wrote {output}")
    rows = [
        each.summary
        | {"dot_classes": each.dot_classes, "full_products": each.full_products, "error_shares": each.error_shares}
        | {"tensors": list(map(asdict, each.tensors))}
        for each in surveys
    ]
    echo_result({"metric": subject.metric, "is_seeded": subject.is_seeded, "recipes": rows}, *lines)
