"""Evens out a layer's inputs against its weights, and folds the factors into the neighbouring weights."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.fitting.folds import Fold, stored_behind
from lowfp_compiler.fitting.stream import Pieces
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.subgraph import Use
from lowfp_compiler.shapes import dims

# A channel's factor is its input's size to one power, over its weights' size to another. With a half for each, as
# SmoothQuant has, large channels would set their blocks' scales, at more cost to the others than they gain.
INPUT_POWER, WEIGHT_POWER = 0.25, 0.7
LARGEST_FACTOR = 32
STRENGTHS = (1, 0.5, 0.25)


class SmoothingFactors:
    """What the folds multiply each operand by."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._gains = pieces, defaultdict[Use, list[Array]](list)

    @property
    def uses(self) -> list[Use]:
        return list(self._gains)

    def of(self, use: Use) -> Array:
        """All of an operand's gains in one, which broadcasts to it."""
        return reduce(np.multiply, self._gains.get(use, ()), np.ones((), np.float32))

    def add(self, fold: Fold, mean_squares: Mapping[Use, Array], is_mild: Callable[[Use, Array], bool]) -> None:
        """`mean_squares` has, for some of the readers, that of each input: [experts or 1, K].

        The factors are weakened until `is_mild` accepts the gain of each of those readers.
        """
        count = fold.experts or 1
        inputs, weights = np.zeros((2, count, len(fold.is_fixed)))
        for use, squares in mean_squares.items():
            rows = self._row_powers(use)
            for total, part in ((inputs, squares), (weights, rows if fold.experts else rows.mean(0))):
                np.add.at(total.T, fold.readers[use], np.atleast_2d(part).T)
        is_free = ~fold.is_fixed & inputs.any(0) & weights.any(0)
        if not is_free.any():
            return
        logs = [
            np.log(x + 0.5 * np.median(x, 1, keepdims=True) + 1e-30) for x in (inputs[:, is_free], weights[:, is_free])
        ]
        wanted, factors = (INPUT_POWER * logs[0] - WEIGHT_POWER * logs[1]) / 2, np.ones_like(inputs)
        factors[:, is_free] = np.exp(wanted - wanted.mean(1, keepdims=True)).clip(1 / LARGEST_FACTOR, LARGEST_FACTOR)

        def row_gains(factors: Array, use: Use) -> Array:
            return factors[:, fold.readers[use], None] if fold.experts else factors[0, fold.readers[use], None]

        tries = (factors**strength for strength in STRENGTHS)
        mild = next((x for x in tries if all(is_mild(use, row_gains(x, use)) for use in mean_squares)), None)
        if mild is None:
            return
        factors = self._storable(next(iter(fold.makers)), mild).astype(np.float32)
        for use, labels in fold.makers.items():
            self._gains[use].append(1 / (factors[:, None, labels] if fold.experts else factors[0, labels]))
        for use in fold.readers:
            self._gains[use].append(row_gains(factors, use))

    def _row_powers(self, use: Use) -> Array:
        """How much of its column's power each k has, summed over the columns: [experts or 1, K]."""
        weights = self._pieces.evaluate(use[0].operands[use[1]], self._pieces.program.weights)
        squares = np.square(weights, out=weights).reshape(-1, *weights.shape[-2:])
        return np.asarray(squares @ (1 / np.maximum(squares.sum(1), 1e-30))[..., None])[..., 0]

    def _storable(self, maker: Use, factors: Array) -> Array:
        """A norm's scale is rounded when it is stored again. Its readers take the factors that it really gets."""
        if isinstance(maker[0], nn.MatmulOp):
            return factors
        value, weights = maker[0].operands[maker[1]], self._pieces.program.weights
        changed = dict([self._stored(maker, 1 / factors[0])])
        old, new = (self._pieces.evaluate(value, each).astype(float).reshape(1, -1) for each in (weights, changed))
        is_kept = np.isfinite(new) & (old * new > 0)
        return np.where(is_kept, old / np.where(is_kept, new, 1), 1)

    def applied(self, use: Use, values: Array) -> Array:
        """Changes `values` in place."""
        for gain in self._gains.get(use, ()):
            values *= gain
        return values

    def stored(self, use: Use) -> tuple[str, Array]:
        """The name of the weight behind an operand, and its new elements."""
        return self._stored(use, self.of(use))

    def _stored(self, use: Use, gain: Array) -> tuple[str, Array]:
        *steps, weight = stored_behind(use) or []
        assert isinstance(weight, nn.WeightOp)
        gain, offset = np.broadcast_to(gain, dims.concrete(use[0].operand_specs[use[1]].shape, {})), 0.0
        for step in steps:
            if isinstance(step, nn.TransposeOp):
                gain = gain.transpose(np.argsort(step.order))
            elif isinstance(step, nn.ReshapeOp):
                gain = gain.reshape(dims.concrete(step.source.shape, {}))
            elif isinstance(added := nn.producer(step.operands[-1]), nn.ConstantOp):
                offset += added.value
        old = np.asarray(self._pieces.program.weights[weight.named])
        with np.errstate(over="ignore"):
            return weight.named, ((old.astype(np.float32) + offset) * gain - offset).astype(old.dtype, order="C")
