"""Finds the convolutions whose groups have too few output channels to fill a vector, such as depthwise ones."""

from typing import NamedTuple

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, MatrixDot
from lowfp_compiler.kernels.matmul.operand import MatmulOperand
from lowfp_compiler.kernels.window_tiles import fits_tiles
from lowfp_compiler.kernels.windows import Slider, Windows, patches_of, sliders
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec

# A group with more than these is a matmul of its own.
MOST_OUTPUTS, MOST_INPUTS = 8, 16


class NarrowGroups(NamedTuple):
    """Each of the `groups` sums `inputs` channels into `outputs`. Their first channels are `stride` apart."""

    windows: Windows
    sliders: list[Slider]
    groups: int
    inputs: int
    outputs: int
    stride: int

    def has_words_of_taps(self, dot: DotKernel) -> bool:
        """Whether a word is four adjacent taps of one channel. Otherwise it is some of a group's channels."""
        last = self.sliders[-1].slide
        return (dot.group, self.inputs, last.dilation) == (4, 1, 1) and last.size > 1

    def suits(self, dot: DotKernel) -> bool:
        """Whether the dot kernel can take a word for each lane."""
        is_plain = not (isinstance(dot, MatrixDot) or dot.pairs_rows or dot.op.periods or dot.row_term_names)
        return dot.group == 1 or (is_plain and (self.inputs % dot.group == 0 or self.has_words_of_taps(dot)))


def narrow_groups(op: lowfp.ScaledMatmulOp) -> NarrowGroups | None:
    if op.spec.rank != 3 or len(op.operands) > 2 or op.operand_specs[1].shape[:-2] != op.spec.shape[:1]:
        return None
    (count, _, outputs), left = op.spec.shape, MatmulOperand(op, 0, F32)
    if not (isinstance(count, int) and count > 1 and isinstance(outputs, int) and 0 < outputs <= MOST_OUTPUTS):
        return None
    is_emulated = op.accumulator.is_custom or op.accumulator.element.is_half
    has_levels = any(isinstance(spec, QuantizedSpec) and spec.has_levels for spec in op.operand_specs)
    if is_emulated or op.scale_periods or has_levels or not left.is_adjusted_alike or left.spec.shape[0] != count:
        return None
    if (patches := patches_of(left.parts.codes)) is None or not patches.row_moves:
        return None
    (groups, *places), taps, channel_axis = patches.row_moves, patches.depth_moves, len(patches.windows.origin) - 1
    inputs = dims.evaluate(taps.pop().size, {}) if taps and taps[-1][1:] == (channel_axis, 1) else 1
    found = sliders(places, taps)
    if groups[:2] != (count, channel_axis) or not found or found[-1].axis == channel_axis:
        return None
    fits = inputs <= MOST_INPUTS and fits_tiles(found, inputs)
    return NarrowGroups(patches.windows, found, count, inputs, outputs, groups.stride) if fits else None
