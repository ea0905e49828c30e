"""Opens the files that users name, and keeps track of which those were."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lowfp_compiler.errors import LowfpError, assigned, file_errors

_source_sets: ContextVar[tuple[set[Path], ...]] = ContextVar("source_sets", default=())


def tracking_sources(sources: set[Path]) -> AbstractContextManager[object]:
    """Adds each file that is read meanwhile to `sources`. Nothing that is written meanwhile may replace one of them."""
    return assigned(_source_sets, (*_source_sets.get(), sources))


def as_source(path: Path) -> Path:
    """Notes that `path` is about to be read."""
    for sources in _source_sets.get():
        sources.add(path.absolute())
    return path


def tracked_sources() -> set[Path]:
    return set[Path]().union(*_source_sets.get())


def regular(path: Path) -> Path:
    """Reading a pipe or a device might never end."""
    with file_errors("read", path):
        if path.exists() and not path.is_file():
            raise OSError("it is a folder" if path.is_dir() else "it is not a regular file")
    return as_source(path)


def beside(referrer: Path, name: str) -> Path:
    """The file that `referrer` names. It must lie in that folder, or link to where the hub's cache keeps files."""
    relative, folder = Path(name), referrer.parent
    if not (relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in name):
        real = Path(os.path.realpath(folder / relative))
        homes = folder.resolve(), *_blob_stores(folder.resolve())
        if any(map(real.is_relative_to, homes)) or real.parent == referrer.resolve().parent:
            return regular(folder / relative)
    raise LowfpError(f"{name!r} points outside the model's folder, {folder}; put the file itself there")


def _blob_stores(folder: Path) -> Iterator[Path]:
    """For CACHE/models--OWNER--NAME/snapshots/...: the repository's own blobs, and those that all of them share."""
    for above in folder.parents:
        if above.name == "snapshots" and above.parent.name.startswith("models--"):
            yield from ((home / "blobs").resolve() for home in above.parents[:2])


def parse_json(text: str, name: object) -> dict[str, Any]:
    with file_errors("read", str(name), ValueError, RecursionError):
        content = json.loads(text)
        if not isinstance(content, dict):
            raise ValueError("it does not hold a JSON object")
    return content


def read_text(path: Path) -> str:
    with file_errors("read", path, UnicodeError):
        return regular(path).read_text(encoding="utf-8-sig")
