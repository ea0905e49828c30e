"""Broadcasting along axes whose sizes data decides. Elsewhere only a literal 1 broadcasts."""

from collections.abc import Iterable, Sequence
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


def common_size(static: StaticValues, given: Iterable[Dim]) -> Dim | None:
    """The size that these broadcast to, if a found size meets another among them."""
    builder, sizes = static.builder, tuple(dict.fromkeys(size for size in given if size != 1))
    if len(sizes) < 2 or builder.new_symbols.isdisjoint(dims.symbols(*sizes)):
        return None
    fixed = [size for size in sizes if isinstance(size, int)]
    common = fixed[0] if fixed else static.once(frozenset(sizes), partial(_other_than_one, static, sizes))
    for size in sizes:
        builder.require(equal((size - common) * (size - 1), 0, f"sizes {list(sizes)} must be equal or 1 to broadcast"))
    return common


def common_sizes(static: StaticValues, shapes: Sequence[Shape], skipped: int = 0) -> dict[int, Dim | None]:
    """For each axis, counted from the end, but the last few that are `skipped`."""
    axes = range(-max(map(len, shapes)), -skipped)
    return {axis: common_size(static, (shape[axis] for shape in shapes if len(shape) >= -axis)) for axis in axes}


def _other_than_one(static: StaticValues, sizes: Sequence[Dim]) -> Dim:
    first, *others = (static.builder.constant(size, I64) for size in sizes)
    for other in others:
        first = first.eq(1).select(other, first)
    return static.builder.find_size(first)


def stretched(x: Tensor, common: dict[int, Dim | None]) -> Tensor:
    for axis, size in common.items():
        if size is not None and x.rank >= -axis and x.shape[axis] not in (1, size):
            x = x.gather(x.builder.iota(size).minimum(x.shape[axis] - 1), axis)
    return x
