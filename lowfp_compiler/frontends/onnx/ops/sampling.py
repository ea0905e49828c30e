"""The ops that read an image between its pixels: GridSample with its AffineGrid, RoiAlign and DeformConv."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from lowfp_compiler.formats.wide import BOOL, F32, F64, I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.frontends.onnx.ops.resize import cubic_weight
from lowfp_compiler.frontends.onnx.ops.windows import convolution_slides
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import same_shape_constraints
from lowfp_compiler.shapes.dims import Dim


class Tap(NamedTuple):
    """A pixel's place along one axis, and its share of a sample."""

    place: Tensor
    weight: Tensor


def _taps(position: Tensor, mode: str = "linear") -> list[Tap]:
    if mode == "nearest":
        return [Tap(position.apply("round", position), position.builder.constant(1, position.element))]
    below = position.floor()
    if mode == "linear":
        return [Tap(below, 1 - (position - below)), Tap(below + 1, position - below)]
    return [Tap(below + offset, cubic_weight(abs(position - below - offset), -0.75)) for offset in range(-1, 3)]


def _weighted_pixels(images: Tensor, image: Tensor, taps: Sequence[list[Tap]]) -> Iterator[Tensor]:
    """For each choice of a tap on every axis: [samples..., channels]. Pixels outside are 0.

    `images` are [batch, positions..., channels], and `image` says which of them each sample is from.
    """
    pixels = images.reshape(dims.product(images.shape[:-1]), images.shape[-1])
    for chosen in product(*taps):
        row, is_inside = image, images.builder.constant(1, BOOL)
        for (place, _), size in zip(chosen, images.shape[1:-1], strict=True):
            row = row * size + place.cast(I64).clamp(0, size - 1)
            is_inside &= ~((place < 0) | (place >= size))
        weight = reduce(Tensor.__mul__, [tap.weight for tap in chosen])
        yield is_inside.unsqueeze(-1).select(pixels.gather(row) * weight.unsqueeze(-1), 0)


def _sampled(images: Tensor, image: Tensor, taps: Sequence[list[Tap]]) -> Tensor:
    return reduce(Tensor.__add__, _weighted_pixels(images, image, taps))


def _padded(node: Node, position: Tensor, size: Dim) -> Tensor:
    """Where a position outside the image reads."""
    padding, last = node.choice("padding_mode", "zeros", "border", "reflection"), position.builder.constant(size - 1)
    if padding == "reflection":
        margin = 0.0 if node.attr("align_corners", 0) else 0.5
        period = 2 * (last.cast(position.element) + 2 * margin)
        within = position.apply("rem", abs(position + margin), period)
        position = period.eq(0).select(0, within.minimum(period - within) - margin)
    return position if padding == "zeros" else position.clamp(0, size - 1)


@decomposes("GridSample")
def grid_sample(node: Node) -> Tensor:
    wide = F64 if F64 in (node[0].element, node[1].element) else F32
    x, grid = node[0].move_axis(1, -1).cast(wide), node[1].cast(wide)
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    wanted = (x.shape[0], *grid.shape[1:-1], x.rank - 2)
    node.require(*same_shape_constraints(grid.shape, wanted, "a grid has a coordinate for each axis of each image"))
    taps = []
    for axis, size in enumerate(x.shape[1:-1]):
        unit = grid.slice(-1, x.rank - 3 - axis, 1).reshape(*grid.shape[:-1]) + 1
        position = unit / 2 * (size - 1) if node.attr("align_corners", 0) else (unit * size - 1) / 2
        if mode == "cubic":
            taps.append([Tap(_padded(node, place, size), weight) for place, weight in _taps(position, mode)])
        else:
            taps.append(_taps(_padded(node, position, size), mode))
    return _sampled(x, composites.positions(unit, 0), taps).cast(node[0].element).move_axis(-1, 1)


@decomposes("AffineGrid")
def affine_grid(node: Node) -> Tensor:
    builder, theta, lengths = node.builder, node[0].widened(), node.sizes(1)[2:]
    rank = len(lengths)
    node.require(*same_shape_constraints(theta.shape[1:], (rank, rank + 1), "each image needs an affine matrix"))
    columns = [theta.slice(2, n, 1).reshape(theta.shape[0], *(1,) * rank, rank) for n in range(rank + 1)]
    grid = columns.pop()
    for axis, size in enumerate(lengths):
        doubled = 2 * builder.iota(size).cast(theta.element)
        unit = doubled / dims.maximum(size - 1, 1) if node.attr("align_corners", 0) else (doubled + 1) / size
        grid = grid + columns.pop() * (unit - 1).reshape(size, *(1,) * (rank - axis))
    return grid.cast(node[0].element)


