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
import onnxruntime
import peers

LEAST_RATIO = 0.5
ROUNDS, CALLS = 5, 3
# A last bit can flip a code.
TOLERANCES = {"float32": 1e-4, "int8": 0.05}


def as_defined(model, feeds):
    """The result of the nodes one by one. onnxruntime's fused integer ops saturate on a CPU with no VNNI."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0].astype(np.float64)


def measure(case, kind, threads, folder):
    """Our best time, onnxruntime's over it, and the relative errors of both."""
    model, feeds = case.model(), {"x": case.x}
    if kind == "int8":
        onnx.save(model, folder / "float.onnx")
        # onnxruntime's symbolic shape inference does not know GroupNormalization.
        onnx_quantizers.write_static_qdq(folder / "float.onnx", [feeds], folder / "qdq.onnx", skip_symbolic_shape=True)
        model = onnx.load(folder / "qdq.onnx")
    has_products = any(node.op_type in ("Conv", "ConvTranspose", "MatMul") for node in model.graph.node)
    ours = peers.ours(model, feeds, "int8+int8" if kind == "int8" and has_products else None, threads)[0]
    theirs = peers.onnx_runtime(model, feeds, threads)
    expected = as_defined(model, feeds)
    errors = [np.linalg.norm(each.call() - expected) / np.linalg.norm(expected) for each in (ours, theirs)]
    if not errors[0] <= TOLERANCES[kind]:
        raise SystemExit(f"{case} in {kind} has an error of {errors[0]:.2g}")
    rounds = [[min(timeit.repeat(each.call, number=1, repeat=CALLS)) for each in (ours, theirs)] for _ in range(ROUNDS)]
    our_seconds, their_seconds = np.min(rounds, axis=0)
    return our_seconds, their_seconds / our_seconds, errors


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
            seconds, ratio, (ours, theirs) = measure(case, kind, arguments.threads, Path(folder))
            line = f"{ratio:5.2f}x {1e3 * seconds:7.3f} ms  errors {ours:.0e}, {theirs:.0e}  {kind}, {case}"
            ratios[line] = ratio
            print(line, flush=True)
    cliffs = sorted(line for line, ratio in ratios.items() if ratio < LEAST_RATIO)
    print(f"\n{len(ratios)} cases, with a geometric mean of {statistics.geometric_mean(ratios.values()):.2f}x")
    if cliffs:
        raise SystemExit("\n".join([f"{len(cliffs)} are under {LEAST_RATIO}x:", *cliffs]))


if __name__ == "__main__":
    main()
