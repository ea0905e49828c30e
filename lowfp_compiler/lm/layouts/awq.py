"""AWQ's gemm layout: unsigned 4-bit codes, [K, N], and zero points, both in int32 words along N."""

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.composites import bit_fields
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.gptq import checked_version, group_scales
from lowfp_compiler.lm.layouts.packing import swapped, unsigned, word_count, words
from lowfp_compiler.lm.layouts.scales import grid
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer

BITS = 4


def read(layer: StoredLayer) -> Matrix:
    settings = layer.settings
    checked_version(settings)
    if settings.table.get("backend") == "llm-awq":
        raise settings.refuse("backend", "for awq, only the gemm layout is")
    if (declared := settings.integer_bits) and BITS not in declared:
        raise LowfpError(f"AWQ weights of {declared[0]!r} bits are not supported; those of {BITS} bits are")
    codes = _unpacked(layer, "qweight", layer.columns)
    scales, block = group_scales(layer)
    return Matrix(codes, scales, block, _unpacked(layer, "qzeros", grid(layer, block)[1]))


def _unpacked(layer: StoredLayer, part: str, length: int) -> Tensor:
    packed = words(layer, part, length, word_count(layer.rows, BITS))
    return unsigned(swapped(bit_fields(packed, -1, BITS, layer.rows, _place)), BITS)


def _place(number: Tensor) -> Tensor:
    """A word holds its four even channels, and then its four odd ones."""
    return (number >> 1) + (number & 1) * 4
