"""Compiles a small trained model to int8, and shows its IR, its verification, its accuracy and its speed."""

import timeit
from pathlib import Path

import numpy as np
from tabulate import tabulate

import lowfp_compiler as lowfp

HERE = Path(__file__).parent
MODEL = HERE / "digits.onnx"


def show_first_layer(title, text):
    print(f"\n== {title}")
    print("\n".join(line.strip() for line in text.splitlines() if " at fc1 " in line))


def main():
    held_out = np.load(HERE / "digits_held_out.npz")
    pixels, labels = held_out["pixels"], held_out["labels"]

    model = lowfp.compile(MODEL, recipe="int8-block+int8")
    show_first_layer("The first layer before fusion", model.ir(after="apply-recipe"))
    show_first_layer("After fuse-scales and select-accumulator", model.ir(after="select-accumulator"))
    report = model.verify({"pixels": pixels}, full=True)
    print(f"\n== Verification\n{report}")

    rows = []
    for recipe in (None, "int8-block+int8", "hif4+int8", "e4m3+bf16", "hif8", "nvfp4"):
        model = lowfp.compile(MODEL, recipe=recipe, threads=1)
        accuracy = (model(pixels).argmax(axis=1) == labels).mean()
        batches = (pixels[:1], pixels)
        microseconds = [min(timeit.repeat(lambda m=model, x=x: m(x), number=20, repeat=10)) / 20 * 1e6 for x in batches]
        rows.append([recipe or "float32", f"{accuracy:.1%}", model.weight_bytes / 1e3, *microseconds])
    print(f"\n== Accuracy on {len(labels)} held-out digits, and speed on one thread")
    print(tabulate(rows, ["recipe", "accuracy", "weights, kB", "one image, us", "all images, us"], floatfmt=".0f"))
    print("\nThe suffixes +int8 and +bf16 narrow the activations too, which is what speeds up many rows.")
    raise SystemExit(not report.ok)


if __name__ == "__main__":
    main()
