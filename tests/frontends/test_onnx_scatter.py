"""ONNX's scatters against onnxruntime, and a CumSum of sizes."""

import numpy as np
import pytest
from helpers import assert_exact, assert_same_bits, normal, onnx_model, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError

ND = onnx_model(
    """(float[a, b, c] x, int64[n, 2, 3] at, float[n, 2, b, c] u) => (float[a, b, c] planes, float[a, b, c] rows,
    float[a, b, c] points, float[a, b, c] elements) {
        at1 = Slice(at, zero, one, two)
        at2 = Slice(at, zero, two, two)
        u2 = ReduceMax<keepdims = 0>(u, two)
        u3 = ReduceMax<keepdims = 0>(u2, two)
        planes = ScatterND<reduction = "max">(x, at1, u)
        rows = ScatterND<reduction = "add">(x, at2, u2)
        [put] points = ScatterND(x, at, u3)
        narrow = Cast<to = 6>(at)
        values = Cast<to = 1>(at)
        elements = ScatterElements<axis = -3, reduction = "mul">(x, narrow, values)
    }""",
    zero=[0],
    one=[1],
    two=[2],
)


def feeds_of(count):
    return {
        "x": normal(3, 4, 19),
        "at": np.random.default_rng(0).integers(-3, 3, (count, 2, 3)),
        "u": normal(count, 2, 4, 19),
    }


def test_against_onnxruntime():
    found = assert_exact(ND, feeds_of(0), feeds_of(5), threads=(1,))
    for ours, theirs in zip(found.values(), run_onnxruntime(ND, feeds_of(5)), strict=True):
        assert_same_bits(ours, theirs)


def test_each_coordinate_is_checked():
    """The flat index of this one would be in range."""
    feeds = feeds_of(1)
    feeds["at"][0, 0] = 0, 0, 19
    with pytest.raises(LowfpError, match=r"'put'.* index 19 is out of range for an axis of size 19"):
        lowfp.compile(ND, threads=1).run(feeds)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ScatterND(x, deep, x)", "has 3 coordinates for a tensor of rank 2"),
        ("ScatterND(x, rows, wide)", r"the updates must have the shape \[3, 2\]"),
        ("ScatterElements(x, rows, x)", r"the updates must have the shape \[3, 1\]"),
        ('ScatterND<reduction = "mean">(x, rows, x)', "reduction = 'mean' is not supported"),
    ],
)
def test_refusals(node, message):
    weights = {"deep": [[0, 0, 0]], "rows": [[0], [1], [2]], "wide": normal(2, 3)}
    with pytest.raises(LowfpError, match=message):
        lowfp.compile(onnx_model(f"(float[3, 2] x) => (float[3, 2] y) {{ y = {node} }}", **weights))


def test_a_cumsum_of_sizes_stays_symbolic():
    source = onnx_model(
        """(float[m, n] x) => (float[a, b] y) {
            shape = Shape(x)
            sums = CumSum<reverse = 1>(shape, axis)
            y = ConstantOfShape(sums)
        }""",
        axis=0,
    )
    assert [str(size) for size in lowfp.compile(source).outputs[0].spec.shape] == ["m + n", "n"]
