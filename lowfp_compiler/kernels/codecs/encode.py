"""Floats to codes, in vectors.

A magnitude is scaled so that the format's step at its exponent is 1. The whole part then gives its rank
among the format's values, and the fraction decides the rounding.
"""

import math
from bisect import bisect

import numpy as np

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.custom import Codebook
from lowfp_compiler.formats.narrow import Format, IntFormat, UnsignedFloat
from lowfp_compiler.formats.rounding import (
    GOLDEN,
    HYBRID_NEAREST_RANGE,
    MIX_ROUNDS,
    RANDOM_BITS,
    Rounding,
    RoundingMode,
)
from lowfp_compiler.formats.wide import F32, F64, I32, U8, U32, U64, Wide, signed
from lowfp_compiler.kernels.arithmetic import widen
from lowfp_compiler.kernels.tables import lookup


def uniform(key: Val, index: Val) -> Val:
    """The number in [0, 1) that a counter draws for one element."""
    state = index.bitcast(U64) * GOLDEN + key
    for shift, multiplier in MIX_ROUNDS:
        state = (state ^ (state >> shift)) * multiplier
    return (state >> (64 - RANDOM_BITS)).cast(I32).cast(F32) * 2.0**-RANDOM_BITS


def encode(source: Val, element: Element, format: Format, rounding: Rounding, draw: Val | None = None) -> Val:
    assert isinstance(element, Wide)
    value = widen(source, element)
    if rounds_by_addition(format, rounding):
        return low_bits(clamped_and_shifted(value, format), format)
    if isinstance(format, Codebook):
        return _by_search(value.is_nan().select(0, value).cast(F64), format, rounding.mode, draw)
    # E8M0's range is all of float32's, which leaves no room to scale in. A gap's width is no power of two.
    if isinstance(format, UnsignedFloat) or format.smallest > format.smallest_normal:
        value = value.cast(F64)
    is_nan: Val = value.is_nan()
    is_negative: Val = value.bitcast(signed(value.element.bits)) < 0
    # A NaN that keeps a code of its own may round as anything.
    magnitude = abs(value) if format.nan_code is not None and not rounding.nan_to_zero else is_nan.select(0, abs(value))

    base, steps = _in_steps(magnitude, format)
    if rounding.mode == RoundingMode.NEAREST_EVEN and _steps_have_the_ranks_parity(format):
        rank = base + steps.round().cast(I32)
    elif rounding.mode == RoundingMode.NEAREST_AWAY:
        rank = base + (((steps + steps).cast(I32) + 1) >> 1)
    else:
        below, fraction = base + steps.cast(I32), steps - steps.floor()
        if rounding.mode == RoundingMode.HYBRID:
            up = _hybrid_rounds_up(fraction, magnitude, source)
        else:
            up = _rounds_up(rounding.mode, fraction, below, draw)
        rank = below + up.cast(I32)
    if isinstance(format, IntFormat):
        number = is_negative.select(-rank, rank).clamp(format.lowest, format.largest)
        return (number & (format.sign_bit * 2 - 1)).cast(U8)

    top = len(format.ladder) - 1
    if rounding.mode == RoundingMode.TOWARD_ZERO:
        rank = magnitude.eq(math.inf).select(rank, rank.minimum(top))
    rank = rank if isinstance(format, UnsignedFloat) else rank.cast(U8)
    codes = rank.minimum(top).cast(U8)
    if format.ladder != tuple(range(top + 1)):
        codes = lookup(format.ladder, codes, U8)
    overflow = format.infinity_code or format.nan_code
    if overflow is not None and not rounding.saturate:
        codes = (rank > top).select(overflow, codes)

    if isinstance(format, UnsignedFloat):
        is_below = is_nan.select(0, value) < (0 if rounding.saturate else format.lowest)
        codes = is_below.select(format.code_below(rounding.saturate), codes)
        return codes if format.nan_code is None or rounding.nan_to_zero else is_nan.select(format.nan_code, codes)
    if format.nan_code is not None and not rounding.nan_to_zero:
        codes = is_nan.select(format.nan_code, codes)
    elif format.has_negative_zero:
        is_negative = is_negative & ~is_nan
    has_sign = is_negative if format.has_negative_zero else is_negative & (rank > 0)
    return has_sign.select(codes | format.sign_bit, codes)


def _by_search(value: Val, format: Codebook, mode: RoundingMode, draw: Val | None) -> Val:
    """Finds the two entries around each value by bisection."""
    entries = np.array(sorted(format.entries), np.float32)
    value, last = value.clamp(float(entries[0]), float(entries[-1])), len(entries) - 2

    def entry(index: Val) -> Val:
        return lookup(entries.view(np.uint32).tolist(), index, U32).bitcast(F32).cast(F64)

    below = value.code.constant(0, U32, value.width)
    for bit in reversed(range(last.bit_length())):
        tried = (below + (1 << bit)).minimum(last)
        below = (entry(tried) <= value).select(tried, below)
    low, high = entry(below), entry(below + 1)
    fraction = (value - low) / (high - low)
    if mode is RoundingMode.NEAREST_AWAY:
        up = (fraction > 0.5) | (fraction.eq(0.5) & (abs(high) >= abs(low)))
    elif mode in (RoundingMode.TOWARD_ZERO, RoundingMode.AWAY_FROM_ZERO):
        up = (value > low) & (value < 0 if mode is RoundingMode.TOWARD_ZERO else value >= 0)
    else:
        up = _rounds_up(mode, fraction, below, draw)
    return lookup(format.ascending, (below + (up | value.eq(high)).cast(U32)).cast(U8), U8)


