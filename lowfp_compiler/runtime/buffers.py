"""Allocates the buffers that kernels write, and reports a lack of memory as a `LowfpError`."""

import math
import os
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime.abi import ALIGNMENT


def check_room(count: int) -> None:
    """Refuses more bytes than the machine has. The OS would overcommit them, and then kill the process."""
    if count > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise LowfpError(
            f"this needs {count / 1e9:,.1f} GB of memory, and the machine has {memory / 1e9:.1f}; use smaller sizes"
        )


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise LowfpError(f"there is not enough memory for {list(shape)} {dtype}; use smaller inputs") from error


def aligned_bytes(count: int) -> Array:
    check_room(count)
    raw = empty((count + ALIGNMENT,), np.dtype(np.uint8))
    start = -address(raw) % ALIGNMENT
    return raw[start : start + count]


def address(array: Array) -> int:
    return array.ctypes.data


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    array = aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    array.fill(0)
    return array
