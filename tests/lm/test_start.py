"""What a start from the cache may skip, and what it must still notice."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, normal

import lowfp_compiler as lowfp
from lowfp_compiler.frontends.tensor_file import read_tensors, write_tensors
from lowfp_compiler.runtime import cache, keys

IDS = [5, 9, 200, 17]
WITHOUT_THE_COMPILER = f"""
import sys
sys.modules["xdsl"] = sys.modules["onnx"] = None
import lowfp_compiler as lowfp
lm = lowfp.compile_lm(sys.argv[1], "int8-block+int8", threads=2)
sys.stdout.buffer.write(lm.logits({IDS}).tobytes())
list(lm.generate_many([[1, 2], [3]], 2))
"""


@pytest.mark.long
def test_a_cached_start(empty_cache, tmp_path):
    config, tensors = random_checkpoint(num_hidden_layers=1, tie_word_embeddings=True)
    folder = write_checkpoint(tmp_path / "lm", config, tensors | {"v_head.weight": normal(3)})

    def start():
        with pytest.warns(UserWarning, match="v_head"):
            return lowfp.compile_lm(folder, "int8-block+int8")

    expected = start().logits(IDS)
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_COMPILER, folder], capture_output=True, check=True)
    assert done.stdout == expected.tobytes()
    lm = start()
    assert lm.model.compilation.executable is lm.session().decoder and lm.verify(IDS).ok

    (memo,) = empty_cache.glob("*.lowfp-memo")
    memo.write_bytes(memo.read_bytes()[:-9] + b"00000000]")
    assert_same_bits(start().logits(IDS), expected)


def test_a_large_file_ishashed_once_and_any_change_is_seen(empty_cache, tmp_path, monkeypatch):
    path, hashed, digest = tmp_path / "w.safetensors", [], keys.hashed
    monkeypatch.setattr(keys, "hashed", lambda arrays: hashed.append(1) or digest(arrays))

    def key(file=path):
        return keys.key_of([], read_tensors(file)[0].values())

    write_tensors(path, {"w": np.zeros(keys.LEAST_REMEMBERED_BYTES, np.uint8)}, {})
    monkeypatch.setattr(time, "time_ns", lambda: path.stat().st_ctime_ns + 1)
    assert key() == key() and len(hashed) == 2, "a file that has only just changed is not trusted"
    monkeypatch.setattr(time, "time_ns", lambda: path.stat().st_ctime_ns + 10**10)
    first = key()
    assert key() == first and len(hashed) == 3
    (copy := tmp_path / "copy").write_bytes(path.read_bytes())
    assert key(copy) == first

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\1", before.st_size // 2)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert key() != first
    cache.trim(0)
    assert not list(empty_cache.iterdir())


@pytest.mark.parametrize("recipe", [None, "mxfp4+int8"])
def test_a_tied_table_is_stored_once(recipe):
    graph, table = lowfp.Graph(), normal(320, 128)
    weight = graph.weight("table", table)
    rows = weight.gather(graph.input("ids", ["tokens"], "i64"))
    graph.output("rows", rows)
    graph.output("logits", rows.tanh() @ weight.transpose())
    model, feeds = lowfp.compile(graph, recipe), {"ids": np.array([319, 0, 64])}
    assert model.weight_bytes == table.size * (4 if recipe is None else 1 + 2 / 32)
    for name, expected in lowfp.interpret(graph, feeds, recipe).items():
        assert_same_bits(model.run(feeds)[name], expected)
