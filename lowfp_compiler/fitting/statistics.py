"""The inputs that a layer saw during calibration, and the sums over them that fitting needs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.fitting.products import rotated, rough_product
from lowfp_compiler.formats.wide import BF16, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.runtime.buffers import check_room

# A layer's inputs are sampled down to about this many elements. Only a convolution has more.
MOST_ELEMENTS = 2**27
# A layer counts as having seen this many more rows, with all inputs alike; and an expert, rows like the layer's.
PRIOR_ROWS = 16
# The moments of a layer, and their factoring, take about this much for each pair of its inputs.
BYTES_PER_MOMENT = 40


class Moments(NamedTuple):
    """Means over `rows` inputs x of a layer: `second` is x'x, and `drift` is x'(the unquantized model's input - x)."""

    second: Array
    drift: Array | None
    rows: int

    @classmethod
    def of_nothing(cls, depth: int) -> "Moments":
        return cls(np.eye(depth, dtype=np.float32), None, 0)

    def rotated(self, threads: int) -> "Moments":
        """Those of the inputs after a recipe's `rotate`."""

        def on_both_axes(sums: Array) -> Array:
            return rotated(rotated(sums, -1, threads, is_weight=False), -2, threads, is_weight=False)

        return Moments(on_both_axes(self.second), None if self.drift is None else on_both_axes(self.drift), self.rows)


class Inputs:
    """The rows that went into one matmul, and into each of its experts.

    A feed gives the left operand, and any experts' indices; then perhaps the same from the unquantized model.
    """

    def __init__(self, op: nn.TensorOp, feeds: Iterable[list[Array]], count: int, threads: int) -> None:
        self._op, self._threads = op, threads
        self._is_routed = isinstance(op, nn.MatmulOp) and op.routed
        taken = [self._take(arrays, MOST_ELEMENTS // count) for arrays in feeds]
        starts = np.cumsum([0, *(len(rows) for rows, *_ in taken)])
        numbered = [(*each[:2], each[2] + start, *each[3:]) for each, start in zip(taken, starts, strict=False)]
        # Each use of a row by an expert has the row's number, the expert, and whether both models chose that expert.
        self._rows, self._wide, self._numbers, self._experts, self._agree = map(
            np.concatenate, zip(*numbered, strict=True)
        )
        self._tame_loud_rows()
        squares = self._sum_of_squares(self._rows)
        typical = np.median(squares[squares > 0]) / len(self._rows) if squares.any() else np.float32(1)
        self._pooled: Array = (squares + PRIOR_ROWS * typical) / (len(self._rows) + PRIOR_ROWS)

    def _take(self, arrays: list[Array], most: int) -> tuple[Array, ...]:
        ours, wide = arrays[: 1 + self._is_routed], arrays[-1 - self._is_routed :]
        # Where data decides sizes, rounding may change them, and then the rows do not pair up.
        wide = wide if wide[0].shape == ours[0].shape else ours
        rows, wide_rows = (side[0].reshape(-1, side[0].shape[-1]) for side in (ours, wide))
        if self._is_routed:
            grid = np.arange(len(rows)).reshape(ours[0].shape[:-1])
            numbers, experts, others = (x.reshape(-1) for x in np.broadcast_arrays(grid, ours[1], wide[1]))
            return rows, wide_rows, numbers, experts, experts == others
        if rows.size > most:
            sample = np.random.default_rng(0).choice(len(rows), math.ceil(most / rows.shape[1]), replace=False)
            rows, wide_rows = rows[sample], wide_rows[sample]
        return rows, wide_rows, np.arange(len(rows)), np.zeros(len(rows), np.int64), np.ones(len(rows), bool)

    def _tame_loud_rows(self) -> None:
        """No row counts for more than the median one. A transformer's first token can be a thousand times as large."""
        norms = np.sqrt(self._sum_of_squares(self._wide, axis=1))
        if limit := np.median(norms[norms > 0]) if norms.any() else 0:
            loud = np.flatnonzero(norms > limit)
            for rows in (self._rows, self._wide):
                rows[loud] *= limit / norms[loud, None]

    def _sum_of_squares(self, rows: Array, axis: int = 0) -> Array:
        return self._finite(compiled(_squares, axis).run({"x": rows}, self._threads)["squares"])

    def _finite(self, sums: Array) -> Array:
        if not np.isfinite(sums).all():
            raise LowfpError(
                f"{self._op.at!r}: its input was NaN or huge during calibration; check the calibration feeds"
            )
        return sums

    def mean_squares(self, expert: int | None = None) -> Array:
        """For each k. With no expert, over all rows."""
        if expert is None or not self._is_routed:
            return self._pooled
        rows = self._rows[self._numbers[self._experts == expert]]
        return np.asarray((self._sum_of_squares(rows) + PRIOR_ROWS * self._pooled) / (len(rows) + PRIOR_ROWS))

    def moments(self, expert: int) -> Moments:
        rows, wide = self._rows, self._wide
        depth = rows.shape[1]
        check_room(
            BYTES_PER_MOMENT * depth**2, f"{self._op.at!r} sums {depth:,} products, too many to fit; drop its +fit"
        )
        if self._is_routed:
            numbers, agree = (x[self._experts == expert] for x in (self._numbers, self._agree))
            rows, wide = rows[numbers], wide[numbers]
            wide[~agree] = rows[~agree]
        second, drift, *_ = compiled(_products).run({"x": rows, "wide": wide}, self._threads).values()
        second[np.diag_indices_from(second)] += PRIOR_ROWS * self._pooled
        for sums in map(self._finite, (second, drift)):
            sums /= len(rows) + PRIOR_ROWS
        return Moments(second, drift, len(rows))


def _squares(builder: Builder, axis: int) -> dict[str, Tensor]:
    x = builder.input("x", symbolic(2))
    return {"squares": (x * x).sum(axis, keepdims=False)}


def _products(builder: Builder) -> dict[str, Tensor]:
    """The two factors are outputs too, so that each is rounded and laid out only once."""
    x, wide = (builder.input(name, symbolic(2)) for name in ("x", "wide"))
    turned, gap = x.cast(BF16).transpose(), (wide - x).cast(BF16)
    return {"second": rough_product(turned, x), "drift": rough_product(turned, gap), "turned": turned, "gap": gap}
