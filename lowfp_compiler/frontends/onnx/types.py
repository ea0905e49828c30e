"""ONNX's element types and tensors."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import FORMATS, Element, dtype_of, element_of
from lowfp_compiler.formats.wide import WIDE, Array
from lowfp_compiler.frontends.onnx.files import DataFiles


class UnsupportedType(LowfpError):
    """The importer adds the name of the node."""


def element(data_type: int) -> Element:
    try:
        return element_of(onnx.helper.tensor_dtype_to_np_dtype(data_type))
    except (KeyError, LowfpError) as error:
        name = TensorProto.DataType.Name(data_type) if data_type in TensorProto.DataType.values() else data_type
        raise UnsupportedType(f"tensors of type {name} are not supported") from error


def data_type(of: Element) -> int | None:
    """None for a format that ONNX lacks."""
    if of.name not in {*WIDE, *FORMATS} - {"hif8"}:
        return None
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype_of(of)))


def to_array(tensor: TensorProto, external: DataFiles) -> Array:
    kind = element(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative size")
        if tensor.data_location != TensorProto.EXTERNAL:
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        where = {entry.key: entry.value for entry in tensor.external_data}
        bits = kind.bits if 1 < kind.bits < 8 else 8 * kind.storage.itemsize
        start, length = int(where.get("offset", 0)), (math.prod(tensor.dims) * bits + 7) // 8
        content = external(where.get("location", ""))[start : start + length]
        if start < 0 or content.size != length or int(where.get("length", length)) != length:
            raise ValueError(f"{where['location']} is too short for it")
        if bits >= 8:
            return content.view(dtype_of(kind)).reshape(tensor.dims)
        inline = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content.tobytes())
        return np.asarray(onnx.numpy_helper.to_array(inline))
    except (ValueError, TypeError, OverflowError, MemoryError) as error:
        raise LowfpError(f"the tensor {tensor.name!r} is damaged: {error}") from error
