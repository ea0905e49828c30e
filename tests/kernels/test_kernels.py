"""Elementwise functions, reductions and views equal the interpreter on every target."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from guards import guard_pages
from helpers import RUNNABLE_TARGETS, assert_exact, assert_same_bits, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler.dialects.functions import MATH, PRIMITIVES
from lowfp_compiler.formats.wide import WIDE
from lowfp_compiler.passes.graph.expand_math import MAX_ULP

EDGES = [0.0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 3, 7, -7, 33, 64, 255, 256, -129, 65519.9, 65520, 6e-8, 2.9e-8, 1e-40]
EDGES += [
    1 + 2**-8 + 2**-40,
    1 + 2**-11 + 2**-40,
    2**31,
    -(2**31),
    2**63,
    2**64,
    3.4e38,
    1e300,
    math.inf,
    -math.inf,
    math.nan,
]


def edge_values(wide):
    if wide.is_integer:
        listed = [
            0,
            1,
            2,
            3,
            7,
            31,
            64,
            100,
            wide.largest,
            wide.largest - 1,
            wide.lowest,
            max(wide.lowest, -1),
            max(wide.lowest, -7),
        ]
        return np.array(listed, wide.storage)
    with np.errstate(all="ignore"):
        return np.array(EDGES, np.float64).astype(wide.storage)


@pytest.mark.long
@pytest.mark.parametrize("name", ["f32", "f64", "f16", "bf16", "i8", "i32", "i64", "u8", "u64", "i1"])
def test_primitives_and_casts_on_edge_values(name):
    wide, graph = WIDE[name], lowfp.Graph()
    a, b = (graph.input(operand, ["n"], wide) for operand in "ab")
    for function, definition in PRIMITIVES.items():
        if wide.kind in definition.kinds and (function != "fma" or name == "f32"):
            graph.output(function, graph.apply(function, *[a, b, a][: definition.arity]))
    for other in WIDE.values():
        graph.output(f"to {other}", a.cast(other))
    left, right = np.meshgrid(edge_values(wide), edge_values(wide))
    assert_exact(graph, {"a": left.ravel(), "b": right.ravel()}, targets=RUNNABLE_TARGETS[:2], threads=[1])


def test_fma_rounds_once():
    graph = lowfp.Graph()
    graph.output("y", graph.apply("fma", *(graph.input(name, [1]) for name in "abc")))
    # The product is 2^-24 + 2^-70: float64 rounds the sum to a float32 tie, which would then round down.
    feeds = {"a": [2**-12 * (1 + 2**-23)], "b": [2**-12 * (1 - 2**-24) * (1 + 2**-23)], "c": [1.0]}
    assert assert_exact(graph, feeds, targets=RUNNABLE_TARGETS)["y"][0] == np.float32(1 + 2**-23)


IDEAL = {"erf": np.vectorize(math.erf), "atan": np.arctan, "pow": np.power}


@pytest.mark.parametrize("function", MATH)
def test_expanded_functions_are_within_their_stated_error(function):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate(
        [any_bits, normal(100_000) * 3, normal(20_000) * 50, np.repeat(edge_values(WIDE["f32"]), len(EDGES))]
    )
    y = np.concatenate(
        [normal(200_000) * 4, np.round(normal(20_000) * 3), np.tile(edge_values(WIDE["f32"]), len(EDGES))]
    )
    graph, arity = lowfp.Graph(), MATH[function].arity
    graph.output("y", graph.apply(function, *(graph.input(name, ["n"]) for name in "ab"[:arity])))
    found = assert_exact(graph, dict(zip("ab", [x, y][:arity], strict=False)), threads=[2])["y"]
    with np.errstate(all="ignore"):
        ideal = (IDEAL.get(function) or getattr(np, function))(*(v.astype(np.float64) for v in [x, y][:arity]))
        rounded = ideal.astype(np.float32)
        is_close = np.abs(found - ideal) <= MAX_ULP * np.spacing(np.abs(rounded))
    assert (is_close | (found == rounded) | (np.isnan(found) & np.isnan(ideal))).all()


def test_exp_of_a_masked_score_is_exactly_zero():
    graph = lowfp.Graph()
    graph.output("y", graph.input("x", [3]).exp())
    assert lowfp.compile(graph)([-math.inf, -3.4e38, 0]).tolist() == [0, 0, 1]


@pytest.mark.sweep
@pytest.mark.parametrize("by", ["add", "mul", "min", "max"])
def test_reductions_along_each_axis(by):
    graph = lowfp.Graph()
    x = graph.input("x", ["a", "b", "c"])
    for axes in (0, 1, 2, (0, 2), None):
        graph.output(str(axes), x.reduce(by, axes))
    feeds = [{"x": normal(*shape)} for shape in ((2, 0, 3), (1, 1, 1), (3, 5, 0), (4, 7, 16), (30, 9, 101))]
    found = assert_exact(graph, *feeds, targets=RUNNABLE_TARGETS[:3], threads=[2])
    fold = {"add": np.sum, "mul": np.prod, "min": np.min, "max": np.max}[by]
    np.testing.assert_allclose(found["2"], fold(feeds[-1]["x"], 2, keepdims=True), atol=1e-4)


def test_norms_and_softmax_are_one_kernel_each():
    graph = lowfp.Graph()
    x = graph.input("x", ["rows", "n"])
    graph.output("norm", graph.layer_norm(x, x + 1, x))
    graph.output("softmax", graph.softmax(x * 0.25))
    assert_exact(graph, *({"x": normal(*shape)} for shape in ((0, 4), (3, 1), (200, 999))))
    assert lowfp.compile(graph).ir("form-kernels").count("nn.call") <= 3


@pytest.mark.sweep
@pytest.mark.parametrize("size, shape", [(32, (2, 3, 140)), (20, (1, 2, 1)), (80, (1, 1, 530)), (16, (2, 2, 0))])
def test_attention_is_one_kernel_that_stores_no_scores(size, shape):
    graph = lowfp.Graph()
    q, k, v = (graph.input(name, ["batch", "tokens", "heads", size]).transpose(0, 2, 1, 3) for name in "qkv")
    is_visible = graph.iota(q.shape[2]) <= graph.iota(q.shape[2]).unsqueeze(1)
    graph.output("y", graph.softmax(is_visible.select(q @ k.transpose(0, 1, 3, 2) * 0.2, -math.inf)) @ v + 1)
    feeds = {name: normal(shape[0], shape[2], shape[1], size, seed=seed) for seed, name in enumerate("qkv")}
    assert_exact(graph, feeds, targets=RUNNABLE_TARGETS[:3:2])
    model = lowfp.compile(graph)
    assert model.ir("plan-memory").count("nn.call") == 1 and " slots " not in model.ir("plan-memory")
    assert model.verify(feeds).ok


def test_attention_for_one_fixed_query():
    graph = lowfp.Graph()
    keys = graph.input("keys", ["heads", 8, "past"])
    graph.output("y", graph.softmax(graph.input("q", ["heads", 1, 8]) @ keys) @ keys.transpose(0, 2, 1))
    assert_exact(graph, {"q": normal(3, 1, 8), "keys": normal(3, 8, 21)})


VIEWS = {
    "transpose": lambda x: x.transpose(2, 0, 1),
    "merge": lambda x: x.transpose(1, 0, 2).reshape(x.shape[1], 1, -1),
    "slice": lambda x: x.slice(2, 1, x.shape[2] // 2 - 1, 2),
    "reverse": lambda x: x.slice(2, x.shape[2] - 1, x.shape[2], -1),
    "pad": lambda x: x.pad(2, 3, 5, 9).pad(0, 1, 0),
    "concat": lambda x: x.builder.concat([x, -x, x.slice(2, 0, 0), x], 2),
    "repeat": lambda x: x.repeat(2, 3),
    "window": lambda x: x.window(2, 2, 2, 1).reshape(*x.shape[:2], -1),
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("first", VIEWS)
@pytest.mark.parametrize("shape", [["a", "b", "c"], [4, 6, 32]])
def test_chains_of_views(first, shape):
    graph = lowfp.Graph()
    x = graph.input("x", shape)
    for name, second in VIEWS.items():
        graph.output(name, second(VIEWS[first](x)) + 1)
    sizes = [(4, 6, 32)] + [(5, 7, 21)] * isinstance(shape[0], str)
    assert_exact(graph, *({"x": normal(*size)} for size in sizes), threads=[1])


def test_broadcasts():
    graph, shapes = lowfp.Graph(), [(), (1,), (5,), (3, 1), (3, 5), (2, 1, 1), (2, 3, 5)]
    inputs = [graph.input(str(shape), shape) for shape in shapes]
    for a, b in itertools.combinations(inputs, 2):
        graph.output(f"{a} {b}", a * b)
    assert_exact(graph, {str(shape): normal(*shape) for shape in shapes}, threads=[1])


def test_a_long_chain_of_ops_compiles():
    graph = lowfp.Graph()
    x = graph.input("x", ["n"])
    for _ in range(700):
        x = x * 0.5 + x.slice(0, x.shape[0] - 1, x.shape[0], -1) * 0.25 if _ % 100 == 0 else x + 1
    graph.output("y", x)
    assert_exact(graph, {"x": normal(40)}, threads=[1])


@pytest.mark.parametrize("columns", [1, 17])
def test_a_last_strip_of_one_narrow_element_writes_nothing_after_it(columns):
    graph, x = lowfp.Graph(), normal(3, 8)
    rows = graph.input("x", [3, 8])
    for number, element in enumerate(["bf16", "i8"]):
        graph.output(element, (rows @ graph.weight("w", normal(8, columns, seed=number))).cast(element))
    model = lowfp.compile(graph)
    with guard_pages(at_end=True):
        found = model.run({"x": x})
    for name, expected in lowfp.interpret(graph, {"x": x}).items():
        assert_same_bits(found[name], expected)


def test_a_last_strip_of_one_element_is_stored_as_a_scalar():
    source = onnx_model(
        "(float[17] x) => (y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Floor(d) }",
        s=np.float32(0.3),
        z=np.zeros((), ml_dtypes.float8_e4m3fn),
    )
    assert_exact(source, {"x": normal(17)}, targets=RUNNABLE_TARGETS, threads=[1])
    assert "<1 x " not in lowfp.compile(source, target=RUNNABLE_TARGETS[-1]).ir("llvm")
