"""Random graphs: compiled code against the interpreter, and the interpreter against onnx.reference.

`LOWFP_GRAPHS=5000` tries that many fresh ones, in place of the usual few. That needs `-o faulthandler_timeout=0`.
"""

import math
import os
import re
import tempfile
from itertools import cycle

import numpy as np
import onnx
import pytest
from guards import guard_pages
from helpers import assert_same_bits
from hypothesis import HealthCheck, given, settings
from random_control_flow import wrapped_cases
from random_graphs import cases, reference

import lowfp_compiler as lowfp
from lowfp_compiler.errors import ShapeError

GRAPHS = os.environ.get("LOWFP_GRAPHS")
# These sum, or use an expanded function. All other ops must equal the reference exactly.
INEXACT = re.compile(
    r"MatMul|Gemm|Einsum|CumSum|Pow|Conv|Average|Reduce(Sum|Mean|L2)|Soft|Layer|Exp$|Log|Tanh|Erf|Sigmoid|Sin|Cos|Gelu|Leaky"
)
SUMS = re.compile(r"MatMul|Gemm|Einsum|CumSum|Conv|.*Average|Reduce(Sum|Mean)")
SQUARES = re.compile(r"ReduceL2|Layer")
F32_MAX = float(np.finfo(np.float32).max)
# A random recipe may ask for what a random graph's operands cannot give.
LEAST_SHARE_RUN = 0.85
FAIR_REFUSALS = re.compile(r"cannot accumulate in|holds NaN|its input was .* during calibration|too many to fit")
# Random calibration feeds may miss a branch, or give a loop no iteration.
NOT_REACHED = "never ran during calibration"


def saved_and_loaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/m.lowfp")
        return lowfp.load(f"{folder}/m.lowfp")


def cannot_calibrate(case, error):
    """Calibration holds for the graph with symbolic sizes, so feeds that need a graph of their own are refused."""
    if not (case.calibration and isinstance(error, ShapeError)):
        return False
    plain = lowfp.compile(case.model)
    for feeds in case.feeds if "need a compile of their own" in str(error) else case.calibration:
        plain.run(feeds)
    return plain._graph.variants.has_special


def check_code(case):
    """Whether the graph ran, rather than being refused."""
    try:
        expected = [
            lowfp.interpret(case.model, feeds, case.recipe, calibration=case.calibration) for feeds in case.feeds
        ]
        with guard_pages(case.guard_at_end):
            model = lowfp.compile(
                case.model, case.recipe, case.threads, case.target, case.calibration, page_bytes=case.page_bytes
            )
            found = [model.run(feeds) for feeds in case.feeds]
            # A file refuses the shapes that needed a graph of their own.
            if case.is_saved and not model._graph.variants.has_special:
                found += map(saved_and_loaded(model).run, case.feeds)
        model.compilation.at("lower").module.verify()
    except lowfp.LowfpError as error:
        has_regions = any(node.op_type in ("If", "Loop", "Scan") for node in case.model.graph.node)
        is_missed = has_regions and NOT_REACHED in str(error)
        assert FAIR_REFUSALS.search(str(error)) or is_missed or cannot_calibrate(case, error), error
        return False
    for outputs, wanted in zip(found, cycle(expected)):
        assert list(outputs) == list(wanted)
        for name in wanted:
            assert_same_bits(outputs[name], wanted[name])
    if case.verifies:
        assert (report := model.verify(case.feeds[0])).ok, report
    return True


def divisor_after_the_sum(node, inputs, found):
    """A sum may overflow, although its mean, or its product with Gemm's alpha, would not."""
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    match node.op_type:
        case "Gemm":
            return 1 / settings.get("alpha", 1)
        case "AveragePool":
            return math.prod(settings["kernel_shape"])
        case "ReduceMean" | "GlobalAveragePool":
            return max(1, inputs[node.input[0]].size // max(found.size, 1))
    return 1


def check_meaning(case):
    """Each node gets the interpreter's own inputs, so that no difference grows through the graph."""
    opened = onnx.ModelProto.FromString(case.model.SerializeToString())
    del opened.graph.output[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in opened.graph.node)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in opened.graph.initializer}
    values = weights | case.feeds[-1] | lowfp.interpret(opened, case.feeds[-1])
    # A matmul sums codes and applies their scales afterwards, so its terms can be larger than the values by this much.
    gains = dict.fromkeys(values, 1.0)
    for node in opened.graph.node:
        gain = math.prod(gains[name] for name in node.input)
        inputs, found = {name: values[name] for name in node.input}, values[node.output[0]]
        check_node(node, inputs, found, gain * divisor_after_the_sum(node, inputs, found))
        if node.op_type == "DequantizeLinear":
            gains[node.output[0]] = 1 / float(np.abs(values[node.input[1]].astype("d")).min(initial=1))
        elif not INEXACT.match(node.op_type):
            gains[node.output[0]] = gain


