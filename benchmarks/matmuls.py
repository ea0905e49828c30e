"""Single matmuls. A suite races our recipes against one group of peers, and is named SHAPE-GROUP."""

from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import onnx_models
import onnx_quantizers
import peers
import shares
from harness import race
from rows import Row

from lowfp_compiler.codegen.targets import find_target


class Shape(NamedTuple):
    m: int
    k: int
    n: int

    def __str__(self):
        return f"{self.m}x{self.k}x{self.n}"


SHAPES = {"gemv": Shape(1, 4096, 14336), "skinny": Shape(16, 4096, 14336), "gemm": Shape(512, 4096, 4096)}
RAGGED_SHAPES = [Shape(1, 4001, 4099), Shape(37, 1000, 1003), Shape(500, 1111, 1500)]
WEIGHT_ONLY = ["e4m3", "e4m3-block", "e5m2", "hif8", "hif8-adaptive", "int4", "int8", "int8-block"]
WEIGHT_ONLY += ["mxfp4", "mxfp6", "mxfp8", "nvfp4"]

# For each group of peers and each recipe, the target ratio at each of SHAPES.
TARGETS = {
    "nbits4": {"mxfp4+int8": (1.4, 1.15, 1.8), "int4+int8": (1.4, 1.15, 1.8), "nvfp4+int8": (1.25, 1.0, 1.4)},
    "nbits8": {"int8-block+int8": (1.15, 1.1, 1.6)},
    "int8": {"int8+act": (1.0, 1.0, 1.0)},
    "fp8": dict.fromkeys(("e4m3+bf16", "hif8+bf16", "e4m3-block+bf16"), (2.0, 1.05, 1.0)),
}
RAGGED_TARGETS = {"nbits4": {"mxfp4+int8": 1.0}, "int8": {"int8+act": 1.0}, "fp8": {"e4m3+bf16": 1.0}}
if find_target("x86-64-v4-amx").runs_here:
    TARGETS["fp8"] |= dict.fromkeys(("e4m3+amx", "hif8+amx", "e4m3-block+amx"), (2.0, 1.05, 1.0))
    RAGGED_TARGETS["fp8"]["e4m3+amx"] = 1.0
FLOAT32_TARGETS = {
    "gemv": dict.fromkeys(WEIGHT_ONLY, 3 if find_target("host").has_avx512 else 2),
    "skinny": {"e4m3": 1.3},
    "gemm": dict.fromkeys(("e4m3", "hif8", "e4m3-block+act"), 1.15) | {"e4m3+act, bf16-dot": None},
}


class Weights:
    """Seeded weights, and the models that hold them. Each model is built when a suite first needs it."""

    def __init__(self, k, n):
        self.values = np.random.default_rng(0).standard_normal((k, n), np.float32)

    @cached_property
    def float32(self):
        return onnx_models.matmul(self.values)

    @cached_property
    def fp8(self):
        return onnx_models.fp8_matmul(self.values)

    @cached_property
    def int8(self):
        return onnx_quantizers.dynamic_int8(self.float32)

    @cached_property
    def nbits4(self):
        return onnx_quantizers.matmul_nbits(self.float32, 4)

    @cached_property
    def nbits8(self):
        return onnx_quantizers.matmul_nbits(self.float32, 8)


# Suites that share weights run one after another, so only the latest weights are kept.
_weights = lru_cache(1)(Weights)


def _rivals(group, weights, feeds, threads):
    onnx_runtime = partial(peers.onnx_runtime, feeds=feeds, threads=threads)
    match group:
        case "nbits4":
            return [onnx_runtime(weights.nbits4, name="MatMulNBits 4-bit", tolerance=0.2)]
        case "nbits8":
            return [onnx_runtime(weights.nbits8, name="MatMulNBits 8-bit", tolerance=0.05)]
        case "int8":
            # Without VNNI, onnxruntime's sums of two products can saturate.
            return [onnx_runtime(weights.int8, name="onnxruntime int8", tolerance=0.2)]
        case "fp8":
            try:
                return [peers.open_vino(weights.fp8, feeds, threads, "OpenVINO FP8")]
            except RuntimeError:
                # With AMX, its default cannot compile some ragged shapes.
                return [peers.open_vino_float32(weights.fp8, feeds, threads, "OpenVINO FP8 in float32", 0.05)]
        case "avx2":
            return [*peers.numpy_layouts(feeds["x"], weights.values), onnx_runtime(weights.float32)]
        case "float32":
            return [
                *_rivals("avx2", weights, feeds, threads),
                peers.open_vino_float32(weights.fp8, feeds, threads, "OpenVINO FP8 in float32", 0.05),
            ]


def matmul(shapes, group, targets, threads):
    """`targets` gives each recipe's ratio. The group "avx2" compiles ours for x86-64-v3."""
    cpu = "x86-64-v3" if group == "avx2" else None
    for shape in shapes:
        weights = _weights(shape.k, shape.n)
        feeds = {"x": np.random.default_rng(1).standard_normal((shape.m, shape.k), np.float32)}
        rivals = _rivals(group, weights, feeds, threads)
        entries = {recipe: peers.ours(weights.float32, feeds, recipe, threads, target=cpu) for recipe in targets}
        reference = feeds["x"].astype(np.float64) @ weights.values
        race([*(ours for ours, _ in entries.values()), *rivals], reference, threads)

        for recipe, (ours, model) in entries.items():
            if shape.m == 1:
                share = shares.of_bandwidth(model.weight_bytes, ours.seconds, threads)
            else:
                share = shares.of_arithmetic(2 * shape.m * shape.k * shape.n, ours.seconds, threads, recipe)
            work, panel = (f"{shape}, {recipe}, for {cpu}", None) if cpu else (f"{shape}, {recipe}", str(shape))
            yield Row(work, threads, ours, rivals, targets[recipe], share, panel)


def suites():
    found = {}
    for index, (name, shape) in enumerate(SHAPES.items()):
        groups = {group: {recipe: each[index] for recipe, each in ratios.items()} for group, ratios in TARGETS.items()}
        groups["float32"] = FLOAT32_TARGETS[name]
        if shape.m == 1 and find_target("x86-64-v3").runs_here:
            groups["avx2"] = dict.fromkeys(WEIGHT_ONLY, 2)
        found |= {f"{name}-{group}": partial(matmul, [shape], group, targets) for group, targets in groups.items()}
    for group, targets in RAGGED_TARGETS.items():
        found[f"ragged-{group}"] = partial(matmul, RAGGED_SHAPES, group, targets)
    return found
