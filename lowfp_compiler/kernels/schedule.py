"""Lowers a graph of calls to one function, so that no Python runs between kernels.

lowfp_main(frame):
    for op in the graph:  # unrolled
        at a checkpoint: the runtime checks the sizes, and lets buffers grow
        a call: KERNEL_launch(frame, step, buffers)
        a size: store it in the frame
        a branch: the ops of one region
        a loop:
            copy the initial values to the results
            while it has iterations left, and the call has not been stopped:
                the ops of its region, which read carried values from the results
                copy what they yield to the results, unless it lies there, or to a row of those
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import cast

from xdsl.ir import Block, SSAValue

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import I64, U8
from lowfp_compiler.ir.calls import (
    arena_writes,
    behind_reshapes,
    buffer_of,
    graph_symbols,
    growing_slots,
    updated_state,
)
from lowfp_compiler.ir.checkpoints import checkpoints
from lowfp_compiler.kernels.launch import lower_kernel, open_frame
from lowfp_compiler.kernels.loops import is_running
from lowfp_compiler.runtime import abi
from lowfp_compiler.runtime.abi import Frame
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim


class FrameLayout:
    """The words of a graph's frame, in the order that `Frame` describes."""

    def __init__(self, graph: nn.GraphOp) -> None:
        inputs = [port.result for port in graph.all(nn.InputOp)]
        outputs = [behind_reshapes(port.operands[0]) for port in graph.all(nn.OutputOp)]
        words = count(Frame.SYMBOLS)
        self.given = {name: next(words) for name in graph_symbols(graph)}
        self.ports = {value: next(words) for value in (*inputs, *outputs)}
        self.is_odd, self.callback = next(words), next(words)
        self.found = {name: next(words) for name in graph.finders}
        self.slots = {slot: next(words) for slot in growing_slots(graph)}


def lower_schedule(library: Library, graph: nn.GraphOp, graphs: dict[str, nn.GraphOp]) -> None:
    layout, names = FrameLayout(graph), dict.fromkeys(call.kernel for call in graph.all(nn.CallOp))
    repeated = {call.kernel for call in graph.all(nn.CallOp) if nn.loops_around(call)}
    sizes = layout.given | layout.found
    scratch = [
        lower_kernel(library, graphs[name], sizes, layout.is_odd if name in repeated else None) for name in names
    ]
    graph.scratch = dims.round_up(dims.largest(scratch), abi.ALIGNMENT)
    with library.function(abi.entry_name(graph.named), [POINTER], export=True) as code:
        Schedule(code, graph, graphs, layout).run(graph.block)


