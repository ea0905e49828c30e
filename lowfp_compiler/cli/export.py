"""`lowfp export`."""

from pathlib import Path
from typing import Any

import click

from lowfp_compiler.cli.common import fixed_size_option, model_options, open_model
from lowfp_compiler.errors import LowfpError


@click.command()
@model_options
@fixed_size_option
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="An .onnx file, or a new folder.")
def export(output: Path, **how: Any) -> None:
    """Write a model for other tools.

    A graph becomes Q/DQ ONNX. A language model's checkpoint becomes a block-FP8 safetensors folder.
    """
    from lowfp_compiler.api.stored import is_checkpoint
    from lowfp_compiler.lm.export import export_checkpoint
    from lowfp_compiler.recipes.recipe_file import find_recipe

    if output.suffix.lower() == ".onnx":
        open_model(**how, lazy=True).export(output)
    elif is_checkpoint(how["source"]) and output.suffix.lower() not in (".safetensors", ".lowfp"):
        if how["fixed_sizes"]:
            raise LowfpError("--size is for an ONNX model; a checkpoint has no dimensions to fix")
        export_checkpoint(how["source"], find_recipe(how["recipe"] or "e4m3-block"), output, how["threads"])
    else:
        raise LowfpError(
            "a graph is exported to a file that ends in .onnx, and a language model's checkpoint to a folder"
        )
    click.echo(f"Wrote {output}")
