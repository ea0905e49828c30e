"""Object code and packed weights on disk, keyed on content. A damaged or unwritable entry is only a miss.

Beside the entries lie memos: small facts that spare a start some work, such as the digest of a large file.
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from xxhash import xxh3_64_hexdigest

from lowfp_compiler.errors import LowfpError, file_errors, warn
from lowfp_compiler.files.writing import DRAFT_SUFFIX, private_write
from lowfp_compiler.runtime.entry import Entry, EntryWriter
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


def load(key: str, expert_memory: int | None = None) -> CompiledGraph | None:
    """The entry for `key`, or None if it is missing or damaged. With `expert_memory`, its experts stay on disk."""
    with suppress(OSError):
        entry = Entry(folder() / f"{key}{_ENTRY}", key)
        experts = ExpertCache(entry, expert_memory) if expert_memory and entry.interface.stacks else None
        weights = entry.weights(with_experts=experts is None)
        with suppress(OSError):
            entry.path.touch()
        return CompiledGraph(entry.interface, entry.objects, weights, experts)
    return None


def store(key: str, compiled: CompiledGraph) -> None:
    """Keeps a model that is in memory, if it can."""
    if problem := _why_too_large(compiled.interface):
        if _limit():
            warn(f"the model will be compiled again at each start: {problem}")
        return
    with suppress(OSError), _new_entry(key, compiled.interface, compiled.objects) as entry:
        entry.write(0, compiled.weights)


@contextmanager
def storing(key: str, interface: CallInterface, objects: Sequence[bytes]) -> Iterator[EntryWriter]:
    """Writes an entry that experts will be read from, so that failing to is an error."""
    if problem := _why_too_large(interface):
        raise LowfpError(f"experts are read from the cache, and {problem}")
    place = f"the experts to {folder()} (set by LOWFP_CACHE_DIR)"
    with file_errors("write", place), _new_entry(key, interface, objects) as entry:
        yield entry


@contextmanager
def _new_entry(key: str, interface: CallInterface, objects: Sequence[bytes]) -> Iterator[EntryWriter]:
    folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    # Make room first, in case the disk has no more.
    room = trim(_limit() - interface.weight_bytes) + interface.weight_bytes
    with private_write(folder() / f"{key}{_ENTRY}") as file:
        yield (entry := EntryWriter(file, interface))
        entry.finish(key, objects)
        size = file.seek(0, os.SEEK_END)
    if size > room:
        trim(_limit())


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


def place_for(key: str, size: int = 0) -> Path | None:
    """Where to keep another kind of file, which is trimmed as entries are. None if `size` bytes are too many."""
    if size > _limit():
        return None
    if size:
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        trim(_limit() - size)
    return folder() / f"{key}{_ENTRY}"


def remember(key: str, fact: Any) -> None:
    text = json.dumps(fact).encode()
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with private_write(folder() / f"{key}{_MEMO}") as file:
            file.write(_seal(key, text) + text)


def recall(key: str) -> Any:
    """What was remembered under `key`, or None if that is missing or damaged."""
    with suppress(OSError):
        seal, _, text = (folder() / f"{key}{_MEMO}").read_bytes().partition(b"\n")
        if seal + b"\n" == _seal(key, text):
            return json.loads(text)
    return None


def _seal(key: str, text: bytes) -> bytes:
    return f"{xxh3_64_hexdigest(key.encode() + text)}\n".encode()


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
