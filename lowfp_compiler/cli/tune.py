"""`lowfp tune`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from lowfp_compiler import progress
from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_result, table
from lowfp_compiler.errors import LowfpError, assigned, positive_number


@click.command()
@options.source
@click.option("--max-error", type=float, help="Relative output error, or KL for a language model.")
@click.option("--bits", type=float, help="Find the least error for this size, in mean bits a weight.")
@options.output("The recipe file to write.")
@options.calibration
@click.option(
    "--candidate", "candidates", multiple=True, metavar="RECIPE", help="Choose among these, not the usual ones."
)
@click.option(
    "--for",
    "purpose",
    type=click.Choice(["onnxruntime", "compressed-tensors", "gguf"], case_sensitive=False),
    help="Keep to what that export can hold.",
)
@click.option(
    "--minimize",
    type=click.Choice(["bytes", "time"], case_sensitive=False),
    default="bytes",
    help="Time is measured on this CPU.  [default: bytes]",
)
@click.option("--fit", is_flag=True, help="Add +fit to the candidates of fewer than 8 bits.")
@options.threads
@options.target
@options.json
def tune(
    max_error: float | None,
    bits: float | None,
    output: Path | None,
    purpose: str | None,
    minimize: str,
    fit: bool,
    **how: Any,
) -> None:
    """Find the smallest or fastest mix of formats that stays within an error budget, or the best mix for a size.

    Half of the inputs are searched on, and the other half check the result. Without --calibration they are seeded.
    The best recipe so far is written as the search goes, so that Ctrl-C loses little.
    """
    from lowfp_compiler.model.settings import resolved_recipe
    from lowfp_compiler.recipes.recipe import Precision
    from lowfp_compiler.recipes.recipe_file import find_recipe, to_table
    from lowfp_compiler.tuning import search
    from lowfp_compiler.tuning.constraints import CONSTRAINTS, usual_candidates, with_fit
    from lowfp_compiler.tuning.result import Tuning
    from lowfp_compiler.tuning.sensitivity import TuningConstraints
    from lowfp_compiler.tuning.size import tune_for_size
    from lowfp_compiler.tuning.study import halves, open_subject

    if (max_error is None) == (bits is None) or (bits is not None and minimize == "time"):
        raise LowfpError("give either --max-error, which --minimize goes with, or --bits")
    goal = positive_number("--max-error", max_error) if bits is None else positive_number("--bits", bits)
    if output and (output.suffix.lower() != ".toml" or not output.parent.is_dir()):
        raise LowfpError(f"cannot write {output}: a recipe is a .toml file, in a folder that exists")
    is_timed = minimize == "time"
    given = {name: resolved_recipe(find_recipe(name)) for name in how.pop("candidates")}
    for name in [name for name, recipe in given.items() if recipe.whole_model_keys]:
        raise LowfpError(f"a candidate has the choices for one layer; drop the layers, kv_cache and +attn from {name}")
    chosen: dict[str, Precision] = dict(given) or usual_candidates(purpose, is_timed, bits is not None)
    chosen = with_fit(chosen) if fit else chosen
    kept: list[Tuning] = []

    def keep(better: Tuning) -> None:
        assert output
        better.save(output)
        kept.append(better)

    click.get_current_context().with_resource(assigned(progress.logged, True))
    try:
        fits = any(each.weights and each.weights.is_fitted for each in chosen.values())
        subject = open_subject(fits=fits, **how)
        if purpose and subject.is_language_model != (purpose != "onnxruntime"):
            raise LowfpError(
                "--for compressed-tensors and gguf take a language model's checkpoint, and --for onnxruntime a graph"
            )
        aim = replace(CONSTRAINTS[purpose] if purpose else TuningConstraints(), minimizes_time=is_timed)
        if bits is None:
            result = search.tune(*halves(subject), goal, chosen, aim, keep if output else None)
        else:
            result = tune_for_size(*halves(subject), goal, chosen, aim)
    except KeyboardInterrupt:
        if not kept:
            raise
        best = f"{kept[-1].weight_bytes / 1e6:.3g} MB and a {kept[-1].metric} of {kept[-1].held_out_error:.3g}"
        click.echo(f"Stopped. {output} has the best recipe so far, with {best}.", err=True)
        raise SystemExit(130) from None
    if output:
        result.save(output)
    rows = [(layer, choice.candidate, choice.size) for layer, choice in result.layers.items()]
    lines = [
        table(rows, ["layer", "precision", "bytes"], intfmt=",", disable_numparse=[0, 1]),
        "",
        f"Layers: {', '.join(f'{count} {name}' for name, count in result.mix.items())}",
        f"Weights: {result.weight_bytes / 1e6:.3g} MB, from {result.wide_bytes / 1e6:.3g} MB",
        f"Bits a weight: {result.bits:.2f}",
        f"The {result.metric} is {result.search_error:.3g} on the inputs searched and {result.held_out_error:.3g} "
        + (f"on those held out; the budget is {goal:g}." if bits is None else "on those held out."),
    ]
    if is_timed:
        lines.append(f"Time: {1e3 * result.seconds:.3g} ms, from {1e3 * result.wide_seconds:.3g} ms")
    if result.tightened:
        lines.append(f"The held-out inputs turned down {result.tightened} smaller recipes first.")
    if result.is_seeded:
        lines.append("These inputs were seeded. Real ones give another error; pass them with --calibration.")
    lines.append(f"Wrote {output}" if output else "Pass -o recipe.toml to keep the recipe.")
    echo_result(asdict(result) | {"recipe": to_table(result.recipe), "mix": result.mix}, *lines)
