"""Ops whose axes are known only at run time. The rank of the result still follows from how many there are."""

from collections.abc import Callable

from lowfp_compiler.formats.wide import I64
from lowfp_compiler.frontends.onnx.node import Node
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims


def _checked(axes: Tensor, rank: int) -> Tensor:
    """Counted from the start. One that is out of range fails the call."""
    return axes.builder.iota(rank).gather(axes.reshape(axes.spec.size))


def _is_listed(axes: Tensor, rank: int) -> Tensor:
    return axes.builder.iota(rank).unsqueeze(1).eq(_checked(axes, rank)).max(1, keepdims=False)


def by_axis(values: Tensor, axes: Tensor, others: Tensor) -> Tensor:
    """`others` has an entry for each axis. `values` replace those of `axes`."""
    return others.scatter(_checked(axes, dims.evaluate(others.shape[0], {})), values.cast(I64))


def without_axes(node: Node, x: Tensor, shape: dims.Shape, axes: Tensor) -> Tensor:
    """Reshapes `x` to those sizes of `shape` that `axes` does not list."""
    kept = (~_is_listed(axes, len(shape))).cast(I64).top_k(len(shape) - node.fixed(axes.spec.size))
    return x.reshape(*node.find_sizes(node.builder.shape_of(shape).gather(kept)))


def with_new_axes(node: Node, x: Tensor, axes: Tensor) -> Tensor:
    is_new = _is_listed(axes, x.rank + node.fixed(axes.spec.size))
    old = node.builder.shape_of([1, *x.shape]).gather(is_new.select(0, (~is_new).cast(I64).scan("add", 0)))
    return x.reshape(*node.find_sizes(old))


def reduced(node: Node, x: Tensor, axes: Tensor, reduce: Callable[[Tensor, list[int]], Tensor]) -> Tensor:
    """Gathers a matrix with a row for each result."""
    builder, is_reduced = node.builder, _is_listed(axes, x.rank)
    sizes = builder.shape_of(x.shape)
    kept = is_reduced.select(1, sizes)

    def strides(lengths: Tensor) -> Tensor:
        return lengths.scan("mul", 0, exclusive=True, reverse=True)

    def offsets(lengths: Tensor) -> Tensor:
        numbers = builder.iota(builder.find_size(lengths.reduce("mul"))).unsqueeze(1)
        return (builder.apply("rem", numbers / strides(lengths), lengths) * strides(sizes)).sum(1)

    places = offsets(kept) + offsets(is_reduced.select(sizes, 1)).transpose()
    result, keepdims = reduce(x.reshape(x.spec.size).gather(places), [1]), node.attr("keepdims", 1)
    return result.reshape(*node.find_sizes(kept)) if keepdims else without_axes(node, result, x.shape, axes)


def along_axis(node: Node, position: int, rank: int, count: int, build: Callable[[int], Tensor]) -> Tensor:
    """`build` of the axis that an input names, of the first `count`. If that is computed, each is a branch."""
    if not node.is_computed(position):
        return build(range(count)[range(rank)[node.numbers(position).item()]])
    axis = _checked(_checked(node[position], rank), count)

    def among(first: int, *others: int) -> list[Tensor]:
        with node.static.scope():
            if not others:
                return [build(first)]
            return node.builder.cond(axis.eq(first), lambda: among(first), lambda: among(*others))

    return among(*range(count))[0]
