"""What a start from the cache may skip, and what it must still notice."""

import subprocess
import sys

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, normal

import lowfp_compiler as lowfp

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
