"""Tells what a file is from its first bytes, so that a refusal can say what to do instead."""

from pathlib import Path

from lowfp_compiler.errors import file_errors

HEAD_BYTES = 64
GGUF = b"GGUF"
_TO_ONNX = "convert it to ONNX"
_PICKLED = "loading it could run code, so open it in PyTorch, and pass the module or save it with save_pretrained"
_DOWNLOAD = "download the model's file itself"
# By the place and the bytes that give each away.
_KINDS = {
    (0, GGUF): "a GGUF file; pass its path",
    (0, b"PK\x03\x04"): f"a zip archive, as PyTorch, Keras and NumPy save; if it is PyTorch's, {_PICKLED}",
    **{(0, bytes([0x80, protocol])): f"a pickle; {_PICKLED}" for protocol in range(2, 6)},
    (8, b'{"'): "a safetensors file, which has weights but no graph; pass its checkpoint's folder",
    (0, b"\x89HDF"): f"an HDF5 file, as Keras saves; {_TO_ONNX}",
    (4, b"TFL3"): f"a TensorFlow Lite model; {_TO_ONNX}",
    (4, b"ORTM"): "a model in onnxruntime's own format; use the .onnx file that it was made from",
    **{
        (0, magic): "a GGML file, which GGUF has replaced; use the model's GGUF file"
        for magic in (b"lmgg", b"fmgg", b"tjgg")
    },
    (0, b"\x1f\x8b"): "compressed with gzip; unpack it first",
    (0, b"\x93NUMPY"): "a NumPy array, and no model",
    (0, b"version https://git-lfs"): f"a Git LFS pointer; run `git lfs pull`, or {_DOWNLOAD}",
    **{(0, start): f"a web page; {_DOWNLOAD}" for start in (b"<!DOCTYPE", b"<!doctype", b"<html")},
    (0, b"{"): "JSON; if it is a checkpoint's config, pass its folder",
}


def head_of(path: Path) -> bytes:
    """Empty for anything but a regular file."""
    with file_errors("read", path):
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)


def kind_of(head: bytes) -> str | None:
    """What a file that begins so is, and what to do with it."""
    return next((kind for (place, magic), kind in _KINDS.items() if head.startswith(magic, place)), None)
