"""Common layers in terms of the primitives, for every front end to share."""

import math
from collections.abc import Sequence

from lowfp_compiler.dialects.tensor import Tensor


def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def silu(x: Tensor) -> Tensor:
    return x / (1 + (-x).exp())


def gelu(x: Tensor, tanh: bool = False) -> Tensor:
    wide = x.widened()
    if tanh:
        # 0.5 (1 + tanh z) is sigmoid(2 z), which needs only the fast exp.
        return (wide / (1 + ((wide + 0.044715 * (wide * wide * wide)) * -math.sqrt(8 / math.pi)).exp())).cast(x.element)
    return (0.5 * wide * (1 + (wide * math.sqrt(0.5)).erf())).cast(x.element)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    weights = (x - x.max(axis)).exp()
    return weights / weights.sum(axis)


def root_mean_square(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return ((x * x).mean(axes) + epsilon).sqrt()


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """x with zero mean and unit variance, and the mean and deviation that it had."""
    mean = x.mean(axes)
    centered = x - mean
    deviation = root_mean_square(centered, axes, epsilon)
    return centered / deviation, mean, deviation


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return standardize(x, [-1], epsilon)[0] * scale + bias


def rms_norm(x: Tensor, scale: Tensor, epsilon: float = 1e-5) -> Tensor:
    return x / root_mean_square(x, [-1], epsilon) * scale
