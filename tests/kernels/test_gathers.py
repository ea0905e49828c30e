"""Reads whose lanes may or may not lie side by side."""

import numpy as np
import pytest
from guards import guard_pages
from helpers import assert_same_bits, normal

import lowfp_compiler as lowfp


def shifted_rows(rows):
    """Transformer-XL's relative shift, which moves each row one place further left than the one below."""
    graph = lowfp.Graph()
    padded = (graph.input("x", [2, rows, 2 * rows - 1]) * 2).pad(-1, 1, 0)
    skewed = padded.reshape(2, 2 * rows, rows).slice(1, 1, 2 * rows - 1).reshape(2, rows, 2 * rows - 1)
    graph.output("y", skewed.slice(2, 0, rows))
    return graph


@pytest.mark.parametrize("at_end", [False, True])
def test_a_relative_shift(at_end):
    model, x = lowfp.compile(shifted_rows(41)), normal(2, 41, 81)
    with guard_pages(at_end):
        found = model(x)
    assert_same_bits(found, np.stack([2 * x[:, row, 40 - row : 81 - row] for row in range(41)], 1))


@pytest.mark.parametrize("at_end", [False, True])
def test_long_rows_with_gaps_are_flattened_and_padded(at_end):
    graph = lowfp.Graph()
    cut = graph.input("x", ["rows", 75]).slice(1, 3, 70)
    graph.output("y", cut.reshape(cut.spec.size).pad(0, 5, 9))
    model = lowfp.compile(graph)
    for rows in (0, 1, 9):
        x = normal(rows, 75)
        with guard_pages(at_end):
            assert_same_bits(model(x), np.pad(x[:, 3:73].reshape(-1), (5, 9)))
    # One load for the vectors within a row, beside the gather for the others.
    assert "masked.gather" in model.ir("llvm") and "masked.load" in model.ir("llvm")


def test_a_transposed_gather_is_computed_along_its_indices():
    graph, x = lowfp.Graph(), normal(3, 40, 80)
    indices = np.broadcast_to(np.arange(40)[:, None] - np.arange(40) + 40, (3, 40, 40)).copy()
    picked = graph.input("x", x.shape).gather(graph.input("at", indices.shape, "i64"), -1, pointwise=True)
    graph.output("y", picked.transpose(0, 2, 1))
    model = lowfp.compile(graph)
    assert_same_bits(model.run({"x": x, "at": indices})["y"], np.take_along_axis(x, indices, -1).transpose(0, 2, 1))
    assert "transposes 40 rows of 40" in model.ir("lower")
