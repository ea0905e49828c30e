"""Chooses one matrix's scales and codes, so that the layer's output changes least (GPTQ, arXiv 2210.17323).

for each block of K, those with the largest inputs first:
    for each candidate scale, side by side:
        for each k of the block: round the row, and pass its error on to the block's later rows
    keep each column's best candidate
    pass the block's errors on to the later blocks

NumPy does the linear algebra. Scales and rounding come from the compiler's own quantize op.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.fitting.statistics import Moments
from lowfp_compiler.formats.scaling import RuleName
from lowfp_compiler.formats.wide import F32, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.quantization import block_amax
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes.spec import GRIDS, Part, Parts

CANDIDATES = 16
# On several threads, OpenBLAS crashes when it factors a much larger matrix.
LARGEST_CHOLESKY = 8192
# In a longer block, the candidates are compared without passing errors on.
LONGEST_TRIED_BLOCK = 32
# Correlations between inputs are shrunk by this share, and by more if there were few rows for each k.
DAMPING, DAMPING_FOR_FEW_ROWS = 0.15, 0.5
# Each input gets this share of the median one's power added, as noise, since it may be larger on other data.
LEAST_POWER = 0.7
# The share of the earlier layers' error that a layer makes up for. All of it would fit the calibration data too well.
DRIFT_SHARE = 0.35


def scale_ratios(how: Quantizer) -> Array:
    """The factors on a block's amax that are tried. Under 1 they clip; over 1 they shift a float's uneven grid."""
    if not how.search_scales or how.rule.name != RuleName.AMAX:
        return np.array([1, 2, 0.5] if how.search_scales else [1], np.float32)
    low = 0.4 if how.element.bits < 4 else 0.72 if how.element.bits < 6 else 0.9
    high = 1.6 if how.element.tiers else 1.0
    return np.array([1, *np.geomspace(low, high, CANDIDATES - 1, endpoint=False)], np.float32)


class GptqFactor:
    """The order in which rows are rounded, and `factor`, the upper Cholesky factor of the damped inverse of x'x."""

    def __init__(self, moments: Moments, block: int | None, is_diagonal: bool, noise: float = 0) -> None:
        """Each input gets `noise` times the mean one's power added."""
        power = np.diag(moments.second).astype(np.float64)
        power += LEAST_POWER * np.median(power) + noise * power.mean() or 1
        blocks = np.array_split(np.arange(len(power)), range(block or len(power), len(power), block or 1))
        self.blocks = sorted(range(len(blocks)), key=lambda number: -power[blocks[number]].mean())
        runs = [blocks[number][np.argsort(-power[blocks[number]], kind="stable")] for number in self.blocks]
        self.order, self.cuts = np.concatenate(runs), list(accumulate(map(len, runs), initial=0))
        self.is_diagonal, sizes = is_diagonal, np.sqrt(power[self.order])
        self.factor: Array
        if is_diagonal:
            self.factor = np.diag(1 / sizes).astype(np.float32)
            return
        correlations = moments.second[self.order][:, self.order] / np.outer(sizes, sizes)
        np.fill_diagonal(correlations, 1 + DAMPING + DAMPING_FOR_FEW_ROWS * len(power) / max(moments.rows, 1))
        self.factor = _inverse_factor(correlations) / sizes.astype(np.float32)
        self._drift = moments.drift[self.order]

    def targets(self, weights: Array) -> Array:
        """The rows in order, moved to where they best turn the quantized model's inputs into the wide one's outputs."""
        if self.is_diagonal:
            return np.ascontiguousarray(weights[self.order])
        return np.asarray(weights[self.order] + DRIFT_SHARE * (self.factor.T @ (self.factor @ (self._drift @ weights))))


