"""Fits a recipe's weights to calibration data, in three passes through the model.

1. The unquantized model gives the sizes of each layer's inputs, from which the smoothing follows.
2. Each layer is rounded on the inputs that the rounded layers before it give.
3. The result is compared with nearest rounding, and the better of the two is kept.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.files.mapping import in_pieces, unchanged
from lowfp_compiler.fitting.candidates import scale_ratios, searched_block
from lowfp_compiler.fitting.feedback import GptqFactor
from lowfp_compiler.fitting.folds import find_folds
from lowfp_compiler.fitting.rounding import MatrixRounder
from lowfp_compiler.fitting.smoothing import SmoothingFactors
from lowfp_compiler.fitting.statistics import Inputs, Moments
from lowfp_compiler.fitting.stream import Pieces, Stream
from lowfp_compiler.fitting.weight_error import (
    MOST_AFTER_FIT,
    MOST_AFTER_SMOOTHING,
    WeightError,
    as_rounded,
    nearest_parts,
    values_of,
)
from lowfp_compiler.formats.finite import check_values
from lowfp_compiler.formats.wide import F32, Array, Arrays, Wide
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import value_key
from lowfp_compiler.ir.subgraph import Use
from lowfp_compiler.numerics.sites import Site, fitted_names
from lowfp_compiler.passes.precision.measurements import FittedWeights
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.runtime import cache
from lowfp_compiler.runtime.keys import key_of
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part
from lowfp_compiler.verify.distance import Distance, Predictions, float_outputs

# The first pass and the last take feeds of about this many elements in all, and at least this many feeds.
FEW_ELEMENTS, FEW_FEEDS = 1024, 4
# Each try at a layer adds this share of the inputs' mean power to all of them, as noise. Most need only the first.
NOISE_SHARES = (0, 0.03, 0.3, 3, math.inf)


def fit(program: Program, sites: Sequence[Site], feeds: Sequence[Arrays], threads: int) -> FittedWeights:
    """Fits those of the recipe's `sites` that ask for it."""
    names = fitted_names(sites)
    if not feeds:
        raise LowfpError("+fit needs `calibration` inputs; only a language model can make its own")
    # Static scales are calibrated afterwards, on the smoothed model without its rounding.
    keeps_wide = any(site.needs_calibration for site in sites)
    position = {op: number for number, op in enumerate(program.main.ops)}
    asked = [(position[site.op], site.operand, site.quantizer) for site in names]
    shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
    arrays = [*program.used_weights().values(), *(array for feed in feeds for array in feed.values())]
    key = key_of(["fit", program, asked, keeps_wide, shapes], arrays)
    if (found := cache.load_arrays(key)) is None:
        with unchanged(arrays):
            (parts, folded), problem = _Fitter(Pieces(program, threads), names, feeds).fitted(keeps_wide)
        found = parts | folded, [list(folded), problem]
        cache.store_arrays(key, *found)
        # The cache's copy is mapped, which frees the memory of ours.
        found = cache.load_arrays(key) or found
    weights, (folded_names, problem) = found
    if problem:
        warn(problem)
    return FittedWeights(weights, {name: weights.pop(name) for name in folded_names})


