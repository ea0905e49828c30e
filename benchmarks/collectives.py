"""Races the FP8 all-reduce against MPI's own in float32, on two ranks. Prints the table of docs/ranks.md.

The rate-limited links are two network namespaces on this machine, which takes root, `ip` and `tc`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from tabulate import tabulate

WIRES = ("full", "bf16", "e4m3")


def over_tcp(device):
    return {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": device}


def measure(elements, rounds):
    from mpi4py import MPI

    import lowfp_compiler as lowfp

    world = MPI.COMM_WORLD
    parts = [np.random.default_rng(rank).standard_normal(elements, np.float32) for rank in range(world.size)]
    x, exact = parts[world.rank], np.sum(parts, 0, np.float64)

    def mpis_own():
        total = np.empty_like(x)
        world.Allreduce(x, total)
        return total

    calls = {"MPI": mpis_own} | {
        wire: lambda r=ranks: r.all_reduce(x) for wire in WIRES if (ranks := lowfp.Ranks(wire, 1))
    }
    errors = {name: float(np.linalg.norm(call() - exact) / np.linalg.norm(exact)) for name, call in calls.items()}
    if max(errors.values()) > 0.04:
        raise SystemExit(f"a sum is wrong: {errors}")
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            world.Barrier()
            started = time.perf_counter()
            call()
            times[name].append(world.allreduce(time.perf_counter() - started, MPI.MAX))
    if world.rank == 0:
        print(
            json.dumps({"seconds": {name: statistics.median(each) for name, each in times.items()}, "errors": errors})
        )


def launch(elements, rounds, environment, prefixes=((), ())):
    rank = [sys.executable, __file__, "--as-rank", "--elements", str(elements), "--rounds", str(rounds)]
    line = [
        Path(sys.executable).with_name("mpiexec"),
        "-n",
        "1",
        *prefixes[0],
        *rank,
        ":",
        "-n",
        "1",
        *prefixes[1],
        *rank,
    ]
    return json.loads(subprocess.run(line, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def limited_link(gbit_per_s):
    """Gives the start of a command in each of two namespaces, which a veth pair joins."""
    ends = [f"lowfp{os.getpid()}{side}" for side in "ab"]

    def run(line):
        subprocess.run(line.split(), check=True, capture_output=True)

    with ExitStack() as cleanup:
        for end in ends:
            run(f"ip netns add {end}")
            cleanup.callback(run, f"ip netns delete {end}")
        run(f"ip link add wire netns {ends[0]} type veth peer name wire netns {ends[1]}")
        for host, end in enumerate(ends, 1):
            run(f"ip -n {end} address add 198.51.100.{host}/24 dev wire")
            run(f"ip -n {end} link set wire up")
            run(f"tc -n {end} qdisc add dev wire root tbf rate {gbit_per_s}gbit burst 256kb latency 100ms")
        # MPI passes over a link that has not reported its carrier yet.
        time.sleep(2)
        yield [("ip", "netns", "exec", end) for end in ends]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, nargs="+", default=[2**12, 2**22])
    parser.add_argument("--gbit", type=float, nargs="*", default=[10, 5, 1])
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return measure(arguments.elements[0], arguments.rounds)

    results = {}
    for elements in arguments.elements:
        results["shared memory", elements] = launch(elements, arguments.rounds, {})
        results["TCP, loopback", elements] = launch(elements, arguments.rounds, over_tcp("lo"))
    for rate in arguments.gbit:
        with ExitStack() as stack:
            try:
                prefixes = stack.enter_context(limited_link(rate))
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"No rate-limited link: {error}")
                break
            results[f"TCP, {rate:g} Gb/s", elements] = launch(elements, arguments.rounds, over_tcp("wire"), prefixes)

    rows = [
        [
            link,
            size,
            *(1e3 * s for s in each["seconds"].values()),
            f"{each['seconds']['MPI'] / each['seconds']['e4m3']:.2f}x",
        ]
        for (link, size), each in results.items()
    ]
    headers = ["Link", "Values", "MPI float32 (ms)", *(f"`{wire}` (ms)" for wire in WIRES), "`e4m3` against MPI"]
    print(tabulate(rows, headers, "github", floatfmt=".3g", intfmt=","))
    shared = results["shared memory", elements]
    print("Relative errors:", ", ".join(f"{name} {error:.1e}" for name, error in shared["errors"].items()))
    # The link carries 4 bytes a value, or 130 for each 128. All of our time in shared memory counts as overhead.
    saved_bits = 8 * elements * (4 - 130 / 128)
    return print(f"Modelled: e4m3 pays below at least {saved_bits / shared['seconds']['e4m3'] / 1e9:.0f} Gb/s")


if __name__ == "__main__":
    main()
