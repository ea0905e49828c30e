"""Takes arrays as users have them."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element, dtype_of, element_of
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BOOL, Array, Wide

# DLPack's codes for the types that NumPy cannot import.
_DLPACK_TYPES = {
    4: ml_dtypes.bfloat16,
    10: ml_dtypes.float8_e4m3fn,
    11: ml_dtypes.float8_e4m3fnuz,
    12: ml_dtypes.float8_e5m2,
    13: ml_dtypes.float8_e5m2fnuz,
    14: ml_dtypes.float8_e8m0fnu,
}
_DLPACK_UNSIGNED = 1
_DLPACK_TYPE_OFFSET = 20
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _AsUnsigned:
    """Relabels such a tensor as unsigned integers on its way into NumPy."""

    def __init__(self, tensor: Any) -> None:
        # DLPack refuses a PyTorch tensor that records gradients, and drops the flag by which a view is negated.
        self.tensor = tensor.detach().resolve_neg() if hasattr(tensor, "resolve_neg") else tensor
        self.dtype = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__()
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _DLPACK_TYPE_OFFSET)
        if code.value in _DLPACK_TYPES:
            self.dtype, code.value = _DLPACK_TYPES[code.value], _DLPACK_UNSIGNED
        return capsule


def as_array(what: str, value: Any) -> Array:
    """A NumPy array in native byte order, with no copy where none is needed."""
    try:
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            relabelled: Any = _AsUnsigned(value)
            imported = np.from_dlpack(relabelled)
            value = imported.view(relabelled.dtype or imported.dtype)
        if np.ma.is_masked(value):
            raise ValueError("it has masked elements; fill them first")
        array = np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise LowfpError(f"{what} cannot be read as an array: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_elements(what: str, value: Any, element: Element) -> Array:
    """A contiguous array of `element`'s storage. Converts only where that loses no more than a float's last digits."""
    if type(value) is np.ndarray and value.dtype is element.storage and element.bits >= 8 and value.flags.c_contiguous:
        return value
    array = as_array(what, value)
    if array.dtype == dtype_of(element):
        array = array.view(element.storage)
    elif not (isinstance(element, Format) and array.dtype == element.storage):
        array = _converted(what, array, element, typed=hasattr(value, "dtype"))
    if isinstance(element, Format) and element.bits < 8 and array.max(initial=0) >> element.bits:
        raise LowfpError(f"{what} holds the code {array.max()}, but {element} has only {element.bits} bits")
    return np.require(array, requirements=["C", "A"])


def _converted(what: str, array: Array, element: Element, typed: bool) -> Array:
    given = element_of(array.dtype) if array.dtype.kind in "biufV" and not array.dtype.names else None
    if isinstance(given, Wide) and isinstance(element, Wide):
        with np.errstate(all="ignore"):
            converted = array.astype(element.storage)
        is_literal = not typed and (not given.is_float or array.size == 0)
        if given.is_float and element.is_float:
            if np.array_equal(np.isinf(converted), np.isinf(array)):
                return converted
            raise LowfpError(f"{what} holds values too large for {element.storage}")
        if is_literal or ((given.is_integer or given is BOOL) and not element.is_float):
            if np.array_equal(converted, array):
                return converted
            raise LowfpError(f"{what} holds values that {element.storage} cannot")
    raise LowfpError(f"{what} must be {dtype_of(element)}, not {array.dtype}; convert it with astype")
