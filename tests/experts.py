"""A small mixture of experts."""

import numpy as np
from helpers import normal

import lowfp_compiler as lowfp

WIDTH, INNER, EXPERTS, CHOSEN = 64, 96, 7, 3


def mixture():
    graph = lowfp.Graph()
    x = graph.input("x", ["tokens", WIDTH])

    def layer(name, rows, *shape):
        with graph.layer(name):
            return rows.routed_matmul(graph.weight(name, normal(EXPERTS, *shape, seed=len(name)) / 8), experts)

    with graph.layer("router"):
        scores = x @ graph.weight("router", normal(WIDTH, EXPERTS) / 8)
    experts = scores.top_k(CHOSEN)
    gate, up = (layer(name, x.unsqueeze(1), WIDTH, INNER) for name in ("gates", "up"))
    up = up + graph.weight("bias", normal(EXPERTS, INNER)).gather(experts)
    shares = graph.softmax(scores.gather(experts, -1, pointwise=True)).unsqueeze(-1)
    graph.output("y", (layer("down", graph.silu(gate) * up, INNER, WIDTH) * shares).sum(1, keepdims=False))
    return graph


def rows(count):
    return {"x": normal(count, WIDTH, seed=count)}


def reference(x):
    gate, up, down = (
        normal(EXPERTS, *shape, seed=seed) / 8
        for *shape, seed in [(WIDTH, INNER, 5), (WIDTH, INNER, 2), (INNER, WIDTH, 4)]
    )
    result = np.zeros(x.shape)
    for row, scores, total in zip(x.astype(float), x @ normal(WIDTH, EXPERTS) / 8, result, strict=True):
        chosen = np.argsort(-scores)[:CHOSEN]
        for expert, share in zip(chosen, np.exp(scores[chosen]) / np.exp(scores[chosen]).sum(), strict=True):
            hidden = (
                row
                @ gate[expert]
                / (1 + np.exp(-row @ gate[expert]))
                * (row @ up[expert] + normal(EXPERTS, INNER)[expert])
            )
            total += share * hidden @ down[expert]
    return result
