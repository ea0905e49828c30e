"""Codes to float32, in vectors. Every path is exact, subnormals and signed zeros included."""

import math

import numpy as np

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.formats.narrow import FloatFormat, Format, IntFormat, PowerOfTwo
from lowfp_compiler.formats.wide import BF16, F16, F32, I8, I16, I32, U16, U32
from lowfp_compiler.passes.lower.arithmetic import widen
from lowfp_compiler.passes.lower.tables import lookup


def decode(codes: Val, format: Format, may_be_nan: bool = True) -> Val:
    in_register = codes.code.target.table_instruction(32)
    if in_register and len(format.values) <= in_register.entries:
        return lookup(_float32_bits(format), codes, U32).bitcast(F32)
    if isinstance(format, IntFormat):
        spare = 8 - format.bits
        return ((codes << spare).bitcast(I8) >> spare if format.is_signed else codes).cast(I32).cast(F32)
    if isinstance(format, PowerOfTwo):
        value = (codes.cast(I32) << 23).maximum(1 << 22).bitcast(F32)
        return codes.eq(format.nan_code).select(math.nan, value) if may_be_nan else value
    if isinstance(format, FloatFormat):
        return _with_specials(_plain_float(codes, format), codes, format, may_be_nan)
    # Any other 8-bit format with a sign: its magnitudes are exact in bfloat16.
    magnitudes = [bits >> 16 for bits in _float32_bits(format)[:128]]
    halves = lookup(magnitudes, codes & 0x7F, U16) | ((codes & 0x80).cast(U16) << 8)
    return codes.eq(format.nan_code).select(math.nan, widen(halves, BF16)) if may_be_nan else widen(halves, BF16)


def _float32_bits(format: Format) -> list[int]:
    return [int(bits) for bits in np.array(format.values, np.float32).view(np.uint32)]


def _plain_float(codes: Val, format: FloatFormat) -> Val:
    """Treats every code as a number, except that a format shaped like float16 keeps its specials."""
    mantissa_bits, magnitude_mask = format.mantissa_bits, format.sign_bit - 1
    if codes.code.target.converts_half and (format.exponent_bits < 5 or _is_like_float16(format)):
        # With its fields moved into place, a code is a float16 but for the bias.
        spare = 8 - format.bits
        moved = (codes << spare).bitcast(I8).cast(I16) << (10 - mantissa_bits - spare)
        value = widen((moved & (0x8000 | magnitude_mask << (10 - mantissa_bits))).bitcast(U16), F16)
        return value if format.bias == 15 else value * 2.0 ** (15 - format.bias)
    magnitude = (codes & magnitude_mask).cast(I32)
    normal = ((magnitude << (23 - mantissa_bits)) + ((127 - format.bias) << 23)).bitcast(F32)
    unsigned = (magnitude < 1 << mantissa_bits).select(magnitude.cast(F32) * format.smallest, normal)
    return (unsigned.bitcast(I32) | ((codes & format.sign_bit).cast(I32) << (32 - format.bits))).bitcast(F32)


def _is_like_float16(format: FloatFormat) -> bool:
    return format.exponent_bits == 5 and format.specials == "ieee"


def _with_specials(value: Val, codes: Val, format: FloatFormat, may_be_nan: bool) -> Val:
    if codes.code.target.converts_half and _is_like_float16(format):
        return value
    magnitude = codes & (format.sign_bit - 1)
    if format.infinity_code is not None:
        value = magnitude.eq(format.infinity_code).select(value * math.inf, value)
    if not may_be_nan or format.nan_code is None:
        return value
    is_nan = (
        codes.eq(format.nan_code)
        if format.specials == "fnuz"
        else magnitude > (format.infinity_code or format.ladder[-1])
    )
    return is_nan.select(math.nan, value)
