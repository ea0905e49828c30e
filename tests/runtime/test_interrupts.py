"""Ctrl-C, fork and pickle, at any moment. Each scenario that could hang runs in a process of its own."""

import copy
import ctypes
import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Recipe, Summation
from lowfp_compiler.codegen import native
from lowfp_compiler.codegen.runtime.calls import runtime_code
from lowfp_compiler.lm.generation import caches
from lowfp_compiler.lm.generation import session as sessions
from lowfp_compiler.runtime.abi import Pool
from lowfp_compiler.runtime.native import load_runtime

# Far more than any scenario takes. It only turns a hang into a failure.
PATIENCE = 300


def in_a_process(scenario, *arguments):
    script = f"import sys, test_interrupts; test_interrupts.{scenario.__name__}(*sys.argv[1:])"
    folders = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command, environment = [sys.executable, "-c", script, *arguments], os.environ | {"PYTHONPATH": folders}
    subprocess.run(command, env=environment, check=True, timeout=PATIENCE)


def interrupt(work, seconds):
    """Repeats `work` until a KeyboardInterrupt stops it. Python drops one that lands in a finalizer, so more follow."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda unraisable: None
    with suppress(KeyboardInterrupt):
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds + 1e-6, 1.0)
            while True:
                work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def assert_the_worker_sleeps_and_wakes(call):
    pool = (ctypes.c_int64 * Pool.WORKERS).from_address(load_runtime(runtime_code()).pool(2))
    assert not pool[Pool.IN_USE]
    (thread,) = [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "lowfp worker\n"]

    def nanoseconds_run():
        return int((thread / "schedstat").read_text().split()[0])

    while not pool[Pool.SLEEPERS]:
        time.sleep(0.01)
    time.sleep(0.1)
    before = nanoseconds_run()
    time.sleep(0.1)
    assert nanoseconds_run() == before
    while nanoseconds_run() == before:
        call()


def interrupted_calls():
    rng, x = random.Random(0), normal(64, 200)
    model, slow = (
        lowfp.compile(mlp(), recipe, threads=2) for recipe in ("e4m3", Recipe("e4m3", "e4m3", Summation("ada")))
    )
    many = normal(6000, 200)
    expected, slowly = model(x), slow(x)
    for _ in range(400):
        interrupt(lambda: model(x), rng.uniform(0, 1e-3))
        assert_same_bits(model(x), expected)
    for _ in range(60):
        interrupt(lambda: slow(many), rng.uniform(0, 3e-3))
        assert_same_bits(slow(x), slowly)
    assert_the_worker_sleeps_and_wakes(lambda: model(x))


def keep_no_code():
    """Each compile then goes through LLVM."""
    os.environ["LOWFP_CACHE_GB"], native.MOST_KEPT_UNITS = "0", 0


def interrupted_compiles():
    rng, x, source = random.Random(0), normal(3, 8), mlp(8, 8, 8)
    keep_no_code()
    expected = lowfp.interpret(source, {"x": x}, "e4m3")["y"]
    lowfp.compile(source, "e4m3")
    started = time.perf_counter()
    lowfp.compile(source, "e4m3")
    seconds = time.perf_counter() - started
    for _ in range(100):
        interrupt(lambda: lowfp.compile(source, "e4m3"), seconds * 1.1 * rng.random() ** 2)
    assert gc.isenabled() and not list(Path(os.environ["LOWFP_CACHE_DIR"]).glob(".*"))
    # Another thread would hang on any lock that this one still held.
    with ThreadPoolExecutor(1) as other:
        assert_same_bits(other.submit(lowfp.compile, source, "e4m3").result()(x), expected)


def interrupted_feeds(folder):
    rng, ids = random.Random(0), np.random.default_rng(0).integers(0, 301, 90)
    lm = lowfp.compile_lm(folder, Recipe("e4m3", kv_cache="e4m3"), threads=2)
    expected = lm.logits(ids)
    # The cache now grows while the feeds are interrupted, and each has several pieces.
    caches.LEAST_CAPACITY, sessions.PROMPT_PIECE = 64, 2
    current = [lm.session()]

    def feed_on():
        if current[0].length > 70:
            current[0] = lm.session()
        current[0].feed(ids[current[0].length :][:3])

    for _ in range(400):
        interrupt(feed_on, rng.uniform(0, 3e-3))
        length = current[0].length
        assert_same_bits(current[0].feed(ids[length : length + 2]), expected[length : length + 2])
        current[0] = current[0] if length < 70 else lm.session()
    assert_the_worker_sleeps_and_wakes(lambda: lm.logits(ids))


def interrupted_hours():
    """Each of these is one task that would run for minutes."""
    graph = lowfp.Graph()
    x, w = graph.input("x", ["m", 1], "e4m3"), graph.input("w", ["k", 1], "e4m3")
    left, right = x.broadcast_to((x.shape[0], w.shape[0])), w.broadcast_to((w.shape[0], 512))
    with graph.layer("fc"):
        graph.output("y", left.widened() @ right.widened())
    recipe = Recipe(layers=[lowfp.Override(summation=Summation("hopper"), match="fc")])
    cumulative = onnx_model("(float[n] x) => (float[n] y) { y = CumSum<reverse = 1>(x, axis) }", axis=0)
    for model, long, short, expected in [
        (
            lowfp.compile(graph, recipe, threads=1),
            [np.zeros((n, 1), "u1") for n in (192, 2**24)],
            [np.zeros((2, 1), "u1")] * 2,
            0,
        ),
        (lowfp.compile(cumulative, threads=1), [np.ones(2**20, "f")], [np.ones(1, "f")], 1),
    ]:
        interrupt(partial(model, *long), 0.2)
        assert (model(*short) == expected).all()


def forks_while_compiling():
    keep_no_code()
    rng, x, is_done = random.Random(0), normal(3, 8), threading.Event()

    def compile_and_drop():
        while not is_done.is_set():
            lowfp.compile(mlp(8, 8, 8), "e4m3")

    with ThreadPoolExecutor(1) as other:
        compiling = other.submit(compile_and_drop)
        try:
            for _ in range(6):
                time.sleep(rng.uniform(0, 0.3))
                if (child := os.fork()) == 0:
                    signal.alarm(PATIENCE // 4)
                    found = lowfp.compile(mlp(8, 8, 8), "hif8", threads=2)(x)
                    os._exit(int((found != lowfp.interpret(mlp(8, 8, 8), {"x": x}, "hif8")["y"]).any()))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            is_done.set()
        compiling.result()


@pytest.mark.long
@pytest.mark.parametrize(
    "scenario", [interrupted_calls, interrupted_compiles, interrupted_hours, forks_while_compiling]
)
def test_scenario(scenario, empty_cache):
    in_a_process(scenario)


@pytest.mark.long
def test_a_session_goes_on_from_its_length(tmp_path):
    in_a_process(interrupted_feeds, write_checkpoint(tmp_path, *random_checkpoint(num_hidden_layers=1)))


@pytest.mark.parametrize(
    "format, options", [("e4m3", {}), ("nvfp4", {}), ("int4", {"scale_type": "f16"}), ("uint8", {})]
)
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["copy", "pickle"]
)
def test_a_copy_equals_the_original(format, options, copied):
    q = lowfp.quantize(normal(4, 32), format, **options)
    twin = copied(q)
    assert twin.spec == q.spec and twin == q != lowfp.quantize(normal(4, 32, seed=1), format, **options)
    assert_same_bits(twin.dequantize(), q.dequantize())
    assert copied(Recipe(format)) == Recipe(format)


def test_a_model_says_that_it_cannot_be_pickled():
    with pytest.raises(LowfpError, match="use save and load"):
        pickle.dumps(lowfp.compile(mlp(8, 8, 8)))
