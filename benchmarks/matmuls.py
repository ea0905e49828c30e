"""Single matmuls, the encoder, and the cost of a call."""

import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import peers
from harness import Contender, Row, race
from onnxruntime.quantization import QuantType, quantize_dynamic

import lowfp_compiler as lowfp
from lowfp_compiler.analysis import machine

EIGHT_BIT = ["e4m3", "e5m2", "hif8", "mxfp8", "e4m3-block"]
# M, K, N, and the target for each recipe and CPU target.
CASES = {
    "gemv": (1, 4096, 14336, {(r, "host"): 3 for r in EIGHT_BIT} | {("mxfp4", "host"): 5, ("nvfp4", "host"): 5}),
    "gemv-avx2": (1, 4096, 14336, {("e4m3", "x86-64-v3"): 2.5, ("e5m2", "x86-64-v3"): 2.5}),
    "skinny": (16, 4096, 14336, {("e4m3", "host"): 1.3}),
    "gemm": (
        512,
        4096,
        4096,
        {(r, "host"): 1.15 for r in ("e4m3", "hif8", "e4m3-block+act")} | {("e4m3+act, bf16-dot", "host"): None},
    ),
}


def _model(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def _int8(model, feeds, threads):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(
            onnx.load_from_string(model.SerializeToString()), path, per_channel=True, weight_type=QuantType.QInt8
        )
        return peers.onnx_runtime(path, feeds, threads, "onnxruntime int8", 0.2)


def matmul(case, threads):
    m, k, n, targets = CASES[case]
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    ports, feeds = f"(float[m, {k}] x) => (float[m, {n}] y)", {"x": x}
    wide = _model(f"{ports} {{ y = MatMul(x, w) }}", w=weights)
    q = lowfp.quantize(weights, "e4m3", (None, 1))
    narrow = _model(
        f"{ports} {{ w = DequantizeLinear(q, s) y = MatMul(x, w) }}",
        q=q.codes.view(ml_dtypes.float8_e4m3fn),
        s=q.scales[0],
    )

    rivals = [*peers.numpy_layouts(x, weights), peers.onnx_runtime(wide, feeds, threads)]
    others = []
    if "avx2" not in case:
        rivals.append(peers.open_vino(narrow, feeds, threads, "OpenVINO FP8", 0.05))
        others = [peers.onnx_runtime(narrow, feeds, threads, "onnxruntime FP8", 0.05), _int8(wide, feeds, threads)]
    entries = {key: peers.ours(wide, feeds, key[0], threads, key[1]) for key in targets}
    race([*(contender for contender, _ in entries.values()), *rivals, *others], x.astype(np.float64) @ weights, threads)

    for (recipe, target), (contender, model) in entries.items():
        if m == 1:
            rate = model.weight_bytes / contender.seconds
            limit = f"{rate / machine.read_bandwidth(threads, model.weight_bytes):.0%} of bandwidth"
        else:
            limit = f"{2 * m * k * n / contender.seconds / machine.fma_peak(threads):.0%} of FMA peak"
        work = f"M={m}, K={k}, N={n}; {recipe}" + f", {target}" * (target != "host")
        yield Row(work, threads, contender, rivals, targets[recipe, target], limit, others if recipe == "e4m3" else [])


def one_op(threads):
    model, feeds = (
        _model("(float[16] x) => (float[16] y) { y = Relu(x) }"),
        {"x": np.linspace(-1, 1, 16, dtype=np.float32)},
    )
    ours, rival = peers.ours(model, feeds, None, threads)[0], peers.onnx_runtime(model, feeds, threads)
    race([ours, rival], np.maximum(feeds["x"], 0), threads)
    yield Row("A one-op model, per call", threads, ours, [rival], 1)


def encode(threads):
    x = np.random.default_rng(0).standard_normal(2**24, np.float32)
    for name in ("e4m3", "e5m2", "hif8") if threads == 1 else ():
        ours = Contender("lowfp", partial(lowfp.encode, x, name, threads=1), 0.06, partial(lowfp.decode, format=name))
        rival = Contender("ml_dtypes e4m3", lambda: x.astype(ml_dtypes.float8_e4m3fn), 0.06)
        race([ours, rival], x, threads)
        yield Row(f"encode 16M float32 to {name}", threads, ours, [rival], 10)
