"""`lowfp bench`."""

import statistics
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_result, feeds_or_sample, open_model, table
from lowfp_compiler.progress import progress

if TYPE_CHECKING:
    from lowfp_compiler.api.model import Model
    from lowfp_compiler.performance.profile import KernelTime


@click.command()
@options.model
@options.inputs
@options.size
@click.option("--runs", type=click.IntRange(min=1), default=30, show_default=True, help="How many calls to time.")
@click.option("--profile", is_flag=True, help="Time each layer, against this machine's limits.")
@options.json
def bench(files: tuple[str, ...], sizes: tuple[str, ...], runs: int, profile: bool, **how: Any) -> None:
    """Time a model on INPUTS or on seeded ones. With a recipe, the graph as written is timed beside it."""
    from lowfp_compiler.performance.profile import time_in_turns

    model = open_model(**how, lazy=True)
    feeds = feeds_or_sample(model, files, sizes)
    if profile:
        return _profile(model, feeds, runs)
    models = {how["recipe"] or "as written": model}
    if how["recipe"]:
        models["as written"] = open_model(how["source"], how["threads"], recipe=None, target=how["target"])
    calls = {name: partial(each.run, feeds) for name, each in models.items()}
    rows = []
    # The first call of each only warms up.
    for name, (_, *seconds) in time_in_turns(calls, progress(range(runs + 1), "timing")).items():
        ms = [1e3 * each for each in seconds]
        rows.append({"recipe": name, "median_ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)})
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    cpu = model.compilation.target.cpu
    inputs = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    figures = {"cpu": cpu, "threads": model.threads, "inputs": shapes, "runs": runs, "results": rows}
    return echo_result(figures, f"{cpu}, {model.threads} threads, {runs} runs; {inputs}", table(rows, floatfmt=".4g"))


def _profile(model: "Model", feeds: dict[str, Any], runs: int) -> None:
    from lowfp_compiler.performance import machine

    kernels = model.profile(feeds, runs)
    bandwidth, peak = machine.read_bandwidth(model.threads), machine.fma_peak(model.threads)
    # Models of other hardware have no instruction whose peak to compare with.
    dots = {k.dot.name: k.dot for k in kernels if k.dot and not k.dot.has_long_steps}
    peaks = {name: machine.dot_peak(dot, model.threads) for name, dot in dots.items()}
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
            "% of peak": 100 * k.operations / k.seconds / peaks[k.dot.name] if k.dot and k.dot.name in peaks else None,
            "plan": k.plan,
        }
        for k in kernels
        if k.seconds
    ]
    limits = f"reads {bandwidth / 1e9:.1f} GB/s from memory and peaks at {peak / 1e9:.0f} GFLOP/s in float32"
    echo_result(
        {"read_gb_per_s": bandwidth / 1e9, "peak_gflop_per_s": peak / 1e9, "total_ms": 1e3 * total, "layers": rows},
        table(rows, floatfmt=".1f", disable_numparse=[0] if rows else True),
        f"\n{1e3 * total:.3g} ms in all. On {model.threads} threads this machine {limits}.",
        *(f"The dot kernel {name} peaks at {rate / 1e9:.0f} G operations a second." for name, rate in peaks.items()),
        "A share of bandwidth is of the cache, or the memory, that the bytes fit in.",
    )
