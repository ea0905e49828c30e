"""The one cache on disk, keyed on content. A damaged or unwritable entry is only a miss.

An entry holds a compiled model, the arrays of a fit, or a memo: a small fact that spares a start some work, such as the
digest of a large file.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
from platformdirs import user_cache_path

from lowfp_compiler.errors import LowfpError, file_errors, warn
from lowfp_compiler.files.writing import DRAFT_SUFFIX, draft_of
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime.abi import ALIGNMENT
from lowfp_compiler.runtime.entry import Entry, EntryWriter, Piece, in_pieces
from lowfp_compiler.runtime.executable import CompiledGraph
from lowfp_compiler.runtime.experts import ExpertCache
from lowfp_compiler.runtime.interface import CallInterface

DEFAULT_LIMIT_GB = 16
MOST_MEMOS = 4096
# A temporary file that has not been written for this long was left by a killed process.
ABANDONED_SECONDS = 600
_ENTRY, _MEMO = ".lowfp-cache", ".lowfp-memo"


def folder() -> Path:
    return Path(os.environ.get("LOWFP_CACHE_DIR") or user_cache_path("lowfp")).expanduser()


def _open(key: str, suffix: str = _ENTRY) -> Entry:
    entry = Entry(folder() / f"{key}{suffix}", key)
    with suppress(OSError):
        entry.path.touch()
    return entry


def _new_file(key: str, suffix: str) -> AbstractContextManager[IO[bytes]]:
    """Only the owner may read the cache."""
    folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    return draft_of(folder() / f"{key}{suffix}", 0o600)


@contextmanager
def _new_entry(
    key: str, facts: Any, size: int, pieces: Sequence[Piece], objects: Sequence[bytes] = ()
) -> Iterator[EntryWriter]:
    # Make room first, in case the disk has no more.
    room = trim(_limit() - size) + size
    with _new_file(key, _ENTRY) as file:
        yield (entry := EntryWriter(file, size, pieces))
        entry.finish(key, facts, objects)
        written = file.seek(0, os.SEEK_END)
    if written > room:
        trim(_limit())


def load(key: str, expert_memory: int | None = None) -> CompiledGraph | None:
    """The model under `key`, or None if it is missing or damaged. With `expert_memory`, its experts stay on disk."""
    with suppress(OSError):
        interface = CallInterface.from_json((entry := _open(key)).facts)
        experts = ExpertCache(entry, interface, expert_memory) if expert_memory and interface.stacks else None
        return CompiledGraph(interface, entry.objects, entry.block(interface.resident_bytes(experts is None)), experts)
    return None


def store(key: str, compiled: CompiledGraph) -> None:
    """Keeps a model that is in memory, if it can."""
    if problem := _why_too_large(compiled.interface):
        if _limit():
            warn(f"the model will be compiled again at each start: {problem}")
        return
    with suppress(OSError), _new_model(key, compiled.interface, compiled.objects) as entry:
        entry.write(0, compiled.weights)


@contextmanager
def storing(key: str, interface: CallInterface, objects: Sequence[bytes]) -> Iterator[EntryWriter]:
    """Writes an entry that experts will be read from, so that failing to is an error."""
    if problem := _why_too_large(interface):
        raise LowfpError(f"experts are read from the cache, and {problem}")
    place = f"the experts to {folder()} (set by LOWFP_CACHE_DIR)"
    with file_errors("write", place), _new_model(key, interface, objects) as entry:
        yield entry


def _new_model(key: str, interface: CallInterface, objects: Sequence[bytes]) -> AbstractContextManager[EntryWriter]:
    """Its pieces are the experts of each stack in turn, and then the dense weights."""
    records = [(s.offset + n * s.record_bytes, s.record_bytes) for s in interface.stacks for n in range(s.experts)]
    pieces = records + in_pieces(0, interface.dense_bytes)
    return _new_entry(key, interface.to_json(), interface.weight_bytes, pieces, objects)


def _why_too_large(interface: CallInterface) -> str | None:
    # An entry also holds code and checksums.
    needed = interface.weight_bytes * 1.01
    if needed <= _limit():
        return None
    return (
        f"its weights take {interface.weight_bytes / 1e9:.3g} GB, over the cache's limit of {_limit() / 1e9:g} GB; "
        f"set LOWFP_CACHE_GB to {int(needed / 1e9) + 1} or more, and LOWFP_CACHE_DIR to a disk with that much room"
    )


def _limit() -> float:
    text = os.environ.get("LOWFP_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return float(text) * 1e9
    except ValueError as error:
        raise LowfpError(f"LOWFP_CACHE_GB must be a number of gigabytes, not {text!r}") from error


def load_arrays(key: str) -> tuple[dict[str, Array], Any] | None:
    """The arrays, and the facts that were stored with them."""
    with suppress(OSError):
        entry = _open(key)
        block, (places, facts) = entry.block(entry.size), entry.facts
        return {name: np.ndarray(shape, dtype, block, start) for name, dtype, shape, start in places}, facts
    return None


def store_arrays(key: str, arrays: Mapping[str, Array], facts: Any) -> None:
    *starts, size = accumulate((x.nbytes + -x.nbytes % ALIGNMENT for x in arrays.values()), initial=0)
    placed = list(zip(arrays.items(), starts, strict=True))
    places = [(name, x.dtype.name, x.shape, start) for (name, x), start in placed]
    pieces = [piece for (_, x), start in placed for piece in in_pieces(start, x.nbytes)]
    if size <= _limit():
        with suppress(OSError), _new_entry(key, [places, facts], size, pieces) as entry:
            for (_, x), start in placed:
                entry.write(start, np.ascontiguousarray(x).reshape(-1).view(np.uint8))


def remember(key: str, fact: Any) -> None:
    """Memos are limited by their number, so this makes no room."""
    with suppress(OSError), _new_file(key, _MEMO) as file:
        EntryWriter(file, 0, ()).finish(key, fact, ())


def recall(key: str) -> Any:
    """What was remembered under `key`, or None if that is missing or damaged."""
    with suppress(OSError):
        return _open(key, _MEMO).facts
    return None


def _files() -> list[tuple[str, os.stat_result]]:
    """The name and status of each file, the most recently used first."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder()) as listing:
        for file in listing:
            with suppress(OSError):
                found.append((file.name, file.stat()))
    return sorted(found, key=lambda each: -each[1].st_mtime_ns)


def entries() -> list[tuple[Path, int]]:
    """Each entry and its size, the most recently used first."""
    return [(folder() / name, status.st_size) for name, status in _files() if name.endswith(_ENTRY)]


def trim(limit: float) -> float:
    """Deletes the least recently used entries beyond `limit` bytes. Returns how many of those bytes are then free."""
    unwanted, spare, free, memos = [], limit, limit, MOST_MEMOS if limit else 0
    for name, status in _files():
        if name.endswith(_ENTRY):
            spare -= status.st_size
            if spare < 0:
                unwanted.append(name)
            else:
                free = spare
        elif name.endswith(_MEMO):
            if (memos := memos - 1) < 0:
                unwanted.append(name)
        elif name.startswith(".") and name.endswith(DRAFT_SUFFIX) and time.time() - status.st_mtime > ABANDONED_SECONDS:
            unwanted.append(name)
    for name in unwanted:
        (folder() / name).unlink(missing_ok=True)
    return free
