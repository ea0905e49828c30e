"""The metadata and the tensors of one GGUF file. The `gguf` package parses it, and the tensors view the file."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowfp_compiler.errors import file_errors, needs_extra
from lowfp_compiler.files.kinds import GGUF, HEAD_BYTES, kind_of
from lowfp_compiler.files.mapping import map_file, release_pages, unchanged
from lowfp_compiler.files.reading import regular
from lowfp_compiler.formats.wide import Array

with needs_extra("gguf"):
    import gguf

MOST_ENTRIES, MOST_AXES = 2**24, 4
_ARRAY, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")


class StoredTensor(NamedTuple):
    """`kind` is GGUF's name for its type, and `content` its bytes. The last axis of `shape` is the innermost."""

    kind: str
    shape: tuple[int, ...]
    content: Array


class _Reader(gguf.GGUFReader):
    """The package makes arrays for each entry of a list, which for a vocabulary takes ten seconds and 0.5 GB.

    It also reads on past the end of a damaged file, for as long as a count says.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if self.byte_order != "I":
            raise ValueError("it is big-endian, which is not supported")
        if int(offset) + int(count) * np.dtype(dtype).itemsize > self.data.size:
            raise ValueError("it is damaged or cut short")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Array], list[int], list[Any]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        (kind, count), at = _ARRAY.unpack_from(self.data.data, orig_offs), orig_offs + _ARRAY.size
        if count > MOST_ENTRIES:
            raise ValueError(f"a list in it has {count:,} entries, over the limit of {MOST_ENTRIES:,}")
        if kind == gguf.GGUFValueType.STRING:
            content, entries = self.data.data, []
            for _ in range(count):
                start = at + _LENGTH.size
                if (at := start + _LENGTH.unpack_from(content, at)[0]) > len(content):
                    raise ValueError("it is damaged or cut short")
                entries.append(str(content[start:at], "utf-8", "replace"))
            return at - orig_offs, [np.array(entries, object)], [0], [gguf.GGUFValueType.ARRAY]
        if kind not in self.gguf_scalar_to_np:
            raise ValueError(f"a list in it has entries of the type {kind}, which is not supported")
        numbers = self._get(at, self.gguf_scalar_to_np[kind], count)
        return at + numbers.nbytes - orig_offs, [numbers], [0], [gguf.GGUFValueType.ARRAY]

    def _get_tensor_info_field(self, orig_offs: int) -> Any:
        field = super()._get_tensor_info_field(orig_offs)
        *_, sizes, (kind,), (offset,) = field.parts
        if not 0 < len(sizes) <= MOST_AXES or not sizes.all() or max(*sizes, offset) > 8 * self.data.size:
            raise ValueError(f"the tensor {field.name!r} is damaged or cut short")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"the tensor {field.name!r} has the type number {kind}, which is not supported")
        return field


def read_container(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    kinds = ValueError, LookupError, ArithmeticError, struct.error
    with file_errors("read", path, *kinds), regular(path).open("rb") as file:
        content = map_file(file)
        if content[:4].tobytes() != GGUF:
            raise ValueError(f"it is {kind_of(content[:HEAD_BYTES].tobytes()) or 'not a GGUF file'}")
        with unchanged([content]), np.errstate(over="raise"):
            reader = _Reader(path)
            metadata = {name: field.contents() for name, field in reader.fields.items()}
        release_pages([content])
        return metadata, {
            each.name: StoredTensor(
                each.tensor_type.name, tuple(each.shape.tolist()[::-1]), content[each.data_offset :][: each.n_bytes]
            )
            for each in reader.tensors
        }
