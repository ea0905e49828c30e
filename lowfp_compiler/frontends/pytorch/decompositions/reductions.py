"""Reductions and scans. The exporter's fail on a tensor of no axes, and convert to `dtype` only afterwards."""

import math
from typing import Any

import torch

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.decompositions.table import (
    IN_TRAINING,
    aten,
    decomposes,
    is_empty,
    registers,
    widened,
)


def _summed_type(x: Any, dtype: Any) -> Any:
    return dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)


@decomposes(aten.sum.default, aten.mean.default, aten.cumsum.default, aten.cumprod.default, with_op=True)
def total_or_scan(op: Any, x: Any, *dim: int, dtype: Any = None) -> Any:
    dtype = _summed_type(x, dtype)
    if dim and x.dim() == 0:
        return x.to(dtype).clone()
    return NotImplemented if dtype == x.dtype else op(x.to(dtype), *dim, dtype=dtype)


@decomposes(aten.sum.dim_IntList, aten.mean.dim, aten.prod.dim_int, with_op=True)
def along_axes(op: Any, x: Any, dim: Any, keepdim: bool = False, dtype: Any = None) -> Any:
    dtype = _summed_type(x, dtype)
    if x.dim() == 0:
        return x.to(dtype).clone()
    if dtype == x.dtype and dim not in (None, []):
        return NotImplemented
    return op(x.to(dtype), list(range(x.dim())) if dim in (None, []) else dim, keepdim, dtype=dtype)


@decomposes(aten.prod.default)
def product(x: Any, dtype: Any = None) -> Any:
    return x.reshape(-1).prod(0, dtype=dtype)


@decomposes(aten.amax.default, aten.amin.default, aten.logsumexp.default, with_op=True)
def extreme(op: Any, x: Any, dim: Any = (), keepdim: bool = False) -> Any:
    if op is aten.logsumexp.default and not x.is_floating_point():
        return op(x.to(torch.get_default_dtype()), dim, keepdim)
    if x.dim() == 0:
        return x.clone()
    return NotImplemented if dim else op(x, list(range(x.dim())), keepdim)


@decomposes(aten.argmax.default, aten.argmin.default, with_op=True)
def arg_extreme(op: Any, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is not None and x.dim():
        return NotImplemented
    return op(x.reshape(-1), 0).reshape([1] * x.dim() if keepdim else [])


@decomposes(aten.all.default, aten.all.dim, aten.all.dims, aten.any.default, aten.any.dim, aten.any.dims, with_op=True)
def truth(op: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    is_any, found = op.overloadpacket is aten.any, x.bool()
    if dim != []:
        counts = (found if is_any else ~found).sum(dim, keepdim)
        found = counts > 0 if is_any else counts == 0
    return found.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if x.is_complex():
        return torch.linalg.vector_norm(x.abs(), ord, dim, keepdim)
    if x.dim() == 0:
        return torch.linalg.vector_norm(x[None], ord, 0, dtype=dtype)
    if dim and widened(x) is x:
        return NotImplemented
    return torch.linalg.vector_norm(widened(x), ord, dim or list(range(x.dim())), keepdim).to(dtype or x.dtype)


@registers(IN_TRAINING, aten.logcumsumexp.default)
def logcumsumexp(x: Any, dim: int) -> Any:
    """Each result has its own largest term to subtract. Shifted by the whole row's, early ones would underflow."""
    if x.dim() == 0 or is_empty(x):
        return x.clone()
    positions = torch.arange(x.shape[dim])
    terms = torch.where(positions <= positions[:, None], x.movedim(dim, -1).unsqueeze(-2), -math.inf)
    return terms.logsumexp(-1).movedim(-1, dim).contiguous()


@decomposes(aten.histc.default)
def histogram(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max:
        raise LowfpError("aten.histc is not supported without its min and max")
    flat = widened(x).reshape(-1)
    places = ((flat - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return flat.new_zeros(bins).scatter_add(0, places, ((flat >= min) & (flat <= max)).to(flat.dtype)).to(x.dtype)


@decomposes(aten.topk.default)
def topk(x: Any, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if x.dim() else (x.clone(), torch.zeros_like(x, dtype=torch.int64))


@decomposes(aten.sort.stable)
def stable_sort(x: Any, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """Every sort is stable here."""
    return aten.sort.default(x, dim, descending)


@decomposes(aten.softmax.int, aten.log_softmax.int, with_op=True)
def softmax(op: Any, x: Any, dim: int, dtype: Any = None) -> Any:
    return NotImplemented if dtype in (None, x.dtype) else op(x.to(dtype), dim)
