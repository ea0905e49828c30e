"""From a new process to MiniLM's first result, beside onnxruntime; and how a compile grows with the graph."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from growth import MINILM, fresh
from onnx import helper, numpy_helper
from tabulate import tabulate

import lowfp_compiler as lowfp
from lowfp_compiler.files.hub import find_file

FIRST_RESULT = """
import sys, numpy as np
feeds = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.ones((1, 16), np.int64))
{}
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
OURS = FIRST_RESULT.format("import lowfp_compiler as lowfp; lowfp.compile(*sys.argv[1:]).run(feeds)")
THEIRS = FIRST_RESULT.format("import onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, feeds)")


def first_result(cache, script, *arguments):
    """Seconds and peak megabytes."""
    started = time.perf_counter()
    environment = os.environ | {"LOWFP_CACHE_DIR": cache}
    kilobytes = subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment)
    return time.perf_counter() - started, int(kilobytes) * 1024 / 1e6


def starts():
    path, figures = str(find_file(MINILM)), {}
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            runs = {"onnxruntime": (THEIRS, path)}
            runs |= {f"`{r}`, {state}": (OURS, path, r) for r in ("f32", "e4m3") for state in ("compiling", "cached")}
            for name, run in runs.items():
                figures.setdefault(name, []).append(first_result(cache, *run))
    return [[name, *map(statistics.median, zip(*each, strict=True))] for name, each in figures.items()]


def layered_graph(count):
    """Residual layers of five nodes, which grow wider every 500 nodes, so that their kernels differ."""
    nodes, weights, x, width = [], [], "x", 32

    def node(op, *inputs):
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], f"n{len(nodes)}"))
        return nodes[-1].output[0]

    def weight(*shape):
        values = np.random.default_rng(len(weights)).standard_normal(shape, np.float32)
        weights.append(numpy_helper.from_array(values / 8, f"w{len(weights)}"))
        return weights[-1].name

    while len(nodes) < count:
        for _ in range(100):
            hidden = node("Relu", node("Add", node("MatMul", x, weight(width, width)), weight(width)))
            x = node("LayerNormalization", node("Add", x, hidden), weight(width))
        x, width = node("MatMul", x, weight(width, width + 1)), width + 1
    ends = [[helper.make_tensor_value_info(name, 1, ["rows", size])] for name, size in (("x", 32), (x, width))]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def compile_seconds(count):
    """Without the import of the compiler, which would hide the growth."""
    with tempfile.TemporaryDirectory() as os.environ["LOWFP_CACHE_DIR"]:
        lowfp.compile("examples/digits.onnx")
        graph, started = layered_graph(count), time.perf_counter()
        lowfp.compile(graph, "e4m3")
        return time.perf_counter() - started


def main():
    print(tabulate(starts(), ["MiniLM", "Seconds", "Peak, MB"], "github", floatfmt=("", ".2f", ".0f")))
    short, long = fresh(compile_seconds, 1000), fresh(compile_seconds, 10_000)
    print(f"\n1,000 nodes compile in {short:.1f} s, and 10,000 in {long:.1f} s: {long / short:.1f}x.")


if __name__ == "__main__":
    main()
