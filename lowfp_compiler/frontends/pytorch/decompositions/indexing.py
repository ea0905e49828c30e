"""Reading and writing at computed positions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.decompositions.table import aten, decomposes, is_empty, prims, widened

decomposes(prims.view_of.default)(aten.alias)


@decomposes(aten.view.default, aten._unsafe_view.default)
def view(x: Any, size: Sequence[Any]) -> Any:
    """A decomposed op may lay its result out otherwise than the eager one, so that this is no longer a view."""
    if torch._prims_common.is_contiguous_or_false(x):
        return NotImplemented
    return x.clone(memory_format=torch.contiguous_format).view(size)


@decomposes(aten.squeeze.dim)
def squeeze(x: Any, dim: int) -> Any:
    return NotImplemented if x.dim() and x.shape[dim] == 1 else aten.alias(x)


@decomposes(aten.gather.default)
def gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    return x.new_empty(index.shape) if is_empty(index) else NotImplemented


@decomposes(aten.repeat_interleave.Tensor)
def repeated_positions(counts: Any, output_size: Any = None) -> Any:
    if output_size is None:
        return NotImplemented
    torch._assert_async((counts >= 0).all() & (counts.sum() == output_size), "the repeats do not add up to output_size")
    return (counts.cumsum(0) <= torch.arange(output_size)[:, None]).sum(1).to(counts.dtype)


@decomposes(aten.isin.Tensor_Tensor)
def isin(x: Any, among: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return (x.unsqueeze(-1) == among.reshape(-1)).any(-1) != invert


@decomposes(aten.take.default)
def take(x: Any, index: Any) -> Any:
    return aten.index(x.reshape(-1), [index])


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    return [each for index in indices for each in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


@decomposes(aten.index.Tensor)
def index(x: Any, indices: Sequence[Any]) -> Any:
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


@decomposes(aten.masked_select.default)
def masked_select(x: Any, mask: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1).nonzero().squeeze(1)]


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """The modes are sum, mean and max. Padding goes to a spare bag. The other results are for the backward pass."""
    count, offsets = offsets.shape[0] - include_last_offset, offsets.long()
    starts = offsets.new_zeros(indices.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = torch.where(indices == padding_idx, count, starts[:-1].cumsum(0) - 1)
    sizes = offsets.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))[:count, None]
    rows = widened(aten.embedding(table, indices))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    start = rows.new_full((count + 1, table.shape[1]), -math.inf if mode == 2 else 0)
    pooled = start.scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax" if mode == 2 else "sum")[:count]
    pooled = torch.where(sizes > 0, pooled / sizes if mode == 1 else pooled, 0)
    return pooled.to(table.dtype), bags, sizes[:, 0], sizes[:, 0]


@decomposes(aten.index_put.default)
def index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """`x[mask] = value` needs no list of the positions, whose length would depend on the data."""
    *skipped, mask = indices
    if not any(map(_is_mask, indices)):
        return NotImplemented
    rest = x.dim() - len(skipped) - mask.dim()
    is_one_value = all(statically_known_true(size == 1) for size in values.shape[: max(values.dim() - rest, 0)])
    if any(index is not None for index in skipped) or not is_one_value:
        return aten.index_put(x, _without_masks(indices), values, accumulate)
    values = values.reshape(values.shape[max(values.dim() - rest, 0) :]).to(x.dtype)
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * rest), x + values if accumulate else values, x)


@decomposes(aten.masked_scatter.default)
def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    # Position 0 is for where the mask is false, and a source that is too short fails the gather.
    padded = torch.cat([source.new_zeros(1), source.reshape(-1)])
    taken = padded[mask.reshape(-1).cumsum(0) * mask.reshape(-1)]
    return torch.where(mask, taken.reshape(x.shape), x)


@decomposes(aten.index_add.default, aten.index_copy.default, with_op=True)
def at_indices(op: Any, x: Any, dim: int, index: Any, *args: Any, **kwargs: Any) -> Any:
    torch._assert_async((index >= 0).all(), "an index is negative")
    return torch._decomp.decomposition_table[op](x, dim, index, *args, **kwargs)


@decomposes(aten.one_hot.default)
def one_hot(x: Any, num_classes: Any = -1) -> Any:
    if isinstance(num_classes, int) and num_classes < 0:
        raise LowfpError("aten.one_hot is not supported without num_classes")
    classes = torch.arange(num_classes)
    # The lookup fails for a class that is out of range.
    return (classes.index_select(0, x.reshape(-1)).reshape(x.shape).unsqueeze(-1) == classes).long()


@decomposes(aten.scatter.value, aten.scatter.value_reduce, aten.scatter.reduce)
def scatter_value(x: Any, dim: int, index: Any, source: Any, reduce: str | None = None) -> Any:
    if not isinstance(source, torch.Tensor):
        source = x.new_full(index.shape, source)
    by = {"add": "sum", "multiply": "prod"}
    return x.scatter_reduce(dim, index, source, by[reduce]) if reduce else x.scatter(dim, index, source)


@decomposes(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two, with_op=True)
def scatter(op: Any, x: Any, dim: int, index: Any, source: Any, *reduce: str, include_self: bool = True) -> Any:
    options = {"include_self": include_self} if reduce else {}
    if is_empty(index):
        return x.clone()
    if not (x.dim() and index.dim() and source.dim()):
        x_, index, source = torch.atleast_1d(x, index, source)
        return op(x_, dim, index, source, *reduce, **options).reshape(x.shape)
    if not statically_known_true(sym_eq(source.shape, index.shape)):
        for axis, size in enumerate(index.shape):
            source = source.narrow(axis, 0, size)
        return op(x, dim, index, source, *reduce, **options)
    if reduce == ("mean",):
        return _mean(x, dim, index, source, include_self)
    if not include_self:
        return op(x.scatter(dim, index, _identity(reduce[0], x.dtype)), dim, index, source, *reduce)
    return NotImplemented


def _mean(x: Any, dim: int, index: Any, source: Any, include_self: bool) -> Any:
    total = widened(x).scatter_reduce(dim, index, widened(source), "sum", include_self=include_self)
    count = torch.full_like(total, int(include_self)).scatter(dim, index, 1, reduce="add").clamp_min(1)
    return total.div(count, rounding_mode=None if x.is_floating_point() else "floor").to(x.dtype)


def _identity(reduce: str, dtype: Any) -> float:
    if reduce in ("sum", "prod"):
        return int(reduce == "prod")
    if dtype == torch.bool:
        return reduce == "amin"
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if reduce == "amax" else high


@decomposes(aten.index_reduce.default)
def index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    along = index.reshape([-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())])
    return x.scatter_reduce(dim, along.expand(source.shape).long(), source, reduce, include_self=include_self)


def _diagonal_positions(x: Any, offset: int, dim1: int, dim2: int) -> tuple[Any, Any]:
    rows, columns = x.shape[dim1] + min(offset, 0), x.shape[dim2] - max(offset, 0)
    steps = torch.arange(torch.sym_max(torch.sym_min(rows, columns), 0))
    return steps - min(offset, 0), steps + max(offset, 0)


@decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """The exporter multiplies by a mask, so that a NaN off the diagonal spreads."""
    rows, columns = _diagonal_positions(x, offset, dim1, dim2)
    return x.movedim((dim1, dim2), (-2, -1))[..., rows, columns]


@decomposes(aten.diagonal_scatter.default)
def diagonal_scatter(x: Any, source: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    indices = [*[None] * (x.dim() - 2), *_diagonal_positions(x, offset, dim1, dim2)]
    return aten.index_put(x.movedim((dim1, dim2), (-2, -1)), indices, source).movedim((-2, -1), (dim1, dim2))


# The layouts of the tensors whose strides a decomposition has relied on. `tracing.py` checks them against eager's.
LAYOUTS: set[str] = set()


def layout_of(x: Any) -> str:
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if str(size) != "1"]
    return str((x.shape, strides, x.storage_offset()))


def _in_memory_order(x: Any, size: Sequence[Any], stride: Sequence[Any], offset: Any) -> tuple[Any, Any]:
    """The elements of `x` as its storage has them, and the positions there of a strided view."""
    ordered, start = x.permute(x.dim_order()), 0 if offset is None else offset - x.storage_offset()
    last = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if not ordered.is_contiguous() or (math.prod(size) != 0 and not 0 <= start <= last < x.numel()):
        raise LowfpError("aten.as_strided is not supported on a view with gaps or beyond its ends; take it of the base")
    LAYOUTS.add(layout_of(x))
    positions = torch.full((), start, dtype=torch.int64)
    for count, step in zip(size, stride, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(count) * step
    return ordered.reshape(-1), positions.reshape(-1)


@decomposes(aten.as_strided.default, aten.as_strided_copy.default, prims.as_strided.default)
def as_strided(x: Any, size: Sequence[Any], stride: Sequence[Any], storage_offset: Any = None) -> Any:
    flat, positions = _in_memory_order(x, size, stride, storage_offset)
    return flat[positions].reshape(size)


@decomposes(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Any, source: Any, size: Sequence[Any], stride: Sequence[Any], storage_offset: Any = None
) -> Any:
    flat, positions = _in_memory_order(x, size, stride, storage_offset)
    order = x.dim_order()
    written = flat.index_put([positions], source.reshape(-1)).reshape(x.permute(order).shape)
    return written.permute([order.index(axis) for axis in range(x.dim())])
