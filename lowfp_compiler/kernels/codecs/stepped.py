"""Decodes a tapered format whose values are small whole numbers, for CPUs whose byte tables have only 16 entries.

A taper that fits weights is nearly uniform. If each eight consecutive magnitudes are evenly spaced, then

    magnitude = spacing[group] * place + eighth[group] * 8,  where group, place = divmod(rank, 8)

and `eighth` is an eighth of the group's first magnitude, so that it fits a byte.
That is two lookups and one `pmaddubsw`, as in `ranked.py`, but gives an integer and not the bits of a bfloat16.
"""

from functools import cache

from lowfp_compiler.codegen.code import Val, join
from lowfp_compiler.codegen.targets import BYTE_MULTIPLIES, Target
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.custom import TaperedFormat
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, I8, I16, I32, U8, U16
from lowfp_compiler.kernels.codecs.decode import interleave_halves
from lowfp_compiler.kernels.codecs.ranked import VECTOR_BYTES
from lowfp_compiler.kernels.tables import lookup


@cache
def _lines(format: Format) -> tuple[list[int], list[int]] | None:
    """Each group's spacing, and an eighth of its first magnitude, if all fit a byte."""
    magnitudes = format.values[: format.sign_bit]
    groups = [magnitudes[first : first + 8] for first in range(0, len(magnitudes), 8)]
    spacings, eighths = [group[1] - group[0] for group in groups], [group[0] / 8 for group in groups]
    is_even = all(group[n] == group[0] + n * (group[1] - group[0]) for group in groups for n in range(8))
    if is_even and all(number.is_integer() and number < 256 for number in spacings + eighths):
        return list(map(int, spacings)), list(map(int, eighths))
    return None


def decodes_faster_stepped(target: Target, format: Element, width: int) -> bool:
    # An integer has no negative zero, so that code must be NaN, which packed weights never hold.
    is_taper = isinstance(format, TaperedFormat) and format.bits == 8 and format.nan and _lines(format) is not None
    return is_taper and 4 * target.lanes == VECTOR_BYTES <= width


def stepped_values(format: Format, codes: Val) -> Val:
    """The lanes come in `widened_halves_order`."""
    code, lines, values = codes.code, _lines(format), []
    assert lines is not None
    for part in codes.split(VECTOR_BYTES):
        spacing, eighth = (lookup(table, (part.bitcast(U16) >> 3).bitcast(U8) & 15, U8) for table in lines)
        # `psignb` negates its first operand where the code has its sign bit.
        terms = part & 7, code.constant(8, U8, VECTOR_BYTES)
        place, eight = (code.intrinsic("llvm.x86.avx2.psign.b", [term, part], U8, VECTOR_BYTES) for term in terms)
        for factors, signed in zip(interleave_halves(spacing, eighth), interleave_halves(place, eight), strict=True):
            pairs = code.intrinsic(BYTE_MULTIPLIES[VECTOR_BYTES], [factors, signed.bitcast(I8)], I16, VECTOR_BYTES // 2)
            values += [(pairs.bitcast(I32) << 16) >> 16, pairs.bitcast(I32) >> 16]
    return join(values).cast(F32)
