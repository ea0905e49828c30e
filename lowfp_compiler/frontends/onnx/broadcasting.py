"""Broadcasting along axes whose sizes data decides. Elsewhere only a literal 1 broadcasts."""

from collections.abc import Sequence
from functools import partial

from lowfp_compiler.formats.wide import I64
from lowfp_compiler.frontends.onnx.static import StaticValues
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Dim, Shape

BROADCASTING_OPS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "PRelu", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
}


def common_sizes(static: StaticValues, shapes: Sequence[Shape]) -> dict[int, Dim]:
    """For each axis, counted from the end, on which a found size meets another: the size that they broadcast to."""
    builder, common = static.builder, {}
    for axis in range(-max(map(len, shapes)), 0):
        sizes = tuple(dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1))
        if len(sizes) > 1 and not builder.found_sizes.isdisjoint(dims.symbols(*sizes)):
            fixed = [size for size in sizes if isinstance(size, int)]
            common[axis] = fixed[0] if fixed else static.once(frozenset(sizes), partial(_other_than_one, static, sizes))
            for size in sizes:
                why = f"sizes {list(sizes)} must be equal or 1 to broadcast"
                builder.require(equal((size - common[axis]) * (size - 1), 0, why))
    return common


def _other_than_one(static: StaticValues, sizes: Sequence[Dim]) -> Dim:
    first, *others = (static.builder.constant(size, I64) for size in sizes)
    for other in others:
        first = first.eq(1).select(other, first)
    return static.builder.find_size(first)


def stretched(x: Tensor, common: dict[int, Dim]) -> Tensor:
    for axis, size in common.items():
        if x.rank >= -axis and x.shape[axis] not in (1, size):
            x = x.gather(x.builder.iota(size).minimum(x.shape[axis] - 1), axis)
    return x
