"""Trains a small ResNet, with batch norm and dropout, in float32, FP8 and HiF8. Needs the `examples` extra.

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak, CC BY 4.0).
"""

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tabulate import tabulate

import lowfp_compiler as lowfp

RECIPES = ("float32", "fp8", "hif8")
EPOCHS, BATCH, LEARNING_RATE = 15, 64, 5e-3


def network():
    """An ONNX graph in training mode. A PyTorch module's `torch.export.export` would do as well."""
    rng, nodes = np.random.default_rng(0), []
    weights = {"classes": rng.normal(0, 0.1, (32, 10)), "ratio": np.array(0.1)}

    def normed_conv(x, name, inputs, outputs, stride=1):
        weights[f"{name}_w"] = rng.normal(0, (2 / 9 / inputs) ** 0.5, (outputs, inputs, 3, 3))
        parts = {"scale": 1, "bias": 0, "mean": 0, "variance": 1}
        weights.update({f"{name}_{part}": np.full(outputs, value) for part, value in parts.items()})
        nodes.append(f"[{name}] {name}_sums = Conv<pads = [1, 1, 1, 1], strides = [{stride}, {stride}]>({x}, {name}_w)")
        nodes.append(f"{name} = BatchNormalization<training_mode = 1>({name}_sums, {name}_{f', {name}_'.join(parts)})")
        return name

    x = "pixels"
    for n, (inputs, width, stride) in enumerate(((1, 16, 1), (16, 32, 2))):
        nodes.append(f"in{n} = Relu({normed_conv(x, f'stem{n}', inputs, width, stride)})")
        nodes.append(f"mid{n} = Relu({normed_conv(f'in{n}', f'first{n}', width, width)})")
        nodes.append(f"sum{n} = Add(in{n}, {normed_conv(f'mid{n}', f'second{n}', width, width)}) out{n} = Relu(sum{n})")
        x = f"out{n}"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        resnet (float[batch, 1, 8, 8] pixels) => (float[batch, 10] logits) <bool trains = {{1}}> {{ {" ".join(nodes)}
            pooled = GlobalAveragePool({x}) features = Flatten(pooled) kept = Dropout(features, ratio, trains)
            logits = MatMul(kept, classes) }}""")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(w, "f"), name) for name, w in weights.items()
    )
    return model


def train(recipe, pixels, labels):
    trainer, rng = lowfp.Trainer(network(), "cross-entropy", recipe, clip_norm=1.0), np.random.default_rng(0)
    for epoch in range(EPOCHS):
        for batch in np.array_split(rng.permutation(len(labels)), len(labels) // BATCH):
            trainer.step({"pixels": pixels[batch], "labels": labels[batch]}, LEARNING_RATE * (1 - epoch / EPOCHS))
    return lowfp.compile(trainer.graph(), trainer.recipe)


def main():
    images, labels = load_digits(return_X_y=True)
    pixels = images.reshape(-1, 1, 8, 8) / 16
    train_x, test_x, train_y, test_y = train_test_split(pixels, labels, random_state=0, stratify=labels)
    accuracy = [(name, (train(name, train_x, train_y)(test_x).argmax(1) == test_y).mean()) for name in RECIPES]
    print(tabulate(accuracy, ["recipe", "held-out accuracy"], floatfmt=".2%"))


if __name__ == "__main__":
    main()
