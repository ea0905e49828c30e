"""One task's block of a matmul.

Lanes run along N, so each output is one chain of additions in ascending k, whatever the tiling.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.formats.wide import F32, I32
from lowfp_compiler.kernels.indices import broadcast_index, reshape_index
from lowfp_compiler.kernels.loops import WIDTH, Strip, first_lanes, strips
from lowfp_compiler.kernels.matmul.dot.base import PanelRun, Terms
from lowfp_compiler.kernels.matmul.epilogue import scaled_sum
from lowfp_compiler.kernels.matmul.plan import MatmulPlan
from lowfp_compiler.kernels.matmul.tile import OFFSET, SCALE
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape


@dataclass(frozen=True)
class TaskBlock:
    """The rows and panels of one matrix of a batch that one task sums.

    In a routed matmul, `batch` is the expert, and the rows are those that `order` lists from `first_row` on.
    If it has a `depth`, only that range of K is summed. It begins where a span does.
    """

    batch: Shape
    first_row: Dim
    rows: Dim
    first_panel: Dim
    stop_panel: Dim
    order: Pointer | None = field(default=None, kw_only=True)
    depth: tuple[Dim, Dim] | None = field(default=None, kw_only=True)


class BlockSums:
    """The sums of one block in scratch: what the loops for few rows and for many share, and the results."""

    def __init__(self, plan: MatmulPlan, emitter: ValueEmitter, scratch: Pointer, block: TaskBlock) -> None:
        self.plan, self.op, self.emitter, self.code, self.block = plan, plan.op, emitter, emitter.code, block
        self.memory = {name: area.within(scratch) for name, area in plan.areas.items()}
        # The buffers that the epilogue reads or writes one element of for each sum. Tiles prefetch them.
        self.epilogue_buffers: list[Pointer] = []
        self.start, self.stop = block.depth or (0, plan.op.depth)
        self.first_column = block.first_panel * plan.width
        self.stop_column = dims.minimum(block.stop_panel * plan.width, plan.columns)

    @property
    def first_row_of_all(self) -> Dim:
        """The block's first row, counted through all the left operand's matrices."""
        batch_shape = self.plan.left.spec.shape[: len(self.plan.batch_shape)]
        matrix = dims.flat_index(broadcast_index(self.block.batch, batch_shape), batch_shape)
        return matrix * self.plan.rows + self.block.first_row

    def row_index(self, row: Dim) -> Shape:
        code, order, place = self.code, self.block.order, self.block.first_row + row
        if order is None:
            return (*self.block.batch, *dims.split_index(place, self.plan.row_shape))
        listed = code.once((order.address.ssa, place), lambda: code.name(order.at(place).load()))
        return dims.split_index(listed, self.plan.row_shape)

    def sums(self, name: str, row: Dim, column: Dim) -> Pointer:
        return self.memory[name].at(row * self.plan.stride + column - self.first_column)

    def column_index(self, k: Dim, panel: Dim) -> Shape:
        return (*self.block.batch, k, panel * self.plan.width + self.code.lane(self.plan.width))

    def panel_strips(self, panel: Dim) -> Iterator[Strip]:
        """Yields the lanes of a panel. If the last panel is ragged and not padded, its code is built a second time."""
        plan, code, width = self.plan, self.code, self.plan.width
        left_over = plan.columns - panel * width
        if dims.multiple(plan.columns) % width == 0:
            yield Strip(width)
        elif plan.right.panels is not None or plan.panels == 1:
            yield first_lanes(code, left_over, width)
        else:
            with code.when(code.dim(left_over) >= width):
                yield Strip(width)
            with code.otherwise():
                yield first_lanes(code, left_over, width)

    def result(self, row: Dim, column: Dim, strip: Strip) -> Val:
        total = self.sums("totals" if self.op.is_promoted else "partials", row, column).load(strip.width)
        left, right = (*self.row_index(row), 0), (*self.block.batch, 0, column + self.code.lane(strip.width))
        return scaled_sum(self.plan.dot, self.emitter, total, left, right, strip)

    def first_partial(self, row: Dim, panel: Dim, span_start: Dim, strip: Strip) -> Val:
        zero = self.code.constant(0, self.plan.dot.lane, strip.width)
        if not self.op.has_start:
            return zero
        start = self.emitter.read(self.op.operands[2], (*self.row_index(row), self.column_index(0, panel)[-1]), strip)
        return self.code.dim(span_start).eq(0).select(start.cast(zero.element), zero)

    def row_scale(self, row: Dim, k: Dim) -> Terms:
        scale = self.plan.left.block_scale(self.emitter, (*self.row_index(row), k))
        return {} if scale is None else {SCALE: scale}

    def column_scales(self, panel: Dim, k: Dim, strip: Strip) -> Terms:
        """The scales and offsets that wait for the sum of the span at `k`."""
        right, where = self.plan.right, (self.emitter, self.column_index(k, panel), strip)
        found = {SCALE: right.block_scale(*where), OFFSET: right.offsets(*where) if self.op.adds_offsets else None}
        return {name: term for name, term in found.items() if term is not None}

    @contextmanager
    def spans(self, periods: Sequence[int]) -> Iterator[tuple[Dim, Dim]]:
        """Cuts K at the multiples of `periods`. If K is 0, a promoted sum skips the body, since it has no scales."""
        with (
            self.code.when(self.code.dim(self.stop).ne(0) | (not self.plan.op.is_promoted)),
            self.code.periods(self.start, self.stop, periods) as span,
        ):
            yield span

    def pack_row(self, row: Dim, start: Dim, stop: Dim, into: Pointer) -> None:
        """Packs a run of one row into whole words. May write up to a vector past those."""
        dot, index = self.plan.dot, self.row_index(row)
        for k, strip in self._row_strips(index, start, stop):
            into.at(k - start).store(dot.pack(dot.left, self.emitter, (*index, k + self.code.lane(strip.width)), strip))
        self.fill_last_word(row, start, stop, into)

    def fill_last_word(self, row: Dim, start: Dim, stop: Dim, packed: Pointer) -> None:
        """Writes nothing past that word, where the next row may be packed already."""
        dot = self.plan.dot
        if math.gcd(dims.multiple(self.op.depth), *self.op.periods) % dot.group:
            padding = dot.padding(self.emitter, (*self.row_index(row), stop - 1))
            with self.code.loop(stop - start, dims.round_up(stop - start, dot.group)) as k:
                packed.at(k).store(padding)

    def _row_strips(self, row: Shape, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Strip]]:
        code, left, width = self.code, self.plan.left, self.plan.pack_width
        if (runs := left.runs) is None:
            yield from strips(code, start, stop, width)
            return
        # K is several axes in memory, as a convolution's taps are, so it is read one contiguous run at a time.
        length, outer = dims.evaluate(runs.source.shape[-1], {}), broadcast_index(row, left.spec.shape[:-1])
        with code.loop(start // length, dims.ceil_div(stop, length)) as run:
            shape = (*left.spec.shape[:-1], self.op.depth // length)
            index, first = reshape_index((*outer, run), shape, runs.source.shape[:-1]), run * length
            for at, strip in strips(code, dims.maximum(start - first, 0), dims.minimum(stop - first, length), width):
                self.emitter.supply(
                    runs.result, self.emitter.read(runs.operands[0], (*index, at + code.lane(width)), strip)
                )
                yield first + at, strip
                del self.emitter.suppliers[runs.result]

    def store_row_terms(self, row: Dim, start: Dim, stop: Dim, packed: Pointer, run: Dim) -> None:
        """Works out the terms of the run from `start`, which is `packed`, and stores them as entry `run`."""
        plan, index = self.plan, (*self.row_index(row), start)
        terms = dict(plan.dot.row_terms(self.emitter, index, packed, dims.ceil_div(stop - start, plan.dot.group)))
        if SCALE in plan.row_terms.names:
            terms |= self.row_scale(row, start)
        if OFFSET in plan.row_terms.names:
            total = self._row_sum(index[:-1], start, stop)
            terms[OFFSET] = total * terms[SCALE] if SCALE in terms else total
        plan.row_terms.store(self.memory["row terms"], run, terms)

    def _row_sum(self, row: Shape, start: Dim, stop: Dim) -> Val:
        """Of the elements themselves, which are integers."""
        code, left = self.code, self.plan.left
        lanes = Variable(code.constant(0, I32, WIDTH))
        for k, strip in strips(code, start, stop):
            found = left.elements(self.emitter, (*row, k + code.lane(WIDTH)), strip).cast(I32)
            lanes.set(lanes.get() + strip.select(found, 0))
        return lanes.get().fold(Val.__add__).cast(F32) * left.unit

    @property
    def right_runs_along_k(self) -> bool:
        """Whether the right operand lies transposed in memory, as attention's keys do."""
        return self.plan.right.is_contiguous(self.emitter, (*self.block.batch, self.code.lane(WIDTH), 0), WIDTH)

    def panel_run(self, panel: Dim, strip: Strip, start: Dim, stop: Dim) -> PanelRun:
        return PanelRun(self.emitter, lambda k: self.column_index(k, panel), strip, start, stop)
