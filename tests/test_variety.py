"""Things as people really write and save them."""

import json

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, lowfp_, mlp, normal, onnx_model

import lowfp_compiler as lowfp

X = normal(6, 8)


@pytest.fixture(scope="module")
def model():
    return lowfp.compile(mlp(8, 8, 8), "e4m3+act")


@pytest.mark.parametrize("spell", [str, lambda path: path, lambda path: f"~/{path.parent.name}/{path.name}"])
def test_paths(model, spell, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "mes modèles (1) 100% [x]"
    folder.mkdir()
    onnx.save(
        mlp(8, 8, 8), folder / "é 1.ONNX", "protobuf", save_as_external_data=True, size_threshold=0, location="é.data"
    )
    (folder / "é.Toml").write_text('preset = "e4m3+act"')
    found = lowfp.compile(spell(folder / "é 1.ONNX"), spell(folder / "é.Toml"))
    found.save(spell(folder / "é.LOWFP"))
    found.save_ir(spell(folder / "é.MLIR"))
    for each in (found, lowfp.load(spell(folder / "é.LOWFP")), lowfp.compile(spell(folder / "é.MLIR"))):
        assert_same_bits(each(X), model(X))
    np.save(folder / "x=é.npy", X)
    lowfp_(["run", *(spell(folder / name) for name in ("é.LOWFP", "x=é.npy")), "-o", folder / "y é.npy"])
    assert_same_bits(np.load(folder / "y é.npy"), model(X))


def test_files_saved_on_windows(model, tmp_path):
    def as_on_windows(path, text):
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
        return path

    recipe = as_on_windows(tmp_path / "r.toml", '# précision\nweights = "E4M3"\n\n[activations]\nformat = "e4m3" \n')
    assert_same_bits(lowfp.compile(mlp(8, 8, 8), recipe)(X), model(X))
    model.save_ir(tmp_path / "m.mlir")
    assert_same_bits(lowfp.compile(as_on_windows(tmp_path / "m.mlir", model.ir()))(X), model(X))
    config, tensors = random_checkpoint(num_hidden_layers=1)
    as_on_windows(write_checkpoint(tmp_path / "lm", config, tensors) / "config.json", json.dumps(config, indent=2))
    assert "lm_head" in lowfp_(["ir", tmp_path / "lm", "--after", "import"])
    (tmp_path / "r.toml").write_text('preset = "e4m3"', encoding="utf-16")
    with pytest.raises(lowfp.LowfpError, match=r"r\.toml.*utf-8"):
        lowfp.compile(mlp(8, 8, 8), tmp_path / "r.toml")


def test_names_in_another_letter_case(model):
    assert_same_bits(lowfp.compile(mlp(8, 8, 8), " E4M3+Act", target="Host")(X), model(X))
    assert model.ir("Fuse_Scales") == model.ir("fuse-scales")
    assert_same_bits(lowfp.encode(X, "Float8_E4M3FN", "Toward_Zero"), lowfp.encode(X, "e4m3", "toward-zero"))
    assert lowfp.Quantizer("HiF8", None, "BF16", "Pow2", rounding="Hybrid") == lowfp.Quantizer(
        "hif8", None, "bf16", "pow2", rounding="hybrid"
    )
    assert lowfp.Wire("E4M3", scale_type="BF16", scales="Own") == lowfp.Wire("e4m3")


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "change",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        misaligned,
        memoryview,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: tuple(x),
    ],
)
def test_feeds_in_any_form(model, change):
    assert_same_bits(model(change(X)), model(X))
    assert_same_bits(lowfp.encode(change(X), "hif8"), lowfp.encode(X, "hif8"))


@pytest.mark.parametrize("dtype", ["int32", "uint8", ">i2", "uint64"])
def test_indices_of_another_width(dtype):
    lookup = lowfp.compile(onnx_model("(int64[n] ids) => (float[n, 8] y) { y = Gather(table, ids) }", table=X))
    assert_same_bits(lookup(np.array([5, 0], dtype)), X[[5, 0]])
