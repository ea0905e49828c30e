"""The `lowfp` command."""

import warnings
from typing import Any

import click

from lowfp_compiler import __version__, progress
from lowfp_compiler.cli import (
    bench,
    cache,
    datapath,
    evaluate,
    export,
    formats,
    generate,
    models,
    recipes,
    report,
    trace,
    tune,
)
from lowfp_compiler.cli.common import tolerate_any_console
from lowfp_compiler.errors import LowfpError, assigned, check_platform


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        tolerate_any_console()
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            check_platform()
            from lowfp_compiler.files.reading import tracking_sources

            with assigned(progress.shown, True), warnings.catch_warnings(), tracking_sources(set()):
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except LowfpError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="lowfp")
def main() -> None:
    """Compile low-precision tensor programs to native code, exactly.

    A MODEL is an .onnx, .mlir or .lowfp file, or hf:OWNER/NAME/path/in/repo.onnx.
    A language model is a checkpoint folder, or hf:OWNER/NAME.
    """


for _command in (
    models.compile_,
    models.run,
    models.ir,
    models.verify,
    trace.trace,
    trace.diff,
    bench.bench,
    generate.generate,
    export.build,
    export.export,
    tune.tune,
    report.report,
    evaluate.evaluate,
    datapath.datapath,
    recipes.recipes,
    formats.formats,
    cache.cache,
):
    main.add_command(_command)
