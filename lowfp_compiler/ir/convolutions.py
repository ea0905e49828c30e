"""Builds convolutions and sliding windows, on tensors of the shape [batch, positions..., channels]."""

from collections.abc import Sequence

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal

FULL_VECTOR = 16


class Products:
    """How a convolution pads and multiplies. Convolutions of quantized codes override this."""

    def fill(self, x: Tensor) -> Tensor:
        return x.builder.constant(0, x.element)

    def matmul(self, patches: Tensor, weights: Tensor) -> Tensor:
        """`weights` are [K, out], or [groups, K, out / groups]."""
        return patches @ weights

    def multiply(self, patches: Tensor, weights: Tensor) -> Tensor:
        """The terms of a depthwise convolution. `weights` are [taps..., out]."""
        return patches * weights


def convolve(
    x: Tensor, weights: Tensor, slides: Sequence[nn.Slide], groups: int, products: Products | None = None
) -> Tensor:
    """Emits `nn.conv`. `weights` are [out, in / groups, taps...]."""
    builder, products, (outputs, per_group, *taps) = x.builder, products or Products(), weights.shape
    builder.require(equal(x.shape[-1], per_group * groups, "the channels must fit the weights"))
    x, by_tap = x.reshape(*x.shape[:-1], per_group * groups), weights.transpose(*range(2, weights.rank), 1, 0)
    *lists, spreads = zip(*slides, strict=True)
    settings = dict(zip(("taps", "strides", "dilations", "before", "after"), lists, strict=True))
    settings["transposed"] = () if set(spreads) == {1} else spreads
    depth, is_depthwise = dims.product(taps) * per_group, groups > 1 and (per_group, outputs) == (1, groups)

    def multiplied(conv: nn.ConvOp) -> Tensor:
        patches = builder.emit(nn.PatchesOp, x, products.fill(x), spec=conv.patches_of(x.spec))
        if is_depthwise:
            return products.multiply(patches, by_tap.reshape(*taps, groups)).sum(tap_axes(slides), keepdims=False)
        if groups == 1:
            return products.matmul(patches, by_tap.reshape(depth, outputs))
        product = products.matmul(patches, by_tap.reshape(depth, groups, outputs // groups).move_axis(1, 0))
        return product.move_axis(0, 1).reshape(x.shape[0], *map(nn.Slide.places, slides, x.shape[1:]), outputs)

    return builder.composite(nn.ConvOp, multiplied, groups=groups, depthwise=is_depthwise, **settings)


def tap_axes(slides: Sequence[nn.Slide]) -> range:
    return range(1 + len(slides), 1 + 2 * len(slides))


def windows(x: Tensor, slides: Sequence[nn.Slide], fill: Tensor | float = 0) -> Tensor:
    """Gives [batch, places..., taps..., channels], as views."""
    for axis, slide in enumerate(slides, 1):
        x = x.pad(axis, slide.before, slide.after, fill)
    for axis, slide in reversed(list(enumerate(slides, 1))):
        x = x.window(axis, slide.size, slide.step, slide.dilation)
    return x.transpose(0, *range(1, x.rank - 1, 2), *range(2, x.rank - 1, 2), x.rank - 1)


def patches_as_views(op: nn.PatchesOp, x: Tensor, fill: Tensor) -> Tensor:
    conv = op.inside(nn.ConvOp)
    slides, channels = conv.slides, x.shape[-1]
    for axis, slide in enumerate(slides, 1):
        x = x.spread(axis, slide.spread, fill)
    if conv.groups == 1 and all(slide == nn.Slide(1, dilation=slide.dilation) for slide in slides):
        return x
    if conv.groups == 1 and slides[-1].dilation == 1 and isinstance(channels, int) and channels % FULL_VECTOR:
        return _rows_of_taps(x, slides, channels, fill).reshape(*op.spec.shape)
    patches = windows(x, slides, fill)
    if conv.groups > 1 and not conv.depthwise:
        patches = patches.reshape(*patches.shape[:-1], conv.groups, channels // conv.groups).move_axis(-2, 0)
    return patches.reshape(*op.spec.shape)


def _rows_of_taps(x: Tensor, slides: Sequence[nn.Slide], channels: int, fill: Tensor) -> Tensor:
    """As `windows`, but merges the last axis of taps with the channels, so that a few channels still fill a vector."""
    *outer, last = slides
    x = x.pad(-2, last.before, last.after, fill)
    # The copy stores the input channels-last, whatever order it came in.
    merged = x.apply("copy", x.reshape(*x.shape[:-2], x.shape[-2] * channels))
    patches = windows(merged, outer, fill).window(-1, last.size * channels, last.step * channels)
    return patches.move_axis(-2, 1 + len(outer))
