"""How far rounding moves a matrix of weights. That is the layer's error on inputs that are all equally large.

Channels that are near zero in calibration may be large on other data, so a fit may move the weights only a little
further than nearest rounding does.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lowfp_compiler.driver.snippets import compiled, dequantize, symbolic
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.numerics.sites import Site
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes.spec import BlockShape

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
        values = dequantize(quantized_spec(smoothed.shape, self.site.quantizer, self._block), parts, self.threads)
        values -= smoothed
        values /= gain
        return float(np.sqrt(np.einsum("kn,kn->", values, values, dtype=float)))

    def of_nearest(self, smoothed: Array, gain: Array | float = 1) -> float:
        parts = nearest_parts(np.ascontiguousarray(smoothed), self.site.quantizer, self._block, self.threads)
        return self.of_parts(parts, smoothed, gain)


def nearest_parts(values: Array, how: Quantizer, block: BlockShape, threads: int) -> dict[str, Array]:
    return compiled(_quantizing, how.fitted(False), block).run({"x": values}, threads)


def _quantizing(builder: Builder, how: Quantizer, block: BlockShape) -> dict[str, Tensor]:
    x = builder.input("x", symbolic(len(block)))
    return builder.quantize(x, how, block, asymmetric=how.is_unsigned_integer).parts()
