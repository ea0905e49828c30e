"""Loads and stores at an offset that may differ from lane to lane."""

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import BOOL, U8, Wide
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.loops import Strip
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# The most vectors that one of the two loads may take, in place of a gather.
MOST_SPREAD = 4


def stored_as(element: Element) -> Wide:
    """The type of an element in memory, where a bool takes a byte."""
    return U8 if element is BOOL else carrier(element)


def memory(pointer: Val, element: Element) -> Pointer:
    return Pointer(pointer, stored_as(element))


def load(source: Pointer, offset: Dim, strip: Strip) -> Val:
    code = source.address.code
    by_lane = code.varying_part(offset)
    first = source.at(offset - by_lane)
    if by_lane == 0:
        return first.load()
    if by_lane == code.lane(strip.width):
        return first.load(strip.width, strip.mask)
    if strip.mask is None and (shuffled := _load_and_shuffle(first, by_lane, strip.width)) is not None:
        return shuffled
    # LLVM gathers twice as fast once it sees that the lanes' own offsets fit 32 bits.
    return first.at(by_lane).load(strip.width, strip.mask)


def _load_and_shuffle(first: Pointer, by_lane: Dim, width: int) -> Val | None:
    """Lanes in a fixed pattern, each near the lowest or the highest, come from two loads between those."""
    lane = dims.symbols(first.address.code.lane(width))
    if dims.symbols(by_lane) != lane:
        return None
    places = [dims.evaluate(by_lane, dict.fromkeys(lane, number)) for number in range(width)]
    low, high = min(places), max(places)
    size = 1 << max(min(at - low, high - at) for at in places).bit_length()
    if size > MOST_SPREAD * width:
        return None
    start, end = (first.at(at).load(size).splat(max(size, 2)) for at in (low, high + 1 - size))
    return start.shuffle([at - low if at - low < size else at - high - 1 + size + start.width for at in places], end)


def store(destination: Pointer, offset: Dim, value: Val, strip: Strip) -> None:
    code = destination.address.code
    first = offset - code.lane(strip.width)
    stored = value.cast(destination.element).splat(strip.width)
    destination.at(offset if code.varies(first) else first).store(stored, strip.mask)
