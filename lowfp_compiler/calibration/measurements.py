"""Measures what a recipe takes from data: smoothing factors, tapers, fitted weights and the ranges of static scales."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any, TypeVar

import numpy as np

from lowfp_compiler.calibration import histograms
from lowfp_compiler.calibration.tapers import choose_tapers
from lowfp_compiler.calibration.trial import Trial
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.probe import Probe
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.mapping import spill
from lowfp_compiler.fitting.fit import fit
from lowfp_compiler.formats.taper_search import FittedFormat
from lowfp_compiler.formats.wide import Array, Arrays
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program, set_module_attribute
from lowfp_compiler.ir.rewriting import scope_of
from lowfp_compiler.ir.subgraph import Summary
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.site_rounding import Calibrated
from lowfp_compiler.numerics.sites import Site, find_sites
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.passes.precision.apply_recipe import quantize_sites
from lowfp_compiler.passes.precision.measurements import FittedWeights, Range, SmoothingGroup
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.recipes.recipe_file import to_json

T = TypeVar("T")
# The HiFloat8 paper multiplies a tensor by 2^-4 to 2^5 before it casts. On a tie, the first of these wins.
SEARCH_EXPONENTS = sorted(range(-4, 6), key=abs)


def with_recipe(options: PassOptions, recipe: Recipe, feeds: Sequence[Arrays], threads: int) -> PassOptions:
    """The options that apply `recipe` to one program."""
    is_measured = feeds or recipe.is_fitted or recipe.is_adaptive or any(each.smoothing for each in recipe.precisions)
    return replace(options, recipe=to_json(recipe), measurements=Runs(recipe, feeds, threads) if is_measured else None)


class Runs:
    """The `Measurements` of one program. It keeps them, since printing or verifying runs the stages again."""

    def __init__(self, recipe: Recipe, feeds: Sequence[Arrays], threads: int) -> None:
        self._recipe, self._feeds, self._threads = recipe, feeds, threads
        self._results: dict[Callable[..., Any], Any] = {}

    def _once(self, measure: Callable[..., T], *arguments: Any) -> T:
        if measure not in self._results:
            self._results[measure] = measure(*arguments, self._threads)
        found: T = self._results[measure]
        return found

    @property
    def has_used_feeds(self) -> bool:
        return bool(self._results.keys() - {choose_tapers})

    def forget_feeds(self) -> None:
        self._feeds = ()

    def smoothing_factors(self, program: Program, groups: Sequence[SmoothingGroup]) -> list[Array]:
        return self._once(_smoothing_factors, program, groups, self._feeds)

    def tapers(self, program: Program, sites: Sequence[Site]) -> list[FittedFormat]:
        return self._once(choose_tapers, program, sites)

    def fitted(self, program: Program, sites: Sequence[Site]) -> FittedWeights:
        return self._once(fit, program, sites, self._feeds)

    def ranges_between_layers(self, program: Program, sites: Sequence[Site]) -> list[Range]:
        return list(self._once(_from_statistics, program, sites, self._feeds).values())

    def ranges(self, program: Program, sites: Sequence[Site]) -> list[Range]:
        return self._once(_ranges, program, self._recipe, sites, self._feeds)


def _finite(op: nn.TensorOp, amax: Array) -> Array:
    if not np.isfinite(amax).all():
        raise LowfpError(f"{op.at!r}: its input was {amax.max()} during calibration; check the calibration feeds")
    return amax


def _smoothing_factors(
    program: Program, groups: Sequence[SmoothingGroup], feeds: Sequence[Arrays], threads: int
) -> list[Array]:
    if not feeds:
        raise LowfpError("smoothing needs `calibration` inputs")

    def amax_by_k(axis: int) -> Probe:
        def summary(x: Tensor) -> Tensor:
            return abs(x).max([other for other in range(x.rank) if other != x.axis(axis)], keepdims=False)

        operands = [op.operands[-1 - axis] for group in groups for op in group.matmuls]
        return Probe(program, operands, threads, Summary(summary, "max"))

    inputs, weights = list(map(amax_by_k(-1), progress(feeds, "smoothing"))), amax_by_k(-2).constants
    factors = []
    for group in groups:
        first = group.matmuls[0]
        x = _finite(first, np.max([found[first.operands[0]] for found in inputs], 0, initial=0))
        w = np.max([weights[op.operands[1]] for op in group.matmuls], 0, initial=0)
        # Clamp from below: a channel that is zero on the calibration data may not be on other inputs.
        x, w = (np.maximum(side / max(side.max(initial=0), 1e-30), 2.0**-10, dtype=float) for side in (x, w))
        factors.append((x**group.alpha / w ** (1 - group.alpha)).astype(np.float32))
    return factors


def _ranges(
    program: Program, recipe: Recipe, sites: Sequence[Site], feeds: Sequence[Arrays], threads: int
) -> list[Range]:
    ranges = _from_statistics(program, sites, feeds, threads)
    if any(site.quantizer.calibration == "search" for site in sites):
        _search(program, recipe, ranges, feeds, threads)
    return list(ranges.values())


def _from_statistics(
    program: Program, sites: Sequence[Site], feeds: Sequence[Arrays], threads: int
) -> dict[Site, Range]:
    """Each site's range, from runs of the unquantized graph, clipped by percentile or least error if it asks."""
    if not feeds:
        raise LowfpError(f"{sites[0].op.at!r}: static scales need `calibration` inputs, or a `scale` in the recipe")

    def extents(x: Tensor) -> Tensor:
        """How far the values reach below zero, and above it."""
        return x.builder.concat([side.max().reshape(1) for side in (-x.widened(), x.widened())], 0)

    probe = Probe(program, [site.value for site in sites], threads, Summary(extents, "max"))
    runs = [probe(feed) for feed in progress(feeds, "calibrating")]
    for site in sites:
        if scope_of(site.op) is not program.main.block and all(np.isneginf(found[site.value]).all() for found in runs):
            raise LowfpError(f"{site.op.at!r} never ran during calibration; add feeds that reach it")
    reach = {site: _finite(site.op, np.max([found[site.value] for found in runs], 0, initial=0)) for site in sites}
    amax = {site: float(abs(reach[site].max())) for site in sites}
    if clipped := [site for site in sites if site.quantizer.calibration in ("percentile", "mse")]:
        counts = dict.fromkeys((site.value for site in clipped), np.zeros(histograms.BINS, np.int64))
        probe = Probe(program, list(counts), threads, Summary(histograms.bin_of))
        for found in map(probe, progress(feeds, "counting")):
            counts = {value: total + histograms.count(found[value]) for value, total in counts.items()}
        for site in clipped:
            how, seen = site.quantizer, counts[site.value]
            if how.calibration == "mse":
                amax[site] = histograms.least_error_clip(seen, amax[site], how, threads)
            else:
                amax[site] = min(amax[site], histograms.percentile(seen, how.percentile))
    return {site: _range(site.quantizer, amax[site], *reach[site].tolist()) for site in sites}


