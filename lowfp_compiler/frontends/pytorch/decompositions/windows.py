"""Pooling and interpolation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._meta_registrations import pooling_output_shape

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.decompositions.table import aten, decomposes, per_axis, widened


def _adaptive_windows(x: Any, output_size: Sequence[int]) -> tuple[Any, Any, Any]:
    """Gives [..., windows..., taps] over the last axes of `x`, each tap's flat position, and whether it counts."""
    rank = len(output_size)
    flat, counts = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
    for axis, (length, count) in enumerate(zip(x.shape[-rank:], output_size, strict=True)):
        windows = torch.arange(count).reshape(count, *[1] * (2 * rank - 1 - axis))
        taps = torch.arange(length // count + 2).reshape(-1, *[1] * (rank - 1 - axis))
        positions = windows * length // count + taps
        is_inside = positions * count < (windows + 1) * length
        flat, counts = flat * length + torch.where(is_inside, positions, 0), counts & is_inside
    flat, counts = flat.flatten(rank), counts.flatten(rank)
    return x.flatten(-rank)[..., flat], flat, counts


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Any, output_size: Sequence[int]) -> Any:
    """The position is that of the last NaN, or else of the first largest element."""
    values, positions, counts = _adaptive_windows(x, output_size)
    best = torch.where(counts, values, -math.inf).amax(-1)
    first = torch.where(counts & (values == best.unsqueeze(-1)), positions, 2**62).amin(-1)
    return best, torch.where(best.isnan(), torch.where(counts & values.isnan(), positions, 0).amax(-1), first)


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default, with_op=True)
def adaptive_average_pool(op: Any, x: Any, output_size: Sequence[int]) -> Any:
    """PyTorch's own decomposition is for two axes, and holds only for the sizes that it is traced with."""
    lengths = x.shape[-len(output_size) :]
    if len(lengths) == 2 and all(isinstance(length, int) for length in lengths):
        return torch._decomp.decomposition_table[op](x, output_size)
    values, _, counts = _adaptive_windows(widened(x), output_size)
    return (torch.where(counts, values, 0).sum(-1) / counts.sum(-1)).to(x.dtype)


@decomposes(aten.avg_pool2d.default, aten.avg_pool3d.default, with_op=True)
def average_pool(
    op: Any,
    x: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override is None:
        return NotImplemented
    rank = 2 if op is aten.avg_pool2d.default else 3
    pads: list[Any] = []
    sizes, steps = per_axis(kernel_size, rank), per_axis(stride or kernel_size, rank)
    for length, size, pad, step in zip(x.shape[-rank:], sizes, per_axis(padding, rank), steps, strict=True):
        count = pooling_output_shape(length, size, pad, step, 1, ceil_mode)
        pads[:0] = pad, (count - 1) * step + size - length - pad
    padded = aten.constant_pad_nd(widened(x) if x.is_floating_point() else x.double(), pads)
    total = op(padded, sizes, steps) * math.prod(sizes)
    return ((total if x.is_floating_point() else total.round()) / divisor_override).to(x.dtype)


@decomposes(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def replicate(x: Any, padding: Sequence[Any]) -> Any:
    """A negative amount crops after the other side is padded, where ONNX crops first."""
    if not any(isinstance(amount, int) and amount < 0 for amount in padding):
        return NotImplemented
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        x = x.index_select(-axis, torch.arange(-before, x.shape[-axis] + after).clamp(0, x.shape[-axis] - 1))
    return x


def _resized(x: Any, output_size: Sequence[Any] | None, scales: Sequence[float] | None) -> list[Any]:
    if output_size is not None:
        return list(output_size)
    assert scales is not None
    pairs = zip(x.shape[2:], scales, strict=True)
    return [size * int(scale) if scale == int(scale) else torch.sym_int(size * scale) for size, scale in pairs]


def _step(length: Any, count: Any, scale: float | None, dtype: Any) -> Any:
    """The distance between results, rounded as eager PyTorch rounds it. That decides which input is the nearest."""
    return torch.full((), 1 / scale, dtype=dtype) if scale else torch.full((), length, dtype=dtype) / count


@decomposes(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def nearest(x: Any, output_size: Sequence[Any] | None, scale_factors: Sequence[float] | None) -> Any:
    if scale_factors and all(scale in (1, 2, 4, 8, 16) for scale in scale_factors):
        return NotImplemented
    for axis, count in enumerate(_resized(x, output_size, scale_factors), 2):
        step = _step(x.shape[axis], count, scale_factors[axis - 2] if scale_factors else None, torch.float32)
        x = x.index_select(axis, (torch.arange(count) * step).long().clamp_max(x.shape[axis] - 1))
    return x


@decomposes(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec, with_op=True)
@decomposes(aten.upsample_bicubic2d.vec, with_op=True)
def interpolate(
    op: Any, x: Any, output_size: Sequence[Any] | None, align_corners: bool, scale_factors: Sequence[float] | None
) -> Any:
    """ONNX's Resize means the same for given sizes and for whole scales, but rounds other scales to float32."""
    if not x.is_floating_point():
        raise LowfpError(f"{op} is not supported on integers; convert them to floats")
    if x.dim() == 3:
        sizes, scales = output_size and [1, *output_size], scale_factors and [1.0, *scale_factors]
        return aten.upsample_bilinear2d.vec(x.unsqueeze(2), sizes, align_corners, scales).squeeze(2)
    if scale_factors is None or all(scale == int(scale) for scale in scale_factors):
        return NotImplemented
    if align_corners:
        return op(x, _resized(x, None, scale_factors), align_corners, None)
    result = widened(x)
    for axis, (count, scale) in enumerate(zip(_resized(x, None, scale_factors), scale_factors, strict=True), 2):
        if scale != 1:
            result = _interpolated(result, axis, count, scale, op is aten.upsample_bicubic2d.vec)
    return result.to(x.dtype)


def _interpolated(x: Any, axis: int, count: Any, scale: float, is_cubic: bool) -> Any:
    length = x.shape[axis]
    source = (torch.arange(count) + 0.5).to(x.dtype) * _step(length, count, scale, x.dtype) - 0.5
    if not is_cubic:
        # Eager PyTorch copies an axis whose size stays, whatever its scale.
        source = torch.where(torch.full((), count) == length, torch.arange(count), source.clamp_min(0))
    taps = source.floor()[:, None] + (torch.arange(-1, 3) if is_cubic else torch.arange(2))
    distance = (taps - source[:, None]).abs()
    weights = 1 - distance
    if is_cubic:
        near = (1.25 * distance - 2.25) * distance * distance + 1
        weights = torch.where(distance <= 1, near, -0.75 * (((distance - 5) * distance + 8) * distance - 4))
    values = x.movedim(axis, -1)[..., taps.long().clamp(0, length - 1)]
    return (values * weights).sum(-1).movedim(-1, axis)


@decomposes(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default, with_op=True)
def antialiased(
    op: Any, x: Any, output_size: Sequence[Any], align_corners: bool, scales_h: Any = None, scales_w: Any = None
) -> Any:
    axes = zip(x.shape[2:], output_size, (scales_h, scales_w), strict=True)
    if align_corners or any(scale and length * scale != count for length, count, scale in axes):
        raise LowfpError(f"{op} is not supported with align_corners, or with a scale that gives no whole size")
    return NotImplemented
