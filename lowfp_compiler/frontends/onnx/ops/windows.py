"""Convolution and pooling, as sliding windows over a channels-last tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lowfp_compiler.formats.wide import I64, Wide
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least
from lowfp_compiler.shapes.dims import Dim

FULL_VECTOR = 16


@dataclass(frozen=True)
class Slide:
    """A window along one axis. `overhang` is extra padding at the end, for the last window under `ceil_mode`."""

    size: int
    step: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    overhang: Dim = 0


def _slides(node: Node, x: Tensor, kernel: Sequence[int], ceil: bool = False) -> list[Slide]:
    rank = len(kernel)
    steps, dilations, pads = (
        node.attr("strides", [1] * rank),
        node.attr("dilations", [1] * rank),
        node.attr("pads", [0] * 2 * rank),
    )
    auto = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    slides, facts = [], node.static.facts
    for length, size, step, dilation, before, after in zip(
        x.shape[2:], kernel, steps, dilations, pads[:rank], pads[rank:], strict=True
    ):
        reach = (size - 1) * dilation + 1
        overhang: Dim = 0
        if auto.startswith("SAME"):
            total = facts.maximum((dims.ceil_div(length, step) - 1) * step + reach - length, 0)
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
            after = total - before
        elif auto == "VALID":
            before = after = 0
        elif ceil:
            # A window may not start in the padding after the input.
            count = facts.minimum(
                dims.ceil_div(length + before + after - reach, step) + 1, dims.ceil_div(length + before, step)
            )
            overhang = (count - 1) * step + reach - (length + before + after)
        slides.append(Slide(size, step, dilation, before, after, overhang))
    return slides


def windows(x: Tensor, slides: Sequence[Slide], fill: Tensor | float = 0) -> Tensor:
    """[batch, positions..., channels] to [batch, windows..., taps..., channels]."""
    for axis, slide in enumerate(slides, 1):
        x = x.pad(axis, slide.before, slide.after + slide.overhang, fill)
    for axis, slide in reversed(list(enumerate(slides, 1))):
        x = x.window(axis, slide.size, slide.step, slide.dilation)
    return x.transpose(0, *range(1, x.rank - 1, 2), *range(2, x.rank - 1, 2), x.rank - 1)


def _rows_of_taps(x: Tensor, slides: Sequence[Slide], channels: int, fill: Tensor | float) -> Tensor:
    """As `windows`, but merges the last axis of taps with the channels, so that a few channels still fill a vector."""
    *outer, last = slides
    x = x.pad(-2, last.before, last.after + last.overhang, fill)
    # The copy stores the input channels-last, whatever order it came in.
    merged = x.apply("copy", x.reshape(*x.shape[:-2], x.shape[-2] * channels))
    patches = windows(merged, outer, fill).window(-1, last.size * channels, last.step * channels)
    return patches.move_axis(-2, 1 + len(outer))


def _tap_axes(slides: Sequence[Slide]) -> range:
    return range(1 + len(slides), 1 + 2 * len(slides))


class Products:
    """How a convolution pads and multiplies. Convolutions of quantized codes override this."""

    def fill(self, x: Tensor) -> Tensor | float:
        return 0

    def matmul(self, patches: Tensor, weights: Tensor) -> Tensor:
        """`weights` are [K, out], or [groups, K, out / groups]."""
        return patches @ weights

    def multiply(self, patches: Tensor, weights: Tensor) -> Tensor:
        """The terms of a depthwise convolution. `weights` are [taps..., out]."""
        return patches * weights


def convolve(
    x: Tensor, weights: Tensor, slides: Sequence[Slide], groups: int, products: Products | None = None
) -> Tensor:
    """Takes and gives channels last; `weights` are [out, in / groups, taps...]."""
    products = products or Products()
    outputs, per_group, *taps = weights.shape
    x.builder.require(ShapeConstraint(x.shape[-1], "equals", per_group * groups, "the channels must fit the weights"))
    x = x.reshape(*x.shape[:-1], per_group * groups)
    fill = products.fill(x)
    patches, by_tap = windows(x, slides, fill), weights.transpose(*range(2, weights.rank), 1, 0)
    places, depth = patches.shape[: 1 + len(slides)], dims.product(taps) * per_group
    if groups == 1 and slides[-1].dilation == 1 and isinstance(per_group, int) and per_group % FULL_VECTOR:
        patches = _rows_of_taps(x, slides, per_group, fill)
    if groups == 1:
        return products.matmul(patches.reshape(*places, depth), by_tap.reshape(depth, outputs))
    if (per_group, outputs) == (1, groups):
        # A depthwise group would be a matmul of one column. Elementwise, the vector lanes run along the channels.
        return products.multiply(patches, by_tap.reshape(*taps, groups)).sum(_tap_axes(slides), keepdims=False)
    rows = patches.reshape(dims.product(places), dims.product(taps), groups, per_group).move_axis(2, 0)
    product = products.matmul(
        rows.reshape(groups, dims.product(places), depth),
        by_tap.reshape(depth, groups, outputs // groups).move_axis(1, 0),
    )
    return product.move_axis(0, 1).reshape(*places, outputs)


def _kernel(node: Node, weights: Tensor) -> list[int]:
    kernel = [node.fixed(size) for size in weights.shape[2:]]
    if list(node.attr("kernel_shape", kernel)) != kernel:
        raise node.error(f"has weights for a kernel of shape {kernel}, but another kernel_shape")
    return kernel


def convolution_slides(node: Node, weights: Tensor) -> list[Slide]:
    return _slides(node, node[0], _kernel(node, weights))


def _finish(node: Node, result: Tensor) -> Tensor:
    bias = node.optional(2)
    return (result if bias is None else result + bias.widened()).cast(node[0].element).move_axis(-1, 1)


@decomposes("Conv")
def conv(node: Node) -> Tensor:
    slides = convolution_slides(node, node[1])
    return _finish(node, convolve(node[0].move_axis(1, -1).widened(), node[1].widened(), slides, node.attr("group", 1)))


@decomposes("ConvTranspose")
def conv_transpose(node: Node) -> Tensor:
    """A convolution, with the kernel reversed, of the input spread out with zeros."""
    x, weights, groups = node[0].move_axis(1, -1).widened(), node[1].widened(), node.attr("group", 1)
    kernel = _kernel(node, weights)
    rank = len(kernel)
    steps, dilations, pads = (
        node.attr("strides", [1] * rank),
        node.attr("dilations", [1] * rank),
        node.attr("pads", [0] * 2 * rank),
    )
    extras, wanted = node.attr("output_padding", [0] * rank), node.attr("output_shape", None)
    auto = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    slides = []
    for axis, (size, step, dilation) in enumerate(zip(kernel, steps, dilations, strict=True)):
        length, reach = x.shape[axis + 1], (size - 1) * dilation + 1
        full = step * (length - 1) + reach + extras[axis]
        before, count = pads[axis], full - pads[axis] - pads[axis + rank]
        if wanted or auto.startswith("SAME"):
            count = wanted[axis - rank] if wanted else length * step
            total = dims.maximum(full - count, 0)
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
        x = x.unsqueeze(axis + 2).pad(axis + 2, 0, step - 1).reshape(*x.spec.resized(axis + 1, length * step).shape)
        slides.append(Slide(size, 1, dilation, reach - 1 - before, count + before - length * step))
        weights = weights.slice(axis + 2, size - 1, size, -1)
    inputs, per_group = weights.shape[:2]
    swapped = weights.reshape(groups, inputs // groups, per_group, *kernel).move_axis(2, 1)
    return _finish(node, convolve(x, swapped.reshape(groups * per_group, inputs // groups, *kernel), slides, groups))


def pool_slides(node: Node) -> list[Slide]:
    slides = _slides(node, node[0], node.attr("kernel_shape"), bool(node.attr("ceil_mode", 0)))
    # For a longer window, ONNX's reference gives no outputs and onnxruntime gives one.
    for length, slide in zip(node[0].shape[2:], slides, strict=True):
        padded, why = length + slide.before + slide.after + slide.overhang, "a pool's window must fit its padded input"
        node.builder.require(at_least(padded, (slide.size - 1) * slide.dilation + 1, why))
    return slides


@decomposes("MaxPool")
def max_pool(node: Node, last_nan: bool = False) -> list[Tensor]:
    """A window's index is that of its first largest element, and a NaN is the largest."""
    x, slides, column_major = node[0].move_axis(1, -1).widened(), pool_slides(node), node.attr("storage_order", 0)
    assert isinstance(x.element, Wide)
    patches = windows(x, slides, -math.inf if x.is_float else x.element.lowest)
    best = patches.max(_tap_axes(slides))
    shape = (*best.shape[: 1 + len(slides)], best.shape[-1])
    results = [best.reshape(*shape).cast(node[0].element)]
    if node.outputs > 1:
        order = [0, 1, *(reversed if column_major else iter)(range(2, x.rank))]
        numbers = node.builder.iota(x.spec.size).reshape(*(node[0].shape[axis] for axis in order)).transpose(*order)
        numbers = windows(numbers.move_axis(1, -1), slides, I64.largest)
        found = (patches.eq(best) | patches.is_nan()).select(numbers, I64.largest).reduce("min", _tap_axes(slides))
        if last_nan:
            found = found.maximum(patches.is_nan().select(numbers, 0).max(_tap_axes(slides)))
        results.append(found.reshape(*shape))
    return [result.move_axis(-1, 1) for result in results]


