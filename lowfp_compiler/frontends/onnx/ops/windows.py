"""Convolution and pooling, as sliding windows over a channels-last tensor."""

import math
from collections.abc import Sequence

from lowfp_compiler.dialects.nn import Slide
from lowfp_compiler.formats.wide import BOOL, I64, Wide
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.convolutions import convolve, tap_axes, windows
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import at_least, equal
from lowfp_compiler.shapes.dims import Dim


def _slides(node: Node, kernel: Sequence[int]) -> list[Slide]:
    """As the attributes give them, before any `auto_pad`."""
    rank = len(kernel)
    steps, dilations = (node.attr(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attr("pads", [0] * 2 * rank)
    return [Slide(*each) for each in zip(kernel, steps, dilations, pads[:rank], pads[rank:], strict=True)]


def _auto_pad(node: Node) -> str:
    return str(node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _first_half(node: Node, padding: Dim) -> Dim:
    return padding // 2 if _auto_pad(node) == "SAME_UPPER" else padding - padding // 2


def _padded_slides(node: Node, kernel: Sequence[int]) -> list[Slide]:
    slides = []
    for length, slide in zip(node[0].shape[2:], _slides(node, kernel), strict=True):
        if _auto_pad(node) == "VALID":
            slide = slide._replace(before=0, after=0)
        elif _auto_pad(node) != "NOTSET":
            covered = (dims.ceil_div(length, slide.step) - 1) * slide.step + slide.reach
            total = node.static.facts.maximum(covered - length, 0)
            slide = slide._replace(before=(before := _first_half(node, total)), after=total - before)
        slides.append(slide)
    return slides


def _kernel(node: Node, weights: Tensor) -> list[int]:
    kernel = [node.fixed(size) for size in weights.shape[2:]]
    if list(node.attr("kernel_shape", kernel)) != kernel:
        raise node.error(f"has weights for a kernel of shape {kernel}, but another kernel_shape")
    return kernel


def convolution_slides(node: Node, weights: Tensor) -> list[Slide]:
    return _padded_slides(node, _kernel(node, weights))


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
    extras, wanted = node.attr("output_padding", [0] * len(kernel)), node.attr("output_shape", None)
    slides = []
    for axis, given in enumerate(_slides(node, kernel)):
        length = x.shape[axis + 1]
        full = given.step * (length - 1) + given.reach + extras[axis]
        before, count = given.before, full - given.before - given.after
        if _auto_pad(node).startswith("SAME") or wanted:
            count = wanted[axis - len(kernel)] if wanted else length * given.step
            before = _first_half(node, dims.maximum(full - count, 0))
        ends = given.reach - 1 - before, count + before - length * given.step
        # The phases of a dilated kernel would each need a window of their own, so its zeros are multiplied.
        spread = given.step if given.dilation == 1 else 1
        x = x.spread(axis + 1, given.step // spread)
        slides.append(Slide(given.size, 1, given.dilation, *ends, spread=spread))
        weights = weights.slice(axis + 2, given.size - 1, given.size, -1)
    inputs, per_group = weights.shape[:2]
    swapped = weights.reshape(groups, inputs // groups, per_group, *kernel).move_axis(2, 1)
    return _finish(node, convolve(x, swapped.reshape(groups * per_group, inputs // groups, *kernel), slides, groups))


def pool_slides(node: Node) -> list[Slide]:
    """Under `ceil_mode` the last window may overhang the padding, so these have more of it."""
    slides = []
    for length, slide in zip(node[0].shape[2:], _padded_slides(node, node.attr("kernel_shape")), strict=True):
        if node.attr("ceil_mode", 0) and _auto_pad(node) == "NOTSET":
            # A window may not start in the padding after the input.
            count = node.static.facts.minimum(
                dims.ceil_div(length + slide.before + slide.after - slide.reach, slide.step) + 1,
                dims.ceil_div(length + slide.before, slide.step),
            )
            slide = slide._replace(after=(count - 1) * slide.step + slide.reach - length - slide.before)
        # For a longer window, ONNX's reference gives no outputs and onnxruntime gives one.
        why = "a pool's window must fit its padded input"
        node.builder.require(at_least(length + slide.before + slide.after, slide.reach, why))
        slides.append(slide)
    return slides


@decomposes("MaxPool")
def max_pool(node: Node, last_nan: bool = False) -> list[Tensor]:
    """A window's index is that of its first largest element, and a NaN is the largest."""
    x, slides, column_major = node[0].move_axis(1, -1).widened(), pool_slides(node), node.attr("storage_order", 0)
    assert isinstance(x.element, Wide)
    patches = windows(x, slides, -math.inf if x.is_float else x.element.lowest)
    best = patches.max(tap_axes(slides))
    shape = (*best.shape[: 1 + len(slides)], best.shape[-1])
    results = [best.reshape(*shape).cast(node[0].element)]
    if node.outputs > 1:
        order = [0, 1, *(reversed if column_major else iter)(range(2, x.rank))]
        numbers = node.builder.iota(x.spec.size).reshape(*(node[0].shape[axis] for axis in order)).transpose(*order)
        numbers = windows(numbers.move_axis(1, -1), slides, I64.largest)
        found = (patches.eq(best) | patches.is_nan()).select(numbers, I64.largest).reduce("min", tap_axes(slides))
        if last_nan:
            found = found.maximum(patches.is_nan().select(numbers, 0).max(tap_axes(slides)))
        results.append(found.reshape(*shape))
    return [result.move_axis(-1, 1) for result in results]


@decomposes("AveragePool")
def average_pool(node: Node) -> Tensor:
    x, slides = node[0].move_axis(1, -1).widened(), pool_slides(node)
    counted, counting = node.builder.constant(1, x.element).broadcast_to((1, *x.shape[1:-1], 1)), slides
    if node.attr("count_include_pad", 0):
        counting, without_overhang = [], _padded_slides(node, node.attr("kernel_shape"))
        for axis, (slide, plain) in enumerate(zip(slides, without_overhang, strict=True), 1):
            # ONNX's reference counts the overhang of such a window; onnxruntime does not, and PyTorch has none.
            if slide.dilation > 1 and not dims.at_least(plain.after, slide.after):
                raise node.unsupported("count_include_pad and a dilated window that overhangs its padding")
            counted = counted.pad(axis, plain.before, plain.after, 1)
            counting.append(slide._replace(before=0, after=slide.after - plain.after))
    total, count = (windows(*each).sum(tap_axes(slides), keepdims=False) for each in ((x, slides), (counted, counting)))
    return (total / count).cast(node[0].element).move_axis(-1, 1)


def _power(x: Tensor, exponent: float) -> Tensor:
    return (
        x if exponent == 1 else x * x if exponent == 2 else x.sqrt() if exponent == 0.5 else x.apply("pow", x, exponent)
    )


@decomposes("LpPool")
def lp_pool(node: Node) -> Tensor:
    slides, p = pool_slides(node), node.attr("p", 2)
    terms = windows(_power(abs(node[0].move_axis(1, -1).widened()), p), slides)
    return _power(terms.sum(tap_axes(slides), keepdims=False), 1 / p).cast(node[0].element).move_axis(-1, 1)


@decomposes("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node) -> Tensor:
    x = node[0].move_axis(1, -1).widened()
    axes = range(1, x.rank - 1)
    if node.op_type == "GlobalLpPool":
        pooled = _power(_power(abs(x), node.attr("p", 2)).sum(axes), 1 / node.attr("p", 2))
    else:
        pooled = x.mean(axes) if node.op_type == "GlobalAveragePool" else x.max(axes)
    return pooled.cast(node[0].element).move_axis(-1, 1)


@decomposes("MaxUnpool")
def max_unpool(node: Node) -> Tensor:
    x, slides = node[0], _slides(node, node.attr("kernel_shape"))
    lengths = (
        slide.extent(places) - slide.before - slide.after for slide, places in zip(slides, x.shape[2:], strict=True)
    )
    shape = [*x.shape[:2], *lengths] if node.optional(2) is None else node.sizes(2)
    places = node[1].reshape(x.spec.size).checked_below(size := dims.product(shape))
    return node.builder.zeros([size], x.element).scatter(places, x.reshape(x.spec.size)).reshape(*shape)


@decomposes("Col2Im")
def col_to_image(node: Node) -> Tensor:
    """Adds each element of a window to the pixel that it stands for. Those in the padding go to a spare one."""
    builder, x, lengths, kernel = node.builder, node[0], node.sizes(1), node.sizes(2)
    rank, pixels = len(kernel), dims.product(lengths)
    target, is_inside = builder.constant(0, I64), builder.constant(1, BOOL)
    for axis, (slide, size, length) in enumerate(zip(_slides(node, [1] * rank), kernel, lengths, strict=True)):
        count = (length + slide.before + slide.after - (size - 1) * slide.dilation - 1) // slide.step + 1
        taps = builder.iota(size).reshape(size, *(1,) * (2 * rank - 1 - axis)) * slide.dilation
        place = taps + builder.iota(count).reshape(count, *(1,) * (rank - 1 - axis)) * slide.step - slide.before
        target, is_inside = target * length + place, is_inside & (place >= 0) & (place < length)
    node.require(equal(x.shape[2], dims.product(target.shape[rank:]), "each window needs one column"))
    batch, channels, count = x.shape[0], x.shape[1] // dims.product(kernel), target.spec.size
    updates, places = x.reshape(batch, channels, count).move_axis(1, 2), is_inside.select(target, pixels)
    sums = builder.zeros([batch, pixels + 1, channels], x.element).scatter(
        places.reshape(1, count, 1), updates, 1, "add"
    )
    return sums.slice(1, 0, pixels).move_axis(2, 1).reshape(batch, channels, *lengths)
