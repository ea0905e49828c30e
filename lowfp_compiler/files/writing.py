"""Writes files whole or not at all, and never over a source."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.reading import tracked_sources

DRAFT_SUFFIX = ".lowfp-partial"
# Each of these promises a format, to lowfp or to another program.
_TELLING_SUFFIXES = (
    *(".lowfp", ".onnx", ".mlir", ".safetensors", ".npy", ".npz", ".toml", ".html"),
    *(".gguf", ".pt", ".pt2", ".pth", ".so", ".dylib", ".dll", ".o", ".a"),
)


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Whatever was at `path` stays until the new file is complete; if `durable`, on the disk. Its mode stays too."""
    target = output_target(path)
    with draft_of(target, 0o600 if target.exists() else 0o666) as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, file.name)


@contextmanager
def draft_of(target: Path, mode: int) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `target` once it is complete. A power cut may lose it."""
    draft = target.with_name(f".{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def output_target(path: Path) -> Path:
    """The file that writing to `path` makes or replaces, if it may."""
    target = path.resolve()
    if target.exists():
        if not target.is_file():
            raise OSError(f"{target} is not a regular file")
        if any(source.exists() and source.samefile(target) for source in tracked_sources()):
            raise LowfpError(f"writing {path} would replace a file that it is made from; choose another name")
    return target


def check_suffix(path: Path, what: str, *suffixes: str) -> None:
    """Refuses a name that promises another format than the file will have."""
    if (suffix := path.suffix.lower()) in _TELLING_SUFFIXES and suffix not in suffixes:
        raise LowfpError(f"{what} is no {suffix} file; give it a name that ends in {' or '.join(suffixes)}")


def not_ours(companion: Path, output: Path) -> LowfpError:
    """The error for a file that an output needs, that the user did not name, and that holds something else."""
    return LowfpError(
        f"writing {output} would replace {companion}, which lowfp did not write for it; "
        "choose another name or folder, or move that file away"
    )
