"""What lowfp writes can be read again, and says nothing that is out of date."""

import re

import numpy as np
import onnxruntime
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import (
    assert_same_bits,
    lowfp_,
    lowfp_opt,
    matmul_model,
    mlp,
    normal,
    onnx_model,
    relative_error,
    run_onnxruntime,
)

import lowfp_compiler as lowfp


@pytest.mark.parametrize("op", ["Sub", "Max"])
def test_a_saved_model_broadcasts_a_slice_of_length_one(op, tmp_path):
    graph = f"(float[2, n] x) => (float[2, n] y) {{ first = Slice(x, zero, one, one) y = {op}(x, first) }}"
    lowfp.compile(onnx_model(graph, zero=[0], one=[1])).save(tmp_path / "m.lowfp")
    model = lowfp.load(tmp_path / "m.lowfp")
    for x in (normal(2, n) for n in (0, 1, 5, 40)):
        assert_same_bits(model(x), {"Sub": np.subtract, "Max": np.maximum}[op](x, x[:, :1]))


def test_saving_says_when_the_file_lacks_shapes_that_have_run(tmp_path):
    model = lowfp.compile(onnx_model("(float[n] x, float[m] z) => (float[n] y) { y = Add(x, z) }"))
    model([1, 2], [1])
    with pytest.warns(UserWarning, match="will refuse their shapes"):
        model.save(tmp_path / "m.lowfp")


def test_lowfp_opt_takes_the_weights_along(tmp_path):
    model, x = lowfp.compile(mlp(), "e4m3"), normal(3, 200)
    model.save_ir(tmp_path / "m.mlir", "apply-recipe")
    (tmp_path / "out").mkdir()
    out = tmp_path / "out" / "n.mlir"
    lowfp_opt(tmp_path / "m.mlir", "-p", "fuse-scales", "-o", out)
    lowfp_opt(tmp_path / "m.mlir", "-p", "fuse-scales,select-accumulator", "-o", out)
    with pytest.raises(SystemExit, match="lower cannot take"):
        lowfp_opt(tmp_path / "m.mlir", "-p", "lower", "-o", out)
    assert_same_bits(lowfp.compile(out)(x), model(x))


@pytest.mark.sweep
@pytest.mark.parametrize("accumulator", ["bf16", "hopper"])
def test_an_edited_accumulator_gets_its_own_bound(accumulator, tmp_path):
    source, path = matmul_model(normal(300, 8)), tmp_path / "m.mlir"
    lowfp.compile(source, "e4m3+act").save_ir(path)
    path.write_text(path.read_text().replace("accumulate f32", f"accumulate {accumulator}"))
    named = lowfp.compile(source, lowfp.Recipe("e4m3", "e4m3", lowfp.Summation(accumulator))).ir()
    (reason,) = re.findall(r'because "(.*?)"', named)
    assert reason.replace("named", "edited") in lowfp.compile(path).ir()
    assert reason.replace("named", "edited") in lowfp_opt(path)


def test_edited_tiles_lose_their_reason(tmp_path):
    lowfp.compile(matmul_model(normal(64, 64)), target="x86-64-v3").save_ir(path := tmp_path / "m.mlir", "select-tiles")
    assert "tiled-because" in lowfp.compile(path).ir()
    path.write_text(path.read_text().replace("tile [6, 16]", "tile [4, 16]"))
    assert "tiled-because" not in lowfp.compile(path).ir()


@pytest.mark.long
@pytest.mark.parametrize("stage", ["plan-memory", "lower"])
def test_an_edited_memory_plan_is_safe_or_refused(stage, tmp_path):
    model, x = lowfp.compile(mlp(8, 16, 8), lowfp.Recipe("e4m3", "e4m3")), normal(900, 8)
    model.save_ir(path := tmp_path / "m.mlir", stage)
    text = path.read_text()

    def edited(pattern, replacement):
        path.write_text(changed := re.sub(pattern, replacement, text))
        assert changed != text
        return lowfp.compile(path)

    edits = [
        (r"\(64\*rows\)\]", "64]"),
        (r"\(64\*rows\)\]", "(32*rows)]"),
        (r"\(64\*rows\)\]", "(64*rows + 1)]"),
        (r"main slots \[[^]]*\]", "main"),
        (r" slot [12] ", " slot 0 "),
        (r" slot 1 ", " slot 99 "),
        (r" slot 1 ", " slot -1 "),
        (r" slot 1 ", " "),
        (r" offset \d+", " offset 0"),
        (r" offset 0", " offset -64"),
        *[(r" scratch \d+", " scratch 64")] * (stage == "lower"),
    ]
    for edit in edits:
        with pytest.raises(lowfp.LowfpError, match="plan-memory"):
            edited(*edit)
    if stage == "plan-memory":
        assert_same_bits(edited(r"\(64\*rows\)\]", "(128*rows + 64)]")(x), model(x))


def test_an_export_whose_widths_share_no_useful_block_is_refused(tmp_path):
    source = write_checkpoint(tmp_path / "source", *random_checkpoint(intermediate_size=131))
    assert "divides the weights" in lowfp_(["export", source, "-o", tmp_path / "out"], exit_code=1)
    assert not (tmp_path / "out").exists()


UNSIGNED = [
    lowfp.Recipe("uint8", "uint8"),
    lowfp.Recipe("uint4", "uint8"),
    lowfp.Recipe(lowfp.Quantizer("uint4", (32, 2))),
]


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["int4", "int8-block+int8", "int4+int8", "int8+int8", "e4m3+bf16", *UNSIGNED])
def test_onnxruntime_runs_our_exports(recipe, tmp_path):
    """By default it may round activations to int8 beside integer weights, so it is exact only with no optimisation."""
    model, x = lowfp.compile(matmul_model(normal(200, 70)), recipe), normal(5, 200)
    model.export(path := tmp_path / "m.onnx")
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert relative_error(onnxruntime.InferenceSession(path, plain).run(None, {"x": x})[0], model(x)) < 1e-5
    assert relative_error(run_onnxruntime(path, {"x": x})[0], model(x)) < 0.01
    assert relative_error(lowfp.compile(path)(x), model(x)) < 1e-5
