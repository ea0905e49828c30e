"""Constants, shapes, and the ops that rearrange a tensor."""

import math
from itertools import accumulate, pairwise

import numpy as np

from lowfp_compiler.formats.catalog import element_of
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.constraints import at_least, broadcast_constraints, broadcast_shape, equal
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.reals import Formula, Real

MOST_PARTS = 2**12
# The attributes that can hold a Constant's value, and the type of each.
_VALUE_TYPES = {"value": None, "value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@decomposes("Constant")
def constant(node: Node) -> Tensor:
    for name, dtype in _VALUE_TYPES.items():
        if name in node.attributes:
            values = np.asarray(node.attr(name), dtype)
            return node.static.literal(values, element_of(values.dtype))
    raise node.unsupported("a sparse or string value")


@decomposes("ConstantOfShape")
def constant_of_shape(node: Node) -> Tensor:
    value = node.attr("value", np.zeros((), np.float32))
    return node.static.literal(value, element_of(value.dtype)).reshape().broadcast_to(node.sizes(0))


@decomposes("Shape")
def shape(node: Node) -> Tensor:
    return node.static.shape_tensor(list(node[0].shape[node.attr("start", 0) : node.attr("end", None)]))


@decomposes("Size")
def size(node: Node) -> Tensor:
    return node.builder.constant(node[0].spec.size, I64)


def _float_count(node: Node, first: Real, limit: Real, step: Real) -> Dim:
    if step == 0:
        raise node.error("cannot take a step of 0")
    steps = reals.apply("div", reals.apply("sub", limit, first), step)
    if isinstance(steps, Formula):
        return node.static.arithmetic.truncated(reals.apply("ceil", steps))
    return math.ceil(steps)


@decomposes("Range")
def range_(node: Node) -> Tensor:
    start, _, delta = (tensor.reshape() for tensor in node.tensors)
    node.attr("stash_type", None)
    if start.is_float:
        count = _float_count(node, *(node.reals(position)[0] for position in range(3)))
    else:
        first, limit, step = (node.sizes(position)[0] for position in range(3))
        if isinstance(step, int) and step:
            count = dims.collapsed(dims.ceil_div(limit - first if step > 0 else first - limit, abs(step)))
        else:
            count = _float_count(node, *map(reals.of_size, (first, limit, step)))
    steps = node.builder.iota(node.static.facts.maximum(count, 0)).cast(start.widened().element)
    return (start.widened() + steps * delta.widened()).cast(start.element)


@decomposes("EyeLike")
def eye_like(node: Node) -> Tensor:
    rows, columns = map(node.builder.iota, node[0].shape)
    element = types.element(node.attr("dtype")) if node.attr("dtype", 0) else node[0].element
    return (rows.unsqueeze(1) + int(node.attr("k", 0))).eq(columns).cast(element)


@decomposes("Reshape")
def reshape(node: Node) -> Tensor:
    x, sizes = node[0], node.sizes(1)
    if not node.attr("allowzero", 0):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
        for axis, wanted in enumerate(sizes[: x.rank]):
            # A symbol that turns out to be zero would mean "keep this axis".
            if isinstance(wanted, dims.Expr) and wanted != x.shape[axis]:
                node.require(at_least(wanted, dims.minimum(x.shape[axis], 1), "a size of 0 copies an axis"))
    return x.reshape(*sizes)


@decomposes("Flatten")
def flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attr("axis", 1)
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@decomposes("Squeeze")
def squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.ints("axes", 1, None)
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if node.fixed(size) == 1]
    dropped = {x.axis(axis) for axis in axes}
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@decomposes("Unsqueeze")
def unsqueeze(node: Node) -> Tensor:
    x, axes = node[0], node.ints("axes", 1)
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = {range(rank)[axis] for axis in axes}
    return x.reshape(*[1 if axis in added else next(sizes, -2) for axis in range(rank)])


@decomposes("Transpose")
def transpose(node: Node) -> Tensor:
    return node[0].transpose(*node.attr("perm", ()))


@decomposes("Expand")
def expand(node: Node) -> Tensor:
    sizes = tuple(node.sizes(1))
    x = node.builder.ready_to_broadcast(node[0], [sizes])
    shape = broadcast_shape(x.shape, sizes)
    node.require(*broadcast_constraints(sizes, shape))
    return x.broadcast_to(shape)


