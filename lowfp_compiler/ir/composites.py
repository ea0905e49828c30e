"""Common layers in terms of the primitives, for every front end to share."""

import math
from collections.abc import Callable, Sequence

from lowfp_compiler.dialects.collectives import AllReduceOp
from lowfp_compiler.formats.wide import U8
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.recipes.wire import Wire
from lowfp_compiler.shapes.dims import Dim, ceil_div


def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return x.maximum(0)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + (-x).exp())


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return x / (1 + (-x).exp())


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), with no overflow."""
    return x.maximum(0) + x.apply("log1p", (-abs(x)).exp())


def gelu(x: Tensor, tanh: bool = False) -> Tensor:
    """x times the normal distribution function of x; with `tanh`, its usual approximation."""
    wide = x.widened()
    if tanh:
        # 0.5 (1 + tanh z) is sigmoid(2 z), which needs only the fast exp.
        return (wide / (1 + ((wide + 0.044715 * (wide * wide * wide)) * -math.sqrt(8 / math.pi)).exp())).cast(x.element)
    return (0.5 * wide * (1 + (wide * math.sqrt(0.5)).erf())).cast(x.element)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x) over its sum along `axis`."""
    weights = (x - x.max(axis)).exp()
    return weights / weights.sum(axis)


def root_mean_square(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return ((x * x).mean(axes) + epsilon).sqrt()


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x normalised to zero mean and unit variance, then its original mean and standard deviation."""
    mean = x.mean(axes)
    centered = x - mean
    deviation = root_mean_square(centered, axes, epsilon)
    return centered / deviation, mean, deviation


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    """Gives the last axis zero mean and unit variance, and then applies `scale` and `bias`."""
    return standardize(x, [-1], epsilon)[0] * scale + bias


def rms_norm(x: Tensor, scale: Tensor, epsilon: float = 1e-5) -> Tensor:
    """Divides by the root mean square along the last axis, and multiplies by `scale`."""
    return x / root_mean_square(x, [-1], epsilon) * scale


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary embedding: rotates one pair along the last axis for each angle in `cos`, and leaves the rest."""
    builder, pairs = x.builder, cos.shape[-1]
    # The two members of a pair lie along an axis of their own, so that swapping them is a view.
    axis = -1 if interleaved else -2
    paired = x.slice(-1, 0, 2 * pairs).reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs)))
    signs = (builder.iota(2) * 2 - 1).cast(x.element).reshape(2, *(1,) * (-1 - axis))
    turned = paired * cos.unsqueeze(axis) + paired.slice(axis, 1, 2, -1) * (sin.unsqueeze(axis) * signs)
    turned, rest = turned.reshape(*x.shape[:-1], 2 * pairs), x.shape[-1] - 2 * pairs
    return turned if rest == 0 else builder.concat([turned, x.slice(-1, 2 * pairs, rest)], -1)


def grouped_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Grouped-query matmul: [..., heads, M, K] times [..., fewer heads, K, N].

    The heads that share a right matrix are stacked along M, so that matrix is not repeated.
    """
    *batch, heads, rows, depth = left.shape
    shared = right.shape[-3]
    product = left.reshape(*batch, shared, heads // shared * rows, depth) @ right
    return product.reshape(*batch, heads, rows, right.shape[-1])


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's index along an axis, in a shape that broadcasts with `x`."""
    return x.builder.iota(x.shape[axis]).reshape(x.shape[axis], *(1,) * (x.rank - 1 - axis))


def bit_fields(
    words: Tensor, axis: int, bits: int, count: Dim, place: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The first `count` fields along the last axis or the one before, each in the low bits of a byte.

    A word's first field is in its lowest bits, unless `place` maps a field's number in the word to another place. The
    byte's other bits are left, since a bitcast to a format clears them.
    """
    per_word = words.element.bits // bits
    words = words.slice(axis, 0, ceil_div(count, per_word))
    if per_word == 1:
        return words
    number = words.builder.iota(count) & (per_word - 1)
    shifts = ((place(number) if place else number) * bits).cast(words.element)
    return (words.repeat(axis, per_word, count) >> (shifts if axis == -1 else shifts.unsqueeze(1))).cast(U8)


def all_reduce(x: Tensor, rank: int, ranks: int, by: str = "add", wire: Wire | None = None) -> Tensor:
    return x.builder.emit(AllReduceOp, x, spec=None, by=by, rank=rank, ranks=ranks, **(wire or Wire()).terms)
