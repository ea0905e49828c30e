"""`lowfp build` and `lowfp export`, which write a model for use without lowfp."""

from pathlib import Path
from typing import Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import open_model
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.exports.layouts import CHECKPOINT_LAYOUTS, GRAPH_LAYOUTS


@click.command()
@options.compiling
@options.page_bytes
@options.fixed_size
@click.option("--name", default="model", show_default=True, help="Names the files, and starts each C function's name.")
@click.option("-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="A folder.")
def build(output: Path, name: str, **how: Any) -> None:
    """Write a model as a C library, which needs no Python.

    The folder gets NAME.h, NAME.o, NAME.weights, and libNAME.so if there is a linker. The code gives the same bits as
    `lowfp run`. By default it uses all that this CPU has; --target builds for older or other ones.
    """
    for file in open_model(**how, lazy=True).build(output, name):
        click.echo(f"Wrote {file}")


@click.command()
@options.model
@options.fixed_size
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="An .onnx, .mlir or .gguf file, or a new folder.",
)
@click.option(
    "--layout",
    type=click.Choice([*GRAPH_LAYOUTS, *CHECKPOINT_LAYOUTS, "gguf"], case_sensitive=False),
    help="How the model is stored. [default: qdq for .onnx, linalg for .mlir, gguf for .gguf, block-fp8 for a folder]",
)
def export(output: Path, layout: str | None, **how: Any) -> None:
    """Write a model for other tools.

    A graph becomes ONNX: standard Q/DQ, or with onnxruntime's MatMulNBits. Or it becomes upstream MLIR (linalg), for
    compilers such as IREE. A language model's checkpoint becomes a folder for transformers and vLLM: block FP8, or
    compressed-tensors with any mix of FP8, integers, NVFP4 and MXFP4. Or it becomes a GGUF file for llama.cpp and
    Ollama, in any mix of GGUF's own types.
    """
    from lowfp_compiler.exports.checkpoints import block_fp8, compressed
    from lowfp_compiler.exports.checkpoints.exporter import CheckpointLayout, export_checkpoint
    from lowfp_compiler.exports.checkpoints.folder import exportable_checkpoint
    from lowfp_compiler.model.source_files import is_checkpoint
    from lowfp_compiler.recipes.recipe_file import find_recipe, to_json

    suffix = output.suffix.lower()
    if layout == "gguf" or (suffix == ".gguf" and layout is None):
        _export_gguf(output, **how)
    elif (suffix in (".onnx", ".mlir") and layout not in CHECKPOINT_LAYOUTS) or layout == "linalg":
        open_model(**how, lazy=True).export(output, layout)
    elif (
        not is_checkpoint(how["source"])
        or suffix in (".onnx", ".mlir", ".safetensors", ".lowfp", ".gguf")
        or layout in GRAPH_LAYOUTS
    ):
        raise LowfpError(
            "a graph is exported to a file that ends in .onnx, as qdq or matmul-nbits, or in .mlir; and a language "
            f"model's checkpoint to a folder, as {' or '.join(CHECKPOINT_LAYOUTS)}, or to a .gguf file"
        )
    elif how["fixed_sizes"]:
        raise LowfpError("--size is for an ONNX model; a checkpoint has no dimensions to fix")
    elif how["calibration"] and layout != "compressed-tensors":
        raise LowfpError("block FP8 has no place for what calibration finds; use --layout compressed-tensors")
    else:
        chosen: CheckpointLayout = compressed if layout == "compressed-tensors" else block_fp8
        # The folder is read once, so that the codes and the tensors that stay wide are of one checkpoint.
        checkpoint = exportable_checkpoint(how["source"], output)
        recipe = chosen.storable_recipe(find_recipe(how["recipe"] or chosen.DEFAULT_RECIPE), checkpoint)
        how.update(source=checkpoint, recipe=to_json(recipe))
        model = open_model(**how, lazy=True)
        export_checkpoint(chosen, checkpoint, model.compilation.at("apply-recipe"), output, model.threads)
    click.echo(f"Wrote {output}")


def _export_gguf(output: Path, source: str, recipe: str | None, **how: Any) -> None:
    from lowfp_compiler.exports.gguf.exporter import DEFAULT_RECIPE, GgufExport
    from lowfp_compiler.model.source_files import is_checkpoint
    from lowfp_compiler.recipes.recipe_file import find_recipe, to_json

    if not is_checkpoint(source) or how["fixed_sizes"]:
        raise LowfpError("a GGUF file is made from a language model's checkpoint or GGUF file, and takes no --size")
    export = GgufExport(source, chosen := find_recipe(recipe or DEFAULT_RECIPE), output)
    model = open_model(export.checkpoint, recipe=to_json(chosen), lazy=True, **how)
    export.write(model.compilation.at("apply-recipe"), model.threads)
