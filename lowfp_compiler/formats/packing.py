"""Codes of fewer than 8 bits, as files and packed weights hold them."""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lowfp_compiler.formats.wide import Array


def packed_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(codes: Array, bits: int) -> Array:
    """Each row as a stream of fields: each from its lowest bit, and the first in the lowest bits of the first byte."""
    groups = _in_groups(codes & np.uint8(2**bits - 1), 8)
    words: Array = np.zeros(groups.shape[:-1], "<u8")
    for place in range(8):
        words |= groups[..., place].astype("<u8") << np.uint64(place * bits)
    stream = words[..., None].view(np.uint8)[..., :bits].reshape(*codes.shape[:-1], words.shape[-1] * bits)
    return stream[..., : packed_bytes(codes.shape[-1], bits)]


def unpack(stream: Array, bits: int, count: int) -> Array:
    """The first `count` fields of each row, a byte for each."""
    groups = _in_groups(stream, bits)
    words: Array = _in_groups(groups, 8).view("<u8").reshape(groups.shape[:-1])
    fields: Array = np.stack([(words >> np.uint64(place * bits)).astype(np.uint8) for place in range(8)], -1)
    return fields.reshape(*stream.shape[:-1], 8 * words.shape[-1])[..., :count] & np.uint8(2**bits - 1)


def _in_groups(rows: Array, size: int) -> Array:
    """Splits the last axis, after zeros fill its last group. Eight fields of any width fill whole bytes."""
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % size)])
    return padded.reshape(*rows.shape[:-1], padded.shape[-1] // size, size)


class Plane(NamedTuple):
    """`width` bits of each number in a row of a panel, from its bit `low`, in the `size` bytes from `start`.

    The lowest bits of those bytes are for the first `size` numbers, the next bits for the next, and so on. A vector
    shift and a mask therefore give consecutive numbers.
    """

    low: int
    width: int
    start: int
    size: int

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1

    @property
    def shifts(self) -> range:
        return range(0, 8, self.width)


def planes(bits: int, count: int) -> list[Plane]:
    """Numbers of any width are split into planes whose widths divide a byte: 7 bits are 4, 2 and 1."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    lows = accumulate(widths, initial=0)
    return [Plane(low, width, count * low // 8, count * width // 8) for low, width in zip(lows, widths, strict=False)]


def panel_numbers(rows: Array, bits: int) -> Array:
    """The rows of packed panels, a byte for each number."""

    def bits_in(plane: Plane) -> Array:
        stored = rows[..., plane.start : plane.start + plane.size]
        return np.concatenate([stored >> shift & plane.mask for shift in plane.shifts], -1) << plane.low

    return rows if bits == 8 else reduce(np.bitwise_or, map(bits_in, planes(bits, rows.shape[-1] * 8 // bits)))
