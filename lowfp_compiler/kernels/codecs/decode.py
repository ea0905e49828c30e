"""Codes to float32, in vectors. Every path is exact, subnormals and signed zeros included."""

import math
from collections.abc import Callable

import numpy as np

from lowfp_compiler.codegen.code import Val, interleaved, join
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.formats.custom import Codebook
from lowfp_compiler.formats.narrow import FloatFormat, Format, IntFormat, UnsignedFloat
from lowfp_compiler.formats.wide import BF16, F16, F32, I8, I16, I32, U8, U16, U32
from lowfp_compiler.kernels.arithmetic import widen
from lowfp_compiler.kernels.tables import lookup


def decode(codes: Val, format: Format, may_be_nan: bool = True) -> Val:
    target = codes.code.target
    if codes_fit_a_register(target, format) or (isinstance(format, UnsignedFloat) and format.subnormals):
        return lookup(float32_bits(format), codes, U32).bitcast(F32)
    if isinstance(format, IntFormat):
        spare = 8 - format.bits
        return ((codes << spare).bitcast(I8) >> spare if format.is_signed else codes).cast(I32).cast(F32)
    if isinstance(format, UnsignedFloat):
        return _unsigned_float(codes, format, may_be_nan)
    if isinstance(format, Codebook):
        return _from_codebook(codes, format)
    if isinstance(format, FloatFormat) and format.subnormals and not prefers_tables(target, format, codes.width):
        return _with_specials(_plain_float(codes, format), codes, format, may_be_nan)
    value = _by_tables(codes, format)
    return codes.eq(format.sign_bit).select(math.nan, value) if may_be_nan and not format.has_negative_zero else value


def _unsigned_float(codes: Val, format: UnsignedFloat, may_be_nan: bool) -> Val:
    """For one with no subnormals."""
    bits = (codes.cast(I32) << (23 - format.mantissa_bits)) + ((127 - format.bias) << 23)
    # E8M0's least value is a subnormal float32.
    value = (bits.maximum(1 << 22) if format.bias == 127 else bits).bitcast(F32)
    return codes.eq(format.nan_code).select(math.nan, value) if may_be_nan and format.specials else value


def _from_codebook(codes: Val, format: Codebook) -> Val:
    """Sixteen entries fit a byte table on any CPU, so each of their four bytes is looked up."""
    words = float32_bits(format)
    if format.bits > 4 or codes.width < 16:
        return lookup(words, codes, U32).bitcast(F32)
    parts = [lookup([word >> shift & 255 for word in words], codes, U8) for shift in (0, 8, 16, 24)]
    return interleaved(parts).bitcast(F32)


def decode_pairs(pairs: Val, format: Format) -> Val:
    """The low halves of some bytes, then their high halves."""
    if codes_fit_a_register(pairs.code.target, format):
        table = float32_bits(format) * (16 >> format.bits)
        return join([lookup(table, half, U32) for half in (pairs.cast(U32), pairs.cast(U32) >> 4)]).bitcast(F32)
    if isinstance(format, IntFormat) and format.is_signed:
        # There is no shift of bytes, so they are widened first.
        words, spare = pairs.bitcast(I8).cast(I32), 32 - format.bits
        return join([(words << (spare - start)) >> spare for start in (0, 4)]).cast(F32)
    return decode(join([pairs & 15, pairs >> 4]), format, may_be_nan=False)


def codes_fit_a_register(target: Target, format: Format) -> bool:
    instruction = target.table_instruction(32)
    return instruction is not None and len(format.values) <= instruction.entries


def prefers_tables(target: Target, format: Format, width: int) -> bool:
    instruction = target.table_instruction(8)
    return instruction is not None and instruction.entries >= len(format.values) // 2 and width >= instruction.lanes


def inverse_order(order: list[int]) -> list[int]:
    """The shuffle that puts lanes back, given the place that each came from."""
    return sorted(range(len(order)), key=order.__getitem__)


def _by_tables(codes: Val, format: Format) -> Val:
    """For any format with a sign bit: its magnitudes are exact in bfloat16, whose two bytes are looked up."""
    target, width = codes.code.target, codes.width
    if width < 16 or (target.table_instruction(16) and not prefers_tables(target, format, 64)):
        magnitudes = [bits >> 16 for bits in float32_bits(format)[: format.sign_bit]]
        mask, spare = format.sign_bit - 1, 8 - format.bits
        halves = lookup(magnitudes, codes & mask, U16) | ((codes & format.sign_bit).cast(U16) << (8 + spare))
        return widen(halves, BF16)

    return widened_halves(shuffled_for_halves(codes), lambda part: interleave_halves(*_bfloat16_bytes(part, format)))


