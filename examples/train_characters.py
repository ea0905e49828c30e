"""Trains a character-level transformer on Python's own help text, under each preset. Needs the `examples` extra."""

import argparse
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

import lowfp_compiler as lowfp
from lowfp_compiler.recipes.training_presets import TRAINING_PRESETS

RECIPES = TRAINING_PRESETS | {
    "unscaled e4m3 gradients": replace(
        TRAINING_PRESETS["fp8"], gradients=lowfp.Quantizer("e4m3", scale=1.0), training=lowfp.Training()
    )
}
CHARACTERS, CONTEXT, WIDTH, HEADS, LAYERS = 128, 64, 96, 3, 2
BATCH, LEARNING_RATE, WARM_UP = 16, 3e-3, 50
# The weights' change over this many steps is held against float32's.
COMPARED_STEPS = 10


def transformer():
    graph, rng = lowfp.Graph(), np.random.default_rng(0)

    def weight(name, *shape):
        return graph.weight(name, rng.normal(0, 0.04, shape))

    def linear(name, x, outputs):
        with graph.layer(name):
            return x @ weight(name, x.shape[-1], outputs)

    def norm(name, x):
        return graph.rms_norm(x, graph.weight(name, np.ones(WIDTH)))

    def attention(name, x):
        q, k, v = (
            linear(f"{name}.{part}", x, WIDTH).reshape(BATCH, CONTEXT, HEADS, -1).transpose(0, 2, 1, 3)
            for part in "qkv"
        )
        is_visible = graph.iota(CONTEXT) <= graph.iota(CONTEXT).unsqueeze(1)
        scores = is_visible.select(q @ k.transpose(0, 1, 3, 2) * (WIDTH / HEADS) ** -0.5, -np.inf)
        return linear(f"{name}.out", (graph.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(*x.shape), WIDTH)

    ids = graph.input("ids", [BATCH, CONTEXT], np.int64)
    x = weight("characters", CHARACTERS, WIDTH).gather(ids) + weight("positions", CONTEXT, WIDTH)
    for layer in range(LAYERS):
        x = x + attention(f"{layer}.attention", norm(f"{layer}.norm1", x))
        x = x + linear(f"{layer}.down", graph.gelu(linear(f"{layer}.up", norm(f"{layer}.norm2", x), 4 * WIDTH)), WIDTH)
    graph.output("logits", linear("head", norm("norm", x), CHARACTERS))
    return graph


def train(recipe, text, steps):
    """Every step's figures, and how the weights changed early on."""
    trainer, rng = lowfp.Trainer(transformer(), "cross-entropy", recipe, clip_norm=1.0), np.random.default_rng(0)

    def flat_weights():
        return np.concatenate([weights.astype(np.float32).ravel() for weights in trainer.weights.values()])

    start, history = flat_weights(), []
    for number in range(steps):
        windows = text[rng.integers(0, len(text) - CONTEXT, (BATCH, 1)) + np.arange(CONTEXT + 1)]
        rate = LEARNING_RATE * min((number + 1) / WARM_UP, 1 - number / steps)
        history.append(trainer.step({"ids": windows[:, :-1], "labels": windows[:, 1:]}, rate))
        if number < COMPARED_STEPS:
            change = flat_weights() - start
    return history, change


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("-o", "--output", default="loss-curves.png")
    arguments = parser.parse_args()
    text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "replace"), np.uint8)
    runs = {
        name: train(RECIPES[name], text, arguments.steps) for name in dict.fromkeys(["float32", *arguments.recipes])
    }

    figure, rows, tail = Figure(figsize=(8, 4), layout="constrained"), [], max(1, arguments.steps // 15)
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": f"loss, over {tail} steps", "yscale": "log"})
    wide_history, wide_change = runs["float32"]
    for name, (history, change) in runs.items():
        losses = np.convolve([step.loss for step in history], np.ones(tail) / tail, "valid")
        axes.plot(np.arange(len(losses)) + tail, losses, label=name, linewidth=1.2)
        excess = losses[-1] / np.mean([step.loss for step in wide_history[-tail:]]) - 1
        overflow, underflow, _, _ = np.mean([step.total for step in history], 0)
        error = np.linalg.norm(change - wide_change) / np.linalg.norm(wide_change)
        rows.append([name, losses[-1], excess, overflow, underflow, sum(step.skipped for step in history), error])
    axes.legend()
    figure.savefig(arguments.output, dpi=110)
    headers = ["Recipe", "Final loss", "Over float32", "Overflow", "Underflow", "Skipped steps", "Update error"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".3f", "+.1%", ".3%", ".3%", "", ".1%"]))


if __name__ == "__main__":
    main()
