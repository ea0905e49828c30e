"""What a release computes and stores, through its public API alone.

`PYTHONPATH=CHECKOUT python tests/released.py FOLDER` records them with the lowfp in CHECKOUT. The folder
`tests/fixtures/0.1.0` was recorded with commit 89860d1, and is never recorded again.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import onnx
from checkpoints import random_checkpoint, write_checkpoint
from helpers import normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import Quantizer, Recipe, Summation

FORMATS = ("e4m3", "e5m2", "hif8", "int8", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "e4m3-block")
PRESETS = [name + suffix for name in FORMATS for suffix in ("", "+act")]
ACCUMULATORS = ("f32", "f64", "f16", "bf16", "hopper", "ada", "bf16-dot")
RECIPES = {
    "none": None,
    **{name: name for name in PRESETS},
    **{f"sum in {name}": Recipe("e4m3", "e4m3", Summation(name)) for name in ACCUMULATORS},
    **{f"sum in {name} by 7": Recipe("e5m2", "e4m3", Summation(name, 7)) for name in ("f64", "hopper", "bf16-dot")},
    **{f"sum in {name}": Recipe("int8", "int8", Summation(name)) for name in ("i32", "i64")},
    "sum in i32 by 30": Recipe("e2m3", "int8", Summation("i32", 30)),
    "int4 in blocks": Recipe(Quantizer("int4", (32, 1), "f16"), Quantizer("int8", (1, 32))),
    "e2m1 in blocks": Recipe(Quantizer("e2m1", (16, 1)), Quantizer("int8", (1, 16))),
    "mxfp4 by int8": Recipe("mxfp4", Quantizer("int8", (1, 32))),
    "stochastic": Recipe(Quantizer("e4m3", rounding="stochastic", seed=1), Quantizer("hif8", rounding="hybrid")),
    "bfloat16": Recipe("bf16", "bf16"),
}
# The stages before `apply-recipe` take the recipe when they are compiled.
STAGED_RECIPE = "mxfp4+act"
STAGES = ("import", "apply-recipe", "select-accumulator", "pack-weights", "form-kernels", "plan-memory", "lower")
TOKENS = [5, 300, 17, 17, 42, 0, 99]
TOML = 'preset = "e4m3-block+act"\n[summation]\npromote_every = 64\n[[layers]]\nmatch = "fc2"\nweights = "hif8"\n'


def digest(array):
    """NaN counts as one value, since its sign and payload are not promised."""
    return hashlib.sha256(np.where(np.isnan(array), np.float32(np.nan), array).tobytes()).hexdigest()[:24]


def output_bits(model, x):
    """One row and many take different loops."""
    return [digest(model(x[:1])), digest(model(x))]


def tied_embedding(folder):
    """A graph whose head has to be told from its shape."""
    graph = lowfp.Graph()
    table = graph.weight("table", np.load(folder / "x.npy"))
    hidden = table.gather(graph.input("ids", ["n"], np.int64)) @ graph.weight("mix", np.tri(160, dtype=np.float32))
    graph.output("logits", hidden @ table.transpose())
    return graph


def results(folder):
    """For each name, a function that gives the digests of its outputs."""
    source, x = folder / "model.onnx", np.load(folder / "x.npy")
    found = {name: lambda r=recipe: output_bits(lowfp.compile(source, r), x) for name, recipe in RECIPES.items()}
    found["recipe file"] = lambda: output_bits(lowfp.compile(source, folder / "recipe.toml"), x)
    found["tied embedding"] = lambda: [digest(lowfp.compile(tied_embedding(folder), "e4m3")(np.arange(9)))]
    found["language model"] = lambda: [digest(lowfp.compile_lm(folder / "checkpoint", "int8+act").logits(TOKENS))]
    return found


def record(folder):
    folder.mkdir()
    source = onnx_model(
        """(float[rows, 160] x) => (float[rows, 10] y) {
            [fc1] h = MatMul(x, w1)
            [act] active = Gelu(h)
            [fc2] scores = Gemm<transB = 1>(active, w2, b2)
            [norm] y = Softmax(scores)
        }""",
        w1=normal(160, 70) / 8,
        w2=normal(10, 70) / 8,
        b2=normal(10),
    )
    onnx.save(source, folder / "model.onnx")
    np.save(folder / "x.npy", x := normal(19, 160))
    (folder / "recipe.toml").write_text(TOML)
    config, tensors = random_checkpoint(num_hidden_layers=1, tie_word_embeddings=True)
    write_checkpoint(folder / "checkpoint", config, tensors)

    model = lowfp.compile(source, STAGED_RECIPE, target="x86-64-v3")
    model.save(folder / "model.lowfp")
    for stage in STAGES:
        model.save_ir(folder / f"{stage}.mlir", stage)
        # One copy of the weights serves all stages.
        (folder / f"{stage}.safetensors").replace(folder / "weights.safetensors")
    lowfp.compile(source, "e4m3-block", page_bytes=1024).save_ir(folder / "paged.mlir", "plan-memory")
    (folder / "paged.safetensors").unlink()
    lowfp.compile_lm(folder / "checkpoint", "int8+act").save(folder / "language-model.lowfp")

    bits = {name: compute() for name, compute in results(folder).items()}
    assert output_bits(model, x) == bits[STAGED_RECIPE]
    facts = {"bits": bits}
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