def _rank_offsets(format: Format) -> list[int]:
    """For each tier, the rank that a significand of zero would have at the exponent 0."""
    values = [format.values[code] for code in format.ladder]
    return [bisect(values, 2.0**first) - 1 - ((first + 1) << bits) for first, bits in format.tiers]


def _steps_have_the_ranks_parity(format: Format) -> bool:
    """Whether rounding the steps to even also rounds the rank to even."""
    return all(tier.mantissa_bits for tier in format.tiers) and not any(offset % 2 for offset in _rank_offsets(format))


def rounds_by_addition(format: Element, rounding: Rounding) -> bool:
    """Whether this is the usual way to quantize activations, which takes a third of the general way's instructions."""
    return isinstance(format, IntFormat) and rounding.mode is RoundingMode.NEAREST_EVEN


def shifter(element: Wide) -> float:
    """Adding this rounds a small float to an integer, and leaves that in the sum's low bits."""
    return 1.5 * 2.0**element.mantissa_bits


def clamped_and_shifted(value: Val, format: Format) -> Val:
    # NaN fails the first comparison, so an unsigned format needs no other test to make it 0.
    number: Val = value.is_nan().select(0, value) if format.lowest else value
    number = (number > format.lowest).select(number, format.lowest)
    number = (number < format.largest).select(number, format.largest)
    return number + shifter(value.element)


def low_bits(shifted: Val, format: Format) -> Val:
    low_byte: Val = shifted.bitcast(signed(shifted.element.bits)).cast(U8)
    return low_byte & (format.sign_bit * 2 - 1)


def _in_steps(magnitude: Val, format: Format) -> tuple[Val, Val]:
    """A rank to count from, and `magnitude` in the format's steps at its exponent."""
    code, work = magnitude.code, magnitude.element
    if isinstance(format, IntFormat):
        scaled = magnitude.minimum(2**format.bits)
        return code.constant(0, I32), scaled
    last_step = max(2.0 ** (format.max_exponent - format.tiers[-1].mantissa_bits), format.step)
    bounded = (magnitude < format.largest + last_step).select(magnitude, format.largest + last_step)
    if format.lowest > 0:
        bounded = bounded.maximum(format.lowest)
    integer, bias = signed(work.bits), 1 - work.min_exponent
    exponent = (bounded.bitcast(integer) >> work.mantissa_bits).cast(I32) - bias
    exponent = exponent.maximum(format.tiers[0].first_exponent)
    precision, base = _tier(bounded, exponent, format)
    scaled = bounded * ((precision - exponent + bias).cast(integer) << work.mantissa_bits).bitcast(work)
    if format.has_gap:
        in_gap = bounded < format.smallest
        return in_gap.select(0, base), in_gap.select(bounded / format.smallest, scaled)
    return base, scaled


def _tier(magnitude: Val, exponent: Val, format: Format) -> tuple[Val, Val]:
    """The mantissa bits at an exponent, and the rank that a significand of zero would have there."""
    # One word holds both: the offset, and under it the precision.
    packed = [offset << 3 | bits for offset, (_, bits) in zip(_rank_offsets(format), format.tiers, strict=True)]
    starts = [tier.first_exponent for tier in format.tiers[1:]]
    both = exponent.code.constant(packed[0], I32)
    if starts and exponent.code.target.table_instruction(32):
        low, high = starts[0] - 1, starts[-1]
        table = [packed[bisect(starts, each)] % 2**32 for each in range(low, high + 1)]
        both = lookup(table, (exponent.clamp(low, high) - low).bitcast(U32), U32).bitcast(I32)
    else:
        for start, choice in zip(starts, packed[1:], strict=True):
            # As floats, since AVX2 takes two instructions to compare exponents that LLVM knows to be unsigned.
            both = (magnitude >= 2.0**start).select(choice, both)
    return both & 7, (exponent << (both & 7)) + (both >> 3)


def _rounds_up(mode: RoundingMode, fraction: Val, below: Val, draw: Val | None) -> Val:
    if draw is not None:
        return draw.cast(fraction.element) < fraction
    if mode == RoundingMode.NEAREST_EVEN:
        return (fraction > 0.5) | (fraction.eq(0.5) & (below & 1).eq(1))
    return fraction > (0 if mode == RoundingMode.AWAY_FROM_ZERO else 1)


def _hybrid_rounds_up(fraction: Val, magnitude: Val, source: Val) -> Val:
    if source.element is F32:
        steps, threshold = 2**14, source.bitcast(I32) & (2**14 - 1)
    else:
        steps, threshold = 4, ((source.cast(I32) & 1) << 1) | 1
    passes = ((fraction * steps).cast(I32) >= threshold) & (fraction > 0)
    low, high = HYBRID_NEAREST_RANGE
    return ((magnitude >= low) & (magnitude < high)).select(fraction >= 0.5, passes)
