"""Allocates the buffers that kernels write, and reports a lack of memory as a `LowfpError`."""

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime.abi import ALIGNMENT
from lowfp_compiler.runtime.limits import memory_bytes

_byte_of: Callable[[Any], Any] = ctypes.c_char.from_buffer


def check_room(count: int, remedy: str = "use smaller sizes") -> None:
    """Refuses more bytes than the machine or the container has. The OS would grant them, and then kill the process."""
    if count > (memory := memory_bytes()):
        raise LowfpError(
            f"this needs {count / 1e9:,.2f} GB of memory, and this machine or container has {memory / 1e9:.2f}; "
            f"{remedy}"
        )


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise LowfpError(f"there is not enough memory for {list(shape)} {dtype}; use smaller inputs") from error


def address(array: Array) -> int:
    """The buffer protocol takes a third of the time, but not read-only or empty arrays, or the types of ml_dtypes."""
    try:
        return ctypes.addressof(_byte_of(array))
    except (TypeError, ValueError):
        return array.ctypes.data


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    count = math.prod(shape) * dtype.itemsize
    check_room(count)
    raw = empty((count + ALIGNMENT,), np.dtype(np.uint8))
    start = -address(raw) % ALIGNMENT
    array = raw[start : start + count].view(dtype).reshape(shape)
    array.fill(0)
    return array


def ask_for_huge_pages(pages: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)


def _anonymous_pages(count: int, purpose: str) -> mmap.mmap:
    try:
        return mmap.mmap(-1, max(count, 1), mmap.MAP_PRIVATE)
    except OSError as error:
        raise LowfpError(f"there is not enough memory for {count / 1e9:,.2f} GB of {purpose}") from error


def untouched_zeros(count: int) -> Array:
    """Bytes that take no memory until they are written, and then huge pages. `forget` gives that memory back."""
    ask_for_huge_pages(pages := _anonymous_pages(count, "weights"))
    return np.frombuffer(pages, np.uint8, count)


class LazyMemory:
    """Arrays of zeros that take memory only as they are written, a small page at a time."""

    def __init__(self, layouts: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
        *starts, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        self._pages = _anonymous_pages(end, "caches")
        with suppress(AttributeError, OSError):
            self._pages.madvise(mmap.MADV_NOHUGEPAGE)
        self._start = address(whole := np.frombuffer(self._pages, np.uint8))
        self.arrays = [
            whole[start : start + size].view(dtype).reshape(shape)
            for start, size, (shape, dtype) in zip(starts, sizes, layouts, strict=True)
        ]

    def forget(self, piece: Array) -> None:
        """Gives back the whole pages of a contiguous piece of an array. They then hold zeros, or what they held."""
        start = address(piece) - self._start
        first, stop = start + -start % mmap.PAGESIZE, (start + piece.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if first < stop:
            self._pages.madvise(mmap.MADV_DONTNEED, first, stop - first)


def forget(buffer: Array) -> None:
    owner: Any = buffer.base
    owner.obj.madvise(mmap.MADV_DONTNEED)
