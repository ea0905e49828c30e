"""The options that several commands share."""

import io
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, TypeVar

import click

from lowfp_compiler import progress
from lowfp_compiler.errors import LowfpError

if TYPE_CHECKING:
    from lowfp_compiler.api.model import Model
    from lowfp_compiler.api.ranks import Ranks
    from lowfp_compiler.lm.checkpoint.folder import Checkpoint
    from lowfp_compiler.traces.diff import TraceDiff
    from lowfp_compiler.verify.report import Report

F = TypeVar("F", bound=Callable[..., Any])

recipe_option = click.option("--recipe", help="A preset, such as e4m3 or e4m3-block+act, or a TOML file.")
threads_option = click.option("--threads", type=int, help="How many threads to use. [default: every core]")
target_option = click.option("--target", help="A CPU, such as x86-64-v3, x86-64-v4-vnni or aarch64. [default: host]")
calibration_option = click.option(
    "--calibration",
    multiple=True,
    metavar="PATH",
    help="Typical inputs: an .npz file, a folder of them, or a text file.",
)
expert_memory_option = click.option(
    "--expert-memory", metavar="SIZE", help="The most memory for experts, such as 128MB. The others stay on disk."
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
    expert_memory_option,
)

input_options = _stacked(
    click.argument("files", nargs=-1, metavar="[INPUTS]..."),
    click.option(
        "-i", "--input", "--inputs", "more_files", multiple=True, metavar="FILE", help="The same as one of INPUTS."
    ),
)

wire_option = click.option("--wire", help="How values travel between ranks: full, bf16, e4m3,block=64 and so on.")
parallel_options = _stacked(
    click.option("--tensor-parallel", is_flag=True, help="Split the model among the ranks that mpiexec started."),
    click.option("--expert-parallel", is_flag=True, help="Divide only the experts among those ranks."),
    wire_option,
)
train_option = click.option(
    "--train", metavar="LOSS", help="Take the model's training step, with the loss cross-entropy, mse or output."
)
size_option = click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="A dimension of the seeded inputs.")
fixed_size_option = click.option(
    "--size", "fixed_sizes", multiple=True, metavar="NAME=N", help="Fix a symbolic dimension, such as batch=1."
)


def parse_sizes(texts: Sequence[str]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(name and value.strip().isdecimal() for name, _, value in pairs):
        raise LowfpError("write --size as NAME=N, such as --size batch=8")
    return {name.strip(): int(value) for name, _, value in pairs}


def join_ranks(tensor_parallel: bool, wire: str | None, expert_parallel: bool = False) -> "Ranks | None":
    """Joins the MPI ranks if either flag is set. After that only rank 0 prints, though all report errors."""
    if tensor_parallel and expert_parallel:
        raise LowfpError("give --tensor-parallel or --expert-parallel, not both")
    if not (tensor_parallel or expert_parallel):
        if wire is not None:
            raise LowfpError("--wire is for --tensor-parallel or --expert-parallel")
        return None
    from lowfp_compiler.api.ranks import Ranks

    ranks = Ranks(wire)
    if ranks.rank:
        progress.shown.set(False)
        click.get_current_context().with_resource(redirect_stdout(io.StringIO()))
    return ranks


def open_model(
    source: "str | Checkpoint",
    recipe: str | None,
    threads: int | None,
    target: str | None,
    calibration: tuple[str, ...],
    page_bytes: int | None = None,
    lazy: bool = False,
    train: str | None = None,
    tensor_parallel: bool = False,
    wire: str | None = None,
    expert_memory: str | None = None,
    expert_parallel: bool = False,
    fixed_sizes: Sequence[str] = (),
) -> "Model":
    ranks = join_ranks(tensor_parallel, wire, expert_parallel)
    if train:
        from lowfp_compiler.api.trainer import Trainer

        if calibration or page_bytes or expert_memory or ranks or fixed_sizes:
            raise LowfpError("a training step takes no --calibration, --page-bytes, --expert-memory, --size or ranks")
        return Trainer(source, train, recipe, threads=threads, target=target).model
    from lowfp_compiler.api.model import Model
    from lowfp_compiler.model.settings import CompileSettings

    experts: dict[str, Any] = {"expert_memory": expert_memory, "expert_parallel": expert_parallel}
    sizes = parse_sizes(fixed_sizes)
    settings = CompileSettings(recipe, target, calibration or None, page_bytes, source, ranks, sizes=sizes, **experts)
    return Model(source, settings, threads, lazy)


def echo_json(figures: Any) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        # JSON has no NaN or infinity.
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    click.echo(json.dumps(finite(figures), indent=2))


def echo_verdict(result: "Report | TraceDiff", as_json: bool) -> None:
    """Prints what a comparison found, and exits 1 if that is a mismatch."""
    if as_json:
        echo_json(result.to_json())
    else:
        click.echo(result)
    if not result.ok:
        raise click.exceptions.Exit(1)


def tolerate_any_console() -> None:
    """A character that the console's encoding lacks is printed as a question mark."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        is_unicode = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_unicode else "replace")
