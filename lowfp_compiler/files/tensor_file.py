"""Reads and writes safetensors files. Reading maps the file into memory.

The `safetensors` library is not used: it gives NumPy neither FP8 nor bfloat16, and would copy every tensor.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from lowfp_compiler.errors import file_errors
from lowfp_compiler.files.mapping import in_pieces, map_file, raw_bytes, unchanged
from lowfp_compiler.files.reading import regular
from lowfp_compiler.files.writing import atomic_write
from lowfp_compiler.formats.wide import WIDE, Array

_DTYPES = {
    **{name.upper(): wide.storage for name, wide in WIDE.items() if name != "i1"},
    "BOOL": np.dtype(np.bool_),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
MOST_HEADER_BYTES = 2**28


def read_tensors(path: Path, is_ours: bool = False) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and the metadata. A file that `is_ours` is no source: lowfp may replace it, and nobody edits it."""
    path = path if is_ours else regular(path)
    with file_errors("read", path, ValueError, RecursionError), path.open("rb") as file:
        content = map_file(file, is_ours)
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        if start > content.size or content[8:9].tobytes() != b"{":
            raise ValueError("it is not a safetensors file, or it is cut short")
        if start > MOST_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {MOST_HEADER_BYTES:,} bytes")
        header = json.loads(content[8:start].tobytes())
        metadata = header.pop(_METADATA, None) or {}
        if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
            raise ValueError("its metadata is damaged")
        return {name: _tensor(name, entry, content[start:]) for name, entry in header.items()}, metadata


def _tensor(name: str, entry: object, data: Array) -> Array:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            if dtype not in _DTYPES:
                raise ValueError(f"the tensor {name!r} has the type {dtype}, which is not supported")
            is_sound = all(type(size) is int and size >= 0 for size in shape) and 0 <= start <= stop <= data.size
            if is_sound and stop - start == math.prod(shape) * _DTYPES[dtype].itemsize:
                return np.reshape(data[start:stop].view(_DTYPES[dtype]), shape)
    raise ValueError(f"the tensor {name!r} is damaged or cut short")


def write_tensors(path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    header: dict[str, object] = {_METADATA: dict(metadata)}
    # Widest first keeps every tensor aligned, with no gaps.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    offset = 0
    for name, array in ordered:
        start, offset = offset, offset + array.nbytes
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": [start, offset]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file_errors("write", path), atomic_write(path) as file, unchanged(tensors.values()):
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            file.writelines(map(raw_bytes, in_pieces(array)))
