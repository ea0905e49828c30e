"""Saving, loading and exporting."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
from helpers import RUNNABLE_TARGETS, assert_same_bits, matmul_model, mlp, normal, run_onnxruntime
from models import small_cnn
from onnx.reference import ReferenceEvaluator

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe, Summation
from lowfp_compiler.exports.onnx import files as export
from lowfp_compiler.files import tensor_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = normal(5, 200)


@pytest.mark.long
@pytest.mark.parametrize("recipe", [None, "hif8+act", "e4m3-block+act", "mxfp4", "nvfp4+act"])
def test_a_saved_model_gives_the_same_bits_on_any_target(recipe, tmp_path):
    model = lowfp.compile(mlp(hidden=71, n=3), recipe)
    model.save(tmp_path / "m.lowfp")
    for target in RUNNABLE_TARGETS[:2]:
        loaded = lowfp.load(tmp_path / "m.lowfp", target=target)
        assert_same_bits(loaded(X), model(X))
    assert loaded.recipe == model.recipe and loaded.verify().ok
    loaded.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(X), model(X))


@pytest.mark.parametrize("recipe, bytes_each", [("e4m3", 1), ("mxfp4", 0.5 + 1 / 32)])
def test_the_file_is_safetensors_with_narrow_weights(recipe, bytes_each, tmp_path):
    lowfp.compile(matmul_model(normal(512, 256)), recipe).save(tmp_path / "m.lowfp")
    content = (tmp_path / "m.lowfp").read_bytes()
    assert len(safetensors.deserialize(content)) == 2 and 0 < len(content) - 512 * 256 * bytes_each < 4096


@pytest.mark.parametrize("name", ["version-1", "version-1-six-bits", "version-2", "version-2-convolutions"])
def test_each_version_still_opens(name):
    """The last has a depthwise and a transposed convolution, a cubic resize and a tanh, whose bits have changed."""
    expected = np.load(FIXTURES / f"{name}.npz")
    assert_same_bits(lowfp.load(FIXTURES / f"{name}.lowfp")(expected["x"]), expected["y"])


def test_delayed_scales_are_saved(tmp_path):
    model = lowfp.compile(mlp(), Recipe("e4m3", Quantizer("e4m3", scaling="delayed")))
    model(X * 50)
    model.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(X), model(X))


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "m.lowfp"
    lowfp.compile(mlp(), "e4m3").save(path)
    content = path.read_bytes()
    for changed, message in (
        (content[:-100], "cut short"),
        (content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (content.replace(b"every 128", b"every 129"), "checksum"),
        (content.replace(b'"version": "3"', b'"version": "4"'), "upgrade lowfp"),
    ):
        path.write_bytes(changed)
        with pytest.raises(LowfpError, match=message):
            lowfp.load(path)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, model = tmp_path / "m.lowfp", lowfp.compile(mlp(), "e4m3")
    path.write_text("old")

    def interrupt(array):
        raise KeyboardInterrupt

    monkeypatch.setattr(tensor_file, "raw_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe", [None, "e4m3", "e5m2+act", "int8+act", "e4m3-block+act", "mxfp8+act", "mxfp4", "nvfp4+act"]
)
def test_exported_onnx_is_standard_and_means_the_same(recipe, tmp_path):
    path, model = tmp_path / "m.onnx", lowfp.compile(mlp(), recipe)
    model.export(path)
    exported = onnx.load(path)
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""}
    assert any(node.op_type == "DequantizeLinear" for node in exported.graph.node) == bool(recipe)
    np.testing.assert_allclose(ReferenceEvaluator(exported).run(None, {"x": X})[0], model(X), atol=2e-5)
    np.testing.assert_allclose(lowfp.compile(path)(X), model(X), atol=2e-5)


@pytest.mark.long
def test_an_exported_cnn_keeps_its_symbolic_sizes(tmp_path):
    model, feeds = lowfp.compile(small_cnn(), "e4m3"), {"x": normal(2, 3, 21, 13)}
    model.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "m.onnx", feeds)[0], model.run(feeds)["y"], atol=1e-4)


def test_a_large_export_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "LARGEST_INLINE_BYTES", 0)
    model = lowfp.compile(mlp(), "e4m3")
    model.export(tmp_path / "m.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert_same_bits(lowfp.compile(tmp_path / "m.onnx")(X), model(X))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe, message",
    [
        ("hif8", "the format hif8"),
        (Recipe("e4m3", Quantizer("e4m3", rounding="toward-zero")), "toward-zero rounding"),
        (Recipe("e4m3", "e4m3", Summation("hopper")), "the accumulator hopper"),
        (Recipe("e4m3", Quantizer("e4m3", scaling="delayed")), "state"),
    ],
)
def test_what_onnx_cannot_express_is_refused(recipe, message, tmp_path):
    with pytest.raises(LowfpError, match=f"ONNX cannot express {message}"):
        lowfp.compile(mlp(), recipe).export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