def _inverse_factor(matrix: Array) -> Array:
    """The inverse, in float32, of the upper triangle U for which `matrix` is UU'."""
    if len(matrix) <= LARGEST_CHOLESKY:
        return _inverse_of_upper(np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1].astype(np.float32))
    half = len(matrix) // 2
    second = _inverse_factor(matrix[half:, half:])
    corner = matrix[:half, half:] @ second.T
    # The copy keeps NumPy from the symmetric product, which has the same fault.
    first = _inverse_factor(matrix[:half, :half] - corner @ corner.T.copy())
    below = np.zeros((len(second), half), np.float32)
    return np.block([[first, -first @ corner.astype(np.float32) @ second], [below, second]])


def _inverse_of_upper(upper: Array) -> Array:
    """NumPy has no triangular inverse, and its general one takes three times the work."""
    if len(upper) <= 64:
        return np.triu(np.linalg.inv(upper))
    half = len(upper) // 2
    first, second = _inverse_of_upper(upper[:half, :half]), _inverse_of_upper(upper[half:, half:])
    return np.block([[first, -first @ upper[:half, half:] @ second], [np.zeros_like(upper[half:, :half]), second]])


def _pass_errors_on(
    rows: Array, errors: Array, factor: Array, cuts: Sequence[int], step: Callable[[slice], None]
) -> None:
    """Calls `step` to fill in the errors of each run of rows between two cuts, and moves the later rows to make up."""
    if len(cuts) == 2:
        return step(slice(*cuts))
    half = len(cuts) // 2
    earlier, later = slice(cuts[0], cuts[half]), slice(cuts[half], cuts[-1])
    _pass_errors_on(rows, errors, factor, cuts[: half + 1], step)
    rows[later] -= factor[earlier, later].T @ errors[earlier]
    return _pass_errors_on(rows, errors, factor, cuts[half:], step)


class MatrixRounder:
    """`across` is how many columns share a scale; None if all do."""

    def __init__(self, how: Quantizer, across: int | None, global_scale: Array | None) -> None:
        self._across, self._ratios = across, scale_ratios(how)
        self._given = {"ratios": self._ratios} | ({} if global_scale is None else {Part.GLOBAL_SCALE: global_scale})
        plain = Quantizer(how.element, rounding=how.rounding)
        self._candidates = compiled(_candidates, how.fitted(False), across)
        self._errors, self._losses, self._codes = (compiled(graph, plain) for graph in (_errors, _losses, _codes))

    def parts(self, weights: Array, feedback: GptqFactor) -> dict[str, Array]:
        """The codes of [K, N] weights, their scales and any zero points."""
        rows, blocks = feedback.targets(weights), list[dict[str, Array]]()
        errors = np.empty_like(rows)

        def round_block(run: slice) -> None:
            blocks.append(self._block(rows[run], errors[run], feedback.factor[run, run], feedback.is_diagonal))

        if feedback.is_diagonal:
            for start, stop in zip(feedback.cuts, feedback.cuts[1:], strict=False):
                round_block(slice(start, stop))
        else:
            _pass_errors_on(rows, errors, feedback.factor, feedback.cuts, round_block)
        places = {name: np.argsort(feedback.order if name == Part.CODES else feedback.blocks) for name in blocks[0]}
        return {name: np.concatenate([block[name] for block in blocks])[place] for name, place in places.items()}

    def _block(self, rows: Array, errors: Array, factor: Array, is_diagonal: bool) -> dict[str, Array]:
        parts = self._candidates.run({"x": rows} | self._given, 1)
        grids: dict[str, Array] = {name: parts.pop(name) for name in ("steps", "zeros") if name in parts}
        (count, columns), is_tried_whole = grids["steps"].shape, not is_diagonal and len(rows) <= LONGEST_TRIED_BLOCK
        if is_tried_whole:
            tried = np.tile(rows, count)
            tried_errors = self._in_order(tried, factor, {name: grid.reshape(1, -1) for name, grid in grids.items()})
            losses = np.einsum("kn,kn->n", tried_errors, tried_errors).reshape(count, columns)
        else:
            losses = self._losses.run({"x": rows, "pivots": factor.diagonal().copy()} | grids, 1)["losses"]

        across = self._across or columns
        best = (losses if across == 1 else np.add.reduceat(losses, range(0, columns, across), 1)).argmin(0)
        places = best.repeat(across)[:columns] * columns + np.arange(columns)
        chosen = {name: grid.take(places)[None] for name, grid in grids.items()}
        if is_tried_whole:
            rows, errors[:] = tried.take(places, 1), tried_errors.take(places, 1)
        elif not is_diagonal:
            errors[:] = self._in_order(rows, factor, chosen)
        parts = {name: np.take_along_axis(part, best[None], 0) for name, part in parts.items()}
        return self._codes.run({"x": rows} | chosen, 1) | parts

    def _in_order(self, rows: Array, factor: Array, grids: dict[str, Array]) -> Array:
        """Moves each row to where it is rounded from, and gives the errors, divided by the factor's diagonal."""
        errors, pivots = np.empty_like(rows), factor.diagonal().copy()

        def round_row(row: slice) -> None:
            self._errors.run({"x": rows[row], "pivots": pivots[row]} | grids, 1, into={"errors": errors[row]})

        _pass_errors_on(rows, errors, factor, range(len(rows) + 1), round_row)
        return errors


