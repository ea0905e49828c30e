"""Decodes packed weights whose magnitudes are piecewise linear, for CPUs whose byte tables have only 16 entries.

If each eight consecutive magnitudes lie on a straight line, a code takes two lookups and one `pmaddubsw`, and not
sixteen lookups. A format such as HiF8, once it is `ranked` in order of value, has such lines in the bits of a bfloat16:

    bits = slope[rank // 8] * rank + intercept[rank // 8] * 64

A taper that fits weights is nearly uniform, and has them in its values, which are small whole numbers. It is `stepped`:

    magnitude = spacing[rank // 8] * (rank % 8) + eighth[rank // 8] * 8

`eighth` is an eighth of the line's first magnitude, so that it fits a byte.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

from lowfp_compiler.codegen.code import Val, join
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.codings import Coding, codes_by_number
from lowfp_compiler.formats.custom import TaperedFormat
from lowfp_compiler.formats.narrow import FloatFormat, Format
from lowfp_compiler.formats.wide import F32, I16, I32, U8, U16
from lowfp_compiler.kernels.arithmetic import multiply_bytes
from lowfp_compiler.kernels.codecs.decode import float32_bits, interleave_halves, widened_halves
from lowfp_compiler.kernels.tables import lookup

INTERCEPT_UNIT = 64
VECTOR_BYTES = 32
# Two tables, each with a byte for each line.
LineTables = tuple[list[int], list[int]]


def piecewise_decoder(target: Target, format: Format, coding: Coding, width: int) -> Callable[[Val], Val] | None:
    """Decodes a panel's row into lanes in `widened_halves_order`. None if that is not the fastest way."""
    if coding is Coding.RANKED and decodes_faster_ranked(target, format, width):
        return partial(widened_halves, halves=partial(_ranked_halves, format))
    # An integer has no negative zero, so that code must be NaN, which packed weights never hold.
    is_taper = isinstance(format, TaperedFormat) and format.bits == 8 and format.nan
    if coding is Coding.OWN and is_taper and _is_avx2(target, width) and (lines := _stepped_lines(format)):
        return partial(_stepped_values, lines)
    return None


def decodes_faster_ranked(target: Target, format: Element, width: int) -> bool:
    """A plain float format needs no tables at all."""
    if not isinstance(format, Format) or isinstance(format, FloatFormat) or format.bits != 8 or format.has_gap:
        return False
    can_rank = _is_avx2(target, width) and codes_by_number(format, Coding.RANKED) is not None
    return can_rank and _ranked_lines(format) is not None


def _is_avx2(target: Target, width: int) -> bool:
    """AVX-512 has larger tables."""
    return 4 * target.lanes == VECTOR_BYTES <= width


@cache
def _ranked_lines(format: Format) -> LineTables | None:
    """The slopes and the intercepts, if all fit a byte and give every magnitude but zero."""
    words = float32_bits(format)
    bits = [words[code] >> 16 for code in format.ladder]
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


def _ranked_halves(format: Format, numbers: Val) -> list[Val]:
    """One register of numbers as two of bfloat16, in the order that `interleave_halves` gives."""
    code, lines, rank = numbers.code, _ranked_lines(format), numbers & 0x7F
    assert lines is not None
    slope, intercept = _look_up(lines, numbers)
    unit, zero = (code.constant(number, U8, VECTOR_BYTES) for number in (INTERCEPT_UNIT, 0))
    magnitudes = _sum_of_products((slope, _times_sign(intercept, rank)), (rank, unit))
    signs = interleave_halves(zero, numbers & 0x80)
    return [half | sign.bitcast(I16) for half, sign in zip(magnitudes, signs, strict=True)]


@cache
def _stepped_lines(format: Format) -> LineTables | None:
    """The spacings and the eighths, if all fit a byte."""
    magnitudes = format.values[: format.sign_bit]
    groups = [magnitudes[first : first + 8] for first in range(0, len(magnitudes), 8)]
    spacings, eighths = [group[1] - group[0] for group in groups], [group[0] / 8 for group in groups]
    is_even = all(group[n] == group[0] + n * (group[1] - group[0]) for group in groups for n in range(8))
    if is_even and all(number.is_integer() and number < 256 for number in spacings + eighths):
        return list(map(int, spacings)), list(map(int, eighths))
    return None


def _stepped_values(lines: LineTables, codes: Val) -> Val:
    eight, values = codes.code.constant(8, U8, VECTOR_BYTES), []
    for part in codes.split(VECTOR_BYTES):
        for pairs in _sum_of_products(_look_up(lines, part), (_times_sign(part & 7, part), _times_sign(eight, part))):
            values += [(pairs.bitcast(I32) << 16) >> 16, pairs.bitcast(I32) >> 16]
    return join(values).cast(F32)


def _look_up(lines: LineTables, numbers: Val) -> list[Val]:
    return [lookup(table, (numbers.bitcast(U16) >> 3).bitcast(U8) & 15, U8) for table in lines]


def _times_sign(values: Val, signs: Val) -> Val:
    """`psignb`: negates the values where `signs` are negative, and clears them where those are zero."""
    return values.code.intrinsic("llvm.x86.avx2.psign.b", [values, signs], U8, VECTOR_BYTES)


def _sum_of_products(unsigned: Sequence[Val], signed: Sequence[Val]) -> list[Val]:
    """Of two registers of bytes with two others, in 16 bits and in the order that `interleave_halves` gives."""
    halves = zip(interleave_halves(*unsigned), interleave_halves(*signed), strict=True)
    return [multiply_bytes(*half) for half in halves]
