"""Scans and scatters. NumPy's `accumulate` and `at` take one element at a time, in ascending order."""

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.views import check_indices

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def scan(op: nn.ScanOp, values: Array) -> Array:
    """Works on symbolic sizes too."""
    direction = -1 if op.reverse else 1
    terms = np.moveaxis(values, op.axis, 0)[::direction]
    start = np.full((1, *terms.shape[1:]), op.identity, values.dtype)
    running = _UFUNCS[op.by].accumulate(np.concatenate([start, terms]), 0, values.dtype)
    return np.moveaxis((running[:-1] if op.exclusive else running[1:])[::direction], 0, op.axis)


def scatter(op: nn.ScatterOp, data: Array, indices: Array, updates: Array) -> Array:
    if not updates.size:
        return data
    check_indices(op, indices, data.shape[op.axis])
    coordinates: list[Array] = list(np.indices(updates.shape, sparse=True))
    coordinates[op.axis] = np.broadcast_to(indices % data.shape[op.axis], updates.shape)
    places, values, result = np.ravel_multi_index(coordinates, data.shape).ravel(), updates.ravel(), data.flatten()
    if op.by:
        _UFUNCS[op.by].at(result, places, values)
        if op.by in (nn.Reduction.ADD, nn.Reduction.MUL):
            return result.reshape(data.shape)
        # NumPy leaves open which of the two zeros is the smaller. Here a tie goes to the later.
        ties = values == result[places]
        places, values = places[ties], values[ties]
    written, last = np.unique(places[::-1], return_index=True)
    result[written] = values[::-1][last]
    return result.reshape(data.shape)