def interleave_halves(low: Val, high: Val) -> list[Val]:
    """Pairs up two vectors of bytes the cheap way: the first eight of each sixteen, and then the last eight."""
    size = low.width
    first = [at // 16 * 16 + at % 16 // 2 + at % 2 * size for at in range(size)]
    return [low.shuffle([at + half for at in first], high) for half in (0, 8)]


def widened_halves(codes: Val, halves: Callable[[Val], list[Val]]) -> Val:
    """`halves` turns a register of codes into two of bfloat16, in the order that `interleave_halves` gives.

    Those widen cheaply only as evens and odds, so the lanes come in `widened_halves_order`.
    """
    words = [each for part in codes.split(min(codes.width, 4 * codes.code.target.lanes)) for each in halves(part)]
    pairs = [(each.bitcast(U32) << 16, each.bitcast(U32) & 0xFFFF0000) for each in words]
    return join([half for pair in pairs for half in pair]).bitcast(F32)


def widened_halves_order(target: Target, width: int) -> list[int]:
    """The code that each lane of `widened_halves` comes from."""
    size = min(width, 4 * target.lanes)
    within = inverse_order([size // 4 * (at % 16 // 8 * 2 + at % 2) + at // 16 * 4 + at % 8 // 2 for at in range(size)])
    return [first + at for first in range(0, width, size) for at in within]


def shuffled_for_halves(codes: Val) -> Val:
    """Shuffles codes the other way than `widened_halves` does, so that their values come out in order."""
    return codes.shuffle(inverse_order(widened_halves_order(codes.code.target, codes.width)))


def decode_to_bfloat16(codes: Val, format: Format) -> Val:
    """The bits of each value as a bfloat16, for codes that are not NaN."""
    if format.tiers and format.lowest < 0 and prefers_tables(codes.code.target, format, codes.width):
        parts = codes.split(min(64, codes.width))
        return join([interleaved(_bfloat16_bytes(part, format)).bitcast(U16) for part in parts])
    return (decode(codes, format, may_be_nan=False).bitcast(U32) >> 16).cast(U16)


def _bfloat16_bytes(codes: Val, format: Format) -> tuple[Val, Val]:
    """Where all the codes fit one register's table, it holds their signs too. Sixteen always do."""
    instruction = codes.code.target.table_instruction(8, len(format.values))
    has_signs = format.bits <= 4 or (format.bits <= 6 and instruction is not None and instruction.entries >= 64)
    count = len(format.values) if has_signs else format.sign_bit
    words = float32_bits(format)[:count]
    low, high = (lookup([word >> shift & 255 for word in words], codes & (count - 1), U8) for shift in (16, 24))
    return low, high if has_signs else high | ((codes << (8 - format.bits)) & 0x80)


def float32_bits(format: Format) -> list[int]:
    return [int(bits) for bits in np.array(format.values, np.float32).view(np.uint32)]


def _as_float16(codes: Val, format: FloatFormat) -> Val:
    """With its fields moved into place, a code is a float16 but for the bias."""
    spare, shift = 8 - format.bits, 10 - format.mantissa_bits
    moved = (codes << spare).bitcast(I8).cast(I16) << (shift - spare)
    return widen((moved & (0x8000 | (format.sign_bit - 1) << shift)).bitcast(U16), F16)


def _plain_float(codes: Val, format: FloatFormat) -> Val:
    """Treats every code as a number, except that a format shaped like float16 keeps its specials."""
    mantissa_bits, magnitude_mask = format.mantissa_bits, format.sign_bit - 1
    if codes.code.target.converts_half and (format.exponent_bits < 5 or is_like_float16(format)):
        value = _as_float16(codes, format)
        return value if format.bias == 15 else value * 2.0 ** (15 - format.bias)
    magnitude = (codes & magnitude_mask).cast(I32)
    normal = ((magnitude << (23 - mantissa_bits)) + ((127 - format.bias) << 23)).bitcast(F32)
    unsigned = (magnitude < 1 << mantissa_bits).select(magnitude.cast(F32) * format.smallest, normal)
    return (unsigned.bitcast(I32) | ((codes & format.sign_bit).cast(I32) << (32 - format.bits))).bitcast(F32)


def is_like_float16(format: FloatFormat) -> bool:
    return format.exponent_bits == 5 and format.specials == "ieee"


def _with_specials(value: Val, codes: Val, format: FloatFormat, may_be_nan: bool) -> Val:
    if codes.code.target.converts_half and is_like_float16(format):
        return value
    magnitude = codes & (format.sign_bit - 1)
    if format.infinity_code is not None:
        value = magnitude.eq(format.infinity_code).select(value * math.inf, value)
    if not may_be_nan or format.nan_code is None:
        return value
    if not format.has_negative_zero:
        return codes.eq(format.nan_code).select(math.nan, value)
    return (magnitude > (format.infinity_code or format.ladder[-1])).select(math.nan, value)
