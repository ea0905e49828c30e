"""Compiled gradients against finite differences of the same graph in float64."""

import re

import numpy as np
import pytest
from helpers import normal, onnx_model, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler.ir import composites

W = normal(4, 6)


def functions(g, w):
    positive = w * w + 0.5
    unary = [g.apply(name, positive) for name in ("sqrt", "log", "log1p", "expm1", "atan", "tanh", "exp")]
    binary = [w / positive, w.maximum(0.3 * w), w.minimum(0.1), abs(w) - w.floor(), (w > 0).select(w, -w * w)]
    return g.concat([*unary, *binary, g.sigmoid(w), g.gelu(w, tanh=True)], 0)


def views(g, w):
    parts = [
        w.slice(1, 5, 3, -2),
        w.slice(1, 1, 2, 3),
        w.pad(1, 2, -1),
        w.repeat(1, 3, 16),
        w.reshape(6, 4).transpose(),
    ]
    return g.concat([*parts, w.slice(0, 1, 1).broadcast_to((4, 6))], 1)


def gathers(g, w):
    indices = g.weight("indices", np.array([[3, -1, 0], [0, 0, 2]]))
    picked = [w.gather(indices), w.gather(indices, 1), w.gather(indices, 0, True), w.gather(indices, 1, True)]
    return g.concat([each.reshape(-1) for each in picked], 0)


def reductions(g, w):
    return w.max(0) * w.sum(1) + w.reduce("min", 1) * w.mean() + composites.standardize(w, [-1], 1e-5)[0]


def attention(g, w):
    heads = w.reshape(2, 2, 6)
    is_visible = g.iota(2) <= g.iota(2).unsqueeze(1)
    mixed = g.softmax(is_visible.select(heads @ heads.transpose(0, 2, 1), -np.inf)) @ heads
    return mixed @ w.transpose() @ w.reshape(1, 4, 6)


def windows(g, w):
    sliding = [
        w.window(1, 3),
        w.window(1, 3, 2),
        w.window(1, 2, 3),
        w.window(1, 2, 2, 3),
        w.window(0, 2).window(2, 5, 4),
    ]
    return g.concat([each.reshape(-1) for each in sliding], 0)


def experts(g, w):
    chosen = g.weight("chosen", np.array([[3, 0], [0, 0], [1, 3], [3, 1], [0, 1], [3, 3], [0, 1], [1, 0]]))
    return w.reshape(8, 1, 3).routed_matmul((w * w).reshape(4, 3, 2), chosen)


def graph_of(build, element):
    graph = lowfp.Graph()
    y = build(graph, graph.weight("w", W) if element is np.float32 else graph.input("w", W.shape, element))
    graph.output("y", y)
    return graph, y.shape


@pytest.mark.sweep
@pytest.mark.parametrize("build", [functions, views, gathers, reductions, attention, windows, experts])
def test_against_finite_differences(build):
    (graph, shape), exact = graph_of(build, np.float32), lowfp.compile(graph_of(build, np.float64)[0])
    targets = normal(*shape)
    steps = 1e-6 * np.eye(W.size).reshape(-1, *W.shape)
    losses = np.array([[np.square(exact(W + sign * step) - targets).mean() for sign in (1, -1)] for step in steps])
    found = lowfp.Trainer(graph, "mse").gradients({"targets": targets})["w"]
    assert relative_error(found.ravel(), (losses[:, 0] - losses[:, 1]) / 2e-6) < 1e-5


def test_the_functions_that_have_no_float64():
    graph = lowfp.Graph()
    w = graph.weight("w", W)
    graph.output(
        "y", w.erf() + graph.apply("sin", w) + graph.apply("cos", w) + graph.apply("pow", abs(w), w) + w.fma(w, w)
    )
    expected = (
        2 / np.sqrt(np.pi) * np.exp(-W * W) + np.cos(W) - np.sin(W) + abs(W) ** W * (np.log(abs(W)) + 1) + 2 * W + 1
    )
    np.testing.assert_allclose(
        lowfp.Trainer(graph, "output").gradients({})["w"] * W.size, expected, rtol=2e-5, atol=1e-6
    )


def test_a_saturated_sigmoid_has_a_zero_gradient():
    graph = lowfp.Graph()
    graph.output("y", graph.sigmoid(graph.weight("w", [-200.0, 0.0, 200.0])))
    np.testing.assert_allclose(lowfp.Trainer(graph, "output").gradients({})["w"], [0, 0.25 / 3, 0])


def test_cross_entropy_and_a_quantizer_that_passes_straight_through():
    text = """(float[n, 4] x) => (float[n, 6] y) {
        q = QuantizeLinear<axis = 0>(w, scale, zero)
        rounded = DequantizeLinear<axis = 0>(q, scale, zero)
        offset = Constant<value = float[6] {0, 1, 0, 1, 0, 1}>()
        scores = MatMul(x, rounded)
        y = Add(scores, offset)
    }"""
    model = onnx_model(text, w=W, scale=np.full(4, 0.25, np.float32), zero=np.zeros(4, np.int8))
    x, labels = normal(5, 4), [0, 5, 2, 2, 1]
    found = lowfp.Trainer(model).gradients({"x": x, "labels": labels})
    odds = np.exp(x @ (np.round(W * 4) / 4) + [0, 1] * 3)
    assert list(found) == ["w"]
    assert relative_error(found["w"], x.T @ (odds / odds.sum(1, keepdims=True) - np.eye(6)[labels]) / 5) < 1e-6


@pytest.mark.parametrize(
    "build, name", [(lambda w: w.scan("mul", 1), "nn.scan by mul"), (lambda w: w.reduce("mul", 0), "nn.reduce by mul")]
)
def test_an_op_with_no_rule_is_refused_by_name(build, name):
    graph = lowfp.Graph()
    with graph.layer("odd"):
        graph.output("y", build(graph.weight("w", W)) * graph.weight("gain", [2.0]))
    with pytest.raises(lowfp.LowfpError, match=f"'odd': there is no gradient rule for {name};"):
        lowfp.Trainer(graph, "output").step({})
    assert list(lowfp.Trainer(graph, "output", frozen=["w"]).gradients({})) == ["gain"]


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["fp8", "hif8", "fp8-block"])
def test_a_recipe_rounds_all_three_products_of_experts(recipe):
    graph = lowfp.Graph()
    x = graph.input("x", ["n", 32]) * graph.weight("gain", np.ones(32))
    graph.output("y", x.routed_matmul(graph.weight("w", normal(3, 32, 16)), graph.input("chosen", ["n"], "i64")))
    feeds = {"x": normal(40, 32), "chosen": np.arange(40) % 3, "targets": normal(40, 16)}
    trainer, exact = lowfp.Trainer(graph, "mse", recipe), lowfp.Trainer(graph, "mse").gradients(feeds)
    trainer.loss_scale.value = 1
    assert all(1e-3 < relative_error(found, exact[name]) < 0.1 for name, found in trainer.gradients(feeds).items())
    assert len(re.findall(r"scaled_matmul.*scales .(?!none)[a-z-]+, (?!none)", trainer.model.ir())) == 3
    assert trainer.verify(feeds).ok
