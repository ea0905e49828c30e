"""Describes how a layout stores a quantized matrix. Readers and the exporter both follow these descriptions."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E8M0, INT8, dtype_of
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.packing import pack
from lowfp_compiler.formats.wide import U32, Array
from lowfp_compiler.ir.composites import bit_fields
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.stored import StoredLayer
from lowfp_compiler.shapes.spec import Parts, QuantizedSpec

WIDTHS = (2, 4, 8)


class Packed(NamedTuple):
    """A stored tensor whose words of 8 or 32 bits each hold several elements of a matrix [N, K], the first lowest.

    One that is `transposed` is stored as [K, N]. `place` maps an element's number in its word to another place.
    Signed integers are stored plus half their range.
    """

    name: str
    along: Literal["N", "K"]
    word_bits: int = 32
    transposed: bool = False
    place: Callable[[Tensor], Tensor] | None = None

    @property
    def axis(self) -> int:
        """The axis of the stored tensor that is packed."""
        return -1 if (self.along == "K") != self.transposed else -2

    def shape(self, bits: int, rows: int, columns: int) -> tuple[int, ...]:
        sizes = [columns, rows] if self.transposed else [rows, columns]
        sizes[self.axis] = -(-sizes[self.axis] * bits // self.word_bits)
        return tuple(sizes)

    def integer_bits(self, layer: StoredLayer) -> int:
        """The width of a layer's codes. The shape tells, since layers may differ in width."""
        declared, stored = layer.settings.integer_bits, layer.shape(self.name)
        for bits in declared:
            if bits not in WIDTHS:
                raise LowfpError(f"packed weights of {bits!r} bits are not supported; those of 2, 4 and 8 bits are")
        words = {bits: self.shape(bits, layer.rows, layer.columns)[self.axis] for bits in declared or WIDTHS}
        fitting = [bits for bits, count in words.items() if len(stored) == 2 and count == stored[self.axis]]
        if len(fitting) != 1:
            raise layer.unsupported(self.name)
        return fitting[0]

    def read(self, layer: StoredLayer, element: Format, rows: int, columns: int, plus: int = 0) -> Tensor:
        """Ops that give the matrix, which the compiler runs once. `plus` is added to each word first."""
        if layer.array(self.name).dtype not in (("uint8",) if self.word_bits == 8 else ("int32", "uint32")):
            raise layer.unsupported(self.name)
        shape = self.shape(element.bits, rows, columns)
        # Where words run along K, panels are packed faster from their bytes.
        is_bytes = self.along == "K" and not self.transposed
        words = layer.take_bytes(self.name, *shape) if is_bytes else layer.take(self.name, *shape).bitcast(U32)
        count = columns if self.along == "K" else rows
        fields = bit_fields(words + plus if plus else words, self.axis, element.bits, count, self.place)
        fields = fields.move_axis(-1, -2) if self.transposed else fields
        return (fields ^ _bias(element) if _bias(element) else fields).bitcast(element)

    def write(self, matrix: Array, element: Format) -> Array:
        assert self.place is None, "no export has such words"
        lines = (matrix if self.along == "K" else matrix.T) ^ np.uint8(_bias(element))
        padded = np.pad(lines, ((0, 0), (0, -lines.shape[1] % (self.word_bits // element.bits))))
        words = np.ascontiguousarray(pack(padded, element.bits)).view("u1" if self.word_bits == 8 else "<i4")
        return words if self.axis == -1 else words.T


def _bias(element: Format) -> int:
    """Flipping the top bit adds half the range to a number in two's complement, and takes it away again."""
    return element.sign_bit if isinstance(element, IntFormat) and element.is_signed else 0


class Layout(NamedTuple):
    """The names of a matrix's tensors within its layer. Codes that are not `Packed` take an element each.

    A global scale that is to `divide` is stored as its reciprocal. `shape` tells how much of the last word is padding.
    """

    codes: Packed | str
    scales: str
    zero_points: Packed | None = None
    global_scale: str = ""
    global_use: str = "multiply"
    shape: str = ""

    @property
    def packed(self) -> Packed:
        assert isinstance(self.codes, Packed)
        return self.codes

    def write(self, spec: QuantizedSpec, parts: Parts[Array]) -> dict[str, Array]:
        """`parts` are those of weights [K, N], as a matmul takes them."""
        assert spec.scale is not None
        parts = parts.mapped(np.transpose)
        scales = parts.scales if spec.scale == E8M0 else parts.scales.view(dtype_of(spec.scale))
        found = {self.scales: scales if any(spec.block) else scales.reshape(1)}
        if isinstance(self.codes, Packed):
            found[self.codes.name] = self.codes.write(parts.codes, spec.element)
        else:
            found[self.codes] = parts.codes.view(np.int8 if spec.element == INT8 else dtype_of(spec.element))
        if self.shape:
            found[self.shape] = np.array(parts.codes.shape, np.int64)
        if self.zero_points and spec.zero_point:
            found[self.zero_points.name] = self.zero_points.write(parts.zero_points, spec.element)
        if spec.global_scale:
            whole = parts.global_scale.reshape(1)
            found[self.global_scale] = 1 / whole if self.global_use == "divide" else whole
        return found
