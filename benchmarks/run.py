"""Races lowfp against its peers, and prints the table of docs/performance.md. Run it with nothing else running."""

import argparse
import logging
import os
from functools import partial

# Some machines pin OpenBLAS to an old kernel, which would flatter us.
for _pin in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_pin, None)


def main():
    import decoders
    import matmuls
    import networks
    from tabulate import tabulate
    from threadpoolctl import threadpool_limits

    from lowfp_compiler.analysis import machine
    from lowfp_compiler.codegen.targets import find_target
    from lowfp_compiler.runtime.pool import thread_count

    suites = {
        case: partial(matmuls.matmul, case)
        for case in matmuls.CASES
        if "avx2" not in case or find_target("x86-64-v3").runs_here
    }
    suites |= {"minilm": networks.minilm, "resnet": networks.resnet, "smollm": decoders.smollm}
    suites |= {"call": matmuls.one_op, "encode": matmuls.encode}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, thread_count(None)}))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    print(f"CPU: {find_target('host').cpu}")
    for threads in arguments.threads:
        bandwidth, peak = machine.read_bandwidth(threads), machine.fma_peak(threads)
        print(f"{threads} threads: reads {bandwidth / 1e9:.1f} GB/s, peaks at {peak / 1e9:.0f} GFLOP/s", flush=True)
    rows = []
    for name in arguments.only:
        for threads in arguments.threads:
            with threadpool_limits(threads):
                rows += suites[name](threads)

    headers = ["Work", "Threads", "lowfp", "Fastest peer", "Ratio", "Target", "Our share"]
    print(f"\n{tabulate([row.cells() for row in rows], headers, 'github')}\n")
    beside = [
        [row.work, row.threads, each.name, each, f"{each.error:.1e}"]
        for row in rows
        if row.others
        for each in (row.ours, *row.peers, *row.others)
    ]
    print(tabulate(beside, ["Work", "Threads", "Contender", "Time", "Relative error"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
