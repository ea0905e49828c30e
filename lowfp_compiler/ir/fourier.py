"""The discrete Fourier transform of the last axis, in about n log n steps for any length.

It works in float64, so its error is far below a float32 result's last bit, and no recipe takes its matmuls for layers.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lowfp_compiler.formats.wide import F64, I64
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# A transform of up to this many points is one matmul.
LARGEST_RADIX = 32


class Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imaginary))

    def times(self, other: "Complex", multiply: Callable[[Tensor, Tensor], Tensor] = operator.mul) -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))

    @property
    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)


def _roots(powers: Tensor, order: Tensor | Dim) -> Complex:
    """exp(-2 pi i * powers / order). Those on the axes are exact."""
    whole = order if isinstance(order, Tensor) else powers.builder.constant(order, I64)
    # Whole quarter turns are taken out in integers. Within an eighth of a turn, Taylor's series soon ends.
    quarters = 4 * powers.apply("rem", powers, whole)
    nearest = (quarters + whole / 2) / whole
    angle = (quarters - nearest * whole).cast(F64) / whole.cast(F64) * (math.pi / 2)
    cos, sin = _series(angle * angle, 0), angle * _series(angle * angle, 1)
    is_odd, is_opposite = ((nearest & bit).ne(0) for bit in (1, 2))
    turned = Complex(is_odd.select(-sin, cos), is_odd.select(-cos, -sin))
    return turned.mapped(lambda x: is_opposite.select(-x, x))


def _series(square: Tensor, first: int) -> Tensor:
    """cos x if `first` is 0, and sin x / x if it is 1."""
    total = square.builder.constant(0, F64)
    for term in reversed(range(9)):
        total = 1 / math.factorial(2 * term + first) - square * total
    return total


def _table(x: Tensor, rows: int, columns: int, order: int) -> Complex:
    return _roots(x.builder.iota(rows).unsqueeze(1) * x.builder.iota(columns), order)


def transform(z: Complex) -> Complex:
    *outer, length = z.real.shape
    if length in (0, 1):
        return z
    if not isinstance(length, int) or (radix := max(n for n in range(1, LARGEST_RADIX + 1) if length % n == 0)) == 1:
        return _as_convolution(z)
    # Cooley and Tukey: the columns of a matrix of `radix` rows, then twiddle factors, then its rows.
    rest = length // radix
    columns = z.mapped(lambda x: x.reshape(*outer, radix, rest).move_axis(-1, -2).reshape(-1, radix))
    columns = columns.times(_table(z.real, radix, radix, radix), operator.matmul)
    if rest > 1:
        columns = columns.mapped(lambda x: x.reshape(*outer, rest, radix)).times(_table(z.real, rest, radix, length))
        columns = transform(columns.mapped(lambda x: x.move_axis(-1, -2))).mapped(lambda x: x.move_axis(-1, -2))
    return columns.mapped(lambda x: x.reshape(*outer, length))


def inverse(z: Complex, forward: Callable[[Complex], Complex] = transform) -> Complex:
    return forward(z.conjugate).conjugate.mapped(lambda x: x / x.shape[-1])


def _as_convolution(z: Complex) -> Complex:
    """Bluestein's algorithm: a convolution with a chirp, by transforms whose length is a power of two."""
    builder, length = z.real.builder, z.real.shape[-1]
    if isinstance(length, int):
        size: Dim = 1 << (2 * length - 2).bit_length()
        forward: Callable[[Complex], Complex] = transform
    else:
        one = builder.constant(1, I64)
        doublings = ((one << builder.iota(dims.SIZE_LIMIT.bit_length())) < 2 * length - 1).cast(I64).sum()
        size, forward = builder.find_size(one << doublings), partial(_by_doubling, stages=builder.find_size(doublings))
    places = builder.iota(size)
    distances = places.minimum(size - places)
    chirp = _roots(distances * distances, dims.maximum(2 * length, 1))
    own = chirp.mapped(lambda x: x.slice(0, 0, length))
    spectrum = forward(z.times(own).mapped(lambda x: x.pad(-1, 0, size - length))).times(forward(chirp.conjugate))
    return inverse(spectrum, forward).mapped(lambda x: x.slice(-1, 0, length)).times(own)


def _by_doubling(z: Complex, stages: Dim) -> Complex:
    """Stockham's loop, for a length of 2 ** `stages`. Each stage joins pairs of transforms into ones twice as long."""
    builder, size = z.real.builder, z.real.shape[-1]

    def stage(number: Tensor, *parts: Tensor) -> Complex:
        places, half = builder.iota(size), builder.constant(1, I64) << number
        sources = ((places >> (number + 1)) << number) + (places & (half - 1))
        even, odd = (Complex(*(x.gather(at, -1) for x in parts)) for at in (sources, sources + size // 2))
        return Complex(*map(operator.add, even, odd.times(_roots(places, 2 * half))))

    return Complex(*builder.loop(stages, z, stage))
