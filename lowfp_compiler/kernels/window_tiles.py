"""The loops of kernels whose lanes run along the channels of overlapping windows.

    for each tile of places, and each strip of channels:
        compute the input under the tile into scratch, with its padding
        compute the tile's results from scratch

So an input is padded and dequantized about once, and not once for each tap.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from lowfp_compiler.codegen.code import Code, Val
from lowfp_compiler.kernels.indices import put
from lowfp_compiler.kernels.loops import WIDTH, Strip, UnitLoops, first_lanes
from lowfp_compiler.kernels.prefetch import prefetch, prefetch_stored
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.kernels.windows import Slider, Windows
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape
from lowfp_compiler.shapes.spec import Spec

# The vectors of a tile's input, which should fit L1.
TILE_VECTORS = 280
# The vectors under one window. Past this, a tile takes too much scratch.
MOST_REACH = 2**15
BLOCK_STRIPS = 4


class Box(NamedTuple):
    """A tile's first place and number of places along each slider, and a strip of `width` channels from `channel`.

    The same strip of the next unit of work has its `next_firsts` and `next_channel`, which loops prefetch.
    """

    firsts: Shape
    counts: Shape
    channel: Dim
    width: Dim
    strip: Strip
    next_firsts: Shape
    next_channel: Dim


def fits_tiles(sliders: Sequence[Slider], vectors: int = 1) -> bool:
    """`vectors` is how many each position takes."""
    return bool(sliders) and vectors * math.prod(each.slide.reach for each in sliders) <= MOST_REACH


def each_index(code: Code, counts: Sequence[Dim]) -> Iterator[Shape]:
    with ExitStack() as nest:
        yield tuple(nest.enter_context(code.loop(0, count)) for count in counts)


class WindowTiles(UnitLoops):
    """Along the last slider, a tile is a multiple of `together` places. A whole strip has `lanes` channels."""

    def __init__(
        self, sliders: Sequence[Slider], channels: Dim, vectors: int = 1, together: int = 1, lanes: int = WIDTH
    ) -> None:
        self.sliders, self.channels, self.together, self.lanes = sliders, channels, together, lanes
        self.tile, room = list[int](), TILE_VECTORS / vectors
        sliding = [each for each in sliders if each.slide.size > 1 or each is sliders[-1]]
        for each in sliders:
            count, slide = 1, each.slide
            if each in sliding:
                side = round(room ** (1 / len(sliding[sliding.index(each) :])))
                count = max((side - slide.reach) // slide.step + 1, -(-slide.reach // slide.step))
            if isinstance(each.places, int):
                count = -(-each.places // -(-each.places // count))
            self.tile.append(-(-count // together) * together if each is sliders[-1] else count)
            room /= dims.evaluate(slide.extent(self.tile[-1]), {})
        self.held_shape = tuple(each.slide.extent(count) for each, count in zip(sliders, self.tile, strict=True))
        self.places = tuple(each.places for each in sliders)
        self.blocks = *map(dims.ceil_div, self.places, self.tile), dims.ceil_div(channels, BLOCK_STRIPS * lanes)
        taps, tile = ("x".join(map(str, sizes)) for sizes in ([each.slide.size for each in sliders], self.tile))
        self.summary = f"windows of {taps} in tiles of {tile}"

    def each_box(self, emitter: ValueEmitter, task: Dim) -> Iterator[Box]:
        code = emitter.code
        first_unit, stop_unit = map(code.materialize, self.units_of(code, task))
        with code.loop(0, stop_unit - first_unit) as done, emitter.unless_stopped():
            # Backwards, since the matmuls on both sides go forwards: each kernel then begins with what is in cache.
            unit = code.materialize(stop_unit - 1 - done)
            following = code.materialize(dims.maximum(unit - 1, 0))
            (firsts, start), (next_firsts, next_start) = (self._corner(code, each) for each in (unit, following))
            counts = tuple(
                code.materialize(dims.minimum(places - first, size))
                for places, first, size in zip(self.places, firsts, self.tile, strict=True)
            )
            whole, ragged = self.channels // self.lanes, self.channels % self.lanes

            def box(number: Dim, width: Dim) -> Box:
                strip = Strip(WIDTH) if width == WIDTH else first_lanes(code, width, WIDTH)
                ahead = (next_start + number - start) * self.lanes
                return Box(firsts, counts, number * self.lanes, width, strip, next_firsts, ahead)

            if whole != 0:
                with code.loop(start, dims.minimum(start + BLOCK_STRIPS, whole)) as number:
                    # With its limit, an index within one panel needs no division.
                    yield box(code.name(code.dim(number), dims.bounds(whole)[1]), self.lanes)
            if ragged != 0:
                with code.when((code.dim(start + BLOCK_STRIPS) > code.dim(whole)) & code.dim(ragged).ne(0)):
                    yield box(whole, ragged)

    def _corner(self, code: Code, unit: Dim) -> tuple[Shape, Dim]:
        """The first place and the first strip of a unit."""
        *tiles, block = map(code.materialize, dims.split_index(unit, list(map(code.materialize, self.blocks))))
        return tuple(number * size for number, size in zip(tiles, self.tile, strict=True)), block * BLOCK_STRIPS

    def _source_index(self, origin: Shape, firsts: Shape, offsets: Shape) -> Shape:
        for each, first, offset in zip(self.sliders, firsts, offsets, strict=True):
            origin = put(origin, each.axis, origin[each.axis] + first * each.slide.step + offset)
        return origin

    def each_input(
        self, emitter: ValueEmitter, box: Box, windows: Windows, next_channel: Dim
    ) -> Iterator[tuple[Dim, Shape]]:
        """The number of each position under a box, in scratch, and its index in the source.

        Those under places that only fill up a last group of `together` repeat the last real one.
        """
        extents = [each.slide.extent(count) for each, count in zip(self.sliders, box.counts, strict=True)]
        filled = self.sliders[-1].slide.extent(dims.round_up(box.counts[-1], self.together))
        is_ragged = dims.multiple(self.places[-1]) % self.together != 0
        for within in each_index(emitter.code, (*extents[:-1], filled)):
            *ahead, channel = self._source_index(windows.origin, box.next_firsts, within)
            prefetch(emitter, windows.source, (*ahead, channel + next_channel))
            last = dims.minimum(within[-1], extents[-1] - 1) if is_ragged else within[-1]
            index = self._source_index(windows.origin, box.firsts, (*within[:-1], last))
            yield dims.flat_index(within, self.held_shape), index

    def prefetch_result(self, output: Val, spec: Spec, box: Box, within: Shape) -> None:
        places = [first + offset for first, offset in zip(box.next_firsts, within, strict=True)]
        prefetch_stored(output, spec, dims.flat_index(places, self.places) * self.channels + box.next_channel)

    def held_position(self, places: Sequence[Dim], taps: Sequence[Dim]) -> Dim:
        """Where in scratch a tap of a window lies. `places` count from the start of the box."""
        triples = zip(self.sliders, places, taps, strict=True)
        index = [place * each.slide.step + tap * each.slide.dilation for each, place, tap in triples]
        return dims.flat_index(index, self.held_shape)
