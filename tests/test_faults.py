"""What goes wrong around a model: the cache, signals, forks, threads, and a long life."""

import errno
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_bits, matmul_model, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler.codegen import native
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.driver import compilation
from lowfp_compiler.files.writing import DRAFT_SUFFIX
from lowfp_compiler.runtime import keys

X = normal(2, 8)


def start(script, *arguments):
    prelude = "import os, sys, signal, lowfp_compiler as lowfp\nfrom helpers import *\n"
    return subprocess.Popen([sys.executable, "-c", prelude + script, *arguments], cwd=Path(__file__).parent)


def small():
    return lowfp.compile(mlp(8, 8, 8), "e4m3")


@pytest.mark.sweep
@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_is_read_only_or_full(empty_cache, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    expected = small()(X)
    monkeypatch.setattr(Path, "touch", refuse)
    monkeypatch.setattr(Path, "replace", refuse)
    assert small().compilation.from_cache
    assert_same_bits(lowfp.compile(mlp(8, 8, 8), "e4m3", page_bytes=1024)(X), expected)
    assert len(list(empty_cache.iterdir())) == 1


@pytest.mark.long
def test_processes_that_race_for_one_cache(empty_cache):
    script = """for n in range(1, 7):
        source, x = mlp(n, 8, 8), normal(2, n)
        assert_same_bits(lowfp.compile(source)(x), lowfp.interpret(source, {"x": x})["y"])
        if sys.argv[1] == "clears":
            lowfp_("cache --clear")"""
    racers = [start(script, role) for role in ("keeps", "keeps", "clears")]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert not list(empty_cache.glob(".*"))


@pytest.mark.long
def test_entries_of_another_cpu_or_version_are_never_used(empty_cache, monkeypatch):
    small()
    (entry,) = empty_cache.iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(keys, "_compiler_digest", lambda: b"another version")
        assert not small().compilation.from_cache
    other = replace(find_target("host"), features=find_target("host").features - {"popcnt", "crc"})
    monkeypatch.setattr(compilation, "target_for", lambda module, name: other)
    assert not small().compilation.from_cache
    for each in empty_cache.iterdir():
        each.write_bytes(entry.read_bytes())
    assert not small().compilation.from_cache


def test_the_drafts_of_killed_writers_leave_the_cache(empty_cache):
    empty_cache.mkdir()
    old, fresh, foreign = (empty_cache / name for name in (f".a{DRAFT_SUFFIX}", f".b{DRAFT_SUFFIX}", "notes"))
    for path in (old, fresh, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    small()
    assert (old.exists(), fresh.exists(), foreign.exists()) == (False, True, True)


@pytest.mark.long
def test_a_kill_during_save_leaves_the_old_model(tmp_path):
    small().save(tmp_path / "m.lowfp")
    script = """from lowfp_compiler.files import tensor_file
tensor_file.raw_bytes = lambda array: os.kill(os.getpid(), signal.SIGKILL)
lowfp.compile(mlp(8, 8, 8), "hif8").save(sys.argv[1])"""
    assert start(script, tmp_path / "m.lowfp").wait() == -signal.SIGKILL
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(X), small()(X))


def test_saving_again_keeps_a_files_permissions(tmp_path):
    (tmp_path / "m.lowfp").touch(0o600)
    small().save(tmp_path / "m.lowfp")
    assert (tmp_path / "m.lowfp").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_call_that_would_take_hours(threads):
    graph = lowfp.Graph()
    x, w = graph.input("x", ["m", 1]), graph.input("w", ["k", 1])
    graph.output("y", x.broadcast_to((x.shape[0], w.shape[0])) @ w.broadcast_to((w.shape[0], 2048)))
    model = lowfp.compile(graph, threads=threads)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model(np.ones((2**17, 1), np.float32), np.ones((2**19, 1), np.float32))
    assert (model(np.ones((300, 1), np.float32), np.ones((50, 1), np.float32)) == 50).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_and_compiles(empty_cache):
    model, x = lowfp.compile(mlp(), "e4m3", threads=2), normal(300, 200)
    expected = model(x)
    if (child := os.fork()) == 0:
        os._exit(0 if (model(x) == expected).all() and lowfp.compile(mlp(), "hif8", threads=2).verify().ok else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(model(x), expected)


def test_eight_threads_call_one_model():
    model, inputs = lowfp.compile(mlp(), "e4m3", threads=2), [normal(rows, 200) for rows in range(1, 200, 5)] * 5
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, list(pool.map(model, inputs)), strict=True):
            assert_same_bits(y, model(x))


@pytest.mark.long
def test_eight_threads_compile_and_specialise(empty_cache):
    reshaping = lowfp.compile(onnx_model("(float[24] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"))

    def work(rows):
        assert reshaping(normal(24), [rows, -1]).shape == (rows, 24 // rows)
        return lowfp.compile(matmul_model(np.ones((rows, 1), np.float32)))(np.ones((1, rows), np.float32)).item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, sizes := [1, 2, 3, 4, 6, 8, 12, 24])) == sizes


def footprint():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), *(
        len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")
    )


def assert_flat(work, count, most_bytes):
    for number in range(count // 10):
        work(number)
    memory, threads, descriptors = footprint()
    for number in range(count // 10, count + count // 10):
        work(number)
    after = footprint()
    print(f"memory grew by {(after[0] - memory) / 1e6:.1f} MB")
    assert after[0] - memory < most_bytes and after[1] <= threads and after[2] <= descriptors


@pytest.mark.long
def test_ten_thousand_calls():
    model, x = lowfp.compile(mlp(), "e4m3", threads=2), normal(300, 200)
    assert_flat(lambda number: model(x[: number % 300]), 10_000, most_bytes=4e6)


@pytest.mark.long
def test_two_hundred_models_compiled_and_dropped(monkeypatch):
    """Each has 1 MB of weights, and is new to the cache and to LLVM."""
    monkeypatch.setattr(native, "MOST_KEPT_UNITS", 0)
    monkeypatch.setattr(native, "_object", native._object.__wrapped__)
    x = normal(1, 2**18)

    def work(number):
        lowfp.compile(onnx_model("(float[1, n] x) => (float[1, n] y) { y = Add(x, w) }", w=x + number), threads=2)(x)

    assert_flat(work, 200, most_bytes=8e6)


@pytest.mark.parametrize("switch, is_enabled", [(gc.disable, False), (gc.enable, True)])
def test_compiling_leaves_the_garbage_collector_as_it_was(switch, is_enabled, empty_cache):
    switch()
    try:
        small()
        with pytest.raises(lowfp.LowfpError, match="NaN"):
            lowfp.compile(matmul_model(np.full((2, 2), np.nan, np.float32)), "e4m3")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
