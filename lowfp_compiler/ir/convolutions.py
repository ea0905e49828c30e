"""Builds convolutions and sliding windows, on tensors of the shape [batch, positions..., channels]."""

from collections.abc import Callable, Sequence

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Shape

FULL_VECTOR = 16


class Products:
    """How a convolution pads and multiplies. Convolutions of quantized codes override this."""

    def fill(self, x: Tensor) -> Tensor:
        return x.builder.constant(0, x.element)

    def matmul(self, patches: Tensor, weights: Tensor) -> Tensor:
        """`weights` are [K, out], or [groups, K, out / groups]."""
        return patches @ weights


def convolve(
    x: Tensor, weights: Tensor, slides: Sequence[nn.Slide], groups: int, products: Products | None = None
) -> Tensor:
    """Emits `nn.conv`. `weights` are [out, in / groups, taps...]."""
    builder, products, (outputs, per_group, *_) = x.builder, products or Products(), weights.shape
    builder.require(equal(x.shape[-1], per_group * groups, "the channels must fit the weights"))
    x, by_tap = x.reshape(*x.shape[:-1], per_group * groups), weights.transpose(*range(2, weights.rank), 1, 0)
    *lists, spreads = zip(*slides, strict=True)
    settings = dict(zip(("taps", "strides", "dilations", "before", "after"), lists, strict=True))
    settings["transposed"] = () if set(spreads) == {1} else spreads

    def multiplied(conv: nn.ConvOp) -> Tensor:
        patches = builder.emit(nn.PatchesOp, x, products.fill(x), spec=conv.patches_of(x.spec))
        places = x.shape[0], *map(nn.Slide.places, conv.window_slides, x.shape[1:])

        def multiply(patches: Tensor, weights: Tensor) -> Tensor:
            """`weights` are [taps..., in / groups, phases..., out]. Gives [places..., phases..., out]."""
            depth, phases = patches.shape[-1], weights.shape[len(slides) + 1 : -1]
            if groups == 1:
                product = products.matmul(patches, weights.reshape(depth, dims.product(phases) * outputs))
                return product.reshape(*places, *phases, outputs)
            split = weights.reshape(depth, *phases, groups, outputs // groups).move_axis(-2, 0)
            by_group = patches.reshape(groups, dims.product(places), depth)
            product = products.matmul(by_group, split.reshape(groups, depth, dims.product(split.shape[2:])))
            by_phase = product.reshape(*product.shape[:2], *split.shape[2:])
            return by_phase.move_axis(0, -2).reshape(*places, *phases, outputs)

        if not conv.transposed:
            return multiply(patches, by_tap)
        # The places keep their own axes, so that kernels can see how each phase's windows slide.
        rows = places if groups == 1 else (groups, *places)
        windows = patches.reshape(*rows, *(slide.size for slide in conv.window_slides), per_group)
        return _interleaved(_phases(windows, by_tap, slides, multiply), slides, x.shape[1:-1])

    return builder.composite(nn.ConvOp, multiplied, groups=groups, **settings)


def _phases(
    windows: Tensor,
    weights: Tensor,
    slides: Sequence[nn.Slide],
    multiply: Callable[[Tensor, Tensor], Tensor],
    axis: int = 0,
) -> Tensor:
    """A transposed convolution's [batch, places..., phases..., out]. Phases with the same taps share a matmul."""
    count = len(slides)
    if axis == count:
        rows, depth = windows.shape[: -count - 1], dims.product(windows.shape[-count - 1 :])
        return multiply(windows.reshape(*rows, depth), weights)
    step, most = slides[axis].spread, slides[axis].between_zeros.size
    # The first phases have the most taps. The others have one fewer, or else none.
    long, pieces = slides[axis].size - (most - 1) * step, list[Tensor]()
    for taps, first, stop in ((most, 0, long), (most - 1, long, step)):
        if taps and first < stop:
            own = weights.window(axis, taps, dilation=step).slice(axis, stop - 1, stop - first, -1).move_axis(axis, -2)
            pieces.append(_phases(windows.slice(axis - count - 1, most - taps, taps), own, slides, multiply, axis + 1))
    joined = windows.builder.concat(pieces, count + 1 + axis)
    return joined.pad(count + 1 + axis, 0, step - joined.shape[count + 1 + axis])


def _interleaved(phases: Tensor, slides: Sequence[nn.Slide], lengths: Shape) -> Tensor:
    count, (batch, *places) = len(slides), phases.shape[: 1 + len(slides)]
    paired = phases.transpose(0, *(at for axis in range(1, count + 1) for at in (axis, axis + count)), phases.rank - 1)
    y = paired.reshape(
        batch, *(size * slide.spread for size, slide in zip(places, slides, strict=True)), phases.shape[-1]
    )
    for axis, (slide, length) in enumerate(zip(slides, lengths, strict=True), 1):
        y = y.slice(axis, (slide.size - 1 - slide.before) % slide.spread, slide.places(length))
    return y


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
    slides, channels = conv.window_slides, x.shape[-1]
    if conv.groups == 1 and all(slide == nn.Slide(1, dilation=slide.dilation) for slide in slides):
        return x
    if conv.groups == 1 and slides[-1].dilation == 1 and isinstance(channels, int) and channels % FULL_VECTOR:
        return _rows_of_taps(x, slides, channels, fill).reshape(*op.spec.shape)
    patches = windows(x, slides, fill)
    if conv.groups > 1:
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
