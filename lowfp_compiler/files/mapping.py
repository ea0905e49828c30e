"""Arrays that view files, and so take no memory of their own. Another program may change such a file at any time."""

import fcntl
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from xxhash import xxh3_128

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.stacked import members_of
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.progress import progress

LEAST_SPILLED_BYTES = 2**18
# A smaller file is hashed in a few milliseconds, so its times need not be relied on.
LEAST_TIMED_BYTES = 2**24
# File times advance in ticks, so a file that changed this recently could change again and keep its times.
TICK_NS, COARSE_TICK_NS = 5 * 10**7, 3 * 10**9
PIECE_BYTES = 2**19
_PIECES_HELD = 64
_HASHED_AT_ONCE = 2**26
_LARGEST_PAGE = 2**21


class MappedFile(mmap.mmap):
    """A file of lowfp's own, which is never written again."""

    def check_unchanged(self, thoroughly: bool = False) -> None:
        pass


class MappedSource(MappedFile):
    """A user's file. The mapping survives its being removed or replaced, but not its being written over.

    If `is_timed`, any write since it was mapped shows in its times. Otherwise only its `digest` tells.
    """

    def watch(self, file: IO[bytes]) -> None:
        self._name, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.status = os.fstat(self._descriptor)
        self.is_timed = len(self) >= LEAST_TIMED_BYTES and _make_writes_show(self._descriptor, self.status)
        self.digest = None if self.is_timed else self.hashed()

    def hashed(self) -> str:
        content = np.frombuffer(self, np.uint8)
        runs = [content[start : start + _HASHED_AT_ONCE] for start in range(0, content.size, _HASHED_AT_ONCE)]
        return hashed(progress(runs, "hashing the source") if len(runs) > 1 else runs)

    @property
    def has_same_ctime(self) -> bool:
        """No program can set a ctime back, as it can an mtime. But a new name or mode changes it too."""
        return os.fstat(self._descriptor).st_ctime_ns == self.status.st_ctime_ns

    def check_unchanged(self, thoroughly: bool = False) -> None:
        """The quick check keeps a reader from SIGBUS. The thorough one may read the whole file."""
        now = os.fstat(self._descriptor)
        is_same = (now.st_size, now.st_mtime_ns) == (len(self), self.status.st_mtime_ns)
        if is_same and thoroughly and self.digest and not (self.is_timed and self.has_same_ctime):
            is_same = self.hashed() == self.digest
        if not is_same:
            raise LowfpError(f"{self._name} was written over after this model was opened; compile it again")


def _make_writes_show(descriptor: int, status: os.stat_result) -> bool:
    """Sees to it that any later write changes the file's times. False if its file system does not allow that."""
    with suppress(AttributeError, OSError):
        # Only a file in tmpfs has seals. Writes through a mapping never change its times.
        fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
        return False
    tick = TICK_NS if status.st_ctime_ns % 10**9 else COARSE_TICK_NS
    time.sleep(min(tick, max(0, status.st_ctime_ns + tick - time.time_ns())) / 1e9)
    # A write through a mapping changes the times only if its page was clean. A read-only file system may refuse this.
    with suppress(OSError):
        os.fsync(descriptor)
    return True


def map_file(file: IO[bytes], is_ours: bool = False) -> Array:
    if os.fstat(file.fileno()).st_size == 0:
        return np.empty(0, np.uint8)
    mapping = (MappedFile if is_ours else MappedSource)(file.fileno(), 0, access=mmap.ACCESS_READ)
    if isinstance(mapping, MappedSource):
        mapping.watch(file)
    return np.frombuffer(mapping, np.uint8)


def _owner_of(array: Array) -> object:
    """What holds the array's bytes."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner.obj if isinstance(owner, memoryview) else owner


def is_immutable(array: Array) -> bool:
    """A read-only view is not, if it is of a writeable array or of a file that lowfp does not watch."""
    owner = _owner_of(array)
    return isinstance(owner, bytes | MappedFile) or (isinstance(owner, np.ndarray) and not owner.flags.writeable)


def place_in_file(array: Array) -> tuple[MappedFile, int, int] | None:
    """The mapped file that an array views, if any, and where in it the array's bytes begin and end."""
    if not isinstance(owner := _owner_of(array), MappedFile):
        return None
    low, high = byte_bounds(array)
    start = byte_bounds(np.frombuffer(owner, np.uint8))[0]
    return owner, low - start, high - start


def files_of(arrays: Iterable[Array]) -> set[MappedFile]:
    owners = (_owner_of(member) for array in arrays for member in members_of(array))
    return {owner for owner in owners if isinstance(owner, MappedFile)}


def check_unchanged(files: Iterable[MappedFile], thoroughly: bool = False) -> None:
    for file in files:
        file.check_unchanged(thoroughly)


@contextmanager
def unchanged(arrays: Iterable[Array]) -> Iterator[None]:
    """Goes around work that reads these arrays, and fails if a file that they view is no longer what was opened."""
    check_unchanged(files := files_of(arrays))
    try:
        yield
    except Exception:
        # Other bytes can cause any error.
        check_unchanged(files, thoroughly=True)
        raise
    check_unchanged(files, thoroughly=True)


def hashed(arrays: Iterable[Array]) -> str:
    digest = xxh3_128()
    for array in arrays:
        for piece in in_pieces(array):
            digest.update(raw_bytes(piece))
    return digest.hexdigest()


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
        content = map_file(file, is_ours=True)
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
        files = files_of([member])
        for start in range(0, len(rows), count):
            check_unchanged(files)
            yield np.ascontiguousarray(rows[start : start + count]).reshape(-1)
            if start // count % _PIECES_HELD == _PIECES_HELD - 1:
                release_pages([rows[: start + count]])
        release_pages([member])


def copy_in_pieces(source: Array, destination: Array) -> None:
    rest = destination.reshape(-1)
    for piece in in_pieces(source):
        rest[: piece.size], rest = piece, rest[piece.size :]
