"""What several commands do: open a model, find its inputs, and print a result."""

import io
import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from lowfp_compiler import progress
from lowfp_compiler.cli.options import wants_json
from lowfp_compiler.errors import LowfpError

if TYPE_CHECKING:
    from lowfp_compiler.api.model import Model
    from lowfp_compiler.formats.wide import Array
    from lowfp_compiler.lm.checkpoint.folder import Checkpoint
    from lowfp_compiler.traces.diff import TraceDiff
    from lowfp_compiler.verify.report import Report


def _parse_sizes(texts: Sequence[str]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(name and value.strip().isdecimal() for name, _, value in pairs):
        raise LowfpError("write --size as NAME=N, such as --size batch=8")
    return {name.strip(): int(value) for name, _, value in pairs}


def with_ranks(
    tensor_parallel: bool = False, expert_parallel: bool = False, wire: str | None = None, **settings: Any
) -> dict[str, Any]:
    """Compile settings, with the MPI ranks if either flag is set. Then only rank 0 prints, though all report errors."""
    if tensor_parallel and expert_parallel:
        raise LowfpError("give --tensor-parallel or --expert-parallel, not both")
    if not (tensor_parallel or expert_parallel):
        if wire is not None:
            raise LowfpError("--wire is for --tensor-parallel or --expert-parallel")
        return settings
    from lowfp_compiler.api.ranks import Ranks

    ranks = Ranks(wire)
    if ranks.rank:
        progress.shown.set(False)
        click.get_current_context().with_resource(redirect_stdout(io.StringIO()))
    return settings | {"ranks": ranks, "expert_parallel": expert_parallel}


def open_model(source: "str | Checkpoint", threads: int | None, lazy: bool = False, **how: Any) -> "Model":
    """`how` has the values of the command's other options for compiling."""
    train, fixed_sizes = how.pop("train", None), how.pop("fixed_sizes", ())
    settings = with_ranks(**how)
    if train:
        from lowfp_compiler.api.trainer import Trainer

        if fixed_sizes or any(map(settings.get, ("calibration", "page_bytes", "expert_memory", "ranks"))):
            raise LowfpError("a training step takes no --calibration, --page-bytes, --expert-memory, --size or ranks")
        return Trainer(source, train, how["recipe"], threads=threads, target=how["target"]).model
    from lowfp_compiler.api.model import Model
    from lowfp_compiler.model.settings import CompileSettings

    return Model(source, CompileSettings(origin=source, sizes=_parse_sizes(fixed_sizes), **settings), threads, lazy)


def feeds_or_sample(model: "Model", files: Sequence[str], sizes: Sequence[str]) -> "dict[str, Array]":
    from lowfp_compiler.cli.feeds import read_feeds

    if files and sizes:
        raise LowfpError("--size is for seeded inputs; the files have sizes of their own")
    return read_feeds(model, files) if files else model.sample_inputs(_parse_sizes(sizes))


def table(rows: Any, headers: Sequence[str] = "keys", **style: Any) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers, **style)


def echo_json(figures: Any) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        # JSON has no NaN or infinity.
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    click.echo(json.dumps(finite(figures), indent=2))


def echo_result(figures: Any, *lines: str) -> None:
    """Prints the figures if --json was given, and else the lines."""
    if wants_json():
        echo_json(figures)
    else:
        click.echo("\n".join(lines))


def echo_verdict(result: "Report | TraceDiff") -> None:
    """Prints what a comparison found, and exits 1 if that is a mismatch."""
    echo_result(result.to_json(), str(result))
    if not result.ok:
        raise click.exceptions.Exit(1)


def tolerate_any_console() -> None:
    """A character that the console's encoding lacks is printed as a question mark."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        is_unicode = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_unicode else "replace")
