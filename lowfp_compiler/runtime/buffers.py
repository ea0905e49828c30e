"""The memory that kernels write."""

import ctypes
import math
from typing import Any

import numpy as np

from lowfp_compiler.codegen.abi import ALIGNMENT
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array

_word_at = ctypes.c_size_t.from_address
_DATA_OFFSET = object.__basicsize__


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise LowfpError(f"there is not enough memory for {list(shape)} {dtype}; use smaller inputs") from error


def aligned_bytes(count: int) -> Array:
    raw = empty((count + ALIGNMENT,), np.dtype(np.uint8))
    start = -address(raw) % ALIGNMENT
    return raw[start : start + count]


def address(array: Array) -> int:
    """Reads the `data` field of NumPy's C struct, which is several times faster than `array.ctypes`."""
    return _word_at(id(array) + _DATA_OFFSET).value


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    array = aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    array.fill(0)
    return array
