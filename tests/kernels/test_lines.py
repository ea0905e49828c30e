"""Scans and scatters: compiled code against the interpreter, and both against plain loops."""

import ml_dtypes
import numpy as np
import pytest
from guards import guard_pages
from helpers import assert_exact, assert_same_bits, normal, onnx_model, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.dialects import nn
from lowfp_compiler.passes.distributed._splits import Split, operand_splits

COMBINE = {
    None: lambda a, b: b,
    "add": np.add,
    "mul": np.multiply,
    "min": lambda a, b: a if a < b or a != a else b,
    "max": lambda a, b: a if a > b or a != a else b,
}


def awkward(*shape, seed=0):
    """Ordinary numbers, with both zeros, infinities and NaN among them."""
    special = np.random.default_rng(seed).choice(
        np.float32([0, -0.0, np.inf, -np.inf, np.nan]), shape, p=[0.45, 0.45, 0.04, 0.04, 0.02]
    )
    return np.where(normal(*shape, seed=seed + 100) > 0.5, special, normal(*shape, seed=seed))


@np.errstate(all="ignore")
def scattered(data, indices, updates, axis, by):
    result, indices = data.copy(), np.broadcast_to(indices, updates.shape)
    for at in np.ndindex(updates.shape):
        place = (*at[:axis], indices[at], *at[axis + 1 :])
        result[place] = COMBINE[by](result[place], updates[at])
    return result


def test_updates_land_in_ascending_order_and_in_bounds():
    graph = lowfp.Graph()
    x, u = graph.input("x", ["a", "b", "c"]), graph.input("u", ["d", "e", "f"])
    indices = graph.input("i", ["d", "e", "f"], "i64")
    # The axis, the function, and whether one index serves a whole row.
    cases = [(0, None, False), (0, "mul", True), (1, "add", False), (1, "min", True), (2, "max", False)]
    for axis, by, by_row in cases:
        graph.output(f"{axis} {by}", x.scatter(indices.slice(2, 0, 1) if by_row else indices, u, axis, by))
    model = lowfp.compile(graph, threads=2)
    for shape, updated in [
        ((3, 4, 37), (3, 4, 37)),
        ((4, 5, 35), (3, 2, 18)),
        ((3, 3, 1030), (2, 2, 1027)),
        ((3, 3, 3), (0, 2, 1)),
    ]:
        feeds = {"x": awkward(*shape), "u": awkward(*updated, seed=1)}
        feeds["i"] = np.random.default_rng(0).integers(-3, 3, updated)
        meant = lowfp.interpret(graph, feeds)
        for at_end in (True, False):
            with guard_pages(at_end):
                found = model.run(feeds)
            for (axis, by, by_row), name in zip(cases, found, strict=True):
                expected = scattered(feeds["x"], feeds["i"][..., : 1 if by_row else None], feeds["u"], axis, by)
                assert_same_bits(found[name], expected)
                assert_same_bits(meant[name], expected)


def test_threads_and_text_change_no_bit(tmp_path):
    graph = lowfp.Graph()
    x, indices = graph.input("x", ["n", 2100]), graph.input("i", ["n", 2100], "i32")
    graph.output("summed", x.scatter(indices, x * 3, 0, "add").scan("add", 1, reverse=True))
    graph.output("placed", x.scatter(indices, -x, 1).scan("mul", 0, exclusive=True))
    feeds = {"x": normal(70, 2100), "i": np.random.default_rng(0).integers(-70, 70, (70, 2100), "i4")}
    expected, model = assert_exact(graph, feeds, threads=(1, 3)), lowfp.compile(graph)
    model.save_ir(tmp_path / "m.mlir", "import")
    for name, found in lowfp.interpret(tmp_path / "m.mlir", feeds).items():
        assert_same_bits(found, expected[name])
    model.export(tmp_path / "m.onnx")
    for found, wanted in zip(run_onnxruntime(tmp_path / "m.onnx", feeds), expected.values(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-30)
    assert model.verify().ok


def test_every_kind_of_element():
    graph, feeds, expected = lowfp.Graph(), {}, {}
    indices = np.array([[1, 1, -1, 0, 1]])
    kinds = [("f16", np.float16, "add"), ("bf16", ml_dtypes.bfloat16, None), ("e4m3", ml_dtypes.float8_e4m3fn, None)]
    kinds += [("bool", bool, by) for by in (None, "add", "mul")] + [("u8", "u1", "max"), ("i64", "i8", "mul")]
    for element, dtype, by in kinds:
        name, x = f"{element} {by}", np.array([[0, 2, 0, 4, 5], [3, 0, 1, 0, 0]]).astype(dtype)
        port = graph.input(name, x.shape, element)
        graph.output(
            f"{name} out", port.slice(0, 0, 1).scatter(graph.weight(f"{name} i", indices), port.slice(0, 1, 1), 1, by)
        )
        feeds[name], expected[f"{name} out"] = x, scattered(x[:1], indices, x[1:], 1, by)
    for name, found in assert_exact(graph, feeds, threads=(1,)).items():
        assert found.tobytes() == expected[name].tobytes(), name


def test_an_index_out_of_range_fails_the_call():
    graph = lowfp.Graph()
    x, indices = graph.input("x", ["n", 20]), graph.input("i", [2, 20], "i64")
    with graph.layer("put"):
        graph.output("y", x.scatter(indices, indices.cast("f32")))
    model = lowfp.compile(graph)
    for bad in (3, -4, 2**62, -(2**63)):
        feeds = {"x": normal(3, 20), "i": np.zeros((2, 20), "i8")}
        feeds["i"][1, 18] = bad
        for run in (model.run, lambda each: lowfp.interpret(graph, each)):
            with (
                guard_pages(bad > 0),
                pytest.raises(LowfpError, match=f"'put'.* index {bad} is out of range .* size 3"),
            ):
                run(feeds)
    with pytest.raises(LowfpError, match="an empty axis has no place"):
        model(normal(0, 20), np.zeros((2, 20), "i8"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, i: x.scatter(x, x), "indices must be integers"),
        (lambda x, i: x.scatter(i, i), "cannot write i64 into f32"),
        (lambda x, i: x.scatter(i.reshape(6), x), "cannot write 2x3xf32 into 2x3xf32 at 6xi64"),
        (lambda x, i: x.scatter(i.slice(1, 0, 2), x), "must broadcast"),
        (lambda x, i: x.slice(1, 0, 2).scatter(i, x), "updates cannot be larger"),
        (lambda x, i: x.scatter(i, x, by="sub"), "choose from: add, mul, min, max"),
        (lambda x, i: x.scan("max", 0), "runs by add or mul"),
    ],
)
def test_what_makes_no_sense_is_refused(build, message):
    graph = lowfp.Graph()
    with pytest.raises(LowfpError, match=message):
        build(graph.input("x", [2, 3]), graph.input("i", [2, 3], "i64"))


