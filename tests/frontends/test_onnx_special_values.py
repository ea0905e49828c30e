"""NaN, infinities and zeros of both signs in the ops that order or select values, against ONNX's reference."""

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import lowfp_compiler as lowfp

NAN, INF = np.nan, np.inf
# Each gives the outputs on its left, from x and y of [12, 6], a column of row numbers, and the constants below.
NODES = [
    *(f"a, b = TopK<largest = {largest}, axis = {axis}>(x, five)" for largest in (0, 1) for axis in (0, 1)),
    *(f"a = {op}<axis = 1, select_last_index = {last}>(x)" for op in ("ArgMax", "ArgMin") for last in (0, 1)),
    *(f"a = {op}(x, y)" for op in ("Max", "Min", "PRelu", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")),
    *(f"a = Clip(x, {bounds})" for bounds in ("one", ", one", "nan, one", "one, nan", "inf, one", "one, inf")),
    *(f"a = {op}(x, axis)" for op in ("ReduceMax", "ReduceMin", "ReduceLogSumExp")),
    *(f"a = {op}(x)" for op in ("Hardmax", "Sign", "Relu", "LeakyRelu", "ThresholdedRelu", "Shrink", "HardSigmoid")),
    *(f"a = {op}(x)" for op in ("HardSwish", "Elu", "Selu", "Celu", "Abs", "IsNaN", "IsInf", "Trilu", "Softsign")),
    *(f'a = ScatterND<reduction = "{by}">(x, rows, y)' for by in ("max", "min")),
    "a = GlobalMaxPool(planes)",
]
CONSTANTS = """
    five = Constant<value_ints = [5]>()
    axis = Constant<value_ints = [1]>()
    one = Constant<value_float = 1.0>()
    nan = Constant<value_float = nan>()
    inf = Constant<value_float = inf>()
    planes = Unsqueeze(x, axis)
"""


def model_of(nodes, inputs):
    """One graph for all the nodes, so that they share a compile. Also gives the node of each output."""
    lines, outputs = [], {}
    for number, node in enumerate(nodes):
        names, _, call = node.partition(" = ")
        named = [f"{name}{number}" for name in names.split(", ")]
        lines.append(f"{', '.join(named)} = {call}")
        outputs |= dict.fromkeys(named, node)
    body = CONSTANTS + "\n".join(lines)
    return onnx.parser.parse_model(
        f'<opset_import: ["": 22]> g ({inputs}) => ({", ".join(outputs)}) {{{body}}}'
    ), outputs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_special_values_are_ordered_and_selected_as_in_the_reference():
    rng = np.random.default_rng(0)
    x, y = rng.choice(np.float32([NAN, -NAN, INF, -INF, 0, -0.0, 1, -2, 3, 3.4028235e38]), (2, 12, 6))
    x[:4] = [[NAN], [-INF], [INF], [-0.0]]
    x[4:7][np.isnan(x[4:7])] = 0
    feeds = {"x": x, "y": y, "rows": rng.integers(0, 12, (12, 1))}
    model, nodes = model_of(NODES, "float[12, 6] x, float[12, 6] y, int64[12, 1] rows")
    results = lowfp.compile(model).run(feeds)
    for name, expected in zip(nodes, ReferenceEvaluator(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(results[name], expected, rtol=1e-6, err_msg=nodes[name])


def test_a_pool_or_a_scatter_hides_no_nan():
    """The reference takes NaN for padding in MaxPool, and drops it in ScatterElements but not in ScatterND."""
    nodes = (
        "a, b = MaxPool<kernel_shape = [2], strides = [2]>(planes)",
        'a = ScatterElements<reduction = "max", axis = 1>(y, i, x)',
    )
    model, _ = model_of(nodes, "float[1, 8] x, float[1, 4] y, int64[1, 8] i")
    x, i = np.float32([[1, NAN, NAN, NAN, -INF, -INF, 2, INF]]), np.arange(8)[None] // 2
    pooled, indices, scattered = lowfp.compile(model)(x, np.full((1, 4), -INF, np.float32), i)
    np.testing.assert_array_equal([pooled.ravel(), scattered.ravel()], [[NAN, NAN, -INF, INF]] * 2)
    assert indices.ravel().tolist() == [1, 2, 4, 7]


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_window_longer_than_its_input_is_an_error(op):
    """The reference gives no outputs here, and onnxruntime one."""
    model = lowfp.compile(model_of([f"a = {op}<kernel_shape = [4], strides = [2]>(planes)"], "float[1, n] x")[0])
    assert model(np.ones((1, 4), np.float32)).shape == (1, 1, 1)
    with pytest.raises(lowfp.LowfpError, match="window must fit"):
        model(np.ones((1, 3), np.float32))
