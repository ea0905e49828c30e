"""Where tiles find the rows of the left operand: in a packed copy, in place, or in packed lines of an image."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from lowfp_compiler.codegen.code import Pointer
from lowfp_compiler.formats.wide import I32
from lowfp_compiler.kernels.indices import put
from lowfp_compiler.kernels.loops import WIDTH, Strip, strips
from lowfp_compiler.kernels.matmul.lines import Lines
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.kernels.matmul.windows import pack_windows
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape


class Rows(NamedTuple):
    """`size` rows of a block from `first` on, which lie a constant stride apart from `words` on."""

    first: Dim
    size: Dim
    words: Pointer


class LeftRows:
    """The rows of one task. These are read in place: the operand is a buffer that holds what the instruction takes."""

    def __init__(self, sums: BlockSums) -> None:
        self.sums, self.plan, self.code, self.block = sums, sums.plan, sums.code, sums.block

    def begin(self) -> None:
        """Runs once."""

    def pack(self, start: Dim, stop: Dim) -> None:
        """Runs for each block along K."""

    def row(self, row: Dim, start: Dim) -> Pointer:
        """A row's elements in the block along K that begins at `start`."""
        found = self.plan.left.row_bytes(self.sums.emitter, (*self.sums.row_index(row), start))
        assert found is not None
        return found[0].of(self.plan.dot.element)

    def each_rows(self, start: Dim) -> Iterator[Rows]:
        yield Rows(0, self.block.rows, self.row(0, start).of(self.plan.dot.word))


class PackedRows(LeftRows):
    """Each block along K is copied to scratch. That serves any operand."""

    def pack(self, start: Dim, stop: Dim) -> None:
        sums = self.sums
        has_windows = pack_windows(sums, start, stop)
        with self.code.loop(0, self.block.rows) as row:
            (sums.fill_last_word if has_windows else sums.pack_row)(row, start, stop, self.row(row, start))

    def row(self, row: Dim, start: Dim) -> Pointer:
        return self.sums.memory["left"].at(row * self.plan.block_depth)


class PackedLines(LeftRows):
    """The lines under a convolution's windows, for all of K.

    for each line of windows that the task has rows of:
        for each tap of the other axes: pack the line of the input under those windows
    """

    def __init__(self, sums: BlockSums, lines: Lines) -> None:
        super().__init__(sums)
        self.lines = lines

    def begin(self) -> None:
        code, plan, lines = self.code, self.plan, self.lines
        pitch = code.materialize(lines.pitch(plan.most_rows, plan.pack_width))
        with code.loop(0, plan.op.depth // lines.run) as run:
            offset = lines.offset(run * lines.run, pitch) // plan.dot.group
            self.sums.memory["offsets"].at(run).store(code.dim(offset).cast(I32))
        for rows in self.each_rows(0):
            first = code.materialize(self.sums.first_row_of_all + rows.first)
            with code.loop(0, lines.outer_taps) as outer:
                index = lines.patches.source_index(first, outer * lines.taps * lines.channels)
                count = rows.size * lines.places.stride + lines.overhang
                self._pack_line(
                    tuple(map(code.materialize, index)), count, rows.words.of(plan.dot.element).at(outer * pitch)
                )

    def _pack_line(self, first: Shape, count: Dim, into: Pointer) -> None:
        """Packs `count` positions. What a last vector writes past its own is overwritten, or never read."""
        code, plan, emitter = self.code, self.plan, self.sums.emitter.fork()
        axis, channels = self.lines.places.axis, self.lines.channels

        def pack(index: Shape, along: int, at: Dim, strip: Strip) -> None:
            lanes = put(index, along, index[along] + code.lane(strip.width))
            emitter.supply(plan.left.parts.codes, emitter.read(self.lines.patches.windows.source, lanes, strip))
            into.at(at).store(plan.dot.pack(plan.left, emitter, (0,) * plan.left.spec.rank, strip))

        if channels == 1:
            for position, strip in strips(code, 0, count, plan.pack_width):
                pack(put(first, axis, first[axis] + position), axis, position, strip)
            return
        with code.loop(0, count) as position:
            for channel, strip in strips(code, 0, channels, max(math.gcd(channels, plan.pack_width), WIDTH)):
                index = *put(first, axis, first[axis] + position)[:-1], first[-1] + channel
                pack(index, len(index) - 1, position * channels + channel, strip)

    def each_rows(self, start: Dim) -> Iterator[Rows]:
        code, block, lines, length = self.code, self.block, self.lines, self.lines.places.size
        first_line, end = code.materialize(block.first_row // length), block.first_row + block.rows
        with code.loop(first_line, dims.ceil_div(end, length)) as number:
            first = code.materialize(dims.maximum(number * length - block.first_row, 0))
            count = code.materialize(dims.minimum((number + 1) * length, end) - block.first_row - first)
            offset = first * lines.stride + (number - first_line) * lines.overhang * lines.channels
            yield Rows(first, count, self.sums.memory["left"].at(offset).of(self.plan.dot.word))


def left_rows(sums: BlockSums) -> LeftRows:
    if sums.plan.lines:
        return PackedLines(sums, sums.plan.lines)
    return LeftRows(sums) if sums.plan.reads_rows_in_place else PackedRows(sums)
