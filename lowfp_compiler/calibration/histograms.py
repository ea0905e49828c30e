"""Histograms of magnitudes. A bin's index is the top bits of a float32, so the same bins suit every tensor."""

import numpy as np

from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.formats.wide import F32, F64, I32, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.site_rounding import Calibrated, rounded
from lowfp_compiler.recipes.recipe import Quantizer

# Keeps nine bits of mantissa, so that the finest step of int8 spans four bins.
DROPPED_BITS = 14
BINS = 2 ** (31 - DROPPED_BITS)
BINS_PER_BINADE = 2 ** (23 - DROPPED_BITS)
# The clipping thresholds that `least_error_clip` tries, as fractions of the amax.
CLIPS = 2.0 ** (-np.arange(128) / 16)


def bin_of(x: Tensor) -> Tensor:
    return abs(x.cast(F32)).bitcast(I32) >> DROPPED_BITS


def count(bins: Array) -> Array:
    return np.bincount(bins.reshape(-1), minlength=BINS)


def magnitude(bins: Array, within: float = 0.0) -> Array:
    """The magnitude at the fraction `within` of the way through each bin."""
    return np.asarray((bins + within) * 2**DROPPED_BITS).astype(np.int32).view(np.float32)


def percentile(counts: Array, share: float) -> float:
    """A percentile of the non-zero magnitudes. Zeros are left out, since they are exact at any scale."""
    running = counts[1:].cumsum()
    return float(magnitude(np.asarray(1 + np.searchsorted(running, running[-1] * share / 100)), within=1))


def least_error_clip(counts: Array, amax: float, how: Quantizer, threads: int) -> float:
    """The amax whose scale gives these values the least squared error."""
    bins = np.flatnonzero(counts[1:]) + 1
    inputs = {"values": magnitude(bins, within=0.5), "counts": counts[bins].astype(np.float64)}
    executable, clips = compiled(_squared_error, how), (amax * CLIPS).astype(np.float32)
    errors = [executable.run(inputs | {"amax": np.array(clip)}, threads)["error"] for clip in clips]
    return float(clips[np.nan_to_num(errors, nan=np.inf).argmin()])


def _squared_error(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    values, counts = builder.input("values", symbolic(1)), builder.input("counts", symbolic(1), F64)
    difference = (rounded(values, how, (None,), Calibrated(builder.input("amax", ()))) - values).cast(F64)
    return {"error": (difference * difference * counts).sum(keepdims=False)}
