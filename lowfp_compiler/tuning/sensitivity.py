"""Estimates the size and the error of each layer at each precision, from compiled runs.

Running the whole model for every pair of layer and precision is too slow. So the model runs once for each layer, with
only that layer's weights quantized. That gives the layer's gain: the model's error divided by the error at the layer's
own output. A precision's cost is the gain times the layer's own error, which takes a run of that layer alone.
"""

import glob
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from lowfp_compiler.calibration.trial import Trial, packed_bytes
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.probe import Probe
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import Array, Arrays
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values
from lowfp_compiler.numerics.sites import Site, find_sites, weight_names, weights_block
from lowfp_compiler.passes.pipeline import PassOptions, advance
from lowfp_compiler.progress import log, progress
from lowfp_compiler.recipes.recipe import Override, Precision, Quantizer, Recipe
from lowfp_compiler.runtime.abi import PAGE_BYTES
from lowfp_compiler.runtime.cache import recall, remember
from lowfp_compiler.runtime.keys import key_of
from lowfp_compiler.shapes import dims
from lowfp_compiler.tuning.layer_times import layer_seconds
from lowfp_compiler.tuning.subject import ModelUnderTest

WIDE = "wide"
# Use only as many feeds as fit in this many multiply-adds, but at least one.
MOST_WORK = 2**34
# Trials round to nearest. Fitting leaves about this share of that squared error, on other data than its own.
FITTED_SHARE = 0.4
# A trial takes about this many of a layer's weights, in runs of so many columns.
SAMPLED_WEIGHTS, SAMPLED_RUN = 2**21, 32

# The name patterns of layers that must get the same precision.
Unit: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    """One precision for one layer. `cost` estimates its part of the model's error, in `ModelUnderTest.cost`'s units.

    `size` is in bytes. `seconds` is measured only for a search that minimizes time.
    """

    candidate: str
    size: int
    cost: float
    seconds: float = 0.0


@dataclass(frozen=True)
class TuningConstraints:
    """What a recipe is for. It takes only the precisions that `holds` allows for a layer's weights.

    With `ties_siblings`, layers that read one input get one precision, and so do all experts. With `ties_tables`, so
    do an embedding table and the head that is tied to it, which are then stored once.
    """

    holds: Callable[[Site, Precision], bool] = lambda site, precision: True
    ties_siblings: bool = False
    ties_tables: bool = False
    minimizes_time: bool = False


class NoLayers(LowfpError):
    """There is nothing to choose a precision for."""


