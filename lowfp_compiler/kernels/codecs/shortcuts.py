"""Ways to decode a panel's row that save instructions by leaving its lanes out of order, or a factor out.

A matmul of one row can use them, since it undoes both just once for each span.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lowfp_compiler.codegen.code import Val, join
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.narrow import FloatFormat, Format
from lowfp_compiler.formats.wide import F16, I16, U8, U16
from lowfp_compiler.kernels.arithmetic import multiply_bytes, widen
from lowfp_compiler.kernels.codecs.decode import is_like_float16, prefers_tables, widened_halves_order
from lowfp_compiler.kernels.codecs.piecewise import piecewise_decoder


class Shortcut(NamedTuple):
    """Lane i of `decode(stored bytes)`, times `factor`, is the value of column `order[i]`."""

    decode: Callable[[Val], Val]
    order: list[int]
    factor: float = 1


def find_shortcut(target: Target, format: Format, coding: Coding, width: int) -> Shortcut | None:
    if decode := piecewise_decoder(target, format, coding, width):
        return Shortcut(decode, widened_halves_order(target, width))
    if coding is Coding.OWN and isinstance(format, FloatFormat) and _decodes_as_float16(target, format, width):
        size = min(target.decode_bytes, width)
        order = [at // size * size + at % (size // 2) * 2 + at % size // (size // 2) for at in range(width)]
        return Shortcut(partial(_evens_then_odds, format), order, 2.0 ** (15 - format.bias))
    return None


def _decodes_as_float16(target: Target, format: FloatFormat, width: int) -> bool:
    is_all_numbers = format.infinity_code is None and format.exponent_bits < 5
    fits = format.subnormals and format.bits > 4 and format.bias <= 15 and (is_all_numbers or is_like_float16(format))
    return fits and target.converts_half and not prefers_tables(target, format, width)


def _evens_then_odds(format: FloatFormat, codes: Val) -> Val:
    """Makes codes float16 but for the bias, with no shuffle: each 16-bit lane holds an even and an odd code."""
    code, spare = codes.code, 8 - format.bits
    codes = (codes.bitcast(U16) << spare).bitcast(U8) if spare else codes
    shift = 10 - format.mantissa_bits - spare
    size = code.target.decode_bytes
    parts = codes.split(min(size, codes.width))
    if shift < 8 and "avx2" in code.target.features and codes.width >= size:
        # One multiplication sign-extends and shifts, away from the units that the conversions need.
        factors = [code.constant(pair * (size // 2), U8) for pair in ([1 << shift, 0], [0, 1 << shift])]
        moved = [multiply_bytes(factor, part) for part in parts for factor in factors]
    else:
        moved = [(part.bitcast(I16) << up) >> (8 - shift) for part in parts for up in (8, 0)]
    return join([widen((words & (0x8000 | 0x7F << shift)).bitcast(U16), F16) for words in moved])
