"""Races lowfp against its peers, and prints the figures of docs/benchmarks.md. Run it with nothing else running."""

# ruff: noqa: E402
import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

# Some machines pin OpenBLAS to an old kernel, which would flatter us. It reads these when NumPy is imported.
for _pin in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_pin, None)

import basics
import chart
import decoders
import divergence
import matmuls
import networks
import overview
import page
import workbench
import zoo
from harness import WrongResult
from rows import line, table
from threadpoolctl import threadpool_limits

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.performance import machine
from lowfp_compiler.runtime.limits import thread_count

# The suites' own targets are for one thread. More threads share one memory bus, so there we only must not be behind.
THREADED_TARGET = 1.0
DIVERGENCE = "smollm-kl"


def parse_arguments(names):
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The suites: {', '.join(names)}.")
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="NAME",
        default=names,
        help="suites to run; half of a name, such as gemv or nbits4, selects all the suites that have it",
    )
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, thread_count(None)}))
    parser.add_argument(
        "--chart",
        type=Path,
        default=Path("build/time-against-error.svg"),
        help="where to draw the matmuls' time against their error (default: %(default)s)",
    )
    parser.add_argument("--write", action="store_true", help="put the rows in this CPU's table in docs/benchmarks.md")
    arguments = parser.parse_args()
    selected = {word: [name for name in names if word in (name, *name.split("-"))] for word in arguments.only}
    if unknown := [word for word, found in selected.items() if not found]:
        parser.error(f"there is no suite {unknown[0]}; these are: {', '.join(names)}")
    arguments.only = [name for name in names if any(name in found for found in selected.values())]
    return arguments


def measure(suite, thread_counts):
    for threads in thread_counts:
        with threadpool_limits(threads):
            for row in suite(threads):
                yield (
                    replace(row, target=THREADED_TARGET) if threads > 1 and row.target and not row.keeps_target else row
                )


def printed(rows):
    for row in rows:
        print(line(row), flush=True)
        yield row


def main():
    modules = matmuls, networks, zoo, decoders, workbench, basics
    suites = {name: suite for module in modules for name, suite in module.suites().items()}
    arguments = parse_arguments([*suites, DIVERGENCE])
    logging.disable(logging.WARNING)

    # A virtual machine may hide AMX, which changes the peers' times and ours.
    cpu = find_target("host").cpu + (" with AMX" if find_target("x86-64-v4-amx").runs_here else "")
    print(f"CPU: {cpu}")
    for threads in arguments.threads:
        bandwidth, peak = machine.read_bandwidth(threads), machine.fma_peak(threads)
        print(f"{threads} threads: reads {bandwidth / 1e9:.1f} GB/s, peaks at {peak / 1e9:.0f} GFLOP/s", flush=True)
    rows, divergences, failed = [], [], []
    for name in arguments.only:
        print(f"\n{name}", flush=True)
        try:
            if name == DIVERGENCE:
                # The thread count changes no bit, so once is enough.
                divergences += printed(divergence.smollm(max(arguments.threads)))
            else:
                rows += printed(measure(suites[name], arguments.threads))
                if arguments.write:
                    page.write(rows, cpu)
                    overview.write()
        except (LowfpError, WrongResult) as error:
            print(f"FAILED: {error}", flush=True)
            failed.append(name)

    for each in filter(None, (rows, divergences)):
        print(f"\n{table(each)}")
    if charted := [row for row in rows if row.panel]:
        chart.draw(charted, arguments.chart)
        print(f"\nTime against error: {arguments.chart}")
    if failed:
        raise SystemExit(f"These suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
