"""The cost of a call, and the encoder."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx_models
import peers
from harness import Contender, race
from rows import Row

import lowfp_compiler as lowfp


def one_op(threads):
    model = onnx_models.parse("(float[16] x) => (float[16] y) { y = Relu(x) }")
    feeds = {"x": np.linspace(-1, 1, 16, dtype=np.float32)}
    ours, rival = peers.ours(model, feeds, None, threads)[0], peers.onnx_runtime(model, feeds, threads)
    race([ours, rival], np.maximum(feeds["x"], 0), threads)
    yield Row("A one-op model, per call", threads, ours, [rival], 1)


def encode(threads):
    """ml_dtypes has only one thread, so more give no row."""
    if threads > 1:
        return
    x = np.random.default_rng(0).standard_normal(2**24, np.float32)
    for name in ("e4m3", "e5m2", "hif8"):
        ours = Contender("lowfp", partial(lowfp.encode, x, name, threads=1), 0.06, partial(lowfp.decode, format=name))
        rival = Contender("ml_dtypes e4m3", lambda: x.astype(ml_dtypes.float8_e4m3fn), 0.06)
        race([ours, rival], x, threads)
        yield Row(f"encode 16M float32 to {name}", threads, ours, [rival], 10)


def suites():
    return {"call": one_op, "encode": encode}
