"""The NumPy meaning of encoding and decoding: a search among the format's values.

Generated code computes codes from the bits of a float instead, so the two check each other.
"""

import numpy as np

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
from lowfp_compiler.formats.wide import Array


def decode(codes: Array, format: Format) -> Array:
    return np.asarray(np.array(format.values, np.float32)[codes & (2**format.bits - 1)])


@np.errstate(all="ignore")
def encode(source: Array, format: Format, rounding: Rounding, key: int = 0) -> Array:
    flat = source.reshape(-1)
    values = flat.astype(np.float64)
    is_nan = np.isnan(values)
    values[is_nan] = 0
    if isinstance(format, Codebook):
        return _nearby_entries(values, format, rounding.mode, key).reshape(source.shape)
    rungs = _rungs(format)
    magnitude = np.clip(np.abs(values), rungs[0], rungs[-1])
    below = np.minimum(np.searchsorted(rungs, magnitude, side="right") - 1, len(rungs) - 2)
    fraction = (magnitude - rungs[below]) / (rungs[below + 1] - rungs[below])
    rank = below + (_rounds_up(rounding.mode, fraction, below, flat, key) | (fraction == 1))

    if isinstance(format, IntFormat):
        codes = np.clip(np.copysign(rank, values), format.lowest, format.largest).astype(np.int64)
        codes &= 2**format.bits - 1
    else:
        codes = _float_codes(rank, values, format, rounding)
    if format.nan_code is not None and not rounding.nan_to_zero:
        signs = np.signbit(flat) * (format.sign_bit if format.has_negative_zero else 0)
        codes = np.where(is_nan, format.nan_code | signs, codes)
    return np.asarray(codes, np.uint8).reshape(source.shape)


def _nearby_entries(values: Array, format: Codebook, mode: RoundingMode, key: int) -> Array:
    """A codebook need not be symmetric, so this rounds signed values."""
    entries = np.array(sorted(format.entries))
    values = np.clip(values, entries[0], entries[-1])
    below = np.minimum(np.searchsorted(entries, values, side="right") - 1, len(entries) - 2)
    low, high = entries[below], entries[below + 1]
    fraction = (values - low) / (high - low)
    if mode is RoundingMode.NEAREST_AWAY:
        is_up = np.where(fraction == 0.5, abs(high) >= abs(low), fraction > 0.5)
    elif mode in (RoundingMode.TOWARD_ZERO, RoundingMode.AWAY_FROM_ZERO):
        is_up = (values > low) & ((values < 0) == (mode is RoundingMode.TOWARD_ZERO))
    else:
        is_up = _rounds_up(mode, fraction, below, values, key)
    return np.asarray(np.array(format.ascending, np.uint8)[below + (is_up | (values == high))])


def _rungs(format: Format) -> Array:
    """Every magnitude, and then the first one that overflows."""
    if isinstance(format, IntFormat):
        return np.arange(2**format.bits + 1, dtype=np.float64)
    step = 2.0 ** (format.max_exponent - format.tiers[-1].mantissa_bits)
    step = max(step, format.step)
    return np.array([*(format.values[code] for code in format.ladder), format.largest + step])


def _rounds_up(mode: RoundingMode, fraction: Array, below: Array, source: Array, key: int) -> Array:
    match mode:
        case RoundingMode.NEAREST_EVEN:
            return np.asarray((fraction > 0.5) | ((fraction == 0.5) & (below % 2 == 1)))
        case RoundingMode.NEAREST_AWAY:
            return fraction >= 0.5
        case RoundingMode.TOWARD_ZERO:
            return np.zeros(fraction.shape, bool)
        case RoundingMode.AWAY_FROM_ZERO:
            return fraction > 0
        case RoundingMode.STOCHASTIC:
            return _uniform(key, fraction.size) < fraction
    if source.itemsize == 4:
        passes = np.floor(fraction * 2**14) >= source.view(np.uint32) % 2**14
    else:
        passes = np.floor(fraction * 4) >= source.view(np.uint16) % 2 * 2 + 1
    low, high = HYBRID_NEAREST_RANGE
    magnitude = np.abs(source.astype(np.float32))
    return np.where((low <= magnitude) & (magnitude < high), fraction >= 0.5, passes & (fraction > 0))


def _uniform(key: int, count: int) -> Array:
    state = np.arange(count, dtype=np.uint64) * np.uint64(GOLDEN) + np.uint64(key)
    for shift, multiplier in MIX_ROUNDS:
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray((state >> np.uint64(64 - RANDOM_BITS)) / 2**RANDOM_BITS)


def _float_codes(rank: Array, values: Array, format: Format, rounding: Rounding) -> Array:
    top = len(format.ladder) - 1
    if rounding.mode == RoundingMode.TOWARD_ZERO:
        rank = np.where(np.isinf(values), rank, np.minimum(rank, top))
    overflow = format.infinity_code or format.nan_code
    if rounding.saturate or overflow is None:
        overflow = format.ladder[top]
    codes = np.array([*format.ladder, overflow])[rank]
    if isinstance(format, UnsignedFloat):
        return np.where(
            values < (0 if rounding.saturate else format.lowest), format.code_below(rounding.saturate), codes
        )
    is_negative = np.signbit(values) & ((rank > 0) | format.has_negative_zero)
    return np.asarray(codes | is_negative * format.sign_bit)
