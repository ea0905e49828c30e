"""Nothing replaces its own source, or a file that the user did not name and lowfp did not write for that output."""

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, lowfp_, lowfp_opt, matmul_model, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.exports.onnx import files as export
from lowfp_compiler.files.tensor_file import read_tensors, write_tensors

X = normal(3, 32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path, *random_checkpoint(num_hidden_layers=1))
    onnx.save(matmul_model(normal(32, 16)), "model.onnx")
    onnx.save(matmul_model(normal(32, 16)), "split.onnx", save_as_external_data=True, location="split.bin")
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    (tmp_path / "r.toml").write_text('preset = "e4m3"')
    np.savez("x.npz", x=normal(8, 32))
    model = lowfp.compile("model.onnx")
    model.save("saved.lowfp")
    model.save_ir("ir.mlir", "import")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line, cause",
    [
        ("ir model.onnx -o model.mlir", "replace model.safetensors, which lowfp did not write"),
        ("ir . --after import -o model.mlir", "made from"),
        ("ir model.onnx -o model.onnx", "is no .onnx file"),
        ("ir model.onnx --after asm -o model.safetensors", "is no .safetensors file"),
        ("ir split.onnx --after llvm -o split.bin", "made from"),
        ("ir ir.mlir -o ir.mlir", "made from"),
        ("ir . --after import -o config.json", "made from"),
        ("export model.onnx --recipe int8 -o model.onnx", "made from"),
        ("export model.onnx --recipe int8 -o link.onnx", "made from"),
        ("export link.onnx --recipe int8 -o ./model.onnx", "made from"),
        ("compile model.onnx -o model.onnx", "a .lowfp file"),
        ("compile model.onnx -o d.so", "a .lowfp file"),
        ("compile saved.lowfp -o saved.lowfp", "made from"),
        ("run model.onnx x.npz -o x.npz", "made from"),
        ("run model.onnx x.npz -o model.onnx", "is no .onnx file"),
        ("run split.onnx x.npz -o split.bin", "made from"),
        ("trace ir.mlir -o ir.safetensors", "made from"),
        ("trace model.onnx -o x.npz", "is no .npz file"),
        ("report model.onnx -o model.onnx", "is no .onnx file"),
        ("tune model.onnx --max-error 0.5 --candidate r.toml -o r.toml", "made from"),
    ],
)
def test_a_command_that_would_lose_a_file_is_refused(line, cause, folder):
    before = contents(folder)
    assert cause in lowfp_(line, exit_code=1)
    assert contents(folder) == before


def test_lowfp_opt_loses_no_file(folder):
    before = contents(folder)
    for output, cause in [("model.mlir", "did not write"), ("ir.mlir", "made from"), ("ir.txt", "made from")]:
        with pytest.raises(SystemExit, match=cause):
            lowfp_opt("ir.mlir", "-p", "raise", "-o", output)
    assert contents(folder) == before


@pytest.mark.parametrize("start", ["cold", "from the cache"])
def test_a_model_never_replaces_its_source(start, folder, empty_cache):
    before = contents(folder)
    if start != "cold":
        lowfp.compile("split.onnx", "int8")
    model = lowfp.compile("split.onnx", "int8")
    for write, path, cause in [
        (model.export, "split.onnx", "made from"),
        (model.export, "split.bin", "made from"),
        (model.save, "split.bin", "made from"),
        (model.save, "d.so", r"ends in \.lowfp"),
        (model.save_ir, "model.mlir", "did not write"),
        (model.save_ir, "new.safetensors", r"ends in \.mlir"),
    ]:
        with pytest.raises(LowfpError, match=cause):
            write(path)
    assert {path: data for path, data in contents(folder).items() if empty_cache not in path.parents} == before


def test_only_what_loses_nothing_goes_back_to_its_own_file(folder):
    lowfp.load("saved.lowfp").save("saved.lowfp")
    assert_same_bits(lowfp.load("saved.lowfp")(X), lowfp.compile("model.onnx")(X))
    lowfp.Trainer("model.onnx", "mse").save("trained.lowfp")
    with pytest.raises(LowfpError, match="made from"):
        lowfp.compile("trained.lowfp", "int4").save("trained.lowfp")


def test_weights_beside_ir_are_replaced_only_while_they_are_ours(folder):
    other = lowfp.compile(matmul_model(normal(32, 16, seed=1)))
    other.save_ir("ir.mlir")
    assert_same_bits(lowfp.compile("ir.mlir")(X), other(X))
    with pytest.raises(LowfpError, match="did not write"):
        other.save_ir("ir.txt")
    lowfp_("ir model.onnx -o model.txt")
    assert "nn.graph" in (folder / "model.txt").read_text()

    weights, metadata = read_tensors(folder / "ir.safetensors")
    write_tensors(folder / "ir.safetensors", {name: 2 * array for name, array in weights.items()}, metadata)
    with pytest.raises(LowfpError, match="did not write"):
        other.save_ir("ir.mlir")
    assert_same_bits(lowfp.compile("ir.mlir")(X), 2 * other(X))


def test_an_exports_data_file_is_replaced_only_if_it_is_ours(folder, monkeypatch):
    monkeypatch.setattr(export, "LARGEST_INLINE_BYTES", 0)
    model = lowfp.compile("model.onnx")
    for _ in range(2):
        model.export("ours.onnx")
    assert_same_bits(lowfp.compile("ours.onnx")(X), model(X))
    onnx.save(matmul_model(normal(32, 16)), "theirs.onnx", save_as_external_data=True, location="theirs.onnx.data")
    before = contents(folder)
    with pytest.raises(LowfpError, match=r"theirs\.onnx\.data, which lowfp did not write"):
        model.export("theirs.onnx")
    assert contents(folder) == before


def test_an_export_keeps_the_permissions_of_the_file_that_it_replaces(folder):
    (folder / "out.onnx").touch(0o600)
    lowfp.compile("model.onnx").export("out.onnx")
    assert (folder / "out.onnx").stat().st_mode & 0o777 == 0o600


def test_a_trace_keeps_a_testbenchs_files(folder):
    trace = lowfp.compile("model.onnx").trace({"x": X})
    for _ in range(2):
        trace.save("golden")
    (folder / "golden" / "fc.output.hex").write_text("deadbeef\n")
    before = contents(folder)
    with pytest.raises(LowfpError, match=r"fc\.output\.hex, which lowfp did not write"):
        lowfp.compile("model.onnx").trace({"x": 2 * X}).save("golden")
    assert contents(folder) == before
