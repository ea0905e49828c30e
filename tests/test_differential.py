"""Random graphs: compiled code against the interpreter, and the interpreter against onnx.reference.

`LOWFP_GRAPHS=5000 pytest tests/test_differential.py` tries that many fresh ones, in place of the usual few.
"""

import os
import re

import numpy as np
import onnx
from guards import guard_pages
from helpers import assert_same_bits
from hypothesis import HealthCheck, given, settings
from random_graphs import cases, reference

import lowfp_compiler as lowfp

GRAPHS = os.environ.get("LOWFP_GRAPHS")
# These sum, or use an expanded function. All other ops must equal the reference exactly.
INEXACT = re.compile(
    r"MatMul|Gemm|Einsum|CumSum|Pow|Conv|Average|Reduce(Sum|Mean|L2)|Soft|Layer|Exp$|Log|Tanh|Erf|Sigmoid|Sin|Cos|Gelu|Leaky"
)
# A random recipe may ask for what a random graph's operands cannot give.
FAIR_REFUSALS = re.compile(r"cannot accumulate in|holds NaN")


def check_code(case):
    try:
        expected = [lowfp.interpret(case.model, feeds, case.recipe) for feeds in case.feeds]
        with guard_pages(case.guard_at_end):
            model = lowfp.compile(case.model, case.recipe, case.threads, case.target, page_bytes=case.page_bytes)
            found = [model.run(feeds) for feeds in case.feeds]
    except lowfp.LowfpError as error:
        assert FAIR_REFUSALS.search(str(error)), error
        return
    for outputs, wanted in zip(found, expected, strict=True):
        assert list(outputs) == list(wanted)
        for name in wanted:
            assert_same_bits(outputs[name], wanted[name])
    if case.verifies:
        assert (report := model.verify(case.feeds[0])).ok, report


def check_meaning(case):
    """Each node gets the interpreter's own inputs, so that no difference grows through the graph."""
    opened = onnx.ModelProto.FromString(case.model.SerializeToString())
    del opened.graph.output[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in opened.graph.node)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in opened.graph.initializer}
    values = weights | case.feeds[-1] | lowfp.interpret(opened, case.feeds[-1])
    for node in opened.graph.node:
        check_node(node, {name: values[name] for name in node.input}, values[node.output[0]])


@np.errstate(all="ignore")
def check_node(node, inputs, found):
    largest = np.max([np.abs(x.astype(np.float64)).max(initial=0) for x in inputs.values()])
    if INEXACT.match(node.op_type):
        wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in inputs.items()}
        expected = reference(node, wide)
        assert found.shape == expected.shape, node
        # Where a term overflows, the result depends on the order of the sum.
        if largest < (8 if found.dtype == np.float16 else 80):
            top = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            tolerance = 32 * np.finfo(found.dtype).eps
            np.testing.assert_allclose(found, expected, tolerance, tolerance * max(top, largest**2), err_msg=str(node))
        return
    expected = reference(node, inputs)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), node
    # ONNX leaves undefined which integer a NaN or a huge value becomes, and where ArgMax finds a NaN.
    if largest < 2**20 or not (found.dtype.kind in "iu" and node.op_type in ("Cast", "QuantizeLinear", "ArgMax")):
        np.testing.assert_array_equal(found.astype(np.float64), expected.astype(np.float64), str(node))


@settings(
    max_examples=int(GRAPHS or 80),
    derandomize=not GRAPHS,
    database=None,
    deadline=None,
    suppress_health_check=HealthCheck,
)
@given(cases())
def test_random_graphs(case):
    check_code(case)
    check_meaning(case)
