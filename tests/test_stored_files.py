"""Whatever 0.2.0 stored opens, and gives the bits that it gave."""

import json
import tarfile
from pathlib import Path

import pytest
import stored_files
from helpers import RUNNABLE_TARGETS

import lowfp_compiler as lowfp

ARCHIVE = Path(__file__).with_name("fixtures") / "0.2.0.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    BITS = json.load(archive.extractfile("./bits.json"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(path := tmp_path_factory.mktemp("0.2.0"), filter="data")
    return path


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", BITS)
def test_a_stored_file_gives_its_bits(name, folder):
    if name.endswith(("select-tiles.mlir", "lower.mlir")) and stored_files.TARGET not in RUNNABLE_TARGETS:
        pytest.skip("this IR is for another CPU")
    assert stored_files.bits_of(folder / name) == BITS[name]


@pytest.mark.parametrize("name", ["trace", "trace.safetensors"])
def test_a_stored_trace_is_read_whole(name, folder):
    found = lowfp.diff(trace := stored_files.traced(), folder / name)
    assert found.ok and found.compared == len(trace) and not found.skipped
