"""Kernels that reduce overlapping windows of each channel, such as pools.

for each tile and strip of channels, once its input is in scratch:
    for each place of the tile: reduce its window from scratch, and store the root
"""

from functools import partial
from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import BOOL
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.indices import broadcast_index, reshape_index
from lowfp_compiler.kernels.loops import WIDTH, Scratch, Strip
from lowfp_compiler.kernels.memory import memory, store
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.kernels.window_tiles import WindowTiles, each_index, fits_tiles
from lowfp_compiler.kernels.windows import Move, Slider, Windows, sliders, windows_of
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

MOST_UNROLLED = 25


class Stencil(NamedTuple):
    """`sums` reduce the taps of `patches`, which are `windows` with the channels last. The outermost sum is first."""

    sums: list[nn.ReduceOp]
    patches: SSAValue
    windows: Windows
    sliders: list[Slider]


def stencil_of(op: nn.TensorOp) -> Stencil | None:
    """The stencil whose last reduction is `op`."""
    sums: list[nn.ReduceOp] = []
    while isinstance(op, nn.ReduceOp) and not op.is_along_rows:
        sums, op = [*sums, op], nn.producer(op.operands[0])
    while sums and isinstance(op, nn.ElementwiseOp) and op.source.shape == op.spec.shape:
        op = nn.producer(op.operands[0])
    if not sums or op.spec.element is BOOL or (windows := windows_of(op.result)) is None:
        return None
    moves, tap_axes, last = dict(windows.moves), {each.axis for each in sums}, len(windows.origin) - 1
    channels = moves.pop(op.spec.rank - 1, None)
    places, taps = ([move for axis, move in moves.items() if (axis in tap_axes) == side] for side in (False, True))
    found = sliders(places, taps)
    if channels != Move(op.spec.shape[-1], last, 1) or not found or found[-1].axis == last or not fits_tiles(found):
        return None
    overlaps = any(each.slide.size > each.slide.step and each.places != 1 for each in found)
    return Stencil(sums, op.result, windows, found) if overlaps else None


def find_stencil(kernel: nn.GraphOp, root: nn.TensorOp) -> Stencil | None:
    reductions = kernel.all(nn.ReduceOp)
    if root.has_trait(nn.KernelRoot) or any(op.is_along_rows for op in reductions):
        return None
    return next(filter(None, (stencil_of(op) for op in reductions if op.spec.size == root.spec.size)), None)


class StencilLoops(WindowTiles):
    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, stencil: Stencil) -> None:
        self.root, self.stencil, self.scratch, self.shape = root, stencil, Scratch(), stencil.sums[0].spec.shape
        super().__init__(stencil.sliders, self.shape[-1])
        element = carrier(spec_of(stencil.patches).element)
        self.held = self.scratch.reserve(element, dims.product(self.held_shape) * WIDTH)
        self.divide(dims.product(self.blocks), spec_of(stencil.patches).size + root.spec.size * len(kernel.ops))

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, held, windows, spec = emitter.code, self.held.within(scratch), self.stencil.windows, self.root.spec
        taps: Dim = 1
        for op in reversed(self.stencil.sums):
            taps *= op.source.shape[op.axis]
            if dims.at_least(MOST_UNROLLED, taps):
                emitter.unrolled.add(op)
        for box in self.each_box(emitter, task):
            channels = box.channel + code.lane(WIDTH)
            for position, at in self.each_input(emitter, box, windows, box.next_channel):
                value = emitter.read(windows.source, (*at[:-1], at[-1] + channels), box.strip)
                held.at(position * WIDTH).store(value.splat(WIDTH))
            for within in each_index(code, box.counts):
                self.prefetch_result(output, spec, box, within)
                places = {each.axis: first + n for each, first, n in zip(self.sliders, box.firsts, within, strict=True)}
                outer = (places[windows.moves[n].axis] if size != 1 else 0 for n, size in enumerate(self.shape[:-1]))
                index = *outer, channels
                emitter.suppliers[self.stencil.patches] = partial(self._tap, held, within, index)
                value = emitter.read(self.root.result, reshape_index(index, self.shape, spec.shape), box.strip)
                store(memory(output, spec.element), dims.flat_index(index, self.shape), value, box.strip)

    def _tap(self, held: Pointer, within: Shape, own: Shape, index: Shape, strip: Strip) -> Val | None:
        """An element of the patches, if it belongs to the window at `own`."""
        taps = {move.axis: index[axis] for axis, move in self.stencil.windows.moves.items() if self.shape[axis] == 1}
        if broadcast_index(index, self.shape) != own or held.address.code.varies(*taps.values()):
            return None
        position = self.held_position(within, [taps.get(each.axis, 0) for each in self.sliders])
        return held.at(position * WIDTH).load(strip.width)
