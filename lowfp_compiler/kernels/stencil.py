"""Kernels that reduce overlapping windows of each channel: depthwise convolutions and pools.

    for each tile of positions, and each strip of channels:
        compute the input under the tile into scratch, with its padding
        for each position of the tile: reduce its window from scratch, and store the root

So an input is padded and dequantized about once, and not once for each tap.
"""

import math
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import BOOL
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.indices import broadcast_index, reshape_index
from lowfp_compiler.kernels.loops import WIDTH, Scratch, Strip, UnitLoops, strips
from lowfp_compiler.kernels.values import ValueEmitter, memory, store
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

# The vectors of a tile's input, which should fit L1; and those of a window, past which it is no stencil.
TILE_VECTORS, MOST_REACH = 400, 1024
MOST_UNROLLED = 25
BLOCK_CHANNELS = 64


class Stencil(NamedTuple):
    """`sums` reduce the taps of `patches`, which are windows of the channels-last `source`. The outermost is first."""

    sums: list[nn.ReduceOp]
    patches: SSAValue
    slides: list[nn.Slide]
    source: SSAValue


def stencil_of(op: nn.TensorOp) -> Stencil | None:
    """The stencil whose last reduction is `op`, in the form that `ir/convolutions.py` builds."""
    sums: list[nn.ReduceOp] = []
    while isinstance(op, nn.ReduceOp) and not op.is_along_rows:
        sums, op = [*sums, op], nn.producer(op.operands[0])
    if not sums:
        return None
    while isinstance(op, nn.ElementwiseOp) and op.source.shape == op.spec.shape:
        op = nn.producer(op.operands[0])
    patches, rank, slides = op.result, op.spec.rank, list[nn.Slide]()
    if isinstance(op, nn.TransposeOp) and op.order == (0, *range(1, rank - 1, 2), *range(2, rank - 1, 2), rank - 1):
        op = nn.producer(op.operands[0])
    elif rank != 4:
        return None
    while isinstance(op, nn.WindowOp) and op.axis == len(slides) + 1:
        slides.append(nn.Slide(op.size, op.step, op.dilation))
        op = nn.producer(op.operands[0])
    shape, count = spec_of(patches).shape, len(slides)
    is_whole = rank == 2 * count + 2 and sums[0].spec.shape == (*shape[: 1 + count], *(1,) * count, shape[-1])
    overlaps = any(slide.size > slide.step for slide in slides) and op.spec.element is not BOOL
    fits = math.prod(slide.reach for slide in slides) <= MOST_REACH
    return Stencil(sums, patches, slides, op.result) if is_whole and overlaps and fits else None


def find_stencil(kernel: nn.GraphOp, root: nn.TensorOp) -> Stencil | None:
    reductions = kernel.all(nn.ReduceOp)
    if root.has_trait(nn.KernelRoot) or any(op.is_along_rows for op in reductions):
        return None
    return next(filter(None, (stencil_of(op) for op in reductions if op.spec.size == root.spec.size)), None)


def _extent(slide: nn.Slide, places: Dim) -> Dim:
    """How many inputs lie under that many windows."""
    return (places - 1) * slide.step + slide.reach


class StencilLoops(UnitLoops):
    def __init__(self, kernel: nn.GraphOp, root: nn.TensorOp, stencil: Stencil) -> None:
        self.root, self.stencil, self.scratch, slides = root, stencil, Scratch(), stencil.slides
        self.shape = stencil.sums[0].spec.shape
        self.places, self.channels = self.shape[1 : 1 + len(slides)], self.shape[-1]
        self.tile, room = list[int](), TILE_VECTORS
        for number, (slide, places) in enumerate(zip(slides, self.places, strict=True)):
            side = round(room ** (1 / (len(slides) - number)))
            count = max((side - slide.reach) // slide.step + 1, -(-slide.reach // slide.step))
            self.tile.append(min(count, places) if isinstance(places, int) else count)
            room //= dims.evaluate(_extent(slide, self.tile[-1]), {})
        self.held_shape = tuple(map(_extent, slides, self.tile))
        element = carrier(spec_of(stencil.source).element)
        self.held = self.scratch.reserve(element, dims.product(self.held_shape) * WIDTH)
        tiles = map(dims.ceil_div, self.places, self.tile)
        self.blocks = self.shape[0], *tiles, dims.ceil_div(self.channels, BLOCK_CHANNELS)
        self.summary = f"windows of {'x'.join(str(s.size) for s in slides)} in tiles of {'x'.join(map(str, self.tile))}"
        self.divide(dims.product(self.blocks), spec_of(stencil.patches).size + root.spec.size * len(kernel.ops))

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, held, slides = emitter.code, self.held.within(scratch), self.stencil.slides
        taps: Dim = 1
        for op in reversed(self.stencil.sums):
            taps *= op.source.shape[op.axis]
            if dims.at_least(MOST_UNROLLED, taps):
                emitter.unrolled.add(op)
        with code.loop(*self.units_of(code, task)) as unit, emitter.unless_stopped():
            sizes = list(map(code.materialize, self.blocks))
            image, *tiles, block = map(code.materialize, dims.split_index(unit, sizes))
            firsts = [number * size for number, size in zip(tiles, self.tile, strict=True)]
            counts = [
                code.materialize(dims.minimum(places - first, size))
                for places, first, size in zip(self.places, firsts, self.tile, strict=True)
            ]
            start = block * BLOCK_CHANNELS
            for channel, strip in strips(code, start, dims.minimum(start + BLOCK_CHANNELS, self.channels)):
                lanes = channel + code.lane(WIDTH)
                with ExitStack() as nest:
                    within = [nest.enter_context(code.loop(0, size)) for size in map(_extent, slides, counts)]
                    at = (first * slide.step + n for first, slide, n in zip(firsts, slides, within, strict=True))
                    value = emitter.read(self.stencil.source, (image, *at, lanes), strip)
                    held.at(dims.flat_index(within, self.held_shape) * WIDTH).store(value.splat(WIDTH))
                with ExitStack() as nest:
                    within = [nest.enter_context(code.loop(0, count)) for count in counts]
                    place = image, *(first + n for first, n in zip(firsts, within, strict=True))
                    emitter.suppliers[self.stencil.patches] = partial(self._tap, held, within, (*place, lanes))
                    self._store(emitter, (*place, *(0,) * len(slides), lanes), strip, output)

    def _tap(self, held: Pointer, within: list[Dim], own: Shape, index: Shape, strip: Strip) -> Val | None:
        """An element of the patches, if it belongs to the window at `own`."""
        position, taps = (*index[: len(own) - 1], index[-1]), index[len(own) - 1 : -1]
        sizes = (*self.shape[: len(own) - 1], self.channels)
        if broadcast_index(position, sizes) != broadcast_index(own, sizes) or held.address.code.varies(*taps):
            return None
        at = [n * s.step + tap * s.dilation for n, tap, s in zip(within, taps, self.stencil.slides, strict=True)]
        return held.at(dims.flat_index(at, self.held_shape) * WIDTH).load(strip.width)

    def _store(self, emitter: ValueEmitter, index: Shape, strip: Strip, output: Val) -> None:
        spec = self.root.spec
        value = emitter.read(self.root.result, reshape_index(index, self.shape, spec.shape), strip)
        store(memory(output, spec.element), dims.flat_index(index, self.shape), value, strip)
