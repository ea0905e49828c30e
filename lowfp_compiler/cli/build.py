"""`lowfp build`."""

from pathlib import Path
from typing import Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import open_model


@click.command()
@options.source
@options.recipe
@options.threads
@options.target
@options.calibration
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
