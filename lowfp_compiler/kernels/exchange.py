"""The kernels that move bytes between ranks, by calling back to Python.

for an exchange of rows:
    for each peer: copy the rows that go to it together, and count those that come from it
    call back
    for each row: copy it from where it arrived, or clear it
"""

from collections.abc import Sequence
from typing import NamedTuple

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.dialects import collectives
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import BOOL, I64, U8
from lowfp_compiler.kernels.loops import LoopNest, Scratch
from lowfp_compiler.kernels.records import copy_bytes
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.runtime.abi import STOPPED, Frame
from lowfp_compiler.shapes.dims import Dim


class Message(NamedTuple):
    start: Pointer
    size: Dim


def _swap(emitter: ValueEmitter, outgoing: Sequence[Message], incoming: Sequence[Message]) -> None:
    """Passes a table with four words for each peer: the address and size to send, then those to receive into."""
    code, messages = emitter.code, [message for pair in zip(outgoing, incoming, strict=True) for message in pair]
    table = code.stack(I64, 2 * len(messages))
    for number, (start, size) in enumerate(messages):
        table.of(POINTER).at(2 * number).store(start.address)
        table.at(2 * number + 1).store(size)
    # Mark the call as stopped. The callback clears this on success, so any failure in it stops the call.
    emitter.frame.at(Frame.FAILED_CHECK).store(STOPPED)
    code.call(emitter.frame.of(POINTER).at(Frame.EXCHANGE).load(), emitter.frame, table)


class ExchangeCall(LoopNest):
    def __init__(self, root: collectives.ExchangeOp) -> None:
        self.root, self.scratch, self.summary, self.tasks = root, Scratch(), f"{root.ranks} ranks", 1

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        root, size = self.root, self.root.spec.element.storage.itemsize
        messages = zip(root.operands, root.operand_specs, strict=True)
        outgoing = [Message(Pointer(emitter.pointers[message], U8), spec.nbytes) for message, spec in messages]
        starts = [Pointer(output, U8).at(sum(root.counts[:peer]) * size) for peer in range(len(root.counts))]
        _swap(emitter, outgoing, [Message(at, count * size) for at, count in zip(starts, root.counts, strict=True)])


class RowExchangeCall(LoopNest):
    def __init__(self, root: collectives.ExchangeRowsOp) -> None:
        self.root, self.scratch, self.summary, self.tasks = root, Scratch(), f"rows, {root.ranks} ranks", 1
        self.peers = [peer for peer in range(root.ranks) if peer != root.rank]
        self.rows, self.row_bytes = root.spec.shape[0], root.spec.resized(0).nbytes
        self.areas = {peer: [self.scratch.reserve(U8, root.spec.nbytes) for _ in range(2)] for peer in self.peers}

    def _travels(self, emitter: ValueEmitter, row: Dim, source: int, destination: int) -> Val:
        code, (_, sources, destinations) = emitter.code, self.root.operands
        is_listed = Variable(code.constant(0, BOOL))
        with code.loop(0, self.root.operand_specs[2].shape[1]) as place:
            is_listed.set(is_listed.get() | emitter.read(destinations, (row, place)).eq(destination))
        return is_listed.get() & emitter.read(sources, (row,)).eq(source)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, here, size = emitter.code, self.root.rank, self.row_bytes
        rows, result = Pointer(emitter.pointers[self.root.operands[0]], U8), Pointer(output, U8)
        outgoing, incoming = [], []
        for peer in self.peers:
            to_send, to_fill = (area.within(scratch) for area in self.areas[peer])
            sent, expected = Variable(code.dim(0)), Variable(code.dim(0))
            with code.loop(0, self.rows) as row:
                with code.when(self._travels(emitter, row, here, peer)):
                    copy_bytes(to_send.at(sent.get()), rows.at(row * size), size)
                    sent.set(sent.get() + size)
                with code.when(self._travels(emitter, row, peer, here)):
                    expected.set(expected.get() + size)
            outgoing.append(Message(to_send, code.name(sent.get())))
            incoming.append(Message(to_fill, code.name(expected.get())))
        if self.peers:
            _swap(emitter, outgoing, incoming)

        with code.loop(0, self.rows) as row:
            with code.when(self._travels(emitter, row, here, here)):
                copy_bytes(result.at(row * size), rows.at(row * size), size)
            with code.otherwise():
                copy_bytes(result.at(row * size), None, size)
        for peer, message in zip(self.peers, incoming, strict=True):
            taken = Variable(code.dim(0))
            with code.loop(0, self.rows) as row, code.when(self._travels(emitter, row, peer, here)):
                copy_bytes(result.at(row * size), message.start.at(taken.get()), size)
                taken.set(taken.get() + size)
