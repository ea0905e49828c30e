"""`lowfp bench`."""

import statistics
import time
from typing import TYPE_CHECKING, Any

import click

from lowfp_compiler.cli.common import echo_json, input_options, json_option, model_options, open_model, size_option
from lowfp_compiler.progress import progress

if TYPE_CHECKING:
    from lowfp_compiler.api.model import Model
    from lowfp_compiler.performance.profile import KernelTime


@click.command()
@model_options
@input_options
@size_option
@click.option("--runs", type=click.IntRange(min=1), default=30, show_default=True, help="How many calls to time.")
@click.option("--profile", is_flag=True, help="Time each layer, against this machine's limits.")
@json_option
def bench(
    files: tuple[str, ...],
    more_files: tuple[str, ...],
    sizes: tuple[str, ...],
    runs: int,
    profile: bool,
    as_json: bool,
    **how: Any,
) -> None:
    """Time a model on INPUTS or on seeded ones. With a recipe, the graph as written is timed beside it."""
    from tabulate import tabulate

    from lowfp_compiler.cli.feeds import feeds_or_sample

    model = open_model(**how, lazy=True)
    feeds = feeds_or_sample(model, files + more_files, sizes)
    if profile:
        return _profile(model, feeds, runs, as_json)
    models = {how["recipe"] or "as written": model}
    if how["recipe"]:
        models["as written"] = open_model(how["source"], None, how["threads"], how["target"], ())
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in progress(range(runs + 1), "timing"):
        for name, each in models.items():
            started = time.perf_counter()
            each.run(feeds)
            times[name].append(1e3 * (time.perf_counter() - started))

    # The first call of each only warms up.
    rows = [
        {"recipe": name, "median_ms": statistics.median(ms[1:]), "min_ms": min(ms[1:]), "max_ms": max(ms[1:])}
        for name, ms in times.items()
    ]
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    cpu = model.compilation.target.cpu
    if as_json:
        return echo_json({"cpu": cpu, "threads": model.threads, "inputs": shapes, "runs": runs, "results": rows})
    click.echo(
        f"{cpu}, {model.threads} threads, {runs} runs; "
        + ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    )
    return click.echo(tabulate(rows, "keys", floatfmt=".4g"))


def _profile(model: "Model", feeds: dict[str, Any], runs: int, as_json: bool) -> None:
    from tabulate import tabulate

    from lowfp_compiler.performance import machine

    kernels = model.profile(feeds, runs)
    bandwidth, peak = machine.read_bandwidth(model.threads), machine.fma_peak(model.threads)
    total = sum(kernel.seconds for kernel in kernels)
    all_weights = sum(kernel.weight_bytes for kernel in kernels)

    def least_seconds(kernel: "KernelTime") -> float:
        """Weights come from the cache or memory that holds all of them; other bytes from one that holds those."""
        others = kernel.moved - kernel.weight_bytes
        parts = (kernel.weight_bytes, all_weights), (others, others)
        return sum(count / machine.bandwidth_within(model.threads, held) for count, held in parts)

    rows = [
        {
            "layer": k.layer,
            "kernel": k.kernel,
            "us": 1e6 * k.seconds,
            "% of time": 100 * k.seconds / total,
            "GB/s": k.moved / k.seconds / 1e9,
            "% of bandwidth": 100 * least_seconds(k) / k.seconds,
            "GFLOP/s": k.operations / k.seconds / 1e9,
            "% of peak": 100 * k.operations / k.seconds / peak if k.is_float32 else None,
            "plan": k.plan,
        }
        for k in kernels
        if k.seconds
    ]
    if as_json:
        return echo_json(
            {"read_gb_per_s": bandwidth / 1e9, "peak_gflop_per_s": peak / 1e9, "total_ms": 1e3 * total, "layers": rows}
        )
    click.echo(tabulate(rows, "keys", floatfmt=".1f", disable_numparse=[0] if rows else True))
    limits = f"reads {bandwidth / 1e9:.1f} GB/s from memory and peaks at {peak / 1e9:.0f} GFLOP/s in float32"
    return click.echo(
        f"\n{1e3 * total:.3g} ms in all. On {model.threads} threads this machine {limits}.\n"
        "A share of bandwidth is of the cache, or the memory, that the bytes fit in."
    )
