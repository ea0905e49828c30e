"""Convolutions with narrow groups. Lanes run along the output channels of several groups, so each has its own operands.

for each tile of places and strip of output channels:
    pack the strip's weights
    for each position under the tile, and each of a group's input channels: pack what each lane multiplies
    for each line of the tile:
        for each few places: tile(...)
        for each place: store the root, computed from its sums
"""

import math
from itertools import product

import numpy as np

from lowfp_compiler.codegen.code import Code, Pointer, Val, Variable, interleaved
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import F32, I32, U8, U32
from lowfp_compiler.kernels.loops import WIDTH, Scratch, Strip
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, PanelRun
from lowfp_compiler.kernels.matmul.epilogue import Epilogue, scaled_sum
from lowfp_compiler.kernels.matmul.narrow_groups import NarrowGroups
from lowfp_compiler.kernels.matmul.tile import TermTable, Tile, TileArguments
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.kernels.window_tiles import Box, WindowTiles, each_index
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape


class GroupLoops(WindowTiles):
    def __init__(self, dot: DotKernel, groups: NarrowGroups, root: nn.TensorOp) -> None:
        op, last = dot.op, groups.sliders[-1].slide
        self.of_taps, self.words = groups.has_words_of_taps(dot), -(-groups.inputs // dot.group)
        # The elements of K along one line of a window, and the zeros before them that make those whole words.
        self.line = last.size * groups.inputs
        self.zeros = -self.line % dot.group
        self.steps = dims.evaluate(op.depth, {}) // self.line * (self.zeros + self.line) // dot.group
        # With whole groups in each strip, the lanes of all strips read their channels in the same pattern.
        channels, lanes = groups.groups * groups.outputs, WIDTH - WIDTH % groups.outputs
        super().__init__(groups.sliders, channels, self.words, together=op.tile[0], lanes=lanes)
        self.dot, self.groups, self.epilogue, self.scratch = dot, groups, Epilogue(op, root), Scratch()
        span = min([self.steps, *op.periods])
        self.register_tile = tile = Tile(
            dot,
            rows=op.tile[0],
            columns=op.tile[1],
            left_stride=last.step * self.words,
            left_width=WIDTH,
            run_steps=math.gcd(self.words * (last.size if last.dilation == 1 and not self.of_taps else 1), span),
            right_stride=WIDTH,
            sums_stride=WIDTH,
            promotes=op.is_promoted,
            continues=False,
            span_steps=span,
            spans=-(-self.steps // span),
            row_terms=TermTable(()),
            column_terms=TermTable(dot.column_term_names, WIDTH),
            lines_per_step=0,
        )
        self.areas = {
            "left": self.scratch.reserve(dot.word, dims.product(self.held_shape) * self.words * WIDTH),
            "right": self.scratch.reserve(dot.word, self.steps * WIDTH),
            "sums": self.scratch.reserve(F32 if op.is_promoted else dot.lane, self.tile[-1] * WIDTH),
            "column terms": self.scratch.reserve(I32, tile.column_terms.run_size),
        }
        self.summary = f"{dot.name} tile {tile.rows}x{tile.columns} across groups, {self.summary}"
        self.divide(dims.product(self.blocks), op.work + op.spec.size * len(nn.graph_of(op).ops))

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, dot = emitter.code, self.dot
        memory = {name: area.within(scratch) for name, area in self.areas.items()}
        for box in self.each_box(emitter, task):
            group, column = self._columns(code, box)
            self._pack_weights(emitter, box, memory)
            self._pack_input(emitter.fork(), box, memory["left"])
            for line in each_index(code, box.counts[:-1]):
                self._sum_line(code, memory, line, box.counts[-1])
                with code.loop(0, box.counts[-1]) as place:
                    self.prefetch_result(output, self.epilogue.root.spec, box, (*line, place))
                    places = [first + n for first, n in zip(box.firsts, (*line, place), strict=True)]
                    index = group, dims.flat_index(places, self.places), column
                    total = memory["sums"].at(place * WIDTH).load(WIDTH)
                    result = scaled_sum(dot, emitter, total, (*index[:2], 0), (group, 0, column), box.strip)
                    self.epilogue.store(emitter, output, index, result, box.strip)

    def _columns(self, code: Code, box: Box) -> Shape:
        """Each lane's group, and its column there."""
        return dims.split_index(box.channel + code.lane(WIDTH), (self.groups.groups, self.groups.outputs))

    def _pack_weights(self, emitter: ValueEmitter, box: Box, memory: dict[str, Pointer]) -> None:
        dot, (group, column) = self.dot, self._columns(emitter.code, box)
        run = PanelRun(emitter, lambda k: (group, k, column), box.strip, 0, dot.op.depth)

        def weights(padded_k: Dim) -> Val:
            if not self.zeros:
                return dot.pack(dot.right, emitter, run.at(padded_k), box.strip)
            line, within = dims.split_index(padded_k, (self.steps, self.zeros + self.line))
            k = line * self.line + dims.maximum(within - self.zeros, 0)
            return (emitter.code.dim(within) < self.zeros).select(0, dot.pack(dot.right, emitter, run.at(k), box.strip))

        with emitter.code.loop(0, self.steps) as step:
            parts = [weights(step * dot.group + place) for place in range(dot.group)]
            memory["right"].at(step * WIDTH).store(interleaved(parts).bitcast(dot.word))
        terms = dot.column_terms(run, lambda step: memory["right"].at(step * WIDTH).load(WIDTH), self.steps)
        self.register_tile.column_terms.store(memory["column terms"], 0, dict(terms))

    def _pack_input(self, emitter: ValueEmitter, box: Box, held: Pointer) -> None:
        code, dot, groups = emitter.code, self.dot, self.groups
        strip, taps = Strip(WIDTH if self.of_taps else WIDTH * dot.group), Variable(code.constant(0, U32, WIDTH))
        lane, within = dims.split_index(code.lane(strip.width), (WIDTH, strip.width // WIDTH))
        # Spare lanes repeat the last group, so no load needs a mask.
        group = box.channel // groups.outputs + dims.minimum(lane // groups.outputs, box.width // groups.outputs - 1)
        next_channel = box.next_channel // groups.outputs * groups.stride
        for position, at in self.each_input(emitter, box, groups.windows, next_channel):
            with code.loop(0, self.words) as word:
                index = *at[:-1], at[-1] + group * groups.stride + word * dot.group + within
                emitter.supply(dot.left.parts.codes, emitter.read(groups.windows.source, index, strip))
                packed = dot.pack(dot.left, emitter, (0, 0, 0), strip).splat(strip.width)
                if self.of_taps:
                    # A position's word ends with its own byte. What it has of the line before meets weights of zero.
                    shifted = packed.bitcast(U8).cast(U32), taps.get(), code.constant(8, U32, WIDTH)
                    taps.set(packed := code.intrinsic(f"llvm.fshr.v{WIDTH}i32", shifted, U32, WIDTH))
                held.at((position * self.words + word) * WIDTH).store(packed.bitcast(dot.word))

    def _sum_line(self, code: Code, memory: dict[str, Pointer], line: Shape, count: Dim) -> None:
        tile, words, origin = self.register_tile, self.words, (0,) * len(self.sliders)
        *outer, last = (range(each.slide.size) for each in self.sliders)
        last = last[self.dot.group - 1 - self.zeros :: self.dot.group] if self.of_taps else last
        steps = [self.held_position(origin, taps) * words + word for *taps, word in product(*outer, last, range(words))]
        offsets = np.array(steps[:: tile.run_steps], np.int32)
        with code.loop(0, dims.ceil_div(count, tile.rows)) as number, code.loop(0, WIDTH // tile.columns) as part:
            place, lane = number * tile.rows, part * tile.columns
            arguments = TileArguments(
                left=memory["left"].at(self.held_position((*line, place), origin) * words * WIDTH + lane),
                offsets=code.table(offsets.tobytes(), I32),
                right=memory["right"].at(lane),
                sums=memory["sums"].at(place * WIDTH + lane),
                row_terms=memory["column terms"],
                column_terms=memory["column terms"].at(lane),
                ahead=memory["right"].of(U8),
                ahead_stride=0,
                steps=self.steps,
                continues=0,
                rows=tile.rows,
            )
            tile.call(code, arguments)
