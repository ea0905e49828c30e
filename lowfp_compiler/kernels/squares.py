"""Transposes squares of elements in registers."""

from collections.abc import Sequence

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.kernels.loops import WIDTH

# Shuffles are cheapest if they stay within pieces of this size, or move whole pieces.
PIECE_BYTES = 16


def transposed(rows: Sequence[Val]) -> list[Val]:
    """Transposes the small squares that are one piece wide, and then the square of those."""
    width = len(rows)
    side = min(width, PIECE_BYTES // rows[0].element.storage.itemsize)
    small = [row for first in range(0, width, side) for row in _cells_transposed(rows[first : first + side], 1)]
    large = [_cells_transposed(small[row::side], side) for row in range(side)]
    return [large[row % side][row // side] for row in range(width)]


def _cells_transposed(rows: Sequence[Val], cell: int) -> Sequence[Val]:
    """Interleaving the upper half of n rows with the lower, log2(n) times, transposes each square of n by n cells."""
    count, width = len(rows), rows[0].width

    def source(lane: int, half: int) -> int:
        place = lane // cell % count
        return lane + (half * count // 2 + place // 2 - place) * cell + place % 2 * width

    patterns = [[source(lane, half) for lane in range(width)] for half in (0, 1)]
    for _ in range(count.bit_length() - 1):
        rows = [rows[row].shuffle(lanes, rows[row + count // 2]) for row in range(count // 2) for lanes in patterns]
    return rows


def transpose_square(source: Pointer, destination: Pointer, stride: int = WIDTH) -> None:
    """Reads WIDTH whole vectors, and writes their transpose with its rows `stride` apart. The two may be the same.

    All kernels share this function, since LLVM takes longer over its shuffles than over the rest of a small kernel.
    """
    caller, element = source.address.code, source.element
    name = f"transpose_square_{element}"
    if name not in caller.library.functions:
        with caller.library.function(name, [POINTER, POINTER, I64]) as code:
            read, written = (Pointer(address, element) for address in code.parameters[:2])
            step = code.name(code.parameters[2])
            for number, row in enumerate(transposed([read.at(n * WIDTH).load(WIDTH) for n in range(WIDTH)])):
                written.at(number * step).store(row)
    caller.call(name, source, destination, stride)
