"""Random numbers, from the counter-based generator of stochastic rounding. Each is a function of a seed and a place."""

import math
from collections.abc import Sequence
from typing import cast

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.rounding import GOLDEN, MIX_ROUNDS, random_key
from lowfp_compiler.formats.wide import F32, F64, I64, U64, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Role, Spec


def mixed(word: Tensor) -> Tensor:
    """SplitMix64's finalizer."""
    for shift, multiplier in MIX_ROUNDS:
        word = (word ^ (word >> shift)) * multiplier
    return word


def new_key(builder: Builder, seed: int | None = None) -> Tensor:
    """The key of one op's stream, which differs in each iteration of a loop. With no `seed`, it follows the call's."""
    if seed is None:
        known = [op for op in builder.graph.all(nn.InputOp) if op.role == Role.SEED]
        given = builder.tensor(known[0].result) if known else builder.input("random seed", (), U64, Role.SEED)
        builder.draws += 1
        key = mixed(mixed(given + GOLDEN) + random_key(builder.draws))
    else:
        key = builder.constant(random_key(seed), U64)
    if builder.anchor is None:
        return key
    for loop in nn.loops_around(builder.anchor):
        with builder.before(cast(nn.TensorOp, loop.body.block.first_op)):
            iteration = builder.emit(nn.IterationOp, spec=Spec((), I64))
        key = mixed(key + iteration.cast(U64) + GOLDEN)
    return key


def uniform(key: Tensor, shape: Sequence[Dim], element: Wide = F32) -> Tensor:
    """From 0 up to, but not including, 1; in float32 or float64."""
    bits = 53 if element is F64 else 24
    words = mixed(key + key.builder.iota(dims.product(shape)).cast(U64) * GOLDEN)
    return ((words >> (64 - bits)).cast(I64).cast(element) * 2.0**-bits).reshape(*shape)


def normal(key: Tensor, shape: Sequence[Dim], element: Wide = F32) -> Tensor:
    """By the Box-Muller transform."""
    radius = (-2 * (1 - uniform(key, shape, element)).log()).sqrt()
    return radius * key.apply("cos", 2 * math.pi * uniform(mixed(key + 1), shape, element))


def dropout(x: Tensor, ratio: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and which elements are kept."""
    is_kept, wide = uniform(key, x.shape) >= ratio.cast(F32), x.widened()
    factor = is_kept.select(1 / (1 - ratio.cast(wide.element)), 0)
    return (wide * factor).cast(x.element), is_kept
