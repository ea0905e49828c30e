"""Ranges, and the ops that take a range of an axis or extend one."""

import math
from collections.abc import Iterator
from typing import Any

from lowfp_compiler.formats.wide import F64, I64
from lowfp_compiler.frontends.onnx import computed_axes
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.frontends.onnx.static import Computed
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.constraints import at_least
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.reals import Formula, Real


def _float_count(node: Node, first: Real, limit: Real, step: Real) -> Dim:
    if step == 0:
        raise node.error("cannot take a step of 0")
    steps = reals.apply("div", reals.apply("sub", limit, first), step)
    if isinstance(steps, Formula):
        return node.static.arithmetic.truncated(reals.apply("ceil", steps))
    return math.ceil(steps)


def _steps_within(span: Tensor, step: Tensor) -> Tensor:
    """How many of 0, `step`, 2 * `step` and so on come before `span`."""
    if span.is_float:
        return span.apply("ceil", span / step).cast(I64).maximum(0)
    ahead = (step < 0).select(-span, span)
    return (ahead > 0).select((ahead - 1) / abs(step) + 1, 0)


def _computed_count(first: Tensor, limit: Tensor, step: Tensor) -> Dim:
    """A step of 0 fails the call."""
    return first.builder.find_size(step.eq(0).select(-1, _steps_within(limit - first, step)))


@decomposes("Range")
def range_(node: Node) -> Tensor:
    start, _, delta = (tensor.reshape() for tensor in node.tensors)
    node.attr("stash_type", None)
    if node.is_computed(0, 1, 2):
        count = _computed_count(*(x.reshape().cast(F64 if start.is_float else I64) for x in node.tensors))
    elif start.is_float:
        count = _float_count(node, *(node.reals(position)[0] for position in range(3)))
    else:
        first, limit, step = (node.sizes(position)[0] for position in range(3))
        if isinstance(step, int) and step:
            count = dims.collapsed(dims.ceil_div(limit - first if step > 0 else first - limit, abs(step)))
        else:
            count = _float_count(node, *map(reals.of_size, (first, limit, step)))
    steps = node.builder.iota(node.static.facts.maximum(count, 0)).cast(start.widened().element)
    return (start.widened() + steps * delta.widened()).cast(start.element)


def _from_start(node: Node, position: Dim, size: Dim) -> Dim:
    """A slice's bound, counted from the start of the axis. It may lie outside the axis."""
    facts = node.static.facts
    if isinstance(position, int) and abs(position) >= dims.SIZE_LIMIT:
        return size if position > 0 else -1
    if facts.at_least(position, 0):
        return position
    from_end = facts.at_least(0, position)
    # On an empty axis either reading gives nothing.
    room = (-1 - position if from_end else position) * facts.minimum(size, 1)
    if not facts.at_least(room, 0):
        node.require(at_least(room, 0, "a slice's bound keeps its sign"))
    return position + size if from_end else position


def _computed_slice(x: Tensor, axis: int, start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    size, is_backward, step = x.shape[axis], (step < 0).cast(I64), step.clamp(-dims.SIZE_LIMIT, dims.SIZE_LIMIT)
    start, end = ((bound < 0).select(bound + size, bound) for bound in (start, end))
    first, limit = start.clamp(0, size - is_backward), end.clamp(-is_backward, size - is_backward)
    return x.gather(first + x.builder.iota(_computed_count(first, limit, step)) * step, axis)


def _slice_ranges(node: Node) -> Iterator[tuple[Any, ...]]:
    """Each axis with its start, end and step, as `entries`."""
    builder, count = node.builder, node.fixed(node[1].spec.size)
    lists = [node[1], node[2], builder.shape_of([1] * count) if node.optional(4) is None else node[4]]
    if node.is_computed(3):
        axes = range(node[0].rank)
        wholes = (builder.shape_of([number] * len(axes)) for number in (0, dims.SIZE_LIMIT, 1))
        lists = [computed_axes.by_axis(values, node[3], others) for values, others in zip(lists, wholes, strict=True)]
    else:
        axes = node.ints("axes", 3, range(count))
    return zip(axes, *(node.static.entries(values).reshape(-1).tolist() for values in lists), strict=True)


@decomposes("Slice")
def slice_(node: Node) -> Tensor:
    x, static, facts = node[0], node.static, node.static.facts
    for axis, *bounds, step in _slice_ranges(node):
        if any(isinstance(entry, Computed) for entry in bounds) or not isinstance(step, int):
            x = _computed_slice(x, axis, *map(static.tensor, (*bounds, step)))
            continue
        size, step = x.shape[x.axis(axis)], max(-dims.SIZE_LIMIT, min(step, dims.SIZE_LIMIT))
        start, end = (_from_start(node, static.size(bound), size) for bound in bounds)
        if step > 0:
            first, length = facts.maximum(start, 0), facts.minimum(end - start, end, size - start, size)
        else:
            first = facts.minimum(facts.maximum(start, 0), size - 1)
            length = facts.minimum(first - end, first + 1)
        x = x.slice(axis, first, facts.maximum(dims.collapsed(dims.ceil_div(length, abs(step))), 0), step)
    return x


def _signed(node: Node, entry: Any) -> Dim:
    """A symbol is never negative, so a computed amount is the difference of two."""
    if not isinstance(entry, Computed):
        return node.static.size(entry)
    amount = node.static.tensor(entry)
    return node.builder.find_size(amount.maximum(0)) - node.builder.find_size((-amount).maximum(0))


@decomposes("Pad")
def pad(node: Node) -> Tensor:
    x, given, fill = node[0], node[1], node.optional(2)
    if node.is_computed(3):
        axes, halves, nothing = range(x.rank), given.reshape(2, -1), node.builder.zeros([x.rank], I64)
        sides = [computed_axes.by_axis(halves.slice(0, side, 1).reshape(-1), node[3], nothing) for side in range(2)]
        given = node.builder.concat(sides, 0)
    else:
        axes = node.ints("axes", 3, range(x.rank))
    amounts = [_signed(node, entry) for entry in node.static.entries(given).reshape(-1).tolist()]
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        if mode == "constant":
            x = x.pad(axis, before, after, 0 if fill is None else fill)
        elif (before, after) != (0, 0):
            # Negative amounts crop first.
            cut_before, cut_after = dims.maximum(-before, 0), dims.maximum(-after, 0)
            size = x.shape[x.axis(axis)] - cut_before - cut_after
            positions = node.builder.iota(before + x.shape[axis] + after) - (before + cut_before)
            x = x.slice(axis, cut_before, size).gather(_folded_back(positions, size, mode), axis)
    return x


def _folded_back(positions: Tensor, size: Dim, mode: str) -> Tensor:
    if mode == "edge":
        return positions.clamp(0, size - 1)
    if mode == "wrap":
        return positions.apply("rem", positions, size)
    within = positions.apply("rem", abs(positions), 2 * size - 2)
    return within.minimum(2 * size - 2 - within)
