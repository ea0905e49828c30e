"""Resize, one axis at a time: each output gathers a few taps and weighs them."""

import math
from fractions import Fraction

import numpy as np

from lowfp_compiler.formats.wide import F64, I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)


def _is_given(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.spec.size != 0


def _targets(node: Node, axes: list[int]) -> list[tuple[Dim, float | Fraction | None]]:
    """Each axis' new size, and its scale where that is not just the ratio of the sizes."""
    old = [node[0].shape[axis] for axis in axes]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if _is_given(node.optional(2)):
        scales = [float(scale) for scale in node.numbers(2)]
        return [
            # The product is rounded to float32, as in onnxruntime: 10 times 0.7 is 7.
            (size * int(s) if s.is_integer() else int(np.float32(node.fixed(size) * s)), s)
            for size, s in zip(old, scales, strict=True)
        ]
    if policy == "stretch":
        return [(size, None) for size in node.sizes(3)]
    ratios = [Fraction(int(new), node.fixed(size)) for new, size in zip(node.numbers(3), old, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * node.fixed(size) + Fraction(1, 2)), scale) for size in old]


def _source_positions(node: Node, old: Dim, new: Dim, scale: Tensor) -> Tensor:
    i, length = node.builder.iota(new).cast(F64), node.builder.constant(old, F64)
    centered = (i + 0.5) / scale - 0.5
    match node.choice("coordinate_transformation_mode", *_TRANSFORMS):
        case "half_pixel_symmetric":
            return centered + length / 2 * (1 - new / (scale * length))
        case "pytorch_half_pixel":
            return node.builder.constant(new, F64).eq(1).select(0.0, centered)
        case "align_corners":
            span = node.builder.constant(new, F64) - 1
            return (span > 0).select(i * (length - 1) / span, 0.0)
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
    return centered


def _exact_positions(node: Node, old: Dim, new: Dim, up: Dim, down: Dim) -> Tensor:
    """As `_source_positions`, for a scale of `up` / `down`. One division of whole numbers rounds across no tie."""
    i, up_by, down_by = node.builder.iota(new).cast(F64), *(node.builder.constant(n, F64) for n in (up, down))
    twice_centered = (2 * i + 1) * down_by
    match node.choice("coordinate_transformation_mode", *_TRANSFORMS):
        case "half_pixel_symmetric":
            return (twice_centered + up_by * (old - 1) - down_by * new) / (2 * up_by)
        case "pytorch_half_pixel":
            return node.builder.constant(new, F64).eq(1).select(0.0, (twice_centered - up_by) / (2 * up_by))
        case "align_corners":
            return _source_positions(node, old, new, up_by / down_by)
        case "asymmetric":
            return i * down_by / up_by
        case "tf_half_pixel_for_nn":
            return twice_centered / (2 * up_by)
    return (twice_centered - up_by) / (2 * up_by)


def _nearest(node: Node, positions: Tensor) -> Tensor:
    match node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
        case "round_prefer_floor":
            return -(0.5 - positions).floor()
        case "round_prefer_ceil":
            return (positions + 0.5).floor()
        case "floor":
            return positions.floor()
    return -(-positions).floor()


def _weight(node: Node, mode: str, distance: Tensor) -> Tensor:
    if mode == "linear":
        return (1 - distance).maximum(0)
    a = node.attr("cubic_coeff_a", -0.75)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).select(near, (distance < 2).select(far, 0.0))


def _resize_axis(node: Node, x: Tensor, axis: int, new: Dim, given: float | Fraction | None) -> Tensor:
    builder, old, mode = node.builder, x.shape[axis], node.choice("mode", "nearest", "linear", "cubic")
    given_scale = None if given is None else float(given)
    scale = builder.constant(new, F64) / old if given_scale is None else builder.constant(given_scale, F64)
    positions = _source_positions(node, old, new, scale)
    if mode == "nearest":
        if not isinstance(given, float):
            positions = _exact_positions(node, old, new, *((new, old) if given is None else given.as_integer_ratio()))
        return x.gather(_nearest(node, positions).cast(I64).clamp(0, old - 1), axis)

    # Antialiasing widens the filter by as much as the axis shrinks.
    shrink = min(1.0, given_scale or node.fixed(new) / node.fixed(old)) if node.attr("antialias", 0) else 1.0
    radius = math.ceil((1 if mode == "linear" else 2) / shrink)
    taps = positions.floor().unsqueeze(1) + (builder.iota(2 * radius).cast(F64) - (radius - 1))
    weights = _weight(node, mode, abs(taps - positions.unsqueeze(1)) * shrink)
    if node.attr("exclude_outside", 0):
        weights = ((taps >= 0) & (taps < old)).select(weights, 0.0)
    weights = (weights / weights.sum(1)).cast(x.element).reshape(new, 2 * radius, *(1,) * (x.rank - 1 - axis))
    return (x.gather(taps.cast(I64).clamp(0, old - 1), axis) * weights).sum(axis + 1, keepdims=False)


@decomposes("Resize")
def resize(node: Node) -> Tensor:
    node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    interpolates = node.choice("mode", "nearest", "linear", "cubic") != "nearest"
    # Each of these matters in some modes only.
    node.read |= {"nearest_mode", "cubic_coeff_a", "exclude_outside", "antialias", "extrapolation_value"}
    if interpolates and not node[0].is_float:
        raise node.unsupported("interpolation of integers")
    x = node[0].widened() if interpolates else node[0]
    axes = [x.axis(axis) for axis in node.attr("axes", range(x.rank))]
    for axis, (size, scale) in zip(axes, _targets(node, axes), strict=True):
        if size != x.shape[axis] or scale not in (None, 1):
            x = _resize_axis(node, x, axis, dims.maximum(size, 0), scale)
    return x.cast(node[0].element)
