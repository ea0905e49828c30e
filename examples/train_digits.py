"""Trains a small network on scikit-learn's digits in float32, FP8 and HiF8. Needs the `examples` extra.

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak, CC BY 4.0).
"""

import argparse
import json
from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tabulate import tabulate

import lowfp_compiler as lowfp

RECIPES = ("float32", "fp8", "hif8")
WIDTHS = (64, 128, 128, 10)
EPOCHS, BATCH, LEARNING_RATE = 40, 64, 3e-3


def network():
    graph, rng = lowfp.Graph(), np.random.default_rng(0)
    x = graph.input("pixels", ["batch", WIDTHS[0]])
    for number, (inputs, outputs) in enumerate(pairwise(WIDTHS), 1):
        with graph.layer(f"fc{number}"):
            weights = graph.weight(f"w{number}", rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)))
            x = (x if number == 1 else graph.relu(x)) @ weights + graph.weight(f"b{number}", np.zeros(outputs))
    graph.output("logits", x)
    return graph


def train(recipe, pixels, labels):
    trainer, rng = lowfp.Trainer(network(), "cross-entropy", recipe, clip_norm=1.0), np.random.default_rng(0)
    for epoch in range(EPOCHS):
        for batch in np.array_split(rng.permutation(len(labels)), len(labels) // BATCH):
            trainer.step({"pixels": pixels[batch], "labels": labels[batch]}, LEARNING_RATE * (1 - epoch / EPOCHS))
    return lowfp.compile(trainer.graph(), trainer.recipe)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print each recipe's held-out accuracy as JSON")
    as_json = parser.parse_args().json
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(images / 16, labels, random_state=0, stratify=labels)
    accuracy = {name: float((train(name, train_x, train_y)(test_x).argmax(1) == test_y).mean()) for name in RECIPES}
    print(
        json.dumps(accuracy) if as_json else tabulate(accuracy.items(), ["recipe", "held-out accuracy"], floatfmt=".2%")
    )


if __name__ == "__main__":
    main()
