"""The file of one cache entry, whatever it holds.

    a page with the header | a block of data | the place and checksum of each piece of it | facts as JSON | object files

Each piece is checked whenever it is read. The block of a compiled model is its weights.
"""

import json
import mmap
import os
import struct
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.progress import progress
from lowfp_compiler.runtime.abi import PAGE_BYTES
from lowfp_compiler.runtime.buffers import ask_for_huge_pages, untouched_zeros
from lowfp_compiler.runtime.limits import cores

# Its offset in the block, and its size.
Piece = tuple[int, int]
PIECE_BYTES = 2**21
# Reading a larger block would take seconds, and hold it twice while the system still caches the file.
LEAST_MAPPED_BYTES = 2**29
# Pieces that one thread reads in a row.
RUN = 16
# The lengths of the four sections, and a checksum of the key and all but the weights.
_HEADER = struct.Struct(f"<5Q{PAGE_BYTES - 40}x")


class DamagedEntry(OSError):
    pass


def in_pieces(start: int, size: int) -> list[Piece]:
    return [(start + done, min(PIECE_BYTES, size - done)) for done in range(0, size, PIECE_BYTES)]


def _header(key: str, lengths: list[int], tail: bytes) -> bytes:
    return _HEADER.pack(*lengths, xxh3_64_intdigest(f"{key} {lengths}".encode() + tail))


class EntryWriter:
    """Takes the pieces in any order, so that a model need never be in memory whole."""

    def __init__(self, file: IO[bytes], size: int, pieces: Sequence[Piece]) -> None:
        self._file, self._size = file, size
        self._pieces = np.array([(*piece, 0) for piece in pieces], "<u8").reshape(-1, 3)

    def write(self, offset: int, data: Array) -> None:
        """`data` is the bytes of whole pieces, from `offset` in the block."""
        starts = self._pieces[:, 0].astype(np.int64) - offset
        for number in progress(np.flatnonzero((starts >= 0) & (starts < data.size)), "storing weights"):
            self._pieces[number, 2] = xxh3_64_intdigest(data[starts[number] :][: self._pieces[number, 1]].data)
        self._file.seek(_HEADER.size + offset)
        self._file.write(data.data)

    def finish(self, key: str, facts: Any, objects: Sequence[bytes]) -> None:
        described = json.dumps([facts, list(accumulate(map(len, objects), initial=0))])
        sections = self._pieces.tobytes(), described.encode(), b"".join(objects)
        self._file.seek(_HEADER.size + self._size)
        self._file.writelines(sections)
        self._file.seek(0)
        self._file.write(_header(key, [self._size, *map(len, sections)], b"".join(sections)))


class Entry:
    """An open entry. It stays readable even if the cache is trimmed. Raises `OSError` if it is missing or damaged."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self._file = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        header = os.pread(self._file, _HEADER.size, 0)
        lengths = list(_HEADER.unpack(header.ljust(_HEADER.size))[:-1])
        if _HEADER.size + sum(lengths) != os.fstat(self._file).st_size:
            raise DamagedEntry("it is cut short")
        tail = os.pread(self._file, sum(lengths[1:]), _HEADER.size + lengths[0])
        if header != _header(key, lengths, tail):
            raise DamagedEntry("its checksum does not match")
        self.size, table, tail = lengths[0], np.frombuffer(tail[: lengths[1]], "<u8"), tail[lengths[1] :]
        self._pieces: list[list[int]] = table.reshape(-1, 3).tolist()
        (self.facts, bounds), code = json.loads(tail[: lengths[2]]), tail[lengths[2] :]
        self.objects = [code[start:stop] for start, stop in pairwise(bounds)]

    def read_piece(self, number: int, into: Array) -> None:
        offset, size, _ = self._pieces[number]
        done = 0
        while done < size:
            if not (count := os.preadv(self._file, [into[done:size].data], _HEADER.size + offset + done)):
                raise DamagedEntry("it is cut short")
            done += count
        self._check(number, into)

    def _check(self, number: int, piece: Array) -> None:
        if xxh3_64_intdigest(piece[: self._pieces[number][1]].data) != self._pieces[number][2]:
            raise DamagedEntry("its checksum does not match")

    def _mapped(self, size: int) -> Array:
        pages = mmap.mmap(self._file, _HEADER.size + size, access=mmap.ACCESS_READ)
        ask_for_huge_pages(pages)
        return np.frombuffer(pages, np.uint8, size, _HEADER.size)

    def block(self, size: int) -> Array:
        """Its first bytes. A large, whole block is mapped. Any other is read, and so is safe from later changes."""
        is_mapped = size == self.size >= LEAST_MAPPED_BYTES
        block, take = (self._mapped(size), self._check) if is_mapped else (untouched_zeros(size), self.read_piece)
        wanted = [number for number, (offset, *_) in enumerate(self._pieces) if offset < size]

        def read(run: list[int]) -> None:
            for number in run:
                take(number, block[self._pieces[number][0] :])

        if len(wanted) <= RUN:
            read(wanted)
            return block
        pool = ThreadPoolExecutor(cores())
        try:
            runs = [pool.submit(read, wanted[start : start + RUN]) for start in range(0, len(wanted), RUN)]
            for run in progress(runs, "reading weights"):
                run.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return block