def _candidates(builder: Builder, how: Quantizer, across: int | None) -> dict[str, Tensor]:
    """For each ratio: the stored parts, and for each column its whole scale and its zero point."""
    count, depth, columns = symbolic(3)
    x = builder.input("x", [depth, columns])
    # The extremes decide a block's scale, so the rows between them need not be scaled by each ratio.
    extremes = builder.concat([x.reduce("min", 0), x.max(0)], 0)
    ratios = builder.input("ratios", [count]).reshape(count, 1, 1)
    given = {Part.GLOBAL_SCALE: builder.input(Part.GLOBAL_SCALE, ())} if how.has_global_scale else {}
    q = builder.quantize(extremes * ratios, how, (1, None, across), given, asymmetric=how.is_unsigned_integer)
    parts = Parts({name: part.reshape(count, part.shape[2]) for name, part in q.parts().items() if name in GRIDS})

    if how.search_scales and how.element.lowest < -how.element.largest and how.scale_element.lowest < 0:
        # Two's complement has one more value below zero. A negative scale gives it to a block whose extreme is above.
        above, below = (block_amax(side.maximum(0), (None, across)) for side in (extremes, -extremes))
        scales = parts.scales.widened()
        parts[Part.SCALES] = (above > below).select(-scales, scales).cast(how.scale_element)

    def by_column(part: Tensor) -> Tensor:
        return part.repeat(1, across, columns) if across else part.broadcast_to([count, columns])

    steps = parts.scales.widened() * given.get(Part.GLOBAL_SCALE, 1)
    zeros = {"zeros": by_column(parts.zero_points)} if how.is_unsigned_integer else {}
    return parts | {"steps": by_column(steps.eq(0).select(F32.smallest, steps))} | zeros


def _quantized(x: Tensor, how: Quantizer) -> Tensor:
    """`x` is [candidates, K, N] or [K, N]. Its scales and zero points become inputs."""
    builder, shape = x.builder, (x.shape[0] if x.rank == 3 else 1, x.shape[-1])
    given = {Part.SCALES: builder.input("steps", shape)}
    if how.is_unsigned_integer:
        given[Part.ZERO_POINTS] = builder.input("zeros", shape, how.element)
    given = {name: part.reshape(*x.shape[:-2], 1, x.shape[-1]) for name, part in given.items()}
    return builder.quantize(x, how, (1, None, 1)[-x.rank :], given)


def _scaled_errors(x: Tensor, how: Quantizer) -> Tensor:
    return (x - _quantized(x, how).dequantize()) / x.builder.input("pivots", x.shape[-2:-1]).unsqueeze(1)


def _errors(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    return {"errors": _scaled_errors(builder.input("x", symbolic(2)), how)}


def _losses(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    shape = symbolic(3)
    errors = _scaled_errors(builder.input("x", shape[1:]).broadcast_to(shape), how)
    return {"losses": (errors * errors).sum(1, keepdims=False)}


def _codes(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    return {Part.CODES: _quantized(builder.input("x", symbolic(2)), how).parts().codes}
