"""Top-k and the routed matmul: against NumPy, the interpreter, and the same rows through ordinary matmuls."""

import numpy as np
import pytest
from helpers import RUNNABLE_TARGETS, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.catalog import INT8

EXPERTS, DEPTH, COLUMNS = 5, 160, 200
STACK = normal(EXPERTS, DEPTH, COLUMNS, seed=1) * (1 + np.arange(EXPERTS, dtype="f")).reshape(-1, 1, 1)


def same_bits(found, expected):
    np.testing.assert_array_equal(found.view("u4"), np.asarray(expected, "f").view("u4"))


def routed_graph():
    graph = lowfp.Graph()
    x, experts = graph.input("x", ["tokens", 1, DEPTH]), graph.input("experts", ["tokens", 2], "i64")
    graph.output("y", x.routed_matmul(graph.weight("stack", STACK), experts))
    return graph


def test_top_k():
    rows = np.round(normal(3, 37) * 2)
    rows[0, [3, 30]], rows[1, 5], rows[2] = np.nan, np.inf, -np.inf
    rows[1, [7, 9]] = -0.0, 0.0
    feeds = {"f32": rows, "f64": rows.astype("f8"), "u8": (np.nan_to_num(rows, posinf=9, neginf=0) % 256).astype("u1")}
    feeds["i64"] = np.array([[-(2**63), 2**63 - 1, 0, -(2**63), 2**63 - 1]])
    graph = lowfp.Graph()
    for name in feeds:
        x = graph.input(name, [f"rows_{name}", f"columns_{name}"], name)
        graph.output(f"all {name}", x.top_k(x.shape[1]))
        graph.output(f"three {name}", x.top_k(3))
    model = lowfp.compile(graph)
    for found in (model.run(feeds), lowfp.interpret(graph, feeds)):
        for name, array in feeds.items():
            places = [[(x == x, -x if x == x else 0, n) for n, x in enumerate(row)] for row in array.tolist()]
            expected = [[place[-1] for place in sorted(row)] for row in places]
            assert found[f"all {name}"].tolist() == expected
            assert found[f"three {name}"].tolist() == [row[:3] for row in expected]
    with pytest.raises(LowfpError, match="more elements than a row has"):
        model.run(feeds | {"f32": rows[:, :2]})


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe, options",
    [
        ("hif8", {"target": RUNNABLE_TARGETS[-1]}),
        ("e4m3-block+act", {"page_bytes": 4096}),
        ("mxfp4+int8", {}),
        ("int8+act", {}),
    ],
)
def test_each_row_gets_the_bits_of_its_experts_own_matmul(recipe, options):
    model, x = lowfp.compile(routed_graph(), recipe, threads=2, **options), normal(330, 1, DEPTH)
    # Expert 0 takes several blocks of rows, 3 takes one row and 4 none.
    experts = np.stack([np.zeros(330, int), np.random.default_rng(0).integers(1, 3, 330)], 1)
    experts[7, 1] = 3
    plain = lowfp.Graph()
    rows = plain.input("x", ["tokens", DEPTH])
    for expert, matrix in enumerate(STACK):
        plain.output(str(expert), rows @ plain.weight(str(expert), matrix))
    each = np.stack([*lowfp.interpret(plain, {"x": x[:, 0]}, recipe).values()])
    expected = each[experts, np.arange(330)[:, None]]
    same_bits(model(x, experts), expected)
    same_bits(model(x[7:8], experts[7:8]), expected[7:8])
    assert model(x[:0], experts[:0]).shape == (0, 2, COLUMNS)
    same_bits(lowfp.interpret(routed_graph(), {"x": x[:12], "experts": experts[:12]}, recipe)["y"], expected[:12])
    assert model.verify({"x": x[:12], "experts": experts[:12]}).ok


def test_an_index_outside_the_stack_is_an_error():
    graph, stack = lowfp.Graph(), STACK[:, :4, :3]
    x, experts = graph.input("x", ["tokens", 4]), graph.input("experts", ["tokens"], "i32")
    with graph.layer("up"):
        graph.output("y", x.routed_matmul(graph.weight("stack", stack), experts))
    model, rows = lowfp.compile(graph), normal(3, 4)
    for run in (model.run, lambda feeds: lowfp.interpret(graph, feeds)):
        for index in (5, -1, -6, 2**31 - 1):
            with pytest.raises(LowfpError, match=f"'up': index {index} is out of range for an axis of size 5"):
                run({"x": rows, "experts": np.int32([0, index, 4])})
        np.testing.assert_allclose(run({"x": rows, "experts": np.int32([4] * 3)})["y"], rows @ stack[4], atol=1e-5)
    assert model.verify().ok


def test_only_indices_that_may_be_outside_are_checked():
    for scores, is_checked in [(5, False), (6, True)]:
        graph = lowfp.Graph()
        chosen = graph.input("scores", [2, scores]).top_k(1).reshape(2)
        graph.output("y", graph.input("x", [2, DEPTH]).routed_matmul(graph.weight("stack", STACK), chosen))
        assert bool(graph.program().main.all(nn.GatherOp)) == is_checked


@pytest.mark.parametrize("page_bytes", [None, 1024])
def test_experts_that_share_their_scales(page_bytes):
    graph, codes, scales = lowfp.Graph(), np.ones((5, 4, 3), np.uint8), np.float32([2, 3, 5]).reshape(3, 1, 1)
    stack = graph.assemble(graph.weight("codes", codes, INT8), graph.weight("scales", scales), (2, None, None))
    x, experts = graph.input("x", [5, 4]), graph.input("experts", [5], "i64")
    graph.output("routed", x.routed_matmul(stack.dequantize(), experts))
    graph.output("all", x @ stack.dequantize())
    found = lowfp.compile(graph, page_bytes=page_bytes).run({"x": np.ones((5, 4), "f"), "experts": np.arange(5)})
    assert found["routed"][:, 0].tolist() == found["all"][:, 0, 0].tolist() == [8, 8, 12, 12, 20]


@pytest.mark.long
def test_a_gather_from_a_stack_becomes_a_routed_matmul(tmp_path):
    graph = lowfp.Graph()
    x, experts = graph.input("x", ["tokens", 3, DEPTH]), graph.input("experts", ["tokens"], "i32")
    turned = graph.weight("turned", STACK.transpose(0, 2, 1).astype(np.float16)).gather(experts).cast("f32")
    graph.output("right", x @ graph.weight("stack", STACK).gather(experts))
    graph.output("transposed", x @ turned.transpose(0, 2, 1))
    graph.output("left", (turned @ x.transpose(0, 2, 1)).transpose(0, 2, 1))
    model, feeds = lowfp.compile(graph), {"x": normal(4, 3, DEPTH), "experts": np.array([4, 0, -1, 2])}
    assert model.ir("raise").count("routed true") == model.ir("raise").count("nn.matmul") > 1
    for name, found in model.run(feeds).items():
        stack = STACK if name == "right" else STACK.astype(np.float16)
        np.testing.assert_allclose(found, feeds["x"].astype(float) @ stack[feeds["experts"]], atol=2e-4)
    assert model.verify(feeds).ok
    with pytest.raises(LowfpError, match="index 5 is out of range for an axis of size 5"):
        model.run(feeds | {"experts": np.array([0, 5, 0, 0])})
    model.save_ir(tmp_path / "m.mlir", "select-tiles")
    same_bits(lowfp.compile(tmp_path / "m.mlir").run(feeds)["left"], model.run(feeds)["left"])
