"""`nn.if`: one compile serves both branches, in every tool."""

import re

import numpy as np
import onnxruntime
import pytest
from helpers import normal, onnx_model, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe, Summation
from lowfp_compiler.driver.compilation import Compilation

# Two results, one of them an input; a weight that both branches and a later layer share; and a branch in a branch.
BRANCHES = """(float[n, 32] x, bool flag) => (float[n, 32] y, float[n, 32] second) {
    [first] h = MatMul(x, shared)
    a, second = If(flag) <
        then_branch = g1 () => (a1, b1) { [left] m = MatMul(h, shared) a1 = Relu(m) b1 = Identity(x) },
        else_branch = g2 () => (a2, b2) {
            [right] r = MatMul(h, own)
            total = ReduceSum<keepdims = 0>(x)
            zero = Constant<value_float = 0.0>()
            positive = Greater(total, zero)
            a2 = If(positive) <
                then_branch = g3 () => (p) { [inner] p = MatMul(r, shared) },
                else_branch = g4 () => (q) { q = Identity(r) }>
            b2 = Add(r, a2)
        }>
    sum = Add(a, h)
    [last] y = MatMul(sum, own)
}"""
X = abs(normal(5, 32))
CALLS = [{"x": X, "flag": np.array(True)}, {"x": X, "flag": np.array(False)}, {"x": -X[:1], "flag": np.array(False)}]


def source():
    return onnx_model(BRANCHES, shared=normal(32, 32, seed=1) / 6, own=normal(32, 32, seed=2) / 6)


def in_onnxruntime(model):
    session = onnxruntime.InferenceSession(model)
    return [session.run(None, feeds) for feeds in CALLS]


def results(model):
    return [list(model.run(feeds).values()) for feeds in CALLS]


def assert_same(found, expected, tolerance=0):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def test_a_saved_model_runs_both_branches_with_no_compile(tmp_path, monkeypatch):
    lowfp.compile(source()).save(tmp_path / "m.lowfp")
    model = lowfp.load(tmp_path / "m.lowfp")
    monkeypatch.setattr(Compilation, "__init__", None)
    assert_same(results(model), in_onnxruntime(source().SerializeToString()), 2e-5)


