"""The ops whose results are as long as the data says: NonZero, Compress, Unique and NonMaxSuppression."""

import math

from lowfp_compiler.formats.wide import BOOL, I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.frontends.onnx.ops.reductions import descending_keys
from lowfp_compiler.ir.rewriting import computation_key
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import same_shape_constraints
from lowfp_compiler.shapes.dims import Shape


def true_places(node: Node, mask: Tensor) -> Tensor:
    """The flat indices of the true elements, in order."""

    def find() -> Tensor:
        builder, flat = node.builder, mask.reshape(mask.spec.size)
        count = builder.find_size(flat.cast(I64).sum())
        # The false ones all go to one spare place at the end.
        targets = flat.select(flat.cast(I64).scan("add", 0, exclusive=True), count)
        return builder.zeros([count + 1], I64).scatter(targets, builder.iota(flat.shape[0])).slice(0, 0, count)

    return node.static.once(("true places", computation_key(mask.value)), find)


def _coordinates(places: Tensor, shape: Shape) -> list[Tensor]:
    quotients = (places / dims.maximum(dims.product(shape[axis + 1 :]), 1) for axis in range(len(shape)))
    return [places.apply("rem", quotient, size) for quotient, size in zip(quotients, shape, strict=True)]


@decomposes("NonZero")
def non_zero(node: Node) -> Tensor:
    x = node[0]
    places = true_places(node, x if x.element is BOOL else x.widened().ne(0)).unsqueeze(0)
    return node.builder.concat(_coordinates(places, x.shape or (1,)), 0)


@decomposes("Compress")
def compress(node: Node) -> Tensor:
    axis = node.attr("axis", None)
    x = node[0].reshape(node[0].spec.size) if axis is None else node[0]
    # A condition may be shorter than the axis, and what it says past the end is ignored.
    return x.gather(
        true_places(node, node[1].slice(0, 0, dims.minimum(node[1].shape[0], x.shape[axis or 0]))), axis or 0
    )


def _ascending(x: Tensor) -> Tensor:
    """The order that sorts a vector. Equal elements keep theirs."""
    return descending_keys(x).top_k(x.shape[0])


def _row_order(rows: Tensor) -> Tensor:
    """The order that sorts rows as words are sorted: one column at a time, from the last."""
    builder, (count, columns) = rows.builder, rows.shape
    if columns == 1:
        return _ascending(rows.reshape(count))

    def by_column(iteration: Tensor, order: Tensor) -> list[Tensor]:
        return [order.gather(_ascending(rows.gather(columns - 1 - iteration, 1).gather(order)))]

    return builder.loop(columns, [builder.iota(count)], by_column)[0]


@decomposes("Unique")
def unique(node: Node, nans_differ: bool = False) -> list[Tensor]:
    builder, axis = node.builder, node.attr("axis", None)
    x = node[0].reshape(node[0].spec.size) if axis is None else node[0].move_axis(axis, 0)
    count, numbers = x.shape[0], builder.iota(x.shape[0])
    rows = (x.cast(I64) if x.element is BOOL else x.widened()).reshape(count, dims.product(x.shape[1:]))
    order = _row_order(rows)
    keys = descending_keys(rows).gather(order)
    is_new = keys.ne(keys.gather((numbers - 1).maximum(0))).max(1, keepdims=False) | numbers.eq(0)
    if nans_differ:
        is_new |= rows.is_nan().max(1, keepdims=False).gather(order)
    starts = true_places(node, is_new)
    groups = starts.shape[0]
    first, counts = order.gather(starts), starts.pad(0, -1, 1, builder.constant(count, I64)) - starts
    inverse = numbers.scatter(order, is_new.cast(I64).scan("add", 0) - 1)
    if not node.attr("sorted", 1):
        as_met = _ascending(first)
        first, counts = first.gather(as_met), counts.gather(as_met)
        inverse = as_met.scatter(as_met, builder.iota(groups)).gather(inverse)
    return [x.gather(first).move_axis(0, axis or 0), first, inverse, counts]


def _corners(node: Node) -> list[Tensor]:
    """The low ends on both axes, and then the high ones, each [batch, 1, boxes]."""
    a, b, c, d = (node[0].widened().slice(2, number, 1).move_axis(2, 1) for number in range(4))
    if node.choice("center_point_box", 0, 1):
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [a.minimum(c), b.minimum(d), a.maximum(c), b.maximum(d)]


def _overlap(boxes: list[Tensor], others: list[Tensor]) -> Tensor:
    """Intersection over union."""
    height, width = ((boxes[n + 2].minimum(others[n + 2]) - boxes[n].maximum(others[n])).maximum(0) for n in range(2))
    own, other = ((each[2] - each[0]) * (each[3] - each[1]) for each in (boxes, others))
    return height * width / (own + other - height * width)


@decomposes("NonMaxSuppression")
def non_max_suppression(node: Node) -> Tensor:
    """Each iteration takes the best box that is left in every class, and drops those that overlap it."""
    builder, scores = node.builder, node[1].widened()
    batch, _, count = scores.shape
    node.require(*same_shape_constraints(node[0].shape, (batch, count, 4), "each box has four numbers and a score"))
    most, overlap = (builder.constant(0) if x is None else x.reshape() for x in map(node.optional, (2, 3)))
    boxes, numbers, most = _corners(node), builder.iota(count), most.cast(I64)
    candidates = ~scores.is_nan() if node.optional(4) is None else scores > node[4].reshape()

    def take(iteration: Tensor, _: Tensor, is_left: Tensor) -> list[Tensor]:
        best = is_left.select(scores, -math.inf).max(2)
        taken = (is_left & scores.eq(best)).select(numbers, count).reduce("min", 2)
        place = taken.minimum(count - 1).move_axis(1, 2)
        chosen = [side.gather(place, 2, pointwise=True).move_axis(2, 1) for side in boxes]
        is_left = is_left & numbers.ne(taken) & ~(_overlap(boxes, chosen) > overlap)
        return [is_left.max(keepdims=False) & (iteration + 1 < most), is_left, taken.reshape(*taken.shape[:2])]

    taken = builder.loop(None, [candidates.max(keepdims=False) & (most > 0), candidates], take)[2].move_axis(0, 2)
    places = true_places(node, taken < count).unsqueeze(1)
    return builder.concat([*_coordinates(places, taken.shape)[:2], taken.reshape(taken.spec.size).gather(places)], 1)
