"""The keys of the cache. They follow content, but a large file is hashed only once while it stays unchanged."""

import hashlib
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np
from xxhash import xxh3_128

from lowfp_compiler.files import MappedFile, in_pieces, place_in_file, raw_bytes
from lowfp_compiler.formats.stacked import members_of
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.progress import progress
from lowfp_compiler.runtime.cache import recall, remember

LEAST_REMEMBERED_BYTES = 2**24
# File times advance in ticks, so a file that changed this recently could change again and keep its times.
TICK_NS, COARSE_TICK_NS = 5 * 10**7, 3 * 10**9
_HASHED_AT_ONCE = 2**26


@cache
def _compiler_digest() -> bytes:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def key_of(described: Iterable[object], arrays: Iterable[Array]) -> str:
    """A hash of the compiler's source, the text of `described`, and the arrays."""
    digests = [_digest(member) for array in arrays for member in members_of(array)]
    return hashlib.sha256(_compiler_digest() + " ".join([*map(str, described), *digests]).encode()).hexdigest()


def _digest(array: Array) -> str:
    place = place_in_file(array)
    if place is None or len(place[0]) < LEAST_REMEMBERED_BYTES or not place[0].status.st_nlink:
        return hashed([array])
    mapping, start, _ = place
    mapping.digest = mapping.digest or _file_digest(mapping)
    return f"{mapping.digest} {start} {array.shape} {array.strides}"


def hashed(arrays: Iterable[Array]) -> str:
    digest = xxh3_128()
    for array in arrays:
        for piece in in_pieces(array):
            digest.update(raw_bytes(piece))
    return digest.hexdigest()


def _file_digest(mapping: MappedFile) -> str:
    """Any write to a file changes its ctime, which no program can set back."""
    status = mapping.status
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    digest: str | None = recall(key)
    if digest is None:
        is_settled = time.time_ns() - status.st_ctime_ns > (TICK_NS if status.st_ctime_ns % 10**9 else COARSE_TICK_NS)
        content = np.frombuffer(mapping, np.uint8)
        runs = [content[start : start + _HASHED_AT_ONCE] for start in range(0, content.size, _HASHED_AT_ONCE)]
        digest = hashed(progress(runs, "hashing the source"))
        if is_settled:
            remember(key, digest)
    return digest