RECIPES = {
    "dynamic": ("mxfp4+int8", None),
    "calibrated": ("int8+act", CALLS[:1]),
    "smoothed": (Recipe("int8", "int8", smoothing=0.5), CALLS),
    "fitted": ("int4+fit", [{"x": normal(200, 32), "flag": np.array(flag)} for flag in (True, False)]),
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:fitting did no better")
@pytest.mark.parametrize("name", RECIPES)
def test_recipes_reach_into_branches(name):
    recipe, data = RECIPES[name]
    model = lowfp.compile(source(), recipe, calibration=data)
    assert len(re.findall("scaled_matmul.*scales .[a-z-]+, (?!none)", model.ir())) == 5
    assert all(model.verify(feeds).ok for feeds in CALLS)
    # Four layers of 4 bits, or of 8. The calibrated model saw one branch's results, and clips some of the other's.
    most = {"dynamic": 0.3, "fitted": 0.3, "calibrated": 0.1, "smoothed": 0.05}[name]
    for found, wanted in zip(results(model)[:2], results(lowfp.compile(source())), strict=False):
        assert relative_error(found[0], wanted[0]) < most


def test_branches_share_a_packed_weight():
    assert lowfp.compile(source(), "e4m3").weight_bytes == 2 * (32 * 32 + 32 * 4)


@pytest.mark.sweep
@pytest.mark.parametrize("stage", ["select-accumulator", "form-kernels", "lower"])
def test_text_with_regions_compiles_back(stage, tmp_path):
    model = lowfp.compile(source(), "e4m3")
    model.save_ir(tmp_path / "m.mlir", stage)
    assert_same(results(lowfp.compile(tmp_path / "m.mlir")), results(model))
    interpreted = [list(lowfp.interpret(source(), feeds, "e4m3").values()) for feeds in CALLS]
    assert_same(interpreted, results(model))


@pytest.mark.parametrize("layout", ["qdq", "matmul-nbits"])
def test_an_export_keeps_its_branches(layout, tmp_path):
    model = lowfp.compile(source(), "int8-block")
    model.export(tmp_path / "m.onnx", layout)
    assert_same(in_onnxruntime(tmp_path / "m.onnx"), results(model), 0.05)
    assert_same(results(lowfp.compile(tmp_path / "m.onnx")), results(model), 2e-5)


def test_a_trace_and_a_profile_hold_the_branch_that_ran():
    model = lowfp.compile(source(), "e4m3")
    for feeds, ran in zip(CALLS, ({"left"}, {"right", "inner"}, {"right"}), strict=True):
        trace = model.trace(feeds)
        for layers in ([name.partition(".")[0] for name in trace], [row.layer for row in model.profile(feeds, 1)]):
            assert {layer.rpartition("/")[2] for layer in layers} & {"left", "right", "inner"} == ran
        np.testing.assert_array_equal(trace["last.output"], model.run(feeds)["y"])


def test_a_state_stays_while_its_branch_does_not_run():
    model = lowfp.compile(source(), Recipe("e4m3", Quantizer("e4m3", scaling="delayed")))
    counts = []
    for feeds in (CALLS[0], CALLS[0], CALLS[2]):
        model.run(feeds)
        counts = sorted(np.count_nonzero(history) for history in model.state.values())
    assert counts == [0, 1, 2, 3, 3]


@pytest.mark.filterwarnings("ignore:.*overflowed")
def test_only_the_branch_that_runs_counts_overflows():
    model = lowfp.compile(source(), Recipe("int8", "int8", Summation(lowfp.Accumulator(bits=12))))
    model.run(CALLS[0])
    assert {layer.rpartition("/")[2] for layer in model.overflows} == {"first", "left", "last"}


def test_ranks_split_the_layers_in_a_branch():
    graph = lowfp.Graph()
    x = graph.input("x", ["n", 32])
    up, down = (graph.weight(name, normal(32, 32, seed=len(name)) / 6) for name in ("up", "down"))
    graph.output("y", graph.cond(x.sum() > 0, lambda: [graph.relu(x @ up) @ down], lambda: [x])[0])
    for feeds in ({"x": X}, {"x": -X}):
        shares = lowfp.interpret_ranks(2, lambda ranks, feeds=feeds: lowfp.interpret(graph, feeds, ranks=ranks)["y"])
        assert_same(shares, [lowfp.interpret(graph, feeds)["y"]] * 2, 1e-5)


def test_a_branch_that_does_not_run_cannot_fail():
    graph = lowfp.Graph()
    index, table = graph.input("index", [], np.int64), graph.weight("table", np.float32([5, 6]))
    graph.output("y", graph.cond(index < 2, lambda: [table.gather(index)], lambda: [graph.constant(-1)])[0])
    model = lowfp.compile(graph)
    assert [model(np.array(index)) for index in (1, 7)] == [6, -1]
    with pytest.raises(LowfpError, match="index -3 is out of range"):
        model(np.array(-3))
    with pytest.raises(LowfpError, match="same types"):
        graph.cond(index < 2, lambda: [table], lambda: [index])


def test_a_tensor_cannot_leak_out_of_its_branch():
    graph, inside = lowfp.Graph(), []
    x = graph.input("x", [])
    graph.cond(x > 0, lambda: inside.append(-x) or [x], lambda: [x])
    graph.output("y", inside[0] + 1)
    with pytest.raises(LowfpError, match="from inside a branch"):
        lowfp.compile(graph)


def test_branches_may_give_other_shapes():
    graph = """(float[n] x, bool flag) => (y) {
        y = If(flag) <
            then_branch = g1 () => (a) { a = Concat<axis = 0>(x, x) },
            else_branch = g2 () => (b) { b = Neg(x) }>
    }"""
    model = lowfp.compile(onnx_model(graph))
    assert [model(np.ones(2, np.float32), np.array(flag)).tolist() for flag in (True, False)] == [[1] * 4, [-1] * 2]


def test_training_through_a_branch_is_refused():
    with pytest.raises(LowfpError, match=r"no gradient rule for nn\.if"):
        lowfp.Trainer(source(), "mse")


@pytest.mark.parametrize(
    "stage, old, new, problem",
    [
        ("import", r"nn.yield (%\d+), %\d+", r"nn.yield \1", "types that its nn.if has"),
        ("import", r"\n *nn.yield .*", "", "nn.yield|terminator"),
        ("form-kernels", r"nn.yield (%\d+), %\d+", r"nn.yield \1, \1", "a call of its own"),
    ],
)
def test_edited_branches_are_checked(stage, old, new, problem, tmp_path):
    lowfp.compile(source()).save_ir(path := tmp_path / "m.mlir", stage)
    path.write_text(re.sub(old, new, path.read_text(), count=1))
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile(path)
