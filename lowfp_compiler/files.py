"""Files: reading and mapping them, and writing them whole or not at all."""

import json
import mmap
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.formats.stacked import members_of
from lowfp_compiler.formats.wide import Array

LEAST_SPILLED_BYTES = 2**18
PIECE_BYTES = 2**19
_PIECES_HELD = 64
_LARGEST_PAGE = 2**21
DRAFT_SUFFIX = ".lowfp-partial"


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Whatever was at `path` stays until the new file is complete; if `durable`, on the disk."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{target} is not a regular file")
    draft = target.with_name(f".{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class MappedFile(mmap.mmap):
    """A file's content, with its `status` from when it was mapped."""

    status: os.stat_result
    digest: str | None = None


def map_file(file: IO[bytes]) -> Array:
    status = os.fstat(file.fileno())
    if status.st_size == 0:
        return np.empty(0, np.uint8)
    mapping = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.status = status
    return np.frombuffer(mapping, np.uint8)


def place_in_file(array: Array) -> tuple[MappedFile, int, int] | None:
    """The mapped file that an array views, if any, and where in it the array's bytes begin and end."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, memoryview) and isinstance(owner.obj, MappedFile)):
        return None
    low, high = byte_bounds(array)
    start = byte_bounds(np.frombuffer(owner.obj, np.uint8))[0]
    return owner.obj, low - start, high - start


def spill(arrays: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    """Copies arrays, one at a time. Large ones go to a nameless file, and stay readable without staying in memory."""
    small, places = {}, {}
    with tempfile.TemporaryFile() as file:
        for name, array in arrays:
            if array.nbytes < LEAST_SPILLED_BYTES:
                small[name] = array.copy()
                continue
            file.write(bytes(-file.tell() % 64))
            places[name] = slice(file.tell(), file.tell() + array.nbytes), array.dtype, array.shape
            file.write(raw_bytes(array))
        file.flush()
        content = map_file(file)
    return small | {name: content[where].view(dtype).reshape(shape) for name, (where, dtype, shape) in places.items()}


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def release_pages(arrays: Iterable[Array]) -> None:
    """Lets go of the pages of mapped files that these arrays view, until they are next read."""
    for place in (place_in_file(member) for array in arrays for member in members_of(array) if member.size):
        if place:
            # The kernel also maps the neighbours of a page that is read.
            mapping, start, stop = place[0], place[1] - place[1] % _LARGEST_PAGE, place[2] + -place[2] % _LARGEST_PAGE
            mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def in_pieces(array: Array) -> Iterator[Array]:
    """The elements in order, in flat runs that fit a CPU's cache. A mapped file's pages are let go behind them."""
    for member in members_of(array):
        rows = member.reshape(-1) if member.flags.c_contiguous else member
        count = max(1, PIECE_BYTES * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), count):
            yield np.ascontiguousarray(rows[start : start + count]).reshape(-1)
            if start // count % _PIECES_HELD == _PIECES_HELD - 1:
                release_pages([rows[: start + count]])
        release_pages([member])


def copy_in_pieces(source: Array, destination: Array) -> None:
    rest = destination.reshape(-1)
    for piece in in_pieces(source):
        rest[: piece.size], rest = piece, rest[piece.size :]


def regular(path: Path) -> Path:
    """Reading a pipe or a device might never end."""
    with file_errors("read", path):
        if path.exists() and not path.is_file():
            raise OSError("it is a folder" if path.is_dir() else "it is not a regular file")
    return path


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
