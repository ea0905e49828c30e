"""Seeded formats and accumulators of every kind that a user can define."""

from contextlib import suppress

import numpy as np

from lowfp_compiler import Accumulator, Codebook, FloatFormat, LowfpError, TaperedFormat
from lowfp_compiler.formats.accumulators import OVERFLOWS, ROUNDINGS

# From the QLoRA paper (arXiv 2305.14314).
NF4 = Codebook(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)


def random_format(seed):
    """A taper, a codebook and a float without subnormals take turns."""
    rng = np.random.default_rng(seed)
    while True:
        bits = int(rng.choice([3, 4, 4, 5, 6, 6, 7, 8, 8, 8]))
        with suppress(LowfpError):
            if seed % 3 == 0:
                starts = rng.integers(-12, 0) + np.cumsum(rng.integers(1, 4, rng.integers(1, 7)))
                runs = zip(starts, rng.integers(0, bits - 1, len(starts)), strict=True)
                format = TaperedFormat(runs, bits, infinity=rng.random() < 0.3, nan=rng.random() < 0.6)
            elif seed % 3 == 1:
                values = rng.standard_normal(rng.integers(2 ** (bits - 2), 2**bits + 1)) * 4
                format = Codebook(rng.permutation(np.unique(values.round() if rng.random() < 0.3 else values)))
            else:
                exponent, specials = (
                    int(rng.integers(1, min(bits - 1, 6))),
                    rng.choice(["ieee", "fn", "fnuz", "finite"]),
                )
                format = FloatFormat(exponent, bits - 1 - exponent, specials, subnormals=False)
            if format.largest < 2**30:
                return format


def random_accumulator(seed):
    rng = np.random.default_rng(seed)
    rounding = rng.choice(ROUNDINGS)
    if seed % 2:
        fraction_bits = rng.choice([None, *range(-2, 12, 3)])
        overflow = rng.choice(OVERFLOWS, p=[0.45, 0.45, 0.1])
        return Accumulator(bits=rng.integers(6, 53), overflow=overflow, fraction_bits=fraction_bits, rounding=rounding)
    return Accumulator(
        group=rng.choice([1, 3, 4, 16, 24, 32, 50, 256]), fraction_bits=rng.integers(0, 24), rounding=rounding
    )
