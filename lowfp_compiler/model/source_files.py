"""Reads the model that a path names, without parsing it: enough to look it up in the cache."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import hub
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.onnx.files import OnnxFile
from lowfp_compiler.lm.checkpoint.folder import SOURCES, Checkpoint
from lowfp_compiler.lm.sources import Adapted, is_gguf, open_checkpoint
from lowfp_compiler.storage.saved_file import SavedFile, read_saved_file

Stored = Checkpoint | SavedFile | OnnxFile


def adapted(source: Any, adapter: Any) -> Any:
    if adapter is None:
        return source
    if not isinstance(adapter, str | PathLike):
        raise LowfpError(f"an adapter is a PEFT folder or hf:OWNER/NAME, not {type(adapter).__name__}")
    if isinstance(source, str | PathLike) and suffix_of(source) not in (".lowfp", ".onnx", ".mlir"):
        (named := Adapted(fspath(source))).adapter = adapter
        return named
    raise LowfpError("an adapter merges into the weights of a checkpoint folder; pass that as the model")


def suffix_of(source: Any) -> str:
    return Path(source).suffix.lower() if isinstance(source, str | PathLike) else ""


def is_checkpoint(source: Any) -> bool:
    if isinstance(source, Adapted) or is_gguf(source):
        return True
    if name := hub.parse(source):
        return not name.path
    return isinstance(source, str | PathLike) and Path(source).expanduser().is_dir()


def read_stored(source: Any) -> Any:
    """A `Stored` for a checkpoint, a saved model, or ONNX as a file or as bytes. Any other source is returned."""
    if isinstance(source, bytes | bytearray | memoryview):
        return OnnxFile(bytes(source))
    if is_checkpoint(source):
        return open_checkpoint(source)
    if not isinstance(source, str | PathLike) or suffix_of(source) == ".mlir":
        return source
    if suffix_of(source) == ".pt2":
        raise LowfpError(f"loading {source} could run code in it; if you trust it, pass torch.export.load(path)")
    return read_saved_file(source) if suffix_of(source) == ".lowfp" else OnnxFile(source)


def read_language_model(source: Any) -> Checkpoint | SavedFile:
    if not isinstance(source, str | PathLike):
        raise LowfpError(f"a language model is {SOURCES}, not {type(source).__name__}")
    return read_saved_file(source) if suffix_of(source) == ".lowfp" else open_checkpoint(source)


def arrays_of(source: Any) -> list[Array]:
    """Those that view the files of a `Stored`, as far as these are known yet."""
    if isinstance(source, OnnxFile):
        return [source.content, *source.data.mapped.values()]
    return list(source.tensors.values()) if isinstance(source, Checkpoint | SavedFile) else []
