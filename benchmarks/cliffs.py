"""Looks for cliffs: single ops and short chains, in seeded shapes, layouts and types, against onnxruntime.

Run it with nothing else running. It prints each case, then those under half of onnxruntime's speed, and fails if there
are any. Other seeds give other shapes.
"""

import argparse
import logging
import statistics
import tempfile
import timeit
from pathlib import Path

import cliff_cases
import numpy as np
import onnx
import onnx_quantizers
import peers

LEAST_RATIO = 0.5
ROUNDS, CALLS = 5, 3
# A last bit can flip a code, and onnxruntime's fused integer ops round in other places than the file says.
TOLERANCES = {"float32": 1e-4, "int8": 0.15}


def ratio_of(case, kind, threads, folder):
    """Our best time, and onnxruntime's over it."""
    model, feeds = case.model(), {"x": case.x}
    if kind == "int8":
        onnx.save(model, folder / "float.onnx")
        # onnxruntime's symbolic shape inference does not know GroupNormalization.
        onnx_quantizers.write_static_qdq(folder / "float.onnx", [feeds], folder / "qdq.onnx", skip_symbolic_shape=True)
        model = onnx.load(folder / "qdq.onnx")
    has_products = any(node.op_type in ("Conv", "ConvTranspose", "MatMul") for node in model.graph.node)
    ours = peers.ours(model, feeds, "int8+int8" if kind == "int8" and has_products else None, threads)[0]
    theirs = peers.onnx_runtime(model, feeds, threads)
    found, expected = (each.call().astype(np.float64) for each in (ours, theirs))
    if not np.linalg.norm(found - expected) <= TOLERANCES[kind] * np.linalg.norm(expected):
        raise SystemExit(f"{case} in {kind} differs from onnxruntime's result")
    rounds = [[min(timeit.repeat(each.call, number=1, repeat=CALLS)) for each in (ours, theirs)] for _ in range(ROUNDS)]
    our_seconds, their_seconds = np.min(rounds, axis=0)
    return our_seconds, their_seconds / our_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--only", nargs="+", choices=cliff_cases.OPS, default=list(cliff_cases.OPS), metavar="OP")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        for case, kind in cliff_cases.cases(arguments.only, arguments.seeds):
            seconds, ratio = ratio_of(case, kind, arguments.threads, Path(folder))
            line = f"{ratio:5.2f}x {1e3 * seconds:7.3f} ms  {kind}, {case}"
            ratios[line] = ratio
            print(line, flush=True)
    cliffs = sorted(line for line, ratio in ratios.items() if ratio < LEAST_RATIO)
    print(f"\n{len(ratios)} cases, with a geometric mean of {statistics.geometric_mean(ratios.values()):.2f}x")
    if cliffs:
        raise SystemExit("\n".join([f"{len(cliffs)} are under {LEAST_RATIO}x:", *cliffs]))


if __name__ == "__main__":
    main()
