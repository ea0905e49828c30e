"""Float arithmetic that NumPy lacks: results rounded exactly once."""

import numpy as np

from lowfp_compiler.formats.wide import BF16, F64, Array, Wide


def _make_odd(rounded: Array, error: Array) -> Array:
    """Moves an inexact result to whichever neighbour of the true value has an odd last bit."""
    is_even = rounded.view(f"u{rounded.itemsize}") % 2 == 0
    toward = np.where(error > 0, np.inf, -np.inf).astype(rounded.dtype)
    return np.where(is_even & ((error > 0) | (error < 0)), np.nextafter(rounded, toward), rounded)


def add_to_odd(left: Array, right: Array) -> Array:
    """A float64 sum that rounds again to any shorter format as the exact sum would."""
    total = np.asarray(left + right)
    from_right = total - left
    return _make_odd(total, (left - (total - from_right)) + (right - from_right))


def narrow(values: Array, to: Wide) -> Array:
    """Rounds float64 once; ml_dtypes goes to bfloat16 by way of float32."""
    if to is BF16:
        single = np.asarray(values.astype(np.float32))
        values = _make_odd(single, values - single)
    return np.asarray(values.astype(to.storage))


def fma(left: Array, right: Array, addend: Array) -> Array:
    """A float32 fused multiply-add."""
    product = np.multiply(left, right, dtype=F64.storage)
    total = np.asarray(product + addend)
    # Rounding twice matters only halfway between two float32 values, or where those are subnormal.
    is_halfway = total.view(np.uint64) & np.uint64(2**29 - 1) == 2**28
    doubtful = np.flatnonzero(is_halfway | (np.abs(total) < 2.0**-126))
    if doubtful.size:
        terms = (np.broadcast_to(term, total.shape).flat[doubtful].astype(np.float64) for term in (product, addend))
        total.flat[doubtful] = add_to_odd(*terms)
    return total.astype(np.float32)
