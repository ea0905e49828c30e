"""Experts divided among ranks, as interpreted ranks and under a real mpiexec."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from experts import CHOSEN, WIDTH, mixture, rows
from helpers import assert_same_bits, mlp, relative_error

import lowfp_compiler as lowfp

CASES = [
    ("int8-block+int8", "full", None),
    ("e4m3", "e4m3,block=32", "60kB"),
    ("nvfp4+act", "e4m3,scales=shared", None),
]


def interpreted(count, recipe, wire, tokens=11):
    def work(ranks):
        return lowfp.interpret(mixture(), rows(tokens), recipe, ranks=ranks, expert_parallel=True)[
            "y"
        ], ranks.bytes_sent

    return lowfp.interpret_ranks(count, work, wire)


@pytest.mark.parametrize("recipe", [None, "e4m3-block+act", "nvfp4+act", "e4m3+bf16"])
def test_a_full_wire_gives_the_bits_of_one_process(recipe):
    whole = lowfp.interpret(mixture(), rows(11), recipe)["y"]
    for found, _ in interpreted(3, recipe, "full"):
        assert_same_bits(found, whole)


def test_only_routed_rows_are_sent():
    (narrow, first), (_, second) = interpreted(2, None, "e4m3,block=32", tokens=1)
    # The token goes to the other rank at most once, and each of its results to the rank that did not compute it.
    assert first + second in [(CHOSEN + sends) * (WIDTH + 2 * 2) for sends in (0, 1)]
    assert 0.01 < relative_error(narrow, lowfp.interpret(mixture(), rows(1))["y"]) < 0.1


def test_refusals():
    with pytest.raises(lowfp.LowfpError, match="7 experts cannot be divided among 8 ranks"):
        interpreted(8, None, "full")
    with pytest.raises(lowfp.LowfpError, match="no experts to divide"):
        lowfp.interpret_ranks(2, lambda ranks: lowfp.interpret(mlp(), {}, ranks=ranks, expert_parallel=True))
    with pytest.raises(lowfp.LowfpError, match="also give ranks"):
        lowfp.compile(mixture(), expert_parallel=True)


def job(folder):
    found = []
    for recipe, wire, memory in CASES:
        ranks = lowfp.Ranks(wire)
        model = lowfp.compile(mixture(), recipe, 1, ranks=ranks, expert_parallel=True, expert_memory=memory)
        before = ranks.bytes_sent
        y, sent = model(**rows(11)), ranks.bytes_sent - before
        held = [stack.experts for stack in model.compilation.executable.interface.stacks]
        found.append((y, sent, held, model(**rows(0)).shape, model.verify(rows(3))))
    Path(folder, f"{ranks.rank}.pickle").write_bytes(pickle.dumps(found))


@pytest.mark.mpi
def test_compiled_ranks_equal_the_interpreters(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    line = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, __file__, tmp_path]
    subprocess.run(line, check=True, timeout=600, stdin=subprocess.DEVNULL)
    for rank in range(2):
        found = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        for (y, sent, held, empty, report), (recipe, wire, _) in zip(found, CASES, strict=True):
            expected, predicted = interpreted(2, recipe, wire)[rank]
            assert_same_bits(y, expected)
            assert (sent, held, empty) == (predicted, [3 + rank] * 3, (0, WIDTH))
            assert report.ok, str(report)


if __name__ == "__main__":
    job(sys.argv[1])