@decomposes("RoiAlign")
def roi_align(node: Node) -> Tensor:
    """Its samples are [regions, rows, columns, samples down, samples across]."""
    builder, x = node.builder, node[0].move_axis(1, -1).widened()
    modes = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    is_centered = node.choice("coordinate_transformation_mode", *modes) == "half_pixel"
    corners = node[1].widened() * node.attr("spatial_scale", 1.0) - 0.5 * is_centered
    regions, ratio = corners.shape[0], node.attr("sampling_ratio", 0)
    taps, counts, is_sample = [], [], builder.constant(1, BOOL)
    for axis, bins in enumerate((node.attr("output_height", 1), node.attr("output_width", 1))):
        start, end = (corners.slice(1, first - axis, 1).reshape(regions, 1, 1, 1, 1) for first in (1, 3))
        step, size = (end - start if is_centered else (end - start).maximum(1)) / bins, x.shape[1 + axis]
        count = builder.constant(ratio, x.element) if ratio > 0 else builder.apply("ceil", step)
        most = ratio if ratio > 0 else builder.find_size(count.max().maximum(0).cast(I64))
        number = builder.iota(bins).cast(x.element).reshape(bins, *(1,) * (3 - axis))
        sample = builder.iota(most).cast(x.element).reshape(most, *(1,) * (1 - axis))
        position = start + number * step + (sample + 0.5) * step / count
        is_near = (position >= -1) & (position <= size)
        taps.append([Tap(place, is_near.select(weight, 0)) for place, weight in _taps(position.clamp(0, size - 1))])
        counts.append(count)
        is_sample &= sample < count
    image = node[2].checked_below(x.shape[0]).reshape(regions, 1, 1, 1, 1)
    if node.choice("mode", "avg", "max") == "avg":
        total = is_sample.unsqueeze(-1).select(_sampled(x, image, taps), 0).sum([3, 4])
        pooled = total / (counts[0] * counts[1]).maximum(1).unsqueeze(-1)
    else:
        # As ONNX's reference and onnxruntime do, it takes the largest of the weighted pixels, not of the samples.
        largest = reduce(Tensor.maximum, _weighted_pixels(x, image, taps))
        pooled = is_sample.unsqueeze(-1).select(largest, -math.inf).max([3, 4])
        pooled = (counts[0].minimum(counts[1]) > 0).unsqueeze(-1).select(pooled, 0)
    return pooled.reshape(*pooled.shape[:3], x.shape[-1]).cast(node[0].element).move_axis(-1, 1)


@decomposes("DeformConv")
def deform_conv(node: Node) -> Tensor:
    """Its samples are [batch, places..., offset groups, taps]. They are the patches of a matmul."""
    builder, x, weights = node.builder, node[0].widened(), node[1].widened()
    slides, groups, shifts = convolution_slides(node, weights), node.attr("group", 1), node.attr("offset_group", 1)
    (batch, channels, *lengths), kernel = x.shape, [slide.size for slide in slides]
    places, count = [slide.places(length) for slide, length in zip(slides, lengths, strict=True)], math.prod(kernel)
    samples = (batch, *places, shifts, count)
    offsets, taps = node[2].widened().move_axis(1, -1).reshape(*samples, len(slides)), []
    for axis, slide in enumerate(slides):
        tap = builder.apply("rem", builder.iota(count) / math.prod(kernel[axis + 1 :]), slide.size)
        place = builder.iota(places[axis]).reshape(places[axis], *(1,) * (len(slides) + 1 - axis))
        regular = place * slide.step - slide.before + tap * slide.dilation
        taps.append(_taps(regular.cast(x.element) + offsets.slice(-1, axis, 1).reshape(*samples)))
    images = x.reshape(batch * shifts, channels // shifts, *lengths).move_axis(1, -1)
    patches = _sampled(images, builder.iota(batch * shifts).reshape(batch, *(1,) * len(slides), shifts, 1), taps)
    if (mask := node.optional(4)) is not None:
        patches = patches * mask.widened().move_axis(1, -1).reshape(*samples, 1)
    outputs, depth = weights.shape[0], channels // groups * count
    rows = patches.move_axis(-1, -2).reshape(batch * dims.product(places), groups, depth).move_axis(1, 0)
    y = (rows @ weights.reshape(groups, outputs // groups, depth).move_axis(1, 2)).move_axis(0, 1)
    y = y.reshape(batch, *places, outputs)
    return (y if node.optional(3) is None else y + node[3].widened()).cast(node[0].element).move_axis(-1, 1)