@decomposes("AveragePool")
def average_pool(node: Node) -> Tensor:
    x, slides = node[0].move_axis(1, -1).widened(), pool_slides(node)
    counted, counting = node.builder.constant(1, x.element).broadcast_to((1, *x.shape[1:-1], 1)), slides
    if node.attr("count_include_pad", 0):
        # ONNX's reference counts the overhang of such a window; onnxruntime does not, and PyTorch has none.
        if any(slide.dilation > 1 and not dims.at_least(0, slide.overhang) for slide in slides):
            raise node.unsupported("count_include_pad and a dilated window that overhangs its padding")
        for axis, slide in enumerate(slides, 1):
            counted = counted.pad(axis, slide.before, slide.after, 1)
        counting = [Slide(s.size, s.step, s.dilation, overhang=s.overhang) for s in slides]
    total, count = (
        windows(*each).sum(_tap_axes(slides), keepdims=False) for each in ((x, slides), (counted, counting))
    )
    return (total / count).cast(node[0].element).move_axis(-1, 1)


def _power(x: Tensor, exponent: float) -> Tensor:
    return (
        x if exponent == 1 else x * x if exponent == 2 else x.sqrt() if exponent == 0.5 else x.apply("pow", x, exponent)
    )


@decomposes("LpPool")
def lp_pool(node: Node) -> Tensor:
    slides, p = pool_slides(node), node.attr("p", 2)
    terms = windows(_power(abs(node[0].move_axis(1, -1).widened()), p), slides)
    return _power(terms.sum(_tap_axes(slides), keepdims=False), 1 / p).cast(node[0].element).move_axis(-1, 1)


@decomposes("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node) -> Tensor:
    x = node[0].move_axis(1, -1).widened()
    axes = range(1, x.rank - 1)
    if node.op_type == "GlobalLpPool":
        pooled = _power(_power(abs(x), node.attr("p", 2)).sum(axes), 1 / node.attr("p", 2))
    else:
        pooled = x.mean(axes) if node.op_type == "GlobalAveragePool" else x.max(axes)
    return pooled.cast(node[0].element).move_axis(-1, 1)
