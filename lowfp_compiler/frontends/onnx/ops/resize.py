"""Resize, one axis at a time: each output gathers a few taps and weighs them."""

from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from lowfp_compiler.formats.wide import F32, F64, I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.frontends.onnx.static import Computed
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.reals import Formula, Real

Scale: TypeAlias = Real | Fraction | Tensor | None


def _transform(node: Node) -> str:
    half_pixels = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"
    return str(node.choice("coordinate_transformation_mode", *half_pixels, "align_corners", "asymmetric"))


def _scaled(node: Node, size: Dim, scale: Real) -> Dim:
    if isinstance(scale, float) and scale.is_integer():
        return size * int(scale)
    # The product is rounded to float32, as in onnxruntime: 10 times 0.7 is 7.
    return node.static.arithmetic.truncated(reals.apply("f32", reals.apply("mul", reals.of_size(size), scale)))


def _by_scale(node: Node, size: Dim, scale: Any) -> tuple[Dim, Scale]:
    if not isinstance(scale, Computed):
        return _scaled(node, size, scale), scale
    factor = node.static.tensor(scale, F64)
    return node.builder.find_size((factor * size).cast(F32).cast(I64)), factor


def _targets(node: Node, axes: list[int]) -> list[tuple[Dim, Scale]]:
    """Each axis' new size, and its scale where that is not just the ratio of the sizes."""
    old = [node[0].shape[axis] for axis in axes]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if node.optional(2) is not None and node[2].spec.size != 0:
        return [_by_scale(node, size, scale) for size, scale in zip(old, node.entries(2), strict=True)]
    if policy == "stretch":
        return [(size, None) for size in node.sizes(3)]
    if node.is_computed(3):
        ratios = node[3].cast(F64) / node.builder.shape_of(old).cast(F64)
        factor = ratios.reduce("min" if policy == "not_larger" else "max", keepdims=False)
        return [(node.builder.find_size((factor * size + 0.5).cast(I64)), factor) for size in old]
    fractions = [Fraction(int(new), node.fixed(size)) for new, size in zip(node.numbers(3), old, strict=True)]
    scale = min(fractions) if policy == "not_larger" else max(fractions)
    return [(int(scale * node.fixed(size) + Fraction(1, 2)), scale) for size in old]


def _source_positions(node: Node, old: Dim, new: Dim, scale: Tensor) -> Tensor:
    i, length = node.builder.iota(new).cast(F64), node.builder.constant(old, F64)
    centered = (i + 0.5) / scale - 0.5
    match _transform(node):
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
    match _transform(node):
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
    return (1 - distance).maximum(0) if mode == "linear" else cubic_weight(distance, node.attr("cubic_coeff_a", -0.75))


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).select(near, (distance < 2).select(far, 0.0))


def _resize_axis(node: Node, x: Tensor, axis: int, new: Dim, given: Scale) -> Tensor:
    builder, old, mode = node.builder, x.shape[axis], node.choice("mode", "nearest", "linear", "cubic")
    ratio: Real | None
    if isinstance(given, Tensor):
        ratio, scale = None, given
    elif given is None:
        ratio, scale = reals.apply("div", reals.of_size(new), reals.of_size(old)), builder.constant(new, F64) / old
    else:
        ratio = given if isinstance(given, Formula) else float(given)
        scale = node.static.scalar(ratio)
    positions = _source_positions(node, old, new, scale)
    if mode == "nearest":
        if not isinstance(given, float | Formula | Tensor):
            positions = _exact_positions(node, old, new, *((new, old) if given is None else given.as_integer_ratio()))
        return x.gather(_nearest(node, positions).cast(I64).clamp(0, old - 1), axis)

    # Antialiasing widens the filter by as much as the axis shrinks.
    reach, antialiases = 1.0 + (mode == "cubic"), node.attr("antialias", 0) and new != 0
    if ratio is None and antialiases:
        shrink = (builder.constant(new, I64) > 0).select(scale.minimum(1.0), 1.0)
        radius = builder.find_size(builder.apply("ceil", reach / shrink).cast(I64))
    else:
        known = reals.apply("min", 1.0, ratio) if antialiases and ratio is not None else 1.0
        shrink = node.static.scalar(known)
        radius = dims.maximum(dims.truncated(reals.apply("ceil", reals.apply("div", reach, known))), 1)
        if not isinstance(radius, int):
            # Only an empty result has a wider filter, an endless one. A size that data decides is 0 until it is found.
            radius = dims.minimum(radius, 4 * old + 1)
    taps = positions.floor().unsqueeze(1) + (builder.iota(2 * radius).cast(F64) - (radius - 1))
    weights = _weight(node, mode, abs(taps - positions.unsqueeze(1)) * shrink)
    if node.attr("exclude_outside", 0):
        weights = ((taps >= 0) & (taps < old)).select(weights, 0.0)
    ones = (1,) * (x.rank - 1 - axis)
    weights = (weights / weights.sum(1)).cast(x.element).reshape(new, 2 * radius, *ones)
    places = taps.cast(I64).clamp(0, old - 1)
    if isinstance(radius, int) and not node.attr("antialias", 0):
        # With no axis of taps, these ops work in any layout.
        return sum(
            (
                x.gather(places.slice(1, tap, 1).reshape(new), axis) * weights.slice(1, tap, 1).reshape(new, *ones)
                for tap in range(2 * radius)
            ),
            builder.constant(0, x.element),
        )
    # The taps are rounded up to a fixed number. A spare one must not turn an infinity into NaN.
    return weights.eq(0).select(0, x.gather(places, axis) * weights).sum(axis + 1, keepdims=False)


@decomposes("Resize")
def resize(node: Node) -> Tensor:
    _transform(node)  # Refuses an unknown one, even if no axis changes.
    interpolates = node.choice("mode", "nearest", "linear", "cubic") != "nearest"
    # Each of these matters in some modes only.
    node.read |= {"nearest_mode", "cubic_coeff_a", "exclude_outside", "antialias", "extrapolation_value"}
    if interpolates and not node[0].is_float:
        raise node.unsupported("interpolation of integers")
    x = node[0].widened() if interpolates else node[0]
    axes = [x.axis(axis) for axis in node.attr("axes", range(x.rank))]
    for axis, (size, scale) in zip(axes, _targets(node, axes), strict=True):
        if isinstance(scale, Tensor) or size != x.shape[axis] or scale not in (None, 1):
            x = _unless_same(node, x, axis, node.static.facts.maximum(size, 0), scale)
    return x.cast(node[0].element)


def _unless_same(node: Node, x: Tensor, axis: int, size: Dim, scale: Scale) -> Tensor:
    """Where data decides, most axes turn out to stay, and a weight of 0 must not turn their infinities into NaN."""
    builder = node.builder
    if builder.new_symbols.isdisjoint(dims.symbols(size) - dims.symbols(x.shape[axis])):
        return _resize_axis(node, x, axis, size, scale)

    def resized() -> list[Tensor]:
        with node.static.scope():
            return [_resize_axis(node, x, axis, size, scale)]

    is_same = scale.eq(1.0) if isinstance(scale, Tensor) else builder.constant(size, I64).eq(x.shape[axis])
    return builder.cond(is_same, lambda: [x.reshape(*x.spec.resized(axis, size).shape)], resized)[0]


@decomposes("Upsample")
def upsample(node: Node) -> Tensor:
    scales = node[1] if node.opset >= 9 else node.builder.literal(np.array(node.attr("scales"), np.float32))
    old_rules = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return resize(replace(node, inputs=[node[0], None, scales], attributes=node.attributes | old_rules))
