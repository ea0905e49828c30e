"""How a rounding error is passed on to the weights still to come (GPTQ, arXiv 2210.17323)."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from lowfp_compiler.fitting.products import product
from lowfp_compiler.fitting.statistics import Moments
from lowfp_compiler.formats.wide import Array

# Larger matrices are halved, since products are many times as fast as LAPACK's own routines.
LARGEST_WHOLE = 64
# Correlations between inputs are shrunk by this share, and by more if there were few rows for each k.
DAMPING, DAMPING_FOR_FEW_ROWS = 0.15, 0.5
# Each input gets this share of the median one's power added, as noise, since it may be larger on other data.
LEAST_POWER = 0.7
# The share of the earlier layers' error that a layer makes up for. All of it would fit the calibration data too well.
DRIFT_SHARE = 0.35


class GptqFactor:
    """The order in which rows are rounded, and `factor`, the upper Cholesky factor of the damped inverse of x'x."""

    def __init__(self, moments: Moments, block: int | None, is_diagonal: bool, threads: int, noise: float = 0) -> None:
        """Each input gets `noise` times the mean one's power added."""
        power = np.diag(moments.second).astype(np.float64)
        power += LEAST_POWER * np.median(power) + noise * power.mean() or 1
        numbers = np.arange(len(power)) // (block or len(power))
        sizes = np.bincount(numbers)
        blocks = np.argsort(-np.bincount(numbers, power) / sizes, kind="stable")
        self.order = np.lexsort((-power, np.argsort(blocks)[numbers]))
        self.cuts = list(accumulate(sizes[blocks].tolist(), initial=0))
        self.is_diagonal, self.threads, self._drift = is_diagonal, threads, moments.drift
        inverses = (power[self.order] ** -0.5).astype(np.float32)
        self.factor: Array
        if is_diagonal:
            self.factor = np.diag(inverses)
            return
        correlations = moments.second[self.order].take(self.order, 1)
        correlations *= inverses
        correlations *= inverses[:, None]
        np.fill_diagonal(correlations, 1 + DAMPING + DAMPING_FOR_FEW_ROWS * len(power) / max(moments.rows, 1))
        self.factor = np.zeros_like(correlations)
        _inverse_factor(correlations, self.factor, threads)
        self.factor *= inverses

    def targets(self, weights: Array) -> Array:
        """The rows in order, moved to where they best turn the quantized model's inputs into the wide one's outputs."""
        rows = np.ascontiguousarray(weights[self.order])
        if not self.is_diagonal and self._drift is not None:
            pull = product(self.factor, product(self._drift[self.order], weights, self.threads), self.threads)
            rows += DRIFT_SHARE * product(self.factor.T, pull, self.threads)
        return rows


def _inverse_factor(matrix: Array, into: Array, threads: int) -> None:
    """Writes the inverse of the upper triangle U for which `matrix` is UU'."""
    if len(matrix) <= LARGEST_WHOLE:
        into[:] = np.triu(np.linalg.inv(np.linalg.cholesky(matrix[::-1, ::-1].astype(float))[::-1, ::-1]))
        return
    first, second = slice(len(matrix) // 2), slice(len(matrix) // 2, None)
    times = partial(product, threads=threads, rough=False)
    _inverse_factor(matrix[second, second], into[second, second], threads)
    corner = times(into[second, second], matrix[second, first])
    _inverse_factor(matrix[first, first] - times(corner.T, corner), into[first, first], threads)
    into[first, second] = -times(into[first, first], times(corner.T, into[second, second]))


def pass_errors_on(
    rows: Array, errors: Array, factor: Array, cuts: Sequence[int], step: Callable[[slice], None], threads: int
) -> None:
    """Calls `step` to fill in the errors of each run of rows between two cuts, and moves the later rows to make up."""
    if len(cuts) == 2:
        return step(slice(*cuts))
    half = len(cuts) // 2
    earlier, later = slice(cuts[0], cuts[half]), slice(cuts[half], cuts[-1])
    pass_errors_on(rows, errors, factor, cuts[: half + 1], step, threads)
    rows[later] -= product(factor[earlier, later].T, errors[earlier], threads)
    return pass_errors_on(rows, errors, factor, cuts[half:], step, threads)
