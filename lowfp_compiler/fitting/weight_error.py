"""How far rounding moves a matrix of weights. That is the layer's error on inputs that are all equally large.

Channels that are near zero in calibration may be large on other data, so a fit may move the weights only a little
further than nearest rounding does.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lowfp_compiler.driver.snippets import compiled, dequantize, symbolic
from lowfp_compiler.fitting.products import rotated
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.numerics.sites import Site
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes.spec import BlockShape, Part

# The most error, as a multiple of nearest rounding's: after smoothing alone, and after the whole fit.
MOST_AFTER_SMOOTHING, MOST_AFTER_FIT = 1.3, 1.6


@dataclass(frozen=True)
class WeightError:
    """Takes [K, N] matrices of a site. `gain` is what smoothing has multiplied them by, which the error leaves out."""

    site: Site
    threads: int

    @property
    def _block(self) -> BlockShape:
        return self.site.block[self.site.summed_axis], self.site.block[-3 - self.site.summed_axis]

    def of_parts(self, parts: Mapping[str, Array], smoothed: Array, gain: Array | float) -> float:
        values = values_of(parts, self.site.quantizer, self._block, -2, self.threads)
        values -= smoothed
        values /= gain
        return float(np.sqrt(np.einsum("kn,kn->", values, values, dtype=float)))

    def of_nearest(self, smoothed: Array, gain: Array | float = 1) -> float:
        values = as_rounded(np.ascontiguousarray(smoothed), self.site.quantizer, -2, self.threads)
        return self.of_parts(nearest_parts(values, self.site.quantizer, self._block, self.threads), smoothed, gain)


def as_rounded(weights: Array, how: Quantizer, summed_axis: int, threads: int) -> Array:
    """The values that get the codes."""
    return rotated(weights, summed_axis, threads, is_weight=True) if how.rotate else weights


def values_of(parts: Mapping[str, Array], how: Quantizer, block: BlockShape, summed_axis: int, threads: int) -> Array:
    """The weights that parts stand for, with any rotation undone."""
    values = dequantize(quantized_spec(parts[Part.CODES].shape, how, block), parts, threads)
    return rotated(values, summed_axis, threads, is_weight=False) if how.rotate else values


def nearest_parts(values: Array, how: Quantizer, block: BlockShape, threads: int) -> dict[str, Array]:
    return compiled(_quantizing, how.fitted(False), block).run({"x": values}, threads)


def _quantizing(builder: Builder, how: Quantizer, block: BlockShape) -> dict[str, Tensor]:
    x = builder.input("x", symbolic(len(block)))
    return builder.quantize(x, how, block, asymmetric=how.is_unsigned_integer).plain_parts()
