"""Reading and writing at positions that are data."""

from lowfp_compiler.formats.wide import I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import same_shape_constraints
from lowfp_compiler.shapes.dims import Shape


@decomposes("Gather")
def gather(node: Node) -> Tensor:
    x, indices = node[0], node[1]
    axis = x.axis(node.attr("axis", 0))
    known = node.static.find(indices) if indices.rank == 0 and indices.element is I64 else None
    if known is None or known.dtype == object:
        return x.gather(indices, axis)
    position = int(known) + (x.shape[axis] if known < 0 else 0)
    return x.slice(axis, position, 1).reshape(*x.spec.resized(axis).shape)


@decomposes("GatherElements")
def gather_elements(node: Node) -> Tensor:
    return node[0].gather(node[1], node.attr("axis", 0), pointwise=True)


@decomposes("GatherND")
def gather_nd(node: Node) -> Tensor:
    x, indices, batch_axes = node[0], node[1].cast(I64), node.attr("batch_dims", 0)
    depth = node.fixed(indices.shape[-1])
    batch = x.shape[:batch_axes]
    flat = node.builder.iota(dims.product(batch)).reshape(*batch, *(1,) * (indices.rank - 1 - batch_axes))
    flat = _flattened(indices, x.shape[batch_axes : batch_axes + depth], flat)
    return x.reshape(dims.product(x.shape[: batch_axes + depth]), *x.shape[batch_axes + depth :]).gather(flat)


def _flattened(coordinates: Tensor, sizes: Shape, flat: Tensor) -> Tensor:
    """Extends the flat index `flat` by axes of these sizes. Their coordinates lie along the last axis."""
    for position, size in enumerate(sizes):
        # Going through 0, 1, 2, ... checks each coordinate, and wraps a negative one.
        coordinate = coordinates.slice(-1, position, 1).reshape(*coordinates.shape[:-1])
        flat = flat * size + flat.builder.iota(size).gather(coordinate)
    return flat


@decomposes("ScatterElements", "Scatter")
def scatter_elements(node: Node) -> Tensor:
    return node[0].scatter(node[1], _updates(node, node[1].shape), node.attr("axis", 0), _reduction(node))


@decomposes("ScatterND")
def scatter_nd(node: Node) -> Tensor:
    x, indices = node[0], node[1]
    depth = node.fixed(indices.shape[-1])
    if depth > x.rank:
        raise node.error(f"has {depth} coordinates for a tensor of rank {x.rank}")
    outer, inner = indices.shape[:-1], x.shape[depth:]
    updates = _updates(node, (*outer, *inner))
    flat = _flattened(indices, x.shape[:depth], node.builder.constant(0, I64).broadcast_to(outer))
    count, width = dims.product(outer), dims.product(inner)
    rows = x.reshape(dims.product(x.shape[:depth]), width)
    return rows.scatter(flat.reshape(count, 1), updates.reshape(count, width), 0, _reduction(node)).reshape(*x.shape)


def _updates(node: Node, shape: Shape) -> Tensor:
    node.require(*same_shape_constraints(node[2].shape, shape, f"the updates must have the shape {list(shape)}"))
    return node[2]


def _reduction(node: Node) -> str | None:
    by: str = node.choice("reduction", "none", "add", "mul", "min", "max")
    return None if by == "none" else by


@decomposes("ReverseSequence")
def reverse_sequence(node: Node) -> Tensor:
    x, time_axis = node[0], node.choice("time_axis", 0, 1)
    node.attr("batch_axis", None)
    times, lengths = node.builder.iota(x.shape[time_axis]).unsqueeze(1 - time_axis), node[1].unsqueeze(time_axis)
    sources = (times < lengths).select(lengths - 1 - times, times).reshape(*x.shape[:2], *(1,) * (x.rank - 2))
    return x.gather(sources.broadcast_to(x.shape), time_axis, pointwise=True)


@decomposes("TensorScatter")
def tensor_scatter(node: Node) -> Tensor:
    cache, update, starts = node[0], node[1], node.optional(2)
    axis = cache.axis(node.attr("axis", -2))
    size, count = cache.shape[axis], update.shape[axis]
    offsets = node.builder.iota(size).reshape(*(size if a == axis else 1 for a in range(cache.rank)))
    if starts is not None:
        offsets = offsets - starts.reshape(cache.shape[0], *(1,) * (cache.rank - 1))
    if node.choice("mode", "linear", "circular") == "circular":
        offsets = offsets.apply("rem", offsets.apply("rem", offsets, size) + size, size)
    written = update.gather(offsets.clamp(0, count - 1).broadcast_to(cache.shape), axis, pointwise=True)
    return ((offsets >= 0) & (offsets < count)).select(written, cache)
