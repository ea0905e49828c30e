"""`lowfp trace` and `lowfp diff`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_result, echo_verdict, feeds_or_sample, open_model, table
from lowfp_compiler.errors import LowfpError

if TYPE_CHECKING:
    from lowfp_compiler.traces.trace import Trace

_tracing_options = options.stacked(
    options.threads,
    options.calibration,
    options.size,
    click.option("--prompt", help="For a language model, the text to run, in place of INPUTS."),
    click.option("--match", multiple=True, default=["*"], metavar="PATTERN", help="The layers to take. [default: all]"),
)


def _traced(
    files: Sequence[str], sizes: Sequence[str], prompt: str | None, match: Sequence[str], **how: Any
) -> "Trace":
    from lowfp_compiler.api.language_model import LanguageModel

    model = open_model(**how, lazy=True)
    if prompt is None:
        return model.trace(feeds_or_sample(model, files, sizes), match)
    if files or sizes or not model.texts:
        raise LowfpError("--prompt is for a language model, and takes the place of INPUTS and --size")
    lm = LanguageModel(model)
    return lm.trace(lm.text.encode(prompt), match)


@click.command()
@options.source
@options.inputs
@options.recipe
@_tracing_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .safetensors file, or a folder for hex files.")
@click.option("--format", type=click.Choice(["safetensors", "hex"]), help="[default: hex if the output has no suffix]")
@options.json
def trace(output: Path | None, format: str | None, **how: Any) -> None:
    """Write golden values: each layer's inputs, codes, scales and outputs, on INPUTS or on seeded ones."""
    if format and not output:
        raise LowfpError("--format is for a file; also give -o")
    found = _traced(**how)
    if output:
        found.save(output, format)
    rows = [{"name": name, "type": found.elements[name].name, "shape": list(found[name].shape)} for name in found]
    echo_result(rows, f"Wrote {len(rows)} tensors to {output}" if output else table(rows, disable_numparse=True))


@click.command()
@options.source
@options.inputs
@click.option("--recipe", "recipes", multiple=True, help="Give two to compare them, or one beside --trace.")
@click.option(
    "--trace", "theirs", type=click.Path(path_type=Path), help="A .safetensors file or a folder of hex files."
)
@_tracing_options
@options.json
def diff(recipes: tuple[str, ...], theirs: Path | None, **how: Any) -> None:
    """Name the first layer at which two recipes differ, or ours and a trace made elsewhere. If any does, exit 1."""
    from lowfp_compiler.traces.diff import diff as compare

    if len(recipes) not in ((0, 1) if theirs else (2,)):
        raise LowfpError("give two recipes, as --recipe A --recipe B, or at most one with --trace PATH")
    ours, *others = (_traced(recipe=recipe, **how) for recipe in recipes or [None])
    echo_verdict(compare(ours, theirs or others[0]))