def check_inexact(node, inputs, found, expected, gain):
    """Compares every element but those in which a term overflows, whose result depends on the order of the sum."""
    limits = np.finfo(found.dtype)
    magnitudes = {name: np.abs(x) if x.dtype.kind == "f" else x for name, x in inputs.items()}
    # The same op on the magnitudes bounds the terms of a sum. Any other op is measured against its own result.
    size = np.abs(reference(node, magnitudes) if SUMS.match(node.op_type) else expected)
    largest = max(np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0) for x in inputs.values())
    overflows = (
        ~(size <= min(limits.max, F32_MAX / gain))
        if SUMS.match(node.op_type)
        else (size > limits.max) & np.isfinite(size)
    )
    if node.op_type == "Einsum":
        # An axis that only one operand has is summed first, so a small factor comes too late to prevent an overflow.
        overflows |= ~(reference(node, {name: np.maximum(x, 1) for name, x in magnitudes.items()}) <= F32_MAX)
    if SQUARES.match(node.op_type):
        squares = {
            name: np.where(x * x > F32_MAX / max(x.size, 1), np.nan, x) if x.dtype.kind == "f" else x
            for name, x in inputs.items()
        }
        overflows |= np.isnan(reference(node, squares))
    top = size[np.isfinite(size) & ~overflows].max(initial=0)
    tolerance = 32 * limits.eps
    # The rounding of an input is amplified by up to its square, which is capped so that large inputs are still tested.
    atol = tolerance * max(top, min(largest, 8 if found.dtype == np.float16 else 80) ** 2)
    np.testing.assert_allclose(found[~overflows], expected[~overflows], tolerance, atol, err_msg=str(node))


@np.errstate(all="ignore")
def check_node(node, inputs, found, gain=1.0):
    largest = np.max([np.abs(x.astype(np.float64)).max(initial=0) for x in inputs.values()])
    if INEXACT.match(node.op_type):
        wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in inputs.items()}
        expected = reference(node, wide)
        assert found.shape == expected.shape, node
        check_inexact(node, wide, found, expected, gain)
        return
    expected = reference(node, inputs)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), node
    # ONNX leaves undefined which integer a NaN or a huge value becomes, and where ArgMax finds a NaN.
    if largest < 2**20 or not (found.dtype.kind in "iu" and node.op_type in ("Cast", "QuantizeLinear", "ArgMax")):
        np.testing.assert_array_equal(found.astype(np.float64), expected.astype(np.float64), str(node))


@pytest.mark.filterwarnings(
    "ignore:the recipe quantizes no layer",
    "ignore:.*sums overflowed",
    "ignore:.*(compiled anew|compile of their own)",
    "ignore:(calibration is unused|fitting did no better)",
)
@pytest.mark.parametrize("count", [8, pytest.param(int(GRAPHS or 80), marks=pytest.mark.long)])
def test_random_graphs(count):
    ran = []

    @settings(
        max_examples=count, derandomize=not GRAPHS, database=None, deadline=None, suppress_health_check=HealthCheck
    )
    @given(cases())
    def check(case):
        ran.append(check_code(case))
        check_meaning(case)

    check()
    print(f"{sum(ran)} of {len(ran)} graphs ran")
    assert sum(ran) >= LEAST_SHARE_RUN * count


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_random_graphs_with_control_flow():
    ran, count = [], int(GRAPHS or 20)

    @settings(
        max_examples=count, derandomize=not GRAPHS, database=None, deadline=None, suppress_health_check=HealthCheck
    )
    @given(wrapped_cases(lowfp.interpret))
    def check(drawn):
        case, expected = drawn
        for feeds, wanted in zip(case.feeds, expected, strict=True):
            for found, array in zip(lowfp.interpret(case.model, feeds).values(), wanted, strict=True):
                assert_same_bits(found, array)
        ran.append(check_code(case))

    check()
    print(f"{sum(ran)} of {len(ran)} graphs ran")
    assert sum(ran) >= LEAST_SHARE_RUN * count


@pytest.mark.parametrize("op_type", ["Exp", "MatMul"])
def test_a_large_input_hides_no_fault_elsewhere(op_type):
    x = np.array([[1, 2], [3e38, 3e38]], np.float32)
    node = onnx.helper.make_node(op_type, ["x", "w"][: 1 + (op_type == "MatMul")], ["y"])
    inputs = dict(zip(node.input, (x, np.ones((2, 2), np.float32)), strict=False))
    with np.errstate(over="ignore"):
        right = reference(node, inputs)
    check_node(node, inputs, right)
    with pytest.raises(AssertionError):
        check_node(node, inputs, right + np.float32([[1, 0], [0, 0]]))