class Layers:
    """The sites of all unquantized weights that some candidate suits, embedding tables and heads included."""

    def __init__(
        self, subject: ModelUnderTest, candidates: Mapping[str, Precision], purpose: TuningConstraints
    ) -> None:
        for name, candidate in candidates.items():
            if candidate.weights is None or (isinstance(candidate, Recipe) and candidate.whole_model_keys):
                problem = "must give one precision for weights, with no layers, kv_cache or +attn"
                raise LowfpError(f"the candidate {name!r} {problem}")
        self.subject, self.candidates, self.purpose = subject, candidates, purpose
        self.program = advance(subject.program.copy(), PassOptions(), "smooth")
        self.units: dict[Unit, list[Site]] = {}
        self.allowed: dict[Unit, list[str]] = {}
        for unit, sites in (every := _units(self.program, purpose)).items():
            if names := [name for name, how in candidates.items() if all(purpose.holds(site, how) for site in sites)]:
                self.units[unit], self.allowed[unit] = sites, names
        if not self.units:
            raise NoLayers("the model has no wide weights to choose a precision for, or no candidate suits the purpose")
        weights = self.program.main.all(nn.WeightOp)
        packed = {op for sites in every.values() for site in sites for op in backward_slice(site.value)}
        self.parameters = dims.evaluate(sum(op.spec.size for op in weights), {})
        self.other_bytes = sum(op.spec.packed_bytes for op in weights if op not in packed)
        self.other_bytes += sum(_size(sites, None) for unit, sites in every.items() if unit not in self.units)
        # Experts' records begin at a page.
        self.other_bytes += PAGE_BYTES if any(op.routed for op in self.program.main.all(nn.MatmulOp)) else 0

    def size(self, unit: Unit, name: str) -> int:
        return _size(self.units[unit], self.candidates.get(name))

    def measure(self) -> dict[Unit, list[Choice]]:
        """Each unit's choices. The first leaves it unquantized. The cache keeps them, but not their times."""
        sites = [site for group in self.units.values() for site in group]
        subject = self.subject.on(_affordable(self.subject, sites))
        shapes = [{name: array.shape for name, array in feed.items()} for feed in subject.feeds]
        arrays = [*self.program.used_weights().values(), *(array for feed in subject.feeds for array in feed.values())]
        key = key_of(["choices", self.program, self.allowed, self.candidates, shapes], arrays)
        if not self.purpose.minimizes_time and (kept := recall(key)):
            return {unit: [Choice(*each) for each in listed] for unit, listed in zip(self.units, kept, strict=True)}
        log(f"measuring {len(self.units)} layers at {len(self.candidates)} precisions")
        choices = self._measured(subject, sites)
        remember(key, [[[each.candidate, each.size, each.cost] for each in listed] for listed in choices.values()])
        return choices

    def _measured(self, subject: ModelUnderTest, sites: list[Site]) -> dict[Unit, list[Choice]]:
        values = [value for site in sites for value in (*site.op.operands, site.op.result)]
        probe, coarsest = Probe(self.program, values, subject.threads), Precision(_coarsest(self.candidates))
        errors: dict[object, float] = defaultdict(float)
        seconds: dict[Trial, dict[str, float]] = defaultdict(dict)
        for found in map(probe, subject.feeds):
            for unit in progress(self.units, "measuring layers"):
                precisions = {name: self.candidates[name] for name in self.allowed[unit]}
                for site in self.units[unit]:
                    operands, result = [found[value] for value in site.op.operands], found[site.op.result]
                    error_of = _error_of(site, operands, result, subject.threads)
                    errors[site] += error_of(coarsest)
                    has_inputs = site.operand == 1 and not _is_tied(site, self.units[unit])
                    for name, precision in precisions.items():
                        is_fitted = precision.weights and precision.weights.error_feedback and has_inputs
                        errors[site, name] += error_of(precision) * (FITTED_SHARE if is_fitted else 1)
                    if self.purpose.minimizes_time and not precisions.keys() <= seconds[wide := _trial(site)].keys():
                        timed = precisions | {WIDE: Precision()}
                        calls, weights_at = list(wide.calls(operands, result)), (site.operand, _stored(site))
                        once = layer_seconds(subject, wide, calls[0][1], weights_at, timed) if calls else {}
                        seconds[wide] |= {name: time * len(calls) for name, time in once.items()}

        def choice(unit: Unit, name: str, gain: float) -> Choice:
            group = self.units[unit]
            time = sum(seconds[_trial(site)].get(name, 0) for site in group)
            return Choice(name, self.size(unit, name), gain * sum(errors[site, name] for site in group), time)

        weights = {site.use: probe.constants[site.value] for site in sites}
        outputs = self.program.main.data_outputs
        model = Probe(self.program, list(outputs.values()), subject.threads, replaced=weights.keys())

        def run(inputs: Arrays) -> Arrays:
            found = model(inputs, disturbed)
            return {name: found[value] for name, value in outputs.items()}

        choices = {}
        for unit in progress(self.units, "measuring sensitivity"):
            group, disturbed = self.units[unit], dict(weights)
            for site in group:
                disturbed[site.use] = _trial(site, coarsest).rounded(site.operand, weights[site.use], subject.threads)
            own = sum(errors[site] for site in group)
            gain = subject.cost(subject.compare(run).error) / own if own else 0.0
            narrow = [choice(unit, name, gain) for name in self.allowed[unit]]
            choices[unit] = [choice(unit, WIDE, 0), *(each for each in narrow if math.isfinite(each.cost))]
        return choices


