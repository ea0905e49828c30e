"""The arguments and options that several commands share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeAlias

import click

Command: TypeAlias = Callable[..., None]


def stacked(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def source(command: Command) -> Command:
    """MODEL, and an adapter that goes wherever it does."""

    @click.argument("source", metavar="MODEL")
    @click.option("--adapter", metavar="FOLDER", help="A PEFT LoRA adapter to merge into a checkpoint's weights.")
    @wraps(command)
    def with_adapter(*, source: str, adapter: str | None, **others: Any) -> None:
        if adapter is not None:
            from lowfp_compiler.model.source_files import adapted

            source = adapted(source, adapter)
        command(source=source, **others)

    return with_adapter


recipe = click.option("--recipe", help="A preset, such as int8-block+int8 (see `lowfp recipes`), or a TOML file.")
recipes = click.option(
    "--recipe", "names", multiple=True, metavar="RECIPE", help="A preset or a file. May be repeated."
)
threads = click.option("--threads", type=int, help="How many threads to use. [default: every core]")
target = click.option("--target", help="A CPU, such as x86-64-v3, x86-64-v4-vnni or aarch64. [default: host]")
calibration = click.option(
    "--calibration",
    multiple=True,
    metavar="PATH",
    callback=lambda ctx, option, paths: paths or None,
    help="Typical inputs: an .npz file, a folder of them, or a text file.",
)
page_bytes = click.option(
    "--page-bytes", type=int, help="Pack weights in pages of this size, each with its own scales."
)
expert_memory = click.option(
    "--expert-memory", metavar="SIZE", help="The most memory for experts, such as 128MB. The others stay on disk."
)
compiling = stacked(source, recipe, threads, target, calibration)
model = stacked(compiling, page_bytes, expert_memory)

wire = click.option("--wire", help="How values travel between ranks: full, bf16, e4m3,block=64 and so on.")
parallel = stacked(
    click.option("--tensor-parallel", is_flag=True, help="Split the model among the ranks that mpiexec started."),
    click.option("--expert-parallel", is_flag=True, help="Divide only the experts among those ranks."),
    wire,
)
train = click.option(
    "--train", metavar="LOSS", help="Take the model's training step, with the loss cross-entropy, mse or output."
)
size = click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="A dimension of the seeded inputs.")
fixed_size = click.option(
    "--size", "fixed_sizes", multiple=True, metavar="NAME=N", help="Fix a symbolic dimension, such as batch=1."
)


def _note_json(ctx: click.Context, option: click.Parameter, is_given: bool) -> None:
    ctx.meta["json"] = is_given


def wants_json() -> bool:
    return bool(click.get_current_context().meta["json"])


json = click.option("--json", is_flag=True, expose_value=False, callback=_note_json, help="Print the figures as JSON.")


def output(help: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help=help)


def inputs(command: Command) -> Command:
    """Gives the command the INPUTS and the values of --input together, as `files`."""

    @click.argument("files", nargs=-1, metavar="[INPUTS]...")
    @click.option(
        "-i", "--input", "--inputs", "more_files", multiple=True, metavar="FILE", help="The same as one of INPUTS."
    )
    @wraps(command)
    def with_files(files: tuple[str, ...], more_files: tuple[str, ...], **others: Any) -> None:
        command(files=files + more_files, **others)

    return with_files
