"""The steps that are a convolution's own, and attention's."""

import math
from collections.abc import Mapping

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.elementwise import FUNCTIONS, fold
from lowfp_compiler.shapes import dims


def patches(op: nn.PatchesOp, x: Array, fill: Array, sizes: Mapping[str, int]) -> Array:
    conv, shape = op.inside(nn.ConvOp), dims.concrete(op.spec.shape, sizes)
    for axis, slide in reversed(list(enumerate(conv.window_slides, 1))):
        length, before = x.shape[axis], dims.evaluate(slide.before, sizes)
        starts = np.arange(dims.evaluate(slide.places(length), sizes)) * slide.step - before
        index = starts[:, None] + np.arange(slide.size) * slide.dilation
        is_inside = (index >= 0) & (index < length)
        x = np.insert(x, length, fill, axis).take(np.where(is_inside, index, length), axis)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), -1)
    if conv.groups > 1:
        taps = math.prod(slide.size for slide in conv.window_slides)
        x = np.moveaxis(x.reshape(shape[1], taps, conv.groups, x.shape[-1] // conv.groups), 2, 0)
    return x.reshape(shape)


def masked(scores: Array, keys: Array, positions: Array, window: int | None) -> Array:
    behind = positions - keys
    return np.where((behind >= 0) & (behind < (window or math.inf)), scores, np.float32(-np.inf))


def softmax(op: nn.SoftmaxOp, scores: Array, positions: Array, sinks: Array | None = None) -> Array:
    scores = masked(scores, np.arange(scores.shape[-1]), positions, op.inside(nn.AttentionOp).window)
    largest, exp = fold("max", scores, -1, -math.inf), FUNCTIONS["exp"]
    largest = largest if sinks is None else FUNCTIONS["max"](largest, sinks)
    total = fold("add", weights := exp(scores - largest), -1, 0)
    return np.asarray(weights / (total if sinks is None else total + exp(sinks - largest)))
