"""Resize, one axis at a time: each output gathers a few taps and weighs them."""

from fractions import Fraction

from lowfp_compiler.formats.wide import F64, I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.reals import Formula, Real


def _transform(node: Node) -> str:
    half_pixels = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"
    return str(node.choice("coordinate_transformation_mode", *half_pixels, "align_corners", "asymmetric"))


def _scaled(node: Node, size: Dim, scale: Real) -> Dim:
    if isinstance(scale, float) and scale.is_integer():
        return size * int(scale)
    # The product is rounded to float32, as in onnxruntime: 10 times 0.7 is 7.
    return node.static.arithmetic.truncated(reals.apply("f32", reals.apply("mul", reals.of_size(size), scale)))


def _targets(node: Node, axes: list[int]) -> list[tuple[Dim, Real | Fraction | None]]:
    """Each axis' new size, and its scale where that is not just the ratio of the sizes."""
    old = [node[0].shape[axis] for axis in axes]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if node.optional(2) is not None and node[2].spec.size != 0:
        return [(_scaled(node, size, scale), scale) for size, scale in zip(old, node.reals(2), strict=True)]
    if policy == "stretch":
        return [(size, None) for size in node.sizes(3)]
    ratios = [Fraction(int(new), node.fixed(size)) for new, size in zip(node.numbers(3), old, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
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
    if mode == "linear":
        return (1 - distance).maximum(0)
    a = node.attr("cubic_coeff_a", -0.75)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).select(near, (distance < 2).select(far, 0.0))


def _resize_axis(node: Node, x: Tensor, axis: int, new: Dim, given: Real | Fraction | None) -> Tensor:
    builder, old, mode = node.builder, x.shape[axis], node.choice("mode", "nearest", "linear", "cubic")
    if given is None:
        ratio, scale = reals.apply("div", reals.of_size(new), reals.of_size(old)), builder.constant(new, F64) / old
    else:
        ratio = given if isinstance(given, Formula) else float(given)
        scale = node.static.scalar(ratio)
    positions = _source_positions(node, old, new, scale)
    if mode == "nearest":
        if not isinstance(given, float | Formula):
            positions = _exact_positions(node, old, new, *((new, old) if given is None else given.as_integer_ratio()))
        return x.gather(_nearest(node, positions).cast(I64).clamp(0, old - 1), axis)

    # Antialiasing widens the filter by as much as the axis shrinks.
    shrink = reals.apply("min", 1.0, ratio) if node.attr("antialias", 0) and new != 0 else 1.0
    radius = dims.maximum(dims.truncated(reals.apply("ceil", reals.apply("div", 1.0 + (mode == "cubic"), shrink))), 1)
    taps = positions.floor().unsqueeze(1) + (builder.iota(2 * radius).cast(F64) - (radius - 1))
    weights = _weight(node, mode, abs(taps - positions.unsqueeze(1)) * node.static.scalar(shrink))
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
        if size != x.shape[axis] or scale not in (None, 1):
            x = _resize_axis(node, x, axis, node.static.facts.maximum(size, 0), scale)
    return x.cast(node[0].element)
