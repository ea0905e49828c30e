"""Rewrites convolutions and pools as ONNX's own, which are channels-first. The transposes between them then cancel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowfp_compiler.dialects import nn
from lowfp_compiler.exports.convolutions import Convolution, as_floats
from lowfp_compiler.exports.foreign import foreign
from lowfp_compiler.exports.onnx.patterns import Matcher, behind_reshape, kind_of
from lowfp_compiler.formats.wide import F32, I8, U8
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.block_scales import spread
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec


def conv(found: Convolution) -> Tensor:
    x, options = _padded(as_floats(found.x).move_axis(-1, 1), found.slides, 0, is_pool=False)
    batch, *places, channels = found.result.shape
    spec = Spec((batch, channels, *places), F32)
    return foreign("Conv", x, _kernels(found), spec=spec, group=found.groups, **options).move_axis(1, -1)


def _kernels(found: Convolution) -> Tensor:
    """[outputs, inputs of a group, taps...]. Runtimes fuse a DequantizeLinear only if it directly feeds the Conv."""
    weights, taps = found.weights, [slide.size for slide in found.slides]
    inputs, outputs = found.x.shape[-1] // found.groups, found.result.shape[-1]

    def arranged(matrix: Tensor) -> Tensor:
        by_tap = matrix.reshape(found.groups, *taps, inputs, weights.shape[-1])
        return by_tap.transpose(0, -1, -2, *range(1, len(taps) + 1)).reshape(outputs, inputs, *taps)

    if not isinstance(spec := weights.spec, QuantizedSpec) or spec.varies_along(-2):
        return arranged(as_floats(weights))
    count = 1 if dims.product(spec.grid) == 1 else outputs

    def by_output(grid: Tensor) -> Tensor:
        whole = grid if count == 1 else spread(grid, spec).broadcast_to(spec.resized(spec.rank - 2, 1).shape)
        return whole.reshape(count, *(1,) * (len(taps) + 1))

    block = (None if count == 1 else 1, *(None,) * (len(taps) + 1))
    return weights.with_parts(weights.parts().mapped(arranged, by_output), block=block).dequantize()


def _fits_attribute(slide: nn.Slide, is_pool: bool) -> bool:
    """onnxruntime refuses a pool whose padding is as wide as its window."""
    return all(
        isinstance(pad, int) and 0 <= pad < (slide.size if is_pool else math.inf) for pad in (slide.before, slide.after)
    )


def _padded(x: Tensor, slides: Sequence[nn.Slide], fill: float, is_pool: bool) -> tuple[Tensor, dict[str, Any]]:
    """Does the padding that no attribute can say, and gives the attributes for the rest."""
    rest = []
    for axis, slide in enumerate(slides, 2):
        if not _fits_attribute(slide, is_pool):
            x, slide = x.pad(axis, slide.before, slide.after, fill), slide._replace(before=0, after=0)
        rest.append(slide)
    sizes, steps, dilations, before, after, _ = zip(*rest, strict=True)
    return x, {"kernel_shape": sizes, "strides": steps, "dilations": dilations, "pads": before + after}


class Pooling(NamedTuple):
    """`x` is channels-first. `order` says which of its axes the pooled tensor has, apart from axes of size 1."""

    x: Tensor
    slides: list[nn.Slide]
    order: list[int]

    def emit(self, kind: str, fill: float, like: Tensor, **options: Any) -> Tensor:
        spec = Spec((*self.x.shape[:2], *map(nn.Slide.places, self.slides, self.x.shape[2:])), like.element)
        x, geometry = _padded(self.x, self.slides, fill, is_pool=True)
        return foreign(kind, x, spec=spec, **geometry, **options).transpose(*self.order).reshape(*like.shape)


def _pool_behind(matcher: Matcher, result: Tensor, by: str, fill: float) -> Pooling | None:
    """Follows the padding, windows and reductions that `ir.convolutions.windows` and a pool emit."""
    x, steps = result, list[nn.TensorOp]()
    for kinds in ({f"reduce {by}"}, {"nn.transpose", "nn.window"}, {"nn.pad"}):
        while (kind_of(x) or x.op.name) in kinds and (x.op.name != "nn.pad" or matcher.number(x.operands[1]) == fill):
            steps.insert(0, x.op)
            x = x.operands[0]
    # For each axis of the tensor so far, the axis of x that it runs along, or None for a window's taps.
    axes: list[int | None] = list(range(x.rank))
    slides: dict[int, nn.Slide] = {}
    for step in steps:
        if isinstance(step, nn.TransposeOp):
            axes = [axes[axis] for axis in step.order]
            continue
        assert isinstance(step, nn.PadOp | nn.WindowOp | nn.ReduceOp)
        if ((axis := axes[step.axis]) is None) != isinstance(step, nn.ReduceOp):
            return None
        if axis is None:
            continue
        slide = slides.get(axis, nn.Slide(0))
        if isinstance(step, nn.PadOp) and axis not in slides:
            slides[axis] = slide._replace(before=step.before, after=step.after)
        elif isinstance(step, nn.WindowOp) and not slide.size:
            slides[axis] = slide._replace(size=step.size, step=step.step, dilation=step.dilation)
            axes.insert(step.axis + 1, None)
        else:
            return None
    are_taps_gone = all(size == 1 for size, axis in zip(result.shape, axes, strict=True) if axis is None)
    if not (are_taps_gone and 1 <= len(slides) == x.rank - 2 <= 3 and all(slide.size for slide in slides.values())):
        return None
    first = [axis for axis in range(x.rank) if axis not in slides] + sorted(slides)
    order = [first.index(axis) for axis in axes if axis is not None]
    return Pooling(x.transpose(*first), [slides[axis] for axis in first[2:]], order)


def average_pool(matcher: Matcher, result: Tensor) -> Tensor | None:
    """The sums of windows, over those of the same windows on a tensor of ones."""
    if not (found := matcher.first(result, ("div", "total", "count"))):
        return None
    total, count = (_pool_behind(matcher, behind_reshape(found[name]), "add", 0) for name in ("total", "count"))
    if not (total and count and all(_fits_attribute(slide, is_pool=True) for slide in total.slides)):
        return None
    ones = nn.producer(
        count.x.value, behind=lambda op: isinstance(op, nn.TransposeOp | nn.BroadcastOp) or _pads_ones(op)
    )
    is_unpadded = all((slide.before, slide.after) == (0, 0) for slide in count.slides)
    is_alike = count.slides == total.slides and count.x.shape[2:] == total.x.shape[2:]
    has_all_taps = is_unpadded and [slide.size for slide in count.slides] == [slide.size for slide in total.slides]
    if not (_is_one(ones) and (is_alike or has_all_taps) and found["total"].shape == result.shape):
        return None
    return total.emit("AveragePool", 0, result, count_include_pad=int(has_all_taps))


def _is_one(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.ConstantOp) and op.value == 1


def _pads_ones(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.PadOp) and _is_one(nn.producer(op.operands[1]))


def max_pool(matcher: Matcher, result: Tensor) -> Tensor | None:
    if result.element not in (F32, I8, U8):
        return None
    fill = -math.inf if result.is_float else result.element.lowest
    found = _pool_behind(matcher, result, "max", fill)
    return found.emit("MaxPool", fill, result) if found else None


def global_pool(matcher: Matcher, result: Tensor) -> Tensor | None:
    """A mean over the positions of an image or a volume."""
    if not (mean := matcher.mean(result)):
        return None
    x, axes = mean
    if not 2 <= len(axes) == x.rank - 2:
        return None
    first = x.transpose(*(axis for axis in range(x.rank) if axis not in axes), *sorted(axes))
    spec = Spec((*first.shape[:2], *(1,) * len(axes)), F32)
    return foreign("GlobalAveragePool", first, spec=spec).reshape(*result.shape)
