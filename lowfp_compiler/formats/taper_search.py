"""Finds the tapered format, and the scale target, with the least squared error for some magnitudes.

A binade with m mantissa bits takes 2^m codes, and its error depends on no other binade. So dynamic programming, from
the lowest binade up, spends the codes best. It runs for many positions of the largest magnitude within its binade.
"""

from typing import NamedTuple

import numpy as np

from lowfp_compiler.formats.custom import TaperedFormat
from lowfp_compiler.formats.wide import Array

# Where the largest magnitude may lie. These include the scale targets of the integers and the usual floats.
TARGETS = 1 + np.arange(64) / 64
EXPONENTS = np.arange(-32, 2)


class FittedFormat(NamedTuple):
    """A format, and the value that a block's largest magnitude is scaled to. Past the format's largest, it clips."""

    format: TaperedFormat
    scale_target: float


class Magnitudes:
    """Numbers from 0 to 1, each with the weight of its squared error. Running sums give any range's error at once."""

    def __init__(self, values: Array, weights: Array | None = None) -> None:
        order = np.argsort(values)
        self.values = values[order].astype(np.float64)
        self.weights = np.ones(len(values)) if weights is None else weights[order].astype(np.float64)
        self._sums = [np.r_[0, np.cumsum(self.weights * self.values**power)] for power in range(3)]

    def _error(self, low: Array | float, high: Array | float, rounded: Array) -> Array:
        first, stop = np.searchsorted(self.values, low), np.searchsorted(self.values, high)
        count, total, squares = (sums[stop] - sums[first] for sums in self._sums)
        return np.asarray(np.maximum(squares - 2 * rounded * total + rounded * rounded * count, 0))

    def between(self, grid: Array) -> Array:
        """The error of rounding to nearest in each gap of `grid`, which ascends along its last axis."""
        low, high = grid[..., :-1], grid[..., 1:]
        return np.asarray(self._error(low, (low + high) / 2, low) + self._error((low + high) / 2, high, high))

    def clipped(self, largest: Array) -> Array:
        return self._error(largest, np.inf, largest)

    def error(self, fitted: FittedFormat) -> float:
        grid = np.array(fitted.format.values[: fitted.format.sign_bit]) / fitted.scale_target
        return float(self.between(grid).sum() + self.clipped(grid[-1]))


def best_taper(magnitudes: Magnitudes, bits: int, least_mantissa: int = 0) -> FittedFormat:
    """With `least_mantissa`, each 2^least_mantissa consecutive values, from zero on, are evenly spaced."""
    codes, first_codes = 2 ** (bits - 1) - 1, 2**least_mantissa - 1
    widths = range(least_mantissa, bits)
    # cost[target, used] is the least error below this binade, with that many codes. `choices` has the way there.
    cost = np.full((len(TARGETS), codes + 1), np.inf)
    choices: list[Array] = []
    best = np.inf, 0, 0, 0, 0
    for binade, exponent in enumerate(EXPONENTS):
        start = 2.0**exponent / TARGETS[:, None]
        cost[:, first_codes] = magnitudes.between(start * np.linspace(0, 1, first_codes + 2)).sum(1)
        following = np.full((len(widths), *cost.shape), np.inf)
        for index, width in enumerate(widths):
            count = 2**width
            grid = start * np.linspace(1, 2, count + 1)
            running = np.pad(magnitudes.between(grid), ((0, 0), (1, 0))).cumsum(1)
            following[index, :, count:] = cost[:, :-count] + running[:, -1:]
            # The codes may also end in this binade, after 1 to `count` of its values.
            ending = (running + magnitudes.clipped(grid))[:, : min(count, codes)] + cost[:, -2::-1][:, :count]
            target, last = divmod(int(ending.argmin()), ending.shape[1])
            best = min(best, (ending[target, last], target, binade, width, codes - 1 - last))
        cost = following.min(0)
        choices.append(least_mantissa + following.argmin(0))

    _, target, binade, width, used = best
    runs = {int(EXPONENTS[binade]): width}
    while used > first_codes:
        binade -= 1
        runs[int(EXPONENTS[binade])] = width = int(choices[binade][target, used])
        used -= 2**width
    runs |= {min(runs) - least_mantissa + width: width for width in range(least_mantissa)}
    # The finest spacing becomes 1, so that every value is a whole number.
    shift = -min(exponent - width for exponent, width in runs.items())
    taper = TaperedFormat({exponent + shift: width for exponent, width in runs.items()}, bits)
    return FittedFormat(taper, float(TARGETS[target] * 2.0**shift))
