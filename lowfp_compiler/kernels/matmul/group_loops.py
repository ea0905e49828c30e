"""Convolutions with narrow groups. Lanes run along the output channels of several groups, so each has its own operands.

for each tile of places and strip of output channels:
    pack the strip's weights
    for each position under the tile, and each of a group's input channels: pack what each lane multiplies
    for each line of the tile:
        for each few places: tile(...)
        for each place: store the root, computed from its sums
"""

import math

import numpy as np

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import F32, I32, U8
from lowfp_compiler.kernels.loops import WIDTH, Scratch
from lowfp_compiler.kernels.matmul.dot.base import DotKernel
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
        super().__init__(groups.sliders, groups.groups * groups.outputs, groups.inputs, together=op.tile[0])
        self.dot, self.groups, self.epilogue, self.scratch = dot, groups, Epilogue(op, root), Scratch()
        self.depth = dims.evaluate(op.depth, {})
        span = min([self.depth, *op.periods])
        self.register_tile = Tile(
            dot,
            rows=op.tile[0],
            columns=op.tile[1],
            left_stride=last.step * groups.inputs,
            left_width=WIDTH,
            run_steps=math.gcd(groups.inputs * (last.size if last.dilation == 1 else 1), span),
            right_stride=WIDTH,
            sums_stride=WIDTH,
            promotes=op.is_promoted,
            span_steps=span,
            spans=-(-self.depth // span),
            row_terms=TermTable(()),
            column_terms=TermTable(()),
            lines_per_step=0,
        )
        self.held = self.scratch.reserve(dot.element, dims.product(self.held_shape) * groups.inputs * WIDTH)
        self.weights = self.scratch.reserve(dot.element, self.depth * WIDTH)
        self.sums = self.scratch.reserve(F32 if op.is_promoted else dot.lane, self.tile[-1] * WIDTH)
        self.summary = f"{dot.name} tile {op.tile[0]}x{op.tile[1]} across groups, {self.summary}"
        self.divide(dims.product(self.blocks), op.work + op.spec.size * len(nn.graph_of(op).ops))

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, dot = emitter.code, self.dot
        for box in self.each_box(emitter, task):
            group, column = dims.split_index(box.channels, (self.groups.groups, self.groups.outputs))
            with code.loop(0, self.depth) as k:
                weights = dot.pack(dot.right, emitter, (group, k, column), box.strip)
                self.weights.within(scratch).at(k * WIDTH).store(weights)
            self._pack_input(emitter.fork(), box, group, self.held.within(scratch))
            for line in each_index(code, box.counts[:-1]):
                self._sum_line(scratch, line, box.counts[-1])
                with code.loop(0, box.counts[-1]) as place:
                    places = [first + n for first, n in zip(box.firsts, (*line, place), strict=True)]
                    index = group, dims.flat_index(places, self.places), column
                    total = self.sums.within(scratch).at(place * WIDTH).load(WIDTH)
                    result = scaled_sum(dot, emitter, total, (*index[:2], 0), (group, 0, column), box.strip)
                    self.epilogue.store(emitter, output, index, result, box.strip)

    def _pack_input(self, emitter: ValueEmitter, box: Box, group: Dim, held: Pointer) -> None:
        dot, groups = self.dot, self.groups
        for position, at in self.each_input(emitter.code, box, groups.windows.origin):
            with emitter.code.loop(0, groups.inputs) as channel:
                index = *at[:-1], at[-1] + group * groups.stride + channel
                emitter.supply(dot.left.parts.codes, emitter.read(groups.windows.source, index, box.strip))
                packed = dot.pack(dot.left, emitter, (0, 0, 0), box.strip)
                held.at((position * groups.inputs + channel) * WIDTH).store(packed)

    def _sum_line(self, scratch: Pointer, line: Shape, count: Dim) -> None:
        code, tile, inputs = scratch.address.code, self.register_tile, self.groups.inputs
        shape, origin = (*(each.slide.size for each in self.sliders), inputs), (0,) * len(self.sliders)
        runs = (dims.split_index(k, shape) for k in range(0, self.depth, tile.run_steps))
        offsets = np.array([self.held_position(origin, taps) * inputs + channel for *taps, channel in runs], np.int32)
        with code.loop(0, dims.ceil_div(count, tile.rows)) as number, code.loop(0, WIDTH // tile.columns) as part:
            place, lane = number * tile.rows, part * tile.columns
            arguments = TileArguments(
                left=self.held.within(scratch).at(self.held_position((*line, place), origin) * inputs * WIDTH + lane),
                offsets=code.table(offsets.tobytes(), I32),
                right=self.weights.within(scratch).at(lane),
                sums=self.sums.within(scratch).at(place * WIDTH + lane),
                row_terms=scratch.of(I32),
                column_terms=scratch.of(I32),
                ahead=scratch.of(U8),
                ahead_stride=0,
                steps=self.depth,
                continues=0,
                rows=tile.rows,
            )
            tile.call(code, arguments)