def _range(how: Quantizer, amax: float, below: float, above: float) -> Range:
    if not (how.is_unsigned_integer and min(below, amax) > 0):
        return Range(amax, 0)
    below, above = min(below, amax), min(above, amax)
    return Range(below + above, round(below / (below + above) * how.top_code))


def _search(program: Program, recipe: Recipe, ranges: dict[Site, Range], feeds: Sequence[Arrays], threads: int) -> None:
    """Updates `ranges` with the scales that bring each layer's output closest to its unquantized output.

    Layers are searched in order, each on the output of the quantized layers before it.
    """
    all_sites = find_sites(program.main, recipe)
    by_layer = {op: list(sites) for op, sites in groupby(all_sites, lambda site: site.op)}
    searched = [op for op, sites in by_layer.items() if any(site.quantizer.calibration == "search" for site in sites)]
    wide = Probe(program, [op.result for op in searched], threads)
    references = [spill((str(n), found[op.result]) for n, op in enumerate(searched)) for found in map(wide, feeds)]

    # With every amax an input, one compiled graph serves the whole search.
    quantized, twins = program.copy_with_twins()
    operands = {op: list(twins[op].operands) for op in searched}
    amax, zero_points = {s: each.amax for s, each in ranges.items()}, {s: each.zero_point for s, each in ranges.items()}
    names = {site: f"searched amax {number}" for number, site in enumerate(amax)}

    originals = {(twins[site.op], site.operand): site for site in amax}

    def as_input(builder: Builder, twin: Site) -> Calibrated:
        site = originals[twin.op, twin.operand]
        return Calibrated(builder.input(names[site], ()), zero_points[site])

    quantize_sites(quantized.main, recipe, as_input)
    set_module_attribute(quantized.module, "stage", "apply-recipe")
    probe = Probe(quantized, [value for values in operands.values() for value in values], threads)

    for number, op in enumerate(progress(searched, "searching scales")):
        trial, sites = Trial.of(op, by_layer[op], zero_points), [site for site in by_layer[op] if site in amax]
        choices = [
            dict(zip(sites, each, strict=True)) for each in product(*(_amax_candidates(s, amax[s]) for s in sites))
        ]
        scales = {names[site]: np.array(value, np.float32) for site, value in amax.items()}
        errors = np.zeros(len(choices))
        for inputs, reference in zip(feeds, references, strict=True):
            found = probe({**inputs, **scales})
            arrays = [found[value] for value in operands[op]]
            for index, choice in enumerate(choices):
                sides = {site.operand: value for site, value in choice.items()}
                errors[index] += trial.squared_error(
                    arrays, reference[str(number)], threads, (sides.get(0, 1), sides.get(1, 1))
                )
        amax |= choices[int(np.nan_to_num(errors, nan=np.inf).argmin())]
    ranges |= {site: Range(amax[site], zero_points[site]) for site in ranges}


def _amax_candidates(site: Site, amax: float) -> list[float]:
    how = site.quantizer
    return (
        [how.rule.target * 2.0**-exponent for exponent in SEARCH_EXPONENTS] if how.calibration == "search" else [amax]
    )
