"""Reads whose lanes may or may not lie side by side."""

import numpy as np
import pytest
from guards import guard_pages
from helpers import RUNNABLE_TARGETS, assert_exact, assert_same_bits, normal, onnx_model

import lowfp_compiler as lowfp


def matmul_kernel(source):
    (found,) = (each for each in lowfp.compile(source).ir("form-kernels").split("nn.graph") if "scaled_matmul" in each)
    return found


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


@pytest.mark.sweep(2)
@pytest.mark.parametrize("element", ["f32", "u8"])
@pytest.mark.parametrize("channels", [3, 2, 4])
def test_few_channels_are_interleaved(channels, element):
    graph = lowfp.Graph()
    graph.output("y", graph.input("x", [2, channels, "pixels"], element).transpose(0, 2, 1))
    for target in RUNNABLE_TARGETS:
        model = lowfp.compile(graph, target=target)
        for pixels in (0, 1, 16, 277):
            x = abs(normal(2, channels, pixels) * 50).astype({"f32": np.float32, "u8": np.uint8}[element])
            with guard_pages(at_end=True):
                assert_same_bits(model(x), x.transpose(0, 2, 1))
    assert f"rows of {channels}" in model.ir("lower")


def test_a_gather_in_an_epilogue():
    graph, random = lowfp.Graph(), np.random.default_rng(0)
    scores = graph.input("x", [70, 24]) @ graph.weight("w", normal(24, 70))
    graph.output("y", scores + graph.input("bias", [70, 140]).gather(graph.input("at", [70, 70], "i64"), -1, True))
    shifted, scattered = np.arange(70)[:, None] - np.arange(70) + 70, random.integers(-140, 140, (70, 70))
    feeds = [{"x": normal(70, 24), "bias": normal(70, 140), "at": at} for at in (shifted, scattered)]
    assert_exact(graph, *feeds, targets=RUNNABLE_TARGETS, threads=(2,))
    assert "nn.gather" in matmul_kernel(graph)


def test_a_transposed_operand_stays_out_of_an_epilogue():
    graph = lowfp.Graph()
    bias = graph.input("bias", [40, 40]).transpose(1, 0)
    graph.output("y", graph.input("x", [40, 24]) @ graph.weight("w", normal(24, 40)) + bias)
    assert_exact(graph, {"x": normal(40, 24), "bias": normal(40, 40)})
    assert "transposes 40 rows of 40" in lowfp.compile(graph).ir("lower")


def test_a_matmul_stores_codes_where_they_are_transposed():
    source = onnx_model(
        "(float[40, 24] x) => (y) { p = MatMul(x, w)  q = QuantizeLinear(p, s, z)  y = Transpose(q) }",
        w=normal(24, 48),
        s=np.float32(0.1),
        z=np.uint8(128),
    )
    assert_exact(source, {"x": normal(40, 24)})
    assert "lowfp.encode" in matmul_kernel(source)
