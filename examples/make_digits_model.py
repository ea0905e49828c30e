"""Trains digits.onnx, the model that the demo compiles, and saves its held-out images. Needs scikit-learn.

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
    [fc1] z1 = Gemm(pixels, w1, b1)
    [relu1] h1 = Relu(z1)
    [fc2] z2 = Gemm(h1, w2, b2)
    [relu2] h2 = Relu(z2)
    [fc3] logits = Gemm(h2, w3, b3)
}
"""


def main():
    images, labels = load_digits(return_X_y=True)
    pixels = (images / 16).astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(pixels, labels, test_size=0.25, random_state=0, stratify=labels)
    network = MLPClassifier((256, 128), max_iter=400, random_state=0).fit(train_x, train_y)

    model = onnx.parser.parse_model(GRAPH)
    for number, (weights, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True), 1):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{number}"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(bias, f"b{number}"))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, HERE / "digits.onnx")
    np.savez_compressed(HERE / "digits_held_out.npz", pixels=test_x, labels=test_y)
    print(f"held-out accuracy {network.score(test_x, test_y):.1%}")


if __name__ == "__main__":
    main()
