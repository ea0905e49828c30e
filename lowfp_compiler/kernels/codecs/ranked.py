"""Decodes packed weights that are numbered in order of value, for CPUs whose byte tables have only 16 entries.

Each eight consecutive magnitudes of a format such as HiF8 lie on a straight line in the bits of a bfloat16:

    bits = slope[rank // 8] * rank + intercept[rank // 8] * 64

That is two lookups and one `pmaddubsw`, where the format's own codes would need sixteen lookups.
"""

from functools import cache, partial

import numpy as np

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.codegen.targets import BYTE_MULTIPLIES, Target
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.codings import Coding, codes_by_number
from lowfp_compiler.formats.narrow import FloatFormat, Format
from lowfp_compiler.formats.wide import I8, I16, U8, U16
from lowfp_compiler.kernels.codecs.decode import float32_from_halves, interleave_halves
from lowfp_compiler.kernels.tables import lookup

INTERCEPT_UNIT = 64
VECTOR_BYTES = 32


@cache
def _lines(format: Format) -> tuple[list[int], list[int]] | None:
    """The slopes and the intercepts, if all fit a byte and give every magnitude but zero."""
    bits = (np.array([format.values[code] for code in format.ladder], np.float32).view(np.uint32) >> 16).tolist()
    slopes, intercepts = [], []
    for first in range(0, len(bits), 8):
        ranks = range(max(first, 1), min(first + 8, len(bits)))
        slope = bits[ranks[-1]] - bits[ranks[-1] - 1]
        intercept = (bits[ranks[0]] - slope * ranks[0]) // INTERCEPT_UNIT
        is_straight = all(bits[rank] == slope * rank + intercept * INTERCEPT_UNIT for rank in ranks)
        if not (is_straight and 0 <= min(slope, intercept) <= max(slope, intercept) < 256):
            return None
        slopes.append(slope)
        intercepts.append(intercept)
    return slopes, intercepts


def decodes_faster_ranked(target: Target, format: Element, width: int) -> bool:
    """A plain float format needs no tables at all, and AVX-512 has larger ones."""
    if not isinstance(format, Format) or isinstance(format, FloatFormat) or format.bits != 8 or format.has_gap:
        return False
    is_avx2 = 4 * target.lanes == VECTOR_BYTES <= width
    return is_avx2 and codes_by_number(format, Coding.RANKED) is not None and _lines(format) is not None


def decode_ranked(numbers: Val, format: Format) -> Val:
    return float32_from_halves(numbers, partial(ranked_halves, format))


def ranked_halves(format: Format, numbers: Val) -> list[Val]:
    """One register of numbers as two of bfloat16, in the order that `interleave_halves` gives."""
    code, lines = numbers.code, _lines(format)
    assert lines is not None
    rank, line = numbers & 0x7F, (numbers.bitcast(U16) >> 3).bitcast(U8) & 15
    slope, intercept = (lookup(table, line, U8) for table in lines)
    # `psignb` clears the intercept where the rank is zero.
    intercept = code.intrinsic("llvm.x86.avx2.psign.b", [intercept, rank], U8, VECTOR_BYTES)
    unit, zero = (code.constant(number, U8, VECTOR_BYTES) for number in (INTERCEPT_UNIT, 0))
    pairs = interleave_halves(slope, intercept), interleave_halves(rank, unit), interleave_halves(zero, numbers & 0x80)
    multiply = BYTE_MULTIPLIES[VECTOR_BYTES]
    return [
        code.intrinsic(multiply, [factors, terms.bitcast(I8)], I16, VECTOR_BYTES // 2) | signs.bitcast(I16)
        for factors, terms, signs in zip(*pairs, strict=True)
    ]
