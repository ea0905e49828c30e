"""AWQ's gemm layout."""

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.narrow import IntFormat
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.description import Packed
from lowfp_compiler.lm.layouts.gptq import checked_version, group_scales
from lowfp_compiler.lm.layouts.scales import grid
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer


def _place(number: Tensor) -> Tensor:
    """A word holds its four even channels, and then its four odd ones."""
    return (number >> 1) + (number & 1) * 4


UINT4 = IntFormat(4, False)
CODES, ZERO_POINTS = (Packed(name, "N", transposed=True, place=_place) for name in ("qweight", "qzeros"))


def read(layer: StoredLayer) -> Matrix:
    settings = layer.settings
    checked_version(settings)
    if settings.table.get("backend") == "llm-awq":
        raise settings.refuse("backend", "for awq, only the gemm layout is")
    if (declared := settings.integer_bits) and UINT4.bits not in declared:
        raise LowfpError(f"AWQ weights of {declared[0]!r} bits are not supported; those of 4 bits are")
    codes = CODES.read(layer, UINT4, layer.rows, layer.columns)
    scales, block = group_scales(layer)
    return Matrix(codes, scales, block, ZERO_POINTS.read(layer, UINT4, *grid(layer, block)))
