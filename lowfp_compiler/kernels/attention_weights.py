"""The middle of the attention kernel, which turns rows of scores into the left operand of the second matmul.

for each few rows:
    reduce them, as a softmax does
    if their weights are rounded in blocks:
        for each block: reduce it
        for each strip of blocks: compute their scales
    overwrite their scores by their weights, or the codes of those
"""

from collections.abc import Sequence
from functools import partial

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.loops import WIDTH, Scratch, Strip, strips
from lowfp_compiler.kernels.memory import load
from lowfp_compiler.kernels.reductions import RunningLanes
from lowfp_compiler.kernels.rows import RowPasses
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

ROWS_TOGETHER = 3


class HeldRows:
    """One value's rows in scratch, from `first_row` and `first_column` on. Rows are `stride` floats apart."""

    def __init__(self, start: Pointer, stride: Dim, first_row: Dim, first_column: Dim, value: SSAValue) -> None:
        self.start, self.stride, self.first_row, self.first_column = start, stride, first_row, first_column
        self.element = carrier(spec_of(value).element)

    def at(self, row: Dim, column: Dim) -> Pointer:
        return self.start.at((row - self.first_row) * self.stride).of(self.element).at(column - self.first_column)

    def read(self, row_axis: int, index: Shape, strip: Strip) -> Val:
        """The axis after `row_axis` is that of the columns."""
        floats = F32.bits // self.element.bits
        offset = (index[row_axis] - self.first_row) * self.stride * floats + index[row_axis + 1] - self.first_column
        return load(self.start.of(self.element), offset, strip)


class AttentionWeights:
    """Each step is the code that it would be in a kernel of its own, so the bits are the same."""

    def __init__(self, matmuls: Sequence[lowfp.ScaledMatmulOp], scratch: Scratch, rows: Dim, target: Target) -> None:
        self.scores, mix = matmuls
        self.row_axis, self.keys = self.scores.spec.rank - 2, self.scores.spec.shape[-1]
        steps = _steps_between(self.scores, mix)
        self.block_totals = [op for op in steps if isinstance(op, nn.ReduceOp) and op.spec.rank > self.row_axis + 2]
        self.block = dims.evaluate(self.block_totals[0].source.shape[-1], {}) if self.block_totals else 1
        self.pads = [op for op in steps if isinstance(op, nn.PadOp)]
        left = mix.operands[0]
        self.weights, *grids = left.owner.operands if isinstance(left.owner, lowfp.AssembleOp) else [left]
        repeated = [op.operands[0] for op in steps if isinstance(op, nn.RepeatOp)]
        # What the weights and the second matmul read of each block, or of each row.
        self.grids = [value for value in dict.fromkeys([*repeated, *grids]) if value.owner in steps]

        self.together = ROWS_TOGETHER if target.has_avx512 else 2
        self.passes = RowPasses([op for op in steps if op not in self.block_totals], scratch, self.together)
        self.stride = dims.round_up(self.keys, WIDTH) + WIDTH
        self.grid_stride = dims.ceil_div(self.keys, self.block) + WIDTH if self.block_totals else WIDTH
        self.scores_area = scratch.reserve(F32, rows * self.stride)
        held = [*(op.result for op in self.block_totals), *self.grids]
        self.grid_areas = {value: scratch.reserve(F32, rows * self.grid_stride) for value in held}

    def held_scores(self, scratch: Pointer, first_row: Dim, span: tuple[Dim, Dim]) -> HeldRows:
        """Rows are as long as their `span` of keys needs, so that a short one stays in cache."""
        stride = dims.round_up(span[1] - span[0], WIDTH) + WIDTH
        return HeldRows(self.scores_area.within(scratch), stride, first_row, span[0], self.scores.result)

    def emit(self, emitter: ValueEmitter, scratch: Pointer, first: Shape, rows: Dim, span: tuple[Dim, Dim]) -> None:
        """`first` indexes the first row. Afterwards `emitter` reads the second matmul's left operand from scratch."""
        code, (*batch, first_row), scores = emitter.code, first, self.held_scores(scratch, first[-1], span)
        blocks = (span[0] // self.block, dims.ceil_div(span[1], self.block)) if self.block_totals else (0, 1)
        held = {
            value: HeldRows(area.within(scratch), self.grid_stride, first_row, blocks[0], value)
            for value, area in self.grid_areas.items()
        }
        held[self.weights] = HeldRows(scores.start, scores.stride, first_row, span[0], self.weights)

        def supply(to: ValueEmitter, values: Sequence[SSAValue]) -> None:
            to.suppliers |= {value: partial(held[value].read, self.row_axis) for value in values}

        with code.chunks(0, rows, self.together) as (start, stop):
            own = emitter.fork()
            own.suppliers[self.scores.result] = partial(scores.read, self.row_axis)
            # A last group that is short repeats a row, so each row is read before any is written.
            numbers = [code.materialize(dims.minimum(start + n, stop - 1)) for n in range(self.together)]
            group = [(*batch, first_row + number) for number in numbers]
            self.passes.emit(own, group, scratch, span)
            for total in self.block_totals:
                self._reduce_blocks(own, total, group, span, held[total.result])
                supply(own, [total.result])
            _store_rows(own, {value: held[value] for value in self.grids}, group, blocks)
            supply(own, self.grids)
            _store_rows(own, {self.weights: held[self.weights]}, group, span)
        supply(emitter, [*self.grids, self.weights])

    def _reduce_blocks(
        self, emitter: ValueEmitter, op: nn.ReduceOp, rows: Sequence[Shape], span: tuple[Dim, Dim], into: HeldRows
    ) -> None:
        code, unpadded = emitter.code, emitter.fork()
        unpadded.suppliers |= {pad.result: partial(unpadded.read, pad.operands[0]) for pad in self.pads}

        def reduce(reader: ValueEmitter, block: Dim, columns: Sequence[Dim] | None) -> None:
            running = {row: RunningLanes(code, op) for row in rows}
            for column in columns or (column for column, _ in strips(code, 0, self.block)):
                for row, lanes in running.items():
                    index = *row, block, column + code.lane(WIDTH)
                    lanes.add(reader.read(op.operands[0], index, Strip(WIDTH)), Strip(WIDTH))
            for row, lanes in running.items():
                into.at(row[-1], block).store(lanes.total())

        with code.loop(span[0] // self.block, span[1] // self.block) as block:
            reduce(unpadded, block, range(0, self.block, WIDTH))
        if dims.multiple(span[1]) % self.block:
            with code.when(code.dim(span[1] % self.block).ne(0)):
                reduce(emitter, span[1] // self.block, None)


def _steps_between(scores: nn.TensorOp, mix: nn.TensorOp) -> list[nn.TensorOp]:
    """The ops that lead from the one matmul to the other, in order."""
    needed, found = set(backward_slice(mix.operands[0])), {scores: None}
    for op in nn.graph_of(mix).ops:
        if op in needed and any(operand.owner in found for operand in op.operands):
            found[op] = None
    return list(found)[1:]


def _store_rows(
    emitter: ValueEmitter, held: dict[SSAValue, HeldRows], rows: Sequence[Shape], span: tuple[Dim, Dim]
) -> None:
    if not held:
        return
    for column, strip in strips(emitter.code, *span):
        index = column + emitter.code.lane(WIDTH) if span != (0, 1) else 0
        found = {(value, row): emitter.read(value, (*row, index), strip) for value in held for row in rows}
        for (value, row), lanes in found.items():
            held[value].at(row[-1], column).store(lanes.splat(WIDTH))