def test_constants_are_hoisted_and_lines_are_never_split():
    graph = lowfp.Graph()
    w = graph.weight("w", normal(4, 6))
    placed = w.scatter(graph.weight("i", np.array([[2], [0], [2], [1]])), w)
    summed = placed.scan("add", 0)
    assert [operand_splits(y.op, Split(0, 4)) for y in (placed, summed)] == [None, None]
    assert operand_splits(summed.op, Split(1, 6)) == [Split(1, 6)]
    graph.output("y", graph.input("x", [4, 6]) + summed)
    assert len(lowfp.compile(graph).compilation.at("form-kernels").main.all(nn.CallOp)) == 1


def test_onnx_scans_are_linear_and_take_their_terms_in_turn():
    cases = [(op, axis, exclusive, 0, "x") for op, axis in (("CumSum", 1), ("CumProd", 0)) for exclusive in (0, 1)]
    cases += [("CumSum", 0, 1, 1, "k"), ("CumProd", 1, 0, 1, "k"), ("CumSum", 0, 0, 0, "one"), ("CumSum", 1, 1, 1, "x")]
    types = {"x": "float[m, n]", "k": "int32[m, n]", "one": "float[1, n]"}
    nodes = [
        f"y{n} = {op}<exclusive = {e}, reverse = {r}>({x}, a{axis})" for n, (op, axis, e, r, x) in enumerate(cases)
    ]
    outputs = ", ".join(f"{types[case[-1]]} y{n}" for n, case in enumerate(cases))
    inputs = ", ".join(f"{kind} {name}" for name, kind in types.items())
    source = onnx_model(f"({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}", 26, a0=0, a1=1)
    feeds = [
        {"x": awkward(m, n), "k": (normal(m, n) * 1e5).astype("i4"), "one": np.full((1, n), -0.0, "f")}
        for m, n in ((0, 3), (3, 0), (1, 1), (19, 37))
    ]
    found = assert_exact(source, *feeds, threads=(1,))
    for (op, axis, exclusive, reverse, name), y in zip(cases, found.values(), strict=True):
        terms = np.moveaxis(feeds[-1][name], axis, 0)
        for place, result in enumerate(np.moveaxis(y, axis, 0)):
            expected = np.full_like(result, op == "CumProd")
            for term in terms[place + exclusive :][::-1] if reverse else terms[: place + 1 - exclusive]:
                with np.errstate(all="ignore"):
                    expected = expected + term if op == "CumSum" else expected * term
            assert_same_bits(result, expected)
    imported = lowfp.compile(source, threads=1).compilation.at("import").main
    assert (len(imported.all(nn.ScanOp)), len(imported.all(nn.ReduceOp))) == (8, 0)


def test_gradients_against_finite_differences():
    weights, indices = normal(4, 6), np.array([[3, -1, 0, 1, 1], [3, 0, 0, 2, 1], [0, 3, 0, 2, -3]])

    def graph_of(source):
        graph = lowfp.Graph()
        w = source(graph)
        at, updates = graph.weight("i", indices), (w * w - 1).slice(0, 1, 3).slice(1, 1, 5)
        parts = [w.scatter(at, updates, 0, by) for by in (None, "add", "max")]
        graph.output("y", graph.concat([*parts, w.scan("add", 1, exclusive=True), w.scan("add", 0, reverse=True)], 0))
        return graph

    exact, targets = lowfp.compile(graph_of(lambda g: g.input("w", [4, 6], "f64"))), normal(20, 6)
    steps = 1e-6 * np.eye(weights.size).reshape(-1, 4, 6)
    up, down = (
        np.array([np.square(exact(weights + sign * step) - targets).mean() for step in steps]) for sign in (1, -1)
    )
    found = lowfp.Trainer(graph_of(lambda g: g.weight("w", weights)), "mse").gradients({"targets": targets})["w"]
    np.testing.assert_allclose(found.ravel(), (up - down) / 2e-6, rtol=1e-4, atol=1e-6)


def test_a_product_has_no_gradient():
    graph = lowfp.Graph()
    w = graph.weight("w", normal(3))
    graph.output("y", w.scatter(graph.iota(3), w, by="mul"))
    with pytest.raises(LowfpError, match=r"no gradient rule for nn\.scatter by mul"):
        lowfp.Trainer(graph, "output").gradients({})
