"""A convolution's windows overlap along a line of its input, so scratch holds the lines, and never the windows.

Its shape is [taps of the other axes, positions, channels], and a block's lines follow each other along the positions.
A window is then a few runs of elements, and the next window is the same runs, a constant stride further on.
"""

import math
from typing import NamedTuple

from lowfp_compiler.kernels.matmul.dot.base import DotKernel
from lowfp_compiler.kernels.windows import Move, Patches, patches_of
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# Runs that end wherever K is cut need the simplest loops. If those are shorter than this, runs go on across the cuts.
LEAST_RUN = 16


class Lines(NamedTuple):
    """`places` and `taps` move along the lines. K is cut into runs of `run` elements that lie side by side."""

    patches: Patches
    places: Move
    outer_taps: int
    taps: int
    dilation: int
    channels: int
    run: int

    @property
    def stride(self) -> int:
        """The elements from one window to the next."""
        return self.places.stride * self.channels

    @property
    def overhang(self) -> int:
        """How many more positions a line has than its windows step over."""
        return (self.taps - 1) * self.dilation + 1 - self.places.stride

    def pitch(self, rows: int, vector: int) -> Dim:
        """The elements under one of the outer taps for a block of `rows`, and room for a last vector."""
        count = dims.minimum(rows, (rows - 1) // self.places.size + 2)
        return (dims.ceil_div(rows * self.stride + count * self.overhang * self.channels, vector) + 1) * vector

    def offset(self, k: Dim, pitch: Dim) -> Dim:
        """Where element k of a window lies."""
        outer, tap, channel = dims.split_index(k, (self.outer_taps, self.taps, self.channels))
        return outer * pitch + tap * self.dilation * self.channels + channel


def lines_of(dot: DotKernel) -> Lines | None:
    """None unless the last taps of K slide along the same axis as the rows, and the dot kernel can read such runs."""
    op, patches = dot.op, patches_of(dot.left.parts.codes)
    if patches is None or not patches.row_moves or not dot.left.is_adjusted_alike or dot.row_term_names:
        return None
    places, moves, channels = patches.row_moves[-1], patches.depth_moves, 1
    if moves and places.axis < moves[-1].axis == len(patches.windows.origin) - 1 and moves[-1].stride == 1:
        channels = dims.evaluate(moves.pop().size, {})
    if not moves or moves[-1].axis != places.axis:
        return None
    depth, taps, dilation = dims.evaluate(op.depth, {}), dims.evaluate(moves[-1].size, {}), moves[-1].stride
    whole = taps * channels if dilation == 1 else channels
    run = math.gcd(whole, *op.depth_cuts)
    if run < LEAST_RUN <= whole and whole % (dot.group * dot.steps_together) == 0:
        run = whole
    lines = Lines(patches, places, depth // (taps * channels), taps, dilation, channels, run)
    is_in_words = run % dot.group == lines.stride % dot.group == 0
    return lines if is_in_words and lines.overhang >= 0 else None
