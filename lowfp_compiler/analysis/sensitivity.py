"""Estimates the size and the error of each layer at each precision, from compiled runs.

Running the whole model for every pair of layer and precision is too slow. So the model runs once for each layer, with
only that layer's weights quantized. That gives the layer's gain: the model's error divided by the error at the layer's
own output. A precision's cost is the gain times the layer's own error, which takes a run of that layer alone.
"""

import glob
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lowfp_compiler.analysis.probe import Arrays, Probe
from lowfp_compiler.analysis.subject import Subject
from lowfp_compiler.analysis.trial import Trial, packed_bytes
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values, remove_dead
from lowfp_compiler.numerics.sites import (
    Site,
    find_sites,
    weight_names,
)
from lowfp_compiler.passes.pipeline import PassOptions, advance
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import Override, Precision, Quantizer, Recipe
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Spec

WIDE = "wide"
# Use only as many feeds as fit in this many multiply-adds, but at least one.
MOST_WORK = 2**34


@dataclass(frozen=True)
class Choice:
    """One precision for one layer. `cost` estimates its part of the model's error, in `Subject.cost`'s units."""

    candidate: str
    size: int
    cost: float


def measure(subject: Subject, candidates: Mapping[str, Precision]) -> dict[str, list[Choice]]:
    """Maps each layer's name pattern to its choices. The first choice leaves the layer unquantized."""
    program = advance(subject.program.copy(), PassOptions(), "smooth")
    groups = _layers(program)
    sites = [site for group in groups.values() for site in group]
    subject = subject.on(_affordable(subject, sites))
    probe = Probe(program, [value for site in sites for value in (*site.op.operands, site.op.result)], subject.threads)
    trials = {(site, name): _trial(site, precision) for site in sites for name, precision in candidates.items()}
    disturbances = {site: _trial(site, Precision(_coarsest(candidates))) for site in sites}
    errors: dict[object, float] = defaultdict(float)
    for found in map(probe, subject.feeds):
        for site in progress(sites, "measuring layers"):
            operands, result = [found[value] for value in site.op.operands], found[site.op.result]
            errors[site] += disturbances[site].squared_error(operands, result, subject.threads)
            for name in candidates:
                errors[site, name] += trials[site, name].squared_error(operands, result, subject.threads)

    weights = {_input_name(number): probe.constants[site.value] for number, site in enumerate(sites)}
    executable = Compilation(_with_weights_as_inputs(program, sites), PassOptions(), subject.threads).executable
    choices = {}
    for pattern in progress(groups, "measuring sensitivity"):
        group, disturbed = groups[pattern], dict(weights)
        for site in group:
            name = _input_name(sites.index(site))
            disturbed[name] = disturbances[site].rounded(site.operand, weights[name], subject.threads)
        own = sum(errors[site] for site in group)
        gain = subject.cost(subject.error(executable, disturbed)) / own if own else 0.0
        choices[pattern] = [Choice(WIDE, sum(_size(site, _trial(site, Precision())) for site in group), 0.0)]
        for name in candidates:
            cost = gain * sum(errors[site, name] for site in group)
            if math.isfinite(cost):
                choices[pattern].append(Choice(name, sum(_size(site, trials[site, name]) for site in group), cost))
    return choices


def _layers(program: Program) -> dict[str, list[Site]]:
    """The sites of all unquantized weights, embedding tables and heads included, grouped by layer name.

    A recipe matches layers by name, so layers that share one must get the same precision.
    """
    constant, groups = constant_values(program.main), defaultdict(list)
    if not program.main.all(nn.MatmulOp):
        return {}
    for site in find_sites(program.main, Recipe(layers=(Override(Quantizer("e4m3"), match="*"),))):
        names = weight_names(site.op, constant)
        if names and site.value in constant and site.op.result not in constant:
            groups[glob.escape(site.op.at or names[0])].append(site)
    return groups


def _coarsest(candidates: Mapping[str, Precision]) -> Quantizer:
    quantizers = [precision.weights for precision in candidates.values() if precision.weights]
    return min(quantizers, key=lambda how: (how.half or how.element).bits)


def _trial(weights: Site, precision: Precision) -> Trial:
    sites = [replace(weights, quantizer=precision.weights)] if precision.weights else []
    if precision.activations and isinstance(weights.op, nn.MatmulOp):
        other = 1 - weights.operand
        sites.append(Site(weights.op, other, -1 - other, precision.activations, is_weight=False))
    return Trial.of(weights.op, sites)


def _size(site: Site, trial: Trial) -> int:
    sources = [op.spec for op in backward_slice(site.value) if isinstance(op, nn.WeightOp)]
    stored: Element = sources[0].element if len(sources) == 1 else site.op.operand_specs[site.operand].element
    return packed_bytes(trial, site.operand, stored)


def _affordable(subject: Subject, sites: list[Site]) -> list[Arrays]:
    work = sum(site.op.work for site in sites if isinstance(site.op, nn.MatmulOp))
    taken, done = list[Arrays](), 0
    for inputs in subject.feeds:
        done += dims.evaluate(work, subject.wide.executable.signature.sizes(inputs))
        if taken and done > MOST_WORK:
            break
        taken.append(inputs)
    return taken


def _input_name(number: int) -> str:
    return f"disturbed weights {number}"


def _with_weights_as_inputs(program: Program, sites: list[Site]) -> Program:
    copy = program.copy()
    twins, builder = dict(zip(program.main.ops, copy.main.ops, strict=True)), Builder(copy.main)
    for number, site in enumerate(sites):
        builder.anchor = twins[site.op]
        spec: Spec = site.op.operand_specs[site.operand]
        twins[site.op].operands[site.operand] = builder.input(_input_name(number), spec.shape, spec.element).value
    remove_dead(copy.main)
    return copy
