"""The options that several commands share."""

import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from lowfp_compiler.errors import LowfpError

if TYPE_CHECKING:
    from lowfp_compiler.api.model import Model

F = TypeVar("F", bound=Callable[..., Any])

recipe_option = click.option("--recipe", help="A preset, such as e4m3 or e4m3-block+act, or a TOML file.")
threads_option = click.option("--threads", type=int, help="How many threads to use. [default: every core]")
target_option = click.option("--target", help="host, x86-64-v2, x86-64-v3, x86-64-v4 or aarch64. [default: host]")
calibration_option = click.option(
    "--calibration",
    multiple=True,
    metavar="PATH",
    help="Typical inputs: an .npz file, a folder of them, or a text file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")


def _stacked(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


model_options = _stacked(
    click.argument("source", metavar="MODEL"),
    recipe_option,
    threads_option,
    target_option,
    calibration_option,
    click.option("--page-bytes", type=int, help="Pack weights in pages of this size, each with its own scales."),
)

input_options = _stacked(
    click.argument("files", nargs=-1, metavar="[INPUTS]..."),
    click.option(
        "-i", "--input", "--inputs", "more_files", multiple=True, metavar="FILE", help="The same as one of INPUTS."
    ),
)

train_option = click.option(
    "--train", metavar="LOSS", help="Take the model's training step, with the loss cross-entropy, mse or output."
)
size_option = click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="A dimension of the seeded inputs.")


def open_model(
    source: str,
    recipe: str | None,
    threads: int | None,
    target: str | None,
    calibration: tuple[str, ...],
    page_bytes: int | None = None,
    lazy: bool = False,
    train: str | None = None,
) -> "Model":
    if train:
        from lowfp_compiler.api.trainer import Trainer

        if calibration or page_bytes:
            raise LowfpError("a training step takes neither --calibration nor --page-bytes")
        return Trainer(source, train, recipe, threads=threads, target=target).model
    from lowfp_compiler.api.model import open_model

    return open_model(source, recipe, threads, target, calibration or None, lazy, page_bytes)


def echo_json(figures: Any) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        # JSON has no NaN or infinity.
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    click.echo(json.dumps(finite(figures), indent=2))
