"""Chooses a tapered format for each layer whose weights are `adaptive`."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.probe import Runner
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.taper_search import FittedFormat, Magnitudes, best_taper
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.numerics.sites import Site
from lowfp_compiler.progress import progress
from lowfp_compiler.shapes.spec import BlockShape

# Layers share a kernel only if they share a format, so a model gets this many at most for each width.
MOST_TAPERS = 3
SAMPLES = 2**13
# AVX2 decodes an 8-bit taper quickly if each eight of its values are evenly spaced. For weights, that costs little.
LEAST_MANTISSA = {8: 3}


def choose_tapers(program: Program, sites: Sequence[Site], threads: int) -> list[FittedFormat]:
    if any(op.trained for op in program.main.all(nn.InputOp)):
        raise LowfpError("`adaptive` fits weights that never change; to train, name a format from lowfp.fit_format")
    runner, chosen = Runner(threads), dict[object, FittedFormat]()
    for bits in {site.quantizer.element.bits for site in sites}:
        distinct = {_key(site): site for site in sites if site.quantizer.element.bits == bits}.values()
        layers = [
            _sample(runner.constants([site.value], program.weights)[0], site.block)
            for site in progress(list(distinct), "fitting tapers")
        ]
        chosen |= dict(zip(map(_key, distinct), _shared_tapers(layers, bits), strict=True))
    return [chosen[_key(site)] for site in sites]


def _key(site: Site) -> tuple[SSAValue, int]:
    """Equal for a table and the head that is tied to it, so that they still share their codes."""
    op = nn.producer(site.value)
    return op.operands[0] if isinstance(op, nn.TransposeOp) else site.value, site.quantizer.element.bits


def _sample(weights: Array, block: BlockShape) -> Magnitudes:
    """Some magnitudes, each over its block's largest. Their weights make an error count as a share of the layer's."""
    if weights.size == 0:
        return Magnitudes(np.zeros(0))
    sizes = [size or whole for size, whole in zip(block, weights.shape, strict=True)]
    amax = magnitudes = np.nan_to_num(abs(weights).astype(np.float32, copy=False), copy=False, posinf=0)
    for axis, size in enumerate(sizes):
        if size == amax.shape[axis]:
            amax = amax.max(axis, keepdims=True)
        elif size > 1:
            amax = np.maximum.reduceat(amax, np.arange(0, amax.shape[axis], size), axis)
    drawn = np.random.default_rng(0).choice(weights.size, min(SAMPLES, weights.size), replace=False)
    places = np.unravel_index(drawn, weights.shape)
    values = magnitudes[places].astype(np.float64)
    largest = amax[tuple(place // size for place, size in zip(places, sizes, strict=True))].astype(np.float64)
    return Magnitudes(values / np.where(largest > 0, largest, 1), largest**2 / ((values**2).sum() or 1))


def _shared_tapers(layers: Sequence[Magnitudes], bits: int) -> list[FittedFormat]:
    """Groups the layers by how far their largest weights stand out, and fits each group. Each layer takes the best."""
    by_peak = np.argsort([layer.weights.sum() for layer in layers])
    tapers = []
    for group in np.array_split(by_peak, min(MOST_TAPERS, len(layers))):
        values, weights = zip(*((layers[n].values, layers[n].weights) for n in group), strict=True)
        pooled = Magnitudes(np.concatenate(values), np.concatenate(weights))
        tapers.append(best_taper(pooled, bits, LEAST_MANTISSA.get(bits, 0)))
    return [min(tapers, key=layer.error) for layer in layers]
