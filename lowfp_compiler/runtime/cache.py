"""Object code and packed weights on disk, keyed on content. A damaged or unwritable entry is only a miss."""

import hashlib
import json
import os
import struct
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from platformdirs import user_cache_path

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import DRAFT_SUFFIX, atomic_write, raw_bytes
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime.buffers import aligned_bytes
from lowfp_compiler.runtime.executable import CallInterface, CompiledGraph

DEFAULT_LIMIT_GB = 16
# A temporary file that has not been written for this long was left by a killed process.
ABANDONED_SECONDS = 600
_SUFFIX = ".lowfp-cache"
# The lengths of the interface, the object code and the weights, and a checksum of those and the key.
_HEADER = struct.Struct("<QQQI")


def folder() -> Path:
    return Path(os.environ.get("LOWFP_CACHE_DIR") or user_cache_path("lowfp")).expanduser()


@cache
def _compiler_digest() -> bytes:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def key_of(described: Iterable[object], arrays: Iterable[Array]) -> str:
    """The cache key: a hash of the compiler's source, the text of `described`, and the arrays.

    Other threads hash the arrays while this one makes the text.
    """
    with ThreadPoolExecutor(4) as pool:
        digests = pool.map(lambda array: hashlib.sha256(raw_bytes(array)).digest(), arrays)
        text = " ".join(map(str, described)).encode()
        return hashlib.sha256(b"".join([_compiler_digest(), text, *digests])).hexdigest()


def _checksum(key: str, interface: bytes, object_code: bytes, weights: Array) -> int:
    return zlib.crc32(weights.data, zlib.crc32(key.encode() + interface + object_code))


def load(key: str) -> CompiledGraph | None:
    """The entry for `key`, or None if it is missing or damaged.

    The weights are read, not mapped: anonymous memory gets huge pages, and is safe from later changes to the file.
    """
    path = folder() / f"{key}{_SUFFIX}"
    with suppress(OSError, struct.error), path.open("rb") as file:
        *lengths, checksum = _HEADER.unpack(file.read(_HEADER.size))
        if _HEADER.size + sum(lengths) != os.fstat(file.fileno()).st_size:
            return None
        interface, object_code, weights = file.read(lengths[0]), file.read(lengths[1]), aligned_bytes(lengths[2])
        file.readinto(weights.data)
        if _checksum(key, interface, object_code, weights) == checksum:
            with suppress(OSError):
                path.touch()
            return CompiledGraph(CallInterface.from_json(json.loads(interface)), object_code, weights)
    return None


def store(key: str, entry: CompiledGraph) -> None:
    interface, limit = json.dumps(entry.interface.to_json()).encode(), _limit()
    parts = interface, entry.object_code, entry.weights.data
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with atomic_write(folder() / f"{key}{_SUFFIX}", durable=False) as file:
            file.write(_HEADER.pack(*map(len, parts), _checksum(key, interface, entry.object_code, entry.weights)))
            file.writelines(parts)
        trim(limit)


def _limit() -> float:
    text = os.environ.get("LOWFP_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return float(text) * 1e9
    except ValueError as error:
        raise LowfpError(f"LOWFP_CACHE_GB must be a number of gigabytes, not {text!r}") from error


def entries() -> list[tuple[Path, int]]:
    """Each entry and its size, the most recently used first."""
    found = []
    for path in folder().glob(f"*{_SUFFIX}"):
        with suppress(OSError):
            status = path.stat()
            found.append((status.st_mtime, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def trim(limit: float) -> None:
    for draft in folder().glob(f".*{DRAFT_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                draft.unlink()
    for path, size in entries():
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
