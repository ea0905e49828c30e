"""Files of every kind as a release stored them, with the bits that it computed from them.

`PYTHONPATH=CHECKOUT python tests/stored_files.py ARCHIVE` records them with the lowfp in CHECKOUT.
`tests/fixtures/0.2.0.tar.xz` was recorded with commit 2b41b0b, and is never recorded again.
"""

import hashlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from checkpoints import random_checkpoint, write_checkpoint
from experts import mixture, rows
from helpers import mlp, normal, onnx_model
from models import small_cnn

import lowfp_compiler as lowfp
from lowfp_compiler import Override, Quantizer, Recipe, Summation

TOKENS = [5, 200, 17, 17, 42, 0, 99]
TARGET = "x86-64-v3"
CNN_STAGES = ("import", "sink-transposes", "apply-recipe", "select-accumulator", "expand-quantize", "plan-memory")
MIXTURE_STAGES = ("raise", "fuse-scales", "pack-weights", "hoist-constants", "form-kernels", "select-tiles", "lower")
RECIPE = """version = 1
preset = "int4+int8"
[[layers]]
match = "fc2"
preset = "none"
weights = { format = { values = [-1, -0.25, 0, 0.5, 1] }, block = [8, 1] }
summation = { accumulator = "f64", promote_every = "never" }
activations = "none"
"""


def digest(*arrays):
    return hashlib.sha256(b"".join(np.ascontiguousarray(array).tobytes() for array in arrays)).hexdigest()[:24]


def bits_of(path):
    """What a stored file computes, on the inputs that lie beside it under the first part of its name."""
    kind = path.name.split(".")[0]
    if kind == "decoder":
        session = lowfp.compile_lm(path).session()
        return digest(session.feed(TOKENS[:-1]), session.feed(TOKENS[-1:]))
    feeds = dict(np.load(path.with_name(f"{kind}.npz")))
    if kind == "training":
        trainer = lowfp.Trainer.resume(path)
        losses = [trainer.step(feeds).loss for _ in range(2)]
        return digest(losses, *(array for _, array in sorted(trainer.weights.items())))
    model = lowfp.compile(path.with_name("mlp.onnx"), path) if path.suffix == ".toml" else lowfp.compile(path)
    # One row and many take different loops.
    return digest(model(feeds["x"][:1]), model(feeds["x"]))


def record_models(folder):
    cnn, images = small_cnn(), {"x": normal(2, 3, 21, 13)}
    lowfp.compile(cnn, "e4m3").save(folder / "cnn.e4m3.lowfp")
    lowfp.compile(cnn, "int8+act", calibration=[images]).save(folder / "cnn.calibrated.lowfp")
    lowfp.compile(mixture(), "mxfp4+int8").save(folder / "mixture.mxfp4.lowfp")
    for name, source, recipe, stages in [
        ("cnn", cnn, "int8+int8", CNN_STAGES),
        ("mixture", mixture(), "nvfp4", MIXTURE_STAGES),
    ]:
        model = lowfp.compile(source, recipe, target=TARGET)
        for stage in stages:
            model.save_ir(folder / f"{name}.{stage}.mlir", stage)

    source, x = mlp(48, 40, 8), {"x": normal(19, 48)}
    (folder / "mlp.onnx").write_bytes(source.SerializeToString())
    (folder / "mlp.toml").write_text(RECIPE)
    adder = Summation(lowfp.Accumulator(bits=24, overflow="saturate", fraction_bits=4))
    codebook = Override(Quantizer(lowfp.Codebook([-1, -0.25, 0, 0.5, 1]), (8, 1)), match="fc2")
    own = Recipe(lowfp.TaperedFormat({-4: 1, -1: 3}, 6), "e4m3", adder, layers=[codebook])
    lowfp.compile(source, own).save(folder / "mlp.custom.lowfp")
    lowfp.compile(source, Recipe("uint4", "uint8"), calibration=[x]).save(folder / "mlp.unsigned.lowfp")
    delayed = lowfp.compile(source, Recipe("e4m3", Quantizer("e4m3", scaling="delayed")))
    delayed(3 * x["x"])
    delayed.save(folder / "mlp.delayed.lowfp")
    for name, feeds in {"cnn": images, "mixture": rows(19), "mlp": x}.items():
        np.savez(folder / f"{name}.npz", **feeds)

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = write_checkpoint(Path(scratch), *random_checkpoint("mistral", num_hidden_layers=1))
        lowfp.compile_lm(checkpoint, Recipe("mxfp6", kv_cache="e4m3")).save(folder / "decoder.lowfp")


def record_training(folder):
    graph = """(float[n, 16] x) => (float[n, 8] y) {
        h = MatMul(x, v) b = BatchNormalization(h, scale, bias, mean, variance) r = Relu(b) y = MatMul(r, w) }"""
    norm = {name: abs(normal(24, seed=n)) + 0.5 for n, name in enumerate(["scale", "bias", "mean", "variance"])}
    trainer = lowfp.Trainer(onnx_model(graph, v=normal(16, 24) / 4, w=normal(24, 8) / 4, **norm), "mse", "fp8")
    np.savez(folder / "training.npz", **(batch := {"x": normal(9, 16), "targets": normal(9, 8)}))
    for _ in range(5):
        trainer.step(batch)
    trainer.save(folder / "training.lowfp")


def traced():
    graph = lowfp.Graph()
    x = graph.input("x", [2, 8])
    for seed, layer in enumerate(["/block/fc", "层一", "层二"]):
        with graph.layer(layer):
            x = x @ graph.weight(f"w{seed}", normal(8, 8, seed=seed))
    graph.output("y", x)
    return lowfp.compile(graph, "mxfp4+act").trace({"x": normal(2, 8)})


def record(archive):
    with tempfile.TemporaryDirectory() as name:
        record_models(folder := Path(name))
        record_training(folder)
        traced().save(folder / "trace")
        traced().save(folder / "trace.safetensors")
        bits = {path.name: bits_of(path) for path in folder.iterdir() if path.suffix in (".lowfp", ".mlir", ".toml")}
        (folder / "bits.json").write_text(json.dumps(bits, indent=1, sort_keys=True))
        with tarfile.open(archive, "w:xz") as file:
            file.add(folder, ".")


if __name__ == "__main__":
    record(sys.argv[1])