def _units(program: Program, purpose: TuningConstraints) -> dict[Unit, list[Site]]:
    """A recipe matches layers by name, so layers that share one must get the same precision."""
    constant, named = constant_values(program.main), defaultdict(list)
    if not program.main.all(nn.MatmulOp):
        return {}
    for site in find_sites(program.main, Recipe(layers=(Override(Quantizer("e4m3"), match="*"),))):
        names = weight_names(site.op, constant)
        if names and site.value in constant and site.op.result not in constant:
            named[glob.escape(site.op.at or names[0])].append(site)
    tables = {_source(site) for site, *_ in named.values() if isinstance(site.op, nn.GatherOp)}
    siblings: dict[object, list[str]] = defaultdict(list)
    for pattern, (first, *_) in named.items():
        is_expert = isinstance(first.op, nn.MatmulOp) and first.op.routed
        tie = None if is_expert else first.op.operands[1 - first.operand]
        is_table = purpose.ties_tables and _source(first) in tables
        siblings[_source(first) if is_table else tie if purpose.ties_siblings else pattern].append(pattern)
    return {tuple(unit): [site for pattern in unit for site in named[pattern]] for unit in siblings.values()}


def _source(site: Site) -> nn.TensorOp:
    return nn.producer(site.value, behind=lambda op: isinstance(op, nn.TransposeOp) or nn.is_function(op, "cast"))


def _is_tied(site: Site, unit: list[Site]) -> bool:
    """Whether it is a table whose head is in the unit, or that head."""
    return any(type(other.op) is not type(site.op) and _source(other) is _source(site) for other in unit)


def _size(unit: list[Site], precision: Precision | None) -> int:
    """A narrow table reads the panels of the head that is tied to it."""
    sites = [site for site in unit if not (precision and site.operand == 0 and _is_tied(site, unit))]
    return sum(packed_bytes(_trial(site, precision), site.operand, _stored(site)) for site in sites)


def _coarsest(candidates: Mapping[str, Precision]) -> Quantizer:
    quantizers = [precision.weights for precision in candidates.values() if precision.weights]
    return min(quantizers, key=lambda how: (how.half or how.element).bits)


def _trial(weights: Site, precision: Precision | None = None) -> Trial:
    if precision is None or precision.weights is None:
        return Trial.of(weights.op, [])
    sites = [replace(weights, quantizer=precision.weights.fitted(False))]
    if (how := precision.activations) and isinstance(weights.op, nn.MatmulOp):
        if how.follows_weights:
            how = replace(how, block=(1, weights_block(weights.value, weights.summed_axis, precision.weights)))
        sites.append(Site(weights.op, 1 - weights.operand, weights.operand - 2, how, is_weight=False))
    return Trial.of(weights.op, sites)


def _error_of(site: Site, operands: list[Array], result: Array, threads: int) -> Callable[[Precision], float]:
    """Gives the layer's squared error at any precision. Of a large matrix, it takes a few runs of columns."""
    size, columns = operands[site.operand].size, result.shape[-1]
    if site.operand != 1 or size < 2 * SAMPLED_WEIGHTS or columns < 4 * SAMPLED_RUN:
        return lambda precision: _trial(site, precision).squared_error(operands, result, threads)
    count = max(2, columns * SAMPLED_WEIGHTS // size // SAMPLED_RUN)
    taken = (np.arange(count)[:, None] * (columns // count) + np.arange(SAMPLED_RUN)).reshape(-1)
    sample, wanted = [operands[0], operands[1].take(taken, -1), *operands[2:]], result.take(taken, -1)
    share = len(taken) / columns
    return lambda precision: _trial(site, precision).narrowed(len(taken)).squared_error(sample, wanted, threads) / share


def _stored(site: Site) -> Element:
    """The type that the weights have in the source."""
    sources = [op.spec for op in backward_slice(site.value) if isinstance(op, nn.WeightOp)]
    return sources[0].element if len(sources) == 1 else site.op.operand_specs[site.operand].element


def _affordable(subject: ModelUnderTest, sites: list[Site]) -> list[Arrays]:
    work = sum(site.op.work for site in sites if isinstance(site.op, nn.MatmulOp))
    taken, done = list[Arrays](), 0
    for inputs in subject.feeds:
        sizes = subject.wide.executable.signature.sizes(inputs)
        # A size that data decides counts as the largest one of the inputs.
        done += dims.evaluate(work, dict.fromkeys(dims.symbols(work), max(sizes.values(), default=1)) | sizes)
        if taken and done > MOST_WORK:
            break
        taken.append(inputs)
    return taken
