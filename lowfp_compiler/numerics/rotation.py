"""Hadamard rotations, which spread each outlier over its neighbours and leave dot products as they were."""

import math

from lowfp_compiler.formats.wide import F32, U8
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims

ROTATED_WEIGHTS = 32


def hadamard(x: Tensor, size: int, factor: float) -> Tensor:
    """Multiplies each run of `size` elements of a row by Sylvester's matrix of ones and minus ones, times `factor`."""
    places = x.builder.iota(size).cast(U8)
    parity = places & places.unsqueeze(1)
    for shift in (4, 2, 1):
        parity = parity ^ (parity >> shift)
    matrix = (1 - 2 * (parity & 1).cast(F32)) * factor
    return (x.reshape(*x.shape[:-1], x.shape[-1] // size, size, 1) * matrix).sum(-2).reshape(*x.shape)


def rotated_operand(x: Tensor, summed_axis: int, is_weight: bool) -> Tensor:
    """The two operands' rotations undo each other. Their factors are powers of two, so those round nothing."""
    size = math.gcd(dims.multiple(x.shape[summed_axis]), ROTATED_WEIGHTS)
    of_activations = 2.0 ** -((size.bit_length() - 1) // 2)
    factor = 1 / (size * of_activations) if is_weight else of_activations
    return x if size == 1 else hadamard(x.move_axis(summed_axis, -1), size, factor).move_axis(-1, summed_axis)
