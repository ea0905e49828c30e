"""What is stored, saved or served comes from the bytes that were hashed, whatever happens to their file."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, matmul_model, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.driver.weights import WeightPacker
from lowfp_compiler.files import mapping
from lowfp_compiler.files.tensor_file import read_tensors, write_tensors
from lowfp_compiler.fitting.fit import _Fitter
from lowfp_compiler.runtime import cache, keys

IDS, X = [5, 9, 200, 17], normal(3, 64)
CHANGED = "was written over after this model was opened"


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A small file is known by its digest, and a large one by its times."""
    if request.param == "large":
        for module in (mapping, keys):
            monkeypatch.setattr(module, "LEAST_TIMED_BYTES", 1)


def two_checkpoints(folder):
    config, tensors = random_checkpoint(num_hidden_layers=1)
    others = {name: np.ascontiguousarray(array[::-1]) for name, array in tensors.items()}
    return write_checkpoint(folder / "old", config, tensors), write_checkpoint(folder / "new", config, others)


def split_model(folder):
    onnx.save(matmul_model(normal(64, 32)), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx", folder / "m.data"


def before(monkeypatch, owner, method, action):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: (action(), original(*arguments))[1])


def overwrite(path, keeps_times=False):
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    if keeps_times:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.long
def test_a_checkpoint_that_is_copied_over_while_it_compiles(empty_cache, tmp_path, monkeypatch):
    old, new = two_checkpoints(tmp_path)
    source = shutil.copytree(old, tmp_path / "source")
    with monkeypatch.context() as patch, pytest.raises(LowfpError, match=CHANGED):
        before(patch, WeightPacker, "pack", lambda: shutil.copy(new / "model.safetensors", source))
        lowfp.compile_lm(source)
    assert not cache.entries()
    assert (lowfp.compile_lm(old).logits(IDS) != lowfp.compile_lm(source).logits(IDS)).any()


@pytest.mark.sweep
@pytest.mark.parametrize("change", ["overwritten", "overwritten with its old times", "cut short"])
def test_a_data_file_that_changes_while_it_compiles(change, size, empty_cache, tmp_path, monkeypatch):
    model, data = split_model(tmp_path)
    action = (lambda: os.truncate(data, 0)) if change == "cut short" else lambda: overwrite(data, "times" in change)
    before(monkeypatch, WeightPacker, "pack", action)
    with pytest.raises(LowfpError, match=CHANGED):
        lowfp.compile(model, "int8")
    assert not cache.entries()


def test_a_fit_of_a_file_that_changed_is_not_kept(empty_cache, tmp_path, monkeypatch):
    model, data = split_model(tmp_path)
    before(monkeypatch, _Fitter, "_round", lambda: overwrite(data))
    monkeypatch.setattr(cache, "store_arrays", lambda *_: pytest.fail("the fit was stored"))
    with pytest.raises(LowfpError, match=CHANGED):
        lowfp.compile(model, "int4+fit", calibration=[{"x": normal(64, 64)}])


@pytest.mark.sweep
@pytest.mark.parametrize("home", [None, "/dev/shm"], ids=["disk", "tmpfs"])
def test_a_file_that_is_edited_through_an_open_mapping(home, size, empty_cache, tmp_path):
    """A write to a page that is dirty already leaves the file's times as they are."""
    with tempfile.TemporaryDirectory(dir=home or tmp_path) as folder:
        model, data = split_model(Path(folder))
        weights = np.memmap(data, np.float32, "r+", shape=(64, 32))
        for value in (1, 2, 3):
            weights[:] = value
            assert (lowfp.compile(model)(np.ones((1, 64), "f")) == 64 * value).all()


@pytest.mark.sweep
@pytest.mark.parametrize("start", ["cold", "from the cache"])
@pytest.mark.parametrize("change", ["overwritten", "cut short"])
def test_a_source_that_changes_after_it_compiled(start, change, size, empty_cache, tmp_path):
    path, data = split_model(tmp_path)
    for _ in range(1 + (start != "cold")):
        model = lowfp.compile(path, "int8")
    expected = model(X)
    overwrite(data) if change == "overwritten" else os.truncate(data, 0)
    uses = [
        lambda: model.save(tmp_path / "m.lowfp"),
        lambda: model.save_ir(tmp_path / "m.mlir"),
        lambda: model.export(tmp_path / "out.onnx"),
        lambda: model.trace({"x": X}),
        model.verify,
    ]
    for use in uses:
        with pytest.raises(LowfpError, match=CHANGED):
            use()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "m.data", "m.onnx"]
    assert_same_bits(model(X), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("change", ["overwritten", "cut short", "replaced"])
def test_saving_a_checkpoint_that_has_changed(change, tmp_path):
    old, new = two_checkpoints(tmp_path)
    lm, weights = lowfp.compile_lm(old), old / "model.safetensors"
    if change == "replaced":
        (new / weights.name).replace(weights)
        lm.save(tmp_path / "m.lowfp")
        assert_same_bits(lowfp.compile_lm(tmp_path / "m.lowfp").logits(IDS), lm.logits(IDS))
        return
    shutil.copy(new / weights.name, weights) if change == "overwritten" else os.truncate(weights, 8)
    with pytest.raises(LowfpError, match=CHANGED):
        lm.save(tmp_path / "m.lowfp")


def test_a_large_file_is_hashed_once_and_any_change_is_seen(empty_cache, tmp_path, monkeypatch):
    path, hashed = tmp_path / "w.safetensors", []
    before(monkeypatch, mapping.MappedSource, "hashed", lambda: hashed.append(1))

    def key(file=path):
        return keys.key_of([], read_tensors(file)[0].values())

    write_tensors(path, {"w": np.ones(mapping.LEAST_TIMED_BYTES, np.uint8)}, {})
    first = key()
    is_timed = mapping.place_in_file(read_tensors(path)[0]["w"])[0].is_timed
    assert key() == first and len(hashed) == (1 if is_timed else 3)
    assert key(Path(shutil.copy(path, tmp_path / "copy"))) == first
    overwrite(path, keeps_times=True)
    assert key() != first
    cache.trim(0)
    assert not list(empty_cache.glob("*"))


def test_a_graph_keeps_no_view_of_what_can_change(tmp_path):
    (weights := normal(64, 32)).tofile(tmp_path / "w")
    views = np.broadcast_to(weights, (64, 32)), np.memmap(tmp_path / "w", np.float32, "r", shape=(64, 32))
    graph = lowfp.Graph()
    x = graph.input("x", ["rows", 64])
    graph.output("y", x @ graph.weight("view", views[0]) + x @ graph.weight("file", views[1]))
    model = lowfp.compile(graph)
    weights[:] = 0
    overwrite(tmp_path / "w")
    model.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(X), model(X))


@pytest.mark.long
def test_only_its_owner_can_read_the_cache(empty_cache, tmp_path):
    empty_cache.mkdir(0o755)
    path, _ = split_model(tmp_path)
    path.chmod(0o600)
    lowfp.compile(path, "int8")
    lowfp.compile(path, "int4+fit", calibration=[{"x": normal(64, 64)}])
    files = list(empty_cache.iterdir())
    assert {file.suffix for file in files} == {".lowfp-cache", ".lowfp-memo"}
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