class _Fitter:
    def __init__(self, pieces: Pieces, names: dict[Site, str], feeds: Sequence[Arrays]) -> None:
        self.pieces, self.names, self.feeds, self.threads = pieces, names, feeds, pieces.threads
        self.weights, self.gains = pieces.program.weights, SmoothingFactors(pieces)
        largest = max(array.size for feed in feeds for array in feed.values())
        # The first pass and the last take every so many feeds.
        self._stride = math.ceil(len(feeds) / max(FEW_FEEDS, FEW_ELEMENTS // max(largest, 1)))
        self.parts: dict[str, dict[str, Array]] = {}
        self.sharers: dict[str, list[Site]] = defaultdict(list)
        for site, name in names.items():
            self.sharers[name].append(site)
        # Layers with one input are fitted together. A table or a shared weight has none, so each k counts alike.
        self.layers: dict[tuple[SSAValue, ...], list[Site]] = defaultdict(list)
        self.sites_without_inputs: list[Site] = []
        first_rows: dict[object, SSAValue] = {}
        for site, *others in self.sharers.values():
            op = site.op
            is_plain = isinstance(op, nn.MatmulOp) and op.is_linear_layer
            has_inputs = is_plain and site.operand == 1 and not others and op.result not in pieces.constant
            rows = first_rows.setdefault(value_key(op.operands[0]), op.operands[0])
            (self.layers[rows, *op.operands[2:]] if has_inputs else self.sites_without_inputs).append(site)

    def fitted(self, keeps_wide: bool) -> tuple[FittedWeights, str]:
        self._smooth()
        rounded = {site.use for site in self.names}
        folded = dict(self.gains.stored(use) for use in self.gains.uses if keeps_wide or use not in rounded)
        smoothed = self.weights | folded
        problem = ""
        if self._is_worse_than_nearest(*self._round(smoothed)):
            folded, self.parts = {}, {name: self._nearest_parts(sites[0]) for name, sites in self.sharers.items()}
            problem = (
                "fitting did no better than nearest rounding, which is used instead; give more, and more varied, data"
            )
        parts = {f"{stem}.{name}": part for stem, parts in self.parts.items() for name, part in parts.items()}
        return FittedWeights(parts, folded), problem

    def _stream(
        self, feeds: Sequence[Arrays], weights: Arrays, values: Callable[[Site], Array] | None = None
    ) -> Stream:
        stand_ins = {site.use: partial(values, site) for site in self.names} if values else {}
        rough = {site.use for sites in self.layers.values() for site in sites if site.quantizer.element.bits < 8}
        return Stream(self.pieces, feeds, weights, stand_ins, rough)

    def _inputs(self, sites: list[Site], feeds: Iterator[list[Array]]) -> Inputs:
        return Inputs(sites[0].op, feeds, len(self.feeds), self.threads)

    def _smooth(self) -> None:
        asking = {s.use for sites in self.layers.values() for s in sites if s.quantizer.fold_smoothing}
        folds = [fold for fold in find_folds(self.pieces) if not asking.isdisjoint(fold.readers)]
        experts = {use: fold.experts for fold in folds for use in fold.readers if use in asking}
        stream, squares = self._stream(self.feeds[:: self._stride], self.weights), dict[Use, Array]()
        for values in progress(self.layers if folds else {}, "smoothing"):
            inputs = self._inputs(self.layers[values], stream.run(values))
            for use in [(site.op, 1) for site in self.layers[values] if (site.op, 1) in experts]:
                squares[use] = np.stack([inputs.mean_squares(n) for n in range(experts[use] or 0) or [None]])
        sites: dict[Use, Site] = {site.use: site for site in self.names}
        for fold in folds:
            readers = {use: squares[use] for use in fold.readers if use in squares}
            self.gains.add(fold, readers, lambda use, gain: self._is_mild(sites[use], gain))

    def _is_mild(self, site: Site, gain: Array) -> bool:
        """Whether the site's weights still round about as well, if smoothing multiplies them by `gain`."""
        values, error = self.pieces.evaluate(site.value, self.weights), WeightError(site, self.threads)
        operands = np.broadcast_arrays(values.astype(np.float32, copy=False), gain.astype(np.float32))
        matrices, gains = (_by_depth(site, x) for x in operands)
        return all(
            error.of_nearest(weights * each, each) <= MOST_AFTER_SMOOTHING * error.of_nearest(weights)
            for weights, each in zip(matrices, gains, strict=True)
        )

    def _round(self, smoothed: Arrays) -> tuple[Stream, Stream]:
        """Gives the unquantized model's stream and the fitted one's, past their last layers."""
        for site in self.sites_without_inputs:
            self._round_together([site], None)
        wide, ours = (self._stream(self.feeds, smoothed, values) for values in (self._smoothed, self._fitted))
        for values in progress(self.layers, "fitting"):
            pairs = zip(ours.run(values), wide.run(values), strict=True)
            self._round_together(self.layers[values], self._inputs(self.layers[values], (a + b for a, b in pairs)))
        return wide, ours

    def _round_together(self, sites: list[Site], inputs: Inputs | None) -> None:
        stacks = {site: _by_depth(site, self._smoothed(site).astype(np.float32, copy=False)) for site in sites}
        # vLLM multiplies by layers with one input in one kernel, which has one global scale.
        scaled = (
            as_rounded(x, s.quantizer, -2, self.threads) for s, x in stacks.items() if s.quantizer.has_global_scale
        )
        amax = max((max(x.max(), -x.min()) for x in scaled), default=0)
        gains = {site: np.broadcast_to(self.gains.of(site.use), _shape(site)) for site in sites}
        scales = {site: _global_scale(site.quantizer, amax) for site in sites}
        found: dict[Site, list[dict[str, Array]]] = {site: [] for site in sites}
        for number in range(max(map(len, stacks.values()))):
            feedback_for = functools.cache(partial(self._feedback, inputs.moments(number) if inputs else None))
            for site in [site for site in sites if number < len(stacks[site])]:
                weights, gain = stacks[site][number], _by_depth(site, gains[site])[number]
                found[site].append(self._round_matrix(site, weights, gain, scales[site], feedback_for))
        for site, matrices in found.items():
            parts = {name: _as_operand(site, np.stack([each[name] for each in matrices])) for name in matrices[0]}
            self.parts[self.names[site]] = parts | scales[site]

    def _round_matrix(
        self, site: Site, weights: Array, gain: Array, scale: Arrays, feedback_for: Callable[..., GptqFactor]
    ) -> dict[str, Array]:
        """Trusts the calibration data less and less, until the weights stay near where they were."""
        how, error = site.quantizer, WeightError(site, self.threads)
        limit = MOST_AFTER_FIT * error.of_nearest(weights / gain)
        rounder = MatrixRounder(how, site.block[-3 - site.summed_axis], scale)
        to_round = as_rounded(weights, how, -2, self.threads)
        for noise in NOISE_SHARES:
            feedback = feedback_for(
                len(weights), searched_block(how, site.block[site.summed_axis]), how.error_feedback, how.rotate, noise
            )
            parts = rounder.parts(to_round, feedback)
            if error.of_parts({**parts, **scale}, weights, gain) <= limit:
                break
        return parts

    def _feedback(
        self, moments: Moments | None, depth: int, block: int | None, passes_errors: bool, rotates: bool, noise: float
    ) -> GptqFactor:
        if moments is None or noise == math.inf:
            return GptqFactor(Moments.of_nothing(depth), block, True, self.threads)
        moments = moments.rotated(self.threads) if rotates else moments
        return GptqFactor(moments, block, not passes_errors, self.threads, noise)

    def _is_worse_than_nearest(self, wide: Stream, ours: Stream) -> bool:
        graph = self.pieces.program.main
        if not (outputs := float_outputs(graph)):
            return False
        unfitted = self._stream(self.feeds[:: self._stride], self.weights, self._nearest)
        streams = wide, unfitted, ours
        for stream in (wide, ours):
            stream.thin_out(self._stride)
        for values in progress(self.layers, "comparing with nearest rounding"):
            for _ in unfitted.run(values):
                pass
        has_logits = (
            any(op.head for op in graph.all(nn.MatmulOp))
            and [spec_of(value).rank for value in self.pieces.outputs.values()] == [2]
            and [*outputs.values()] == [F32]
        )
        nearest, fitted = (
            Predictions(self.threads) if has_logits else Distance(outputs, self.threads) for _ in range(2)
        )
        for results in zip(
            *(stream.run([self.pieces.outputs[name] for name in outputs]) for stream in streams), strict=True
        ):
            wanted, *found = (dict(zip(outputs, arrays, strict=True)) for arrays in results)
            if all(each[name].shape == wanted[name].shape for each in found for name in wanted):
                nearest.add(found[0], wanted)
                fitted.add(found[1], wanted)
        return not fitted.error <= nearest.error

    # The elements of a site's weights, in each of their forms.

    def _smoothed(self, site: Site) -> Array:
        values = self.pieces.evaluate(site.value, self.weights)
        element = site.op.operand_specs[site.operand].element
        assert isinstance(element, Wide)
        check_values(f"{site.op.at!r}: the weight", in_pieces(values), element, finite=True)
        return self.gains.applied(site.use, values)

    def _fitted(self, site: Site) -> Array:
        """A loop also runs the layers that come later in it, which are not rounded yet."""
        if self.names[site] not in self.parts:
            return self._smoothed(site)
        owner = self.sharers[self.names[site]][0]
        values = self._dequantized(owner, self.parts[self.names[site]])
        return values if site.value is owner.value else values.T

    def _nearest(self, site: Site) -> Array:
        return self._dequantized(site, self._nearest_parts(site))

    def _nearest_parts(self, site: Site) -> dict[str, Array]:
        values = self.pieces.evaluate(site.value, self.weights).astype(np.float32, copy=False)
        values = as_rounded(values, site.quantizer, site.summed_axis, self.threads)
        return nearest_parts(values, site.quantizer, site.block, self.threads)

    def _dequantized(self, site: Site, parts: Arrays) -> Array:
        values = values_of(parts, site.quantizer, site.block, site.summed_axis, self.threads)
        return values.astype(site.op.operand_specs[site.operand].element.storage, copy=False)


def _global_scale(how: Quantizer, amax: float) -> dict[str, Array]:
    """As a part, if the format has one. It leaves room for the largest candidate."""
    if not how.has_global_scale:
        return {}
    scale = float(amax) * float(scale_ratios(how).max()) / (how.rule.target * how.scale_element.largest)
    return {Part.GLOBAL_SCALE: np.array(max(scale, 2.0**-126) if scale else 1, np.float32)}


def _shape(site: Site) -> tuple[int, ...]:
    return dims.concrete(site.op.operand_specs[site.operand].shape, {})


def _by_depth(site: Site, values: Array) -> Array:
    """An operand as [matrices, K, N]."""
    matrices = values.reshape(-1, *values.shape[-2:])
    return matrices if site.summed_axis == -2 else matrices.swapaxes(1, 2)


def _as_operand(site: Site, stack: Array) -> Array:
    """The inverse of `_by_depth`, for any of its parts."""
    matrices = stack if site.summed_axis == -2 else stack.swapaxes(1, 2)
    return np.ascontiguousarray(matrices).reshape(*_shape(site)[:-2], *matrices.shape[1:])
