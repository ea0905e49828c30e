"""Constants, shapes, and the ops that rearrange a tensor."""

import math
from itertools import pairwise

import numpy as np

from lowfp_compiler.formats.catalog import element_of
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.frontends.onnx import computed_axes
from lowfp_compiler.frontends.onnx.broadcasting import common_sizes, stretched
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.frontends.onnx.static import Computed
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import at_least, broadcast_constraints, broadcast_shape, equal
from lowfp_compiler.shapes.dims import Dim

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


@decomposes("EyeLike")
def eye_like(node: Node) -> Tensor:
    rows, columns = map(node.builder.iota, node[0].shape)
    return (rows.unsqueeze(1) + int(node.attr("k", 0))).eq(columns).cast(node.element("dtype", node[0].element))


@decomposes("Reshape")
def reshape(node: Node) -> Tensor:
    x, static, copies_zeros = node[0], node.static, not node.attr("allowzero", 0)
    sizes: list[Dim | Tensor] = []
    for axis, entry in enumerate(node.entries(1)):
        if isinstance(entry, Computed):
            given = static.tensor(entry)
            sizes.append(given.eq(0).select(x.shape[axis], given) if copies_zeros and axis < x.rank else given)
            continue
        sizes.append(wanted := x.shape[axis] if copies_zeros and entry == 0 else static.size(entry))
        # A symbol that turns out to be zero would mean "keep this axis".
        if copies_zeros and isinstance(wanted, dims.Expr) and axis < x.rank and wanted != x.shape[axis]:
            node.require(at_least(wanted, dims.minimum(x.shape[axis], 1), "a size of 0 copies an axis"))

    def found(size: Tensor) -> Dim:
        """If it is -1, the product of all sizes is that of the others, negated."""
        product = math.prod(size if isinstance(size, Tensor) else node.builder.constant(size, I64) for size in sizes)
        return node.builder.find_size(size.eq(-1).select(node.builder.constant(x.spec.size, I64) / -product, size))

    return x.reshape(*(found(size) if isinstance(size, Tensor) else size for size in sizes))


@decomposes("Flatten")
def flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attr("axis", 1)
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@decomposes("Squeeze")
def squeeze(node: Node) -> Tensor:
    if node.is_computed(1):
        return computed_axes.without_axes(node, node[0], node[0].shape, node[1])
    x, axes = node[0], node.ints("axes", 1, None)
    if axes is None:
        found = [size for size in x.shape if dims.symbols(size) & node.builder.new_symbols]
        node.require(
            *(at_least((size - 1) * (size - 1), 1, "data cannot decide a rank; list the axes") for size in found)
        )
        axes = [axis for axis, size in enumerate(x.shape) if size not in found and node.fixed(size) == 1]
    dropped = {x.axis(axis) for axis in axes}
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@decomposes("Unsqueeze")
def unsqueeze(node: Node) -> Tensor:
    if node.is_computed(1):
        return computed_axes.with_new_axes(node, node[0], node[1])
    x, axes = node[0], node.ints("axes", 1)
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = {range(rank)[axis] for axis in axes}
    return x.reshape(*[1 if axis in added else next(sizes, -2) for axis in range(rank)])


@decomposes("Transpose")
def transpose(node: Node) -> Tensor:
    return node[0].transpose(*node.attr("perm", ()))


@decomposes("Expand")
def expand(node: Node) -> Tensor:
    given = tuple(node.sizes(1))
    common = common_sizes(node.static, [node[0].shape, given])
    sizes = tuple(size if (other := common[axis]) is None else other for axis, size in enumerate(given, -len(given)))
    x = node.builder.ready_to_broadcast(stretched(node[0], common), [sizes])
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
    return split_into(node, x, axis, sizes)


def split_into(node: Node, x: Tensor, axis: int, sizes: list[Dim]) -> list[Tensor]:
    node.require(equal(sum(sizes), x.shape[axis], "the parts of a split must cover its axis"))
    return x.split(*sizes, axis=axis)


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
