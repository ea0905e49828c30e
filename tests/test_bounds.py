"""Generated code never reads or writes outside its buffers: each lies against a page that faults."""

import ctypes
import mmap

import numpy as np
import pytest
from helpers import RUNNABLE_TARGETS, assert_same_bits, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler.runtime import executable


def guarded(shape, dtype, at_end):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, pages, mmap.PAGESIZE + (room - size) * at_end)


def assorted_ops():
    graph = lowfp.Graph()
    x, ids = graph.input("x", ["m", "n"]), graph.input("ids", ["m"], np.int64)
    graph.output("product", graph.softmax(x @ x.transpose()) @ x)
    graph.output("joined", graph.concat([x.pad(1, 2, 1), x.gather(ids, 1), x.cast("f16").cast("f32")], 1))
    graph.output("picked", x.gather(ids, 0).pad(0, 1, 1).sum(0))
    graph.output("codes", graph.quantize(x, lowfp.Quantizer("mxfp4"), (1, 32)).parts()["codes"])
    return graph


@pytest.mark.parametrize("target", RUNNABLE_TARGETS[:3])
@pytest.mark.parametrize("recipe", ["assorted", "e4m3-block+act", "nvfp4"])
def test_guard_pages(recipe, target, monkeypatch):
    model = (
        lowfp.compile(assorted_ops(), target=target)
        if recipe == "assorted"
        else lowfp.compile(mlp(77, 35, 3), recipe, target=target)
    )
    cases = [{"x": normal(m, n), "ids": np.arange(m) % min(m, n)} for m, n in ((1, 1), (3, 17), (67, 5), (13, 131))]
    cases = cases if recipe == "assorted" else [{"x": normal(rows, 77)} for rows in (1, 2, 13, 200)]
    expected, running = [model.run(feeds) for feeds in cases], model.compilation.executable
    for at_end in (True, False):

        def placed(array, at_end=at_end):
            copy = guarded(array.shape, array.dtype, at_end)
            copy[...] = array
            return copy

        monkeypatch.setattr(executable, "empty", lambda shape, dtype, at_end=at_end: guarded(shape, dtype, at_end))
        monkeypatch.setattr(executable, "aligned_bytes", lambda size, at_end=at_end: guarded((size,), np.uint8, at_end))
        weights = placed(running.weights)
        monkeypatch.setattr(running, "_weights_address", weights.ctypes.data)
        for feeds, wanted in zip(cases, expected, strict=True):
            running._idle.clear()
            for name, found in model.run({name: placed(array) for name, array in feeds.items()}).items():
                assert_same_bits(found, wanted[name])
