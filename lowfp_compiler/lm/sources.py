"""Opens what names a checkpoint: a folder or a GGUF file, with any adapter."""

from os import PathLike
from pathlib import Path
from typing import Any

from lowfp_compiler.files.kinds import GGUF, head_of
from lowfp_compiler.lm.checkpoint.adapter import with_adapter
from lowfp_compiler.lm.checkpoint.folder import Checkpoint, read_checkpoint
from lowfp_compiler.locks import COMPILING


class Adapted(str):
    """The name of a checkpoint, with that of an `adapter` to merge into it."""

    adapter: str | PathLike[str]


def is_gguf(source: Any) -> bool:
    """By its first bytes too, since Ollama's files have no suffix."""
    if not isinstance(source, str | PathLike):
        return False
    path = Path(source).expanduser()
    return head_of(path).startswith(GGUF) or (path.suffix.lower() == ".gguf" and not path.is_dir())


def open_checkpoint(source: str | PathLike[str]) -> Checkpoint:
    if is_gguf(source):
        with COMPILING:
            from lowfp_compiler.lm.gguf.checkpoint import read_gguf
        checkpoint = read_gguf(source)
    else:
        checkpoint = read_checkpoint(source)
    return with_adapter(checkpoint, source.adapter) if isinstance(source, Adapted) else checkpoint
