"""The keys of the cache. They follow content, but a large file is hashed only once while it stays unchanged."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import llvmlite

from lowfp_compiler.files.mapping import LEAST_TIMED_BYTES, MappedSource, hashed, place_in_file
from lowfp_compiler.formats.stacked import members_of
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime.cache import recall, remember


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
    if not (place and isinstance(source := place[0], MappedSource) and len(source) >= LEAST_TIMED_BYTES):
        return hashed([array])
    source.check_unchanged()
    source.digest = source.digest or _file_digest(source)
    return f"{source.digest} {place[1]} {array.shape} {array.strides}"


def _file_digest(source: MappedSource) -> str:
    if not source.has_same_ctime:
        return source.hashed()
    status = source.status
    key = key_of([status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns], [])
    digest: str | None = recall(key)
    if digest is None:
        digest = source.hashed()
        if source.has_same_ctime:
            remember(key, digest)
    return digest