@decomposes("Tile")
def tile(node: Node) -> Tensor:
    x, pairs = node[0], list(zip(node.sizes(1), node[0].shape, strict=True))
    spaced = x.reshape(*(size for own in x.shape for size in (1, own)))
    copies = spaced.broadcast_to([size for pair in pairs for size in pair])
    return copies.reshape(*(times * own for times, own in pairs))


@decomposes("Concat")
def concat(node: Node) -> Tensor:
    return node.builder.concat(node.tensors, node.attr("axis"))


@decomposes("Split")
def split(node: Node) -> list[Tensor]:
    x = node[0]
    axis = x.axis(node.attr("axis", 0))
    total, count = x.shape[axis], node.attr("num_outputs", node.outputs)
    sizes: list[Dim] = node.sizes(1) if node.optional(1) is not None else node.attr("split", [])
    if max(count, len(sizes)) > MOST_PARTS:
        raise node.unsupported(f"more than {MOST_PARTS} parts")
    if not sizes:
        each = dims.ceil_div(total, count)
        ends = [dims.minimum(each * part, total) for part in range(count)] + [total]
        sizes = [stop - start for start, stop in pairwise(ends)]
    node.require(equal(sum(sizes), total, "the parts of a split must cover its axis"))
    return [x.slice(axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]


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


@decomposes("Slice")
def slice_(node: Node) -> Tensor:
    x, starts, ends, facts = node[0], node.sizes(1), node.sizes(2), node.static.facts
    axes, steps = node.ints("axes", 3, range(len(starts))), node.ints("steps", 4, [1] * len(starts))
    for axis, *bounds, step in zip(axes, starts, ends, steps, strict=True):
        size, step = x.shape[x.axis(axis)], max(-dims.SIZE_LIMIT, min(step, dims.SIZE_LIMIT))
        start, end = (_from_start(node, bound, size) for bound in bounds)
        if step > 0:
            first, length = facts.maximum(start, 0), facts.minimum(end - start, end, size - start, size)
        else:
            first = facts.minimum(facts.maximum(start, 0), size - 1)
            length = facts.minimum(first - end, first + 1)
        x = x.slice(axis, first, facts.maximum(dims.collapsed(dims.ceil_div(length, abs(step))), 0), step)
    return x


@decomposes("Pad")
def pad(node: Node) -> Tensor:
    x, amounts, fill = node[0], node.sizes(1), node.optional(2)
    axes = node.ints("axes", 3, range(x.rank))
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


@decomposes("Trilu")
def trilu(node: Node) -> Tensor:
    x, offset = node[0], node.optional(1)
    rows, columns = map(node.builder.iota, x.shape[-2:])
    above = columns - rows.unsqueeze(1) - (0 if offset is None else offset.reshape())
    return (above >= 0 if node.attr("upper", 1) else above <= 0).select(x, 0)


@decomposes("DepthToSpace")
def depth_to_space(node: Node) -> Tensor:
    (batch, channels, height, width), side = node[0].shape, node.attr("blocksize")
    kept = channels // side**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        moved = node[0].reshape(batch, side, side, kept, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        moved = node[0].reshape(batch, kept, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return moved.reshape(batch, kept, height * side, width * side)


@decomposes("SpaceToDepth")
def space_to_depth(node: Node) -> Tensor:
    (batch, channels, height, width), side = node[0].shape, node.attr("blocksize")
    order = (0, 3, 5, 1, 2, 4) if node.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = node[0].reshape(batch, channels, height // side, side, width // side, side).transpose(*order)
    return moved.reshape(batch, channels * side**2, height // side, width // side)


@decomposes("OneHot")
def one_hot(node: Node) -> Tensor:
    indices, depth, axis = node[0].cast(I64), node.sizes(1)[0], node.attr("axis", -1)
    off, on = (node[2].slice(0, position, 1).reshape() for position in (0, 1))
    is_hot = (indices < 0).select(indices + depth, indices).unsqueeze(-1).eq(node.builder.iota(depth))
    return is_hot.select(on, off).move_axis(-1, axis)