class Schedule:
    def __init__(self, code: Code, graph: nn.GraphOp, graphs: dict[str, nn.GraphOp], layout: FrameLayout) -> None:
        self.code, self.layout, self.frame = code, layout, open_frame(code, layout.given)
        self.steps = {call: step for step, call in enumerate(graph.all(nn.CallOp))}
        self.checkpoints = {op: number for number, op in enumerate(filter(None, checkpoints(graph, graphs)))}
        # Each buffer has an address that holds for the whole call, or a word of the frame that has its address.
        self.fixed: dict[SSAValue, Val] = {}
        self.words = dict(layout.ports)
        weights, free = (Pointer(self._pointer_at(word), U8) for word in (Frame.WEIGHTS, Frame.ARENA))
        for weight in graph.all(nn.WeightOp):
            self.fixed[weight.result] = weights.at(weight.offset or 0).address
        slots = {}
        for slot, size in enumerate(graph.slots):
            if slot not in layout.slots:
                slots[slot], free = free.address, free.at(size)
        for write in arena_writes(graph):
            if write.slot in slots:
                self.fixed[write.buffer] = slots[write.slot]
            else:
                self.words[write.buffer] = layout.slots[cast(int, write.slot)]
        for call in self.steps:
            if (state := updated_state(call, graphs)) is not None:
                self.words[call.result] = self.words[state]

    def _pointer_at(self, word: int) -> Val:
        return self.frame.of(POINTER).at(word).load()

    def address(self, value: SSAValue) -> Val:
        # Loaded where it is used: thousands of inputs that are live at once would slow LLVM's register allocator.
        buffer = buffer_of(value)
        return self.fixed[buffer] if buffer in self.fixed else self._pointer_at(self.words[buffer])

    def size(self, dim: Dim) -> Val:
        """With the found sizes as they are now."""
        with self.code.forgetting():
            for name in sorted(dims.symbols(dim) & self.layout.found.keys()):
                self.code.bind(name, self.frame.at(self.layout.found[name]).load())
            return self.code.dim(dim)

    def _unless_refused(self) -> AbstractContextManager[None]:
        """After a checkpoint that failed, buffers may be too small for the sizes in the frame."""
        return self.code.when(is_running(self.frame)) if self.checkpoints else nullcontext()

    def run(self, block: Block) -> None:
        for op in block.ops:
            if op in self.checkpoints:
                with self._unless_refused():
                    self.code.call(self._pointer_at(self.layout.callback), self.checkpoints[op], self.frame)
            if isinstance(op, nn.CallOp | nn.ControlOp | nn.FindSizeOp):
                with self._unless_refused():
                    self._emit(op)

    def _emit(self, op: nn.CallOp | nn.ControlOp | nn.FindSizeOp) -> None:
        code = self.code
        match op:
            case nn.CallOp():
                code.call(
                    f"{op.kernel}_launch", self.frame, self.steps[op], *map(self.address, (*op.operands, op.result))
                )
            case nn.FindSizeOp():
                self._set_sizes({op.named: Pointer(self.address(op.size), I64).load()})
            case nn.IfOp():
                with code.when(self._is_true(op.condition)):
                    self._branch(op, op.yields[0])
                with code.otherwise():
                    self._branch(op, op.yields[1])
            case nn.LoopOp():
                self._loop(op)

    def _is_true(self, value: SSAValue) -> Val:
        return Pointer(self.address(value), U8).load().ne(0)

    def _set_sizes(self, sizes: Mapping[str, Val]) -> None:
        for name, size in sizes.items():
            self.frame.at(self.layout.found[name]).store(size)

    def _take_sizes(self, op: nn.ControlOp, values: Mapping[int, SSAValue]) -> None:
        """`values` become the op's results of these numbers."""
        lengths = [op.lengths(number, spec_of(value).shape) for number, value in values.items()]
        self._set_sizes({name: self.size(length) for each in lengths for name, length in each.items()})

    def _branch(self, op: nn.IfOp, end: nn.YieldOp) -> None:
        self.run(cast(Block, end.parent))
        self._take_sizes(op, dict(enumerate(end.operands)))

    def _copy(self, value: SSAValue, into: SSAValue, row: Val | int = 0) -> None:
        size = self.size(spec_of(value).nbytes)
        self.code.libc(
            "memcpy", Pointer(self.address(into), U8).at(size * row), self.address(value), size, gives=POINTER
        )

    def _carry(self, loop: nn.LoopOp, values: Mapping[int, SSAValue]) -> None:
        for number, value in values.items():
            if buffer_of(value) is not loop.results[number]:
                self._copy(value, loop.results[number])
        self._take_sizes(loop, values)

    def _loop(self, loop: nn.LoopOp) -> None:
        code, carried, done = self.code, loop.carried, self.code.stack(I64, 1)
        self.fixed |= {op.result: done.address for op in loop.body.block.ops if isinstance(op, nn.IterationOp)}
        counted = [name for name in loop.finds if name == str(loop.count)]

        def goes_on() -> Val:
            has_more = self._is_true(loop.results[0]) if loop.conditional else done.load() < self.size(loop.count or 0)
            return has_more & is_running(self.frame)

        done.store(0)
        self._set_sizes(dict.fromkeys(counted, done.load()))
        self._carry(loop, {number: op.initial for number, op in carried.items()})
        with code.repeat_while(goes_on):
            self._set_sizes(dict.fromkeys(counted, done.load() + 1))
            self.frame.at(self.layout.is_odd).store(done.load() & 1)
            self.run(loop.body.block)
            with self._unless_refused():
                yielded = dict(enumerate(loop.yields[0].operands))
                for number in sorted(yielded.keys() - carried.keys()):
                    self._copy(yielded.pop(number), loop.results[number], done.load())
                self._carry(loop, yielded)
            done.store(done.load() + 1)
