"""Scans and scatters. A task owns whole lines along the op's axis, so their order is the same on any threads.

Lanes run along the last axis, each in a line of its own. If that is the op's axis, a bundle is one line.

scan:
    for each bundle of lines of the task:
        running = the identity
        for each place along the axis, for each strip of the bundle:
            running = combine(running, the operand); store it
scatter:
    for each bundle of lines of the task:
        copy the bundle from the data
        for each update along the axis, for each strip of the bundle:
            place = its index, checked
            result[place] = the update, or combine(result[place], the update)
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import reduce

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.indices import broadcast_index, put
from lowfp_compiler.kernels.loops import WIDTH, Scratch, Strip, UnitLoops, strips
from lowfp_compiler.kernels.memory import load, memory, store
from lowfp_compiler.kernels.rows import PIECE
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

# The most lines in a bundle.
BUNDLE = 1024


@dataclass(frozen=True)
class Bundle:
    """The lines from `start` to `stop` of the last axis. `outer` indexes the axes other than that and the op's."""

    outer: Shape
    start: Dim
    stop: Dim


class LineLoops(UnitLoops):
    def __init__(self, root: nn.LineOp) -> None:
        self.axis, self.shape, self.scratch = root.axis, root.spec.shape, Scratch()
        self.element, self.length = root.spec.element, self.shape[root.axis]
        self.is_along_rows = root.axis == root.spec.rank - 1
        self.outer, self.columns = self._across(self.shape)
        self.width = 1 if self.columns == 1 else WIDTH
        self.bundles = 1 if dims.at_least(BUNDLE, self.columns) else dims.ceil_div(self.columns, BUNDLE)
        self.divide(dims.product(self.outer) * self.bundles, root.work)
        self.summary = f"lines of {self.length}"

    def _across(self, shape: Shape) -> tuple[Shape, Dim]:
        """The sizes that tell lines apart: those of the outer axes, and the one that lanes run along."""
        others = (*shape[: self.axis], *shape[self.axis + 1 :])
        return (others, 1) if self.is_along_rows else (others[:-1], others[-1])

    def _index(self, bundle: Bundle, place: Dim, column: Dim) -> Shape:
        others = bundle.outer if self.is_along_rows else (*bundle.outer, column)
        return put(others, self.axis, place, replacing=0)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code = emitter.code
        with code.loop(*self.units_of(code, task)) as unit:
            start = unit % self.bundles * BUNDLE
            stop = self.columns if self.bundles == 1 else dims.minimum(start + BUNDLE, self.columns)
            bundle = Bundle(dims.split_index(unit // self.bundles, self.outer), start, stop)
            self._emit_bundle(emitter, bundle, scratch, memory(output, self.element))

    @abstractmethod
    def _emit_bundle(self, emitter: ValueEmitter, bundle: Bundle, scratch: Pointer, result: Pointer) -> None: ...


class ScanLoops(LineLoops):
    def __init__(self, root: nn.ScanOp) -> None:
        super().__init__(root)
        self.root, self.running = root, self.scratch.reserve(carrier(self.element), BUNDLE)

    def _emit_bundle(self, emitter: ValueEmitter, bundle: Bundle, scratch: Pointer, result: Pointer) -> None:
        code, root, width, running = emitter.code, self.root, self.width, self.running.within(scratch)
        with code.loop(0, dims.ceil_div(bundle.stop - bundle.start, width)) as vector:
            running.at(vector * width).store(code.constant(root.identity, running.element, width))
        with code.loop(0, self.length) as step:
            place = self.length - 1 - step if root.reverse else step
            for column, strip in strips(code, bundle.start, bundle.stop, width):
                index, totals = self._index(bundle, place, column + code.lane(width)), running.at(column - bundle.start)
                before = totals.load(width)
                after = code.apply(root.by, before, emitter.read(root.operands[0], index, strip))
                totals.store(after)
                store(result, dims.flat_index(index, self.shape), before if root.exclusive else after, strip)


class ScatterLoops(LineLoops):
    def __init__(self, root: nn.ScatterOp) -> None:
        super().__init__(root)
        self.root = root

    def _emit_bundle(self, emitter: ValueEmitter, bundle: Bundle, scratch: Pointer, result: Pointer) -> None:
        code, updates = emitter.code, self.root.operand_specs[2]
        self._copy(emitter, bundle, result)
        if updates.size == 0:
            return
        # The updates may cover only a corner of the other axes.
        outer, columns = self._across(updates.shape)
        stop = bundle.stop if columns == self.columns else dims.minimum(bundle.stop, columns)
        tests = [code.dim(at) < code.dim(size) for at, size in zip(bundle.outer, outer, strict=True)]
        with (
            code.when(reduce(Val.__and__, tests, code.dim(bundle.start) < code.dim(stop))),
            code.chunks(0, updates.shape[self.axis], PIECE) as run,
            emitter.unless_stopped(),
            code.loop(*run) as number,
        ):
            for column, strip in strips(code, bundle.start, stop, self.width):
                self._apply_update(emitter, self._index(bundle, number, column + code.lane(self.width)), strip, result)

    def _copy(self, emitter: ValueEmitter, bundle: Bundle, result: Pointer) -> None:
        code = emitter.code

        def copy(index: Shape, strip: Strip) -> None:
            store(result, dims.flat_index(index, self.shape), emitter.read(self.root.operands[0], index, strip), strip)

        if self.width == 1:
            for place, strip in strips(code, 0, self.length):
                copy(self._index(bundle, place + code.lane(WIDTH), 0), strip)
            return
        with code.loop(0, self.length) as place:
            for column, strip in strips(code, bundle.start, bundle.stop):
                copy(self._index(bundle, place, column + code.lane(WIDTH)), strip)

    def _apply_update(self, emitter: ValueEmitter, index: Shape, strip: Strip, result: Pointer) -> None:
        code, root = emitter.code, self.root
        given = emitter.read(root.operands[1], broadcast_index(index, root.operand_specs[1].shape), strip)
        place, in_range = emitter.checked_index(root, given, self.length, strip)
        offset = dims.flat_index(put(index, self.axis, code.name(place)), self.shape)
        with emitter.lanes_where(in_range, strip) as lanes:
            update = emitter.read(root.operands[2], index, lanes)
            value = code.apply(root.by, load(result, offset, lanes), update) if root.by else update
            store(result, offset, value, lanes)
