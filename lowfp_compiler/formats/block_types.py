"""GGUF's quantized types as data: where a block of bytes keeps its codes, its scales and its offsets.

A weight is code * scale + offset. In the K-quants, each scale and offset is itself a small integer times a float16
that 256 weights share.
"""

from typing import NamedTuple

from lowfp_compiler.formats.catalog import E2M1, E8M0, INT8, find_format
from lowfp_compiler.formats.custom import Codebook
from lowfp_compiler.formats.narrow import Format, IntFormat

IQ4 = Codebook([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


class Bits(NamedTuple):
    """Fields of `width` bits in the `size` bytes from `start`.

    Each `run` of bytes gives its lowest fields, then its next ones, and so on. With a `shift`, a byte gives only the
    field that begins at that bit.
    """

    start: int
    size: int
    width: int
    run: int = 1
    shift: int | None = None

    @property
    def fields(self) -> int:
        return self.size * (8 // self.width if self.shift is None else 1)


class Codes(NamedTuple):
    """Each of the `groups` gives the next codes, from its fields of low bits and then of higher ones.

    Signed integers of under 8 bits are stored plus half their range.
    """

    format: Format
    groups: tuple[tuple[Bits, ...], ...]

    @property
    def fields(self) -> int:
        return sum(group[0].fields for group in self.groups)

    @property
    def bias(self) -> int:
        """What a code is xored with when it is stored."""
        is_biased = isinstance(self.format, IntFormat) and self.format.is_signed and self.format.bits < 8
        return self.format.sign_bit if is_biased else 0


class Factors(NamedTuple):
    """A block's scales or offsets: the float16 at the byte `start`, which may be negated, times each of any `codes`."""

    start: int
    codes: Codes | None = None
    is_negated: bool = False


class BlockType(NamedTuple):
    """A block holds so many `weights` in `size` bytes."""

    weights: int
    size: int
    codes: Codes
    scales: Factors | Codes
    offsets: Factors | None = None

    @property
    def float_starts(self) -> list[int]:
        return [part.start for part in (self.scales, self.offsets) if isinstance(part, Factors)]


def _codes(format: Format | str, *fields: Bits) -> Codes:
    return Codes(find_format(format), (fields,))


def _sextets(start: int, shift: int) -> Codes:
    """Four whole ones, and four whose top bits lie above those."""
    whole, split = Bits(start, 4, 6, shift=0), (Bits(12, 4, 4, shift=shift), Bits(start, 4, 2, shift=6))
    return Codes(find_format("uint6"), ((whole,), split))


_Q45_K = Factors(0, _sextets(4, 0)), Factors(2, _sextets(8, 4), is_negated=True)

TYPES = {
    "q4_0": BlockType(32, 18, _codes("int4", Bits(2, 16, 4, 16)), Factors(0)),
    "q4_1": BlockType(32, 20, _codes("uint4", Bits(4, 16, 4, 16)), Factors(0), Factors(2)),
    "q5_0": BlockType(32, 22, _codes("int5", Bits(6, 16, 4, 16), Bits(2, 4, 1)), Factors(0)),
    "q5_1": BlockType(32, 24, _codes("uint5", Bits(8, 16, 4, 16), Bits(4, 4, 1)), Factors(0), Factors(2)),
    "q8_0": BlockType(32, 34, _codes(INT8, Bits(2, 32, 8)), Factors(0)),
    "q2_k": BlockType(
        256,
        84,
        _codes("uint2", Bits(16, 64, 2, 32)),
        Factors(80, _codes("uint4", Bits(0, 16, 4, shift=0))),
        Factors(82, _codes("uint4", Bits(0, 16, 4, shift=4)), is_negated=True),
    ),
    "q3_k": BlockType(
        256,
        110,
        _codes("int3", Bits(32, 64, 2, 32), Bits(0, 32, 1, 32)),
        Factors(108, _codes("int6", Bits(96, 8, 4, 8), Bits(104, 4, 2, 4))),
    ),
    "q4_k": BlockType(256, 144, _codes("uint4", Bits(16, 128, 4, 32)), *_Q45_K),
    "q5_k": BlockType(256, 176, _codes("uint5", Bits(48, 128, 4, 32), Bits(16, 32, 1, 32)), *_Q45_K),
    "q6_k": BlockType(
        256,
        210,
        _codes("int6", Bits(0, 128, 4, 64), Bits(128, 64, 2, 32)),
        Factors(208, _codes(INT8, Bits(192, 16, 8))),
    ),
    "iq4_nl": BlockType(32, 18, _codes(IQ4, Bits(2, 16, 4, 16)), Factors(0)),
    "iq4_xs": BlockType(
        256, 136, _codes(IQ4, Bits(8, 128, 4, 16)), Factors(0, _codes("int6", Bits(4, 4, 4), Bits(2, 2, 2)))
    ),
    "mxfp4": BlockType(32, 17, _codes(E2M1, Bits(1, 16, 4, 16)), _codes(E8M0, Bits(0, 1, 8))),
}
