"""Queries on the IR after `form-kernels`: where each value is stored, and which symbolic sizes a graph takes."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue, Use

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.ir.program import MAIN
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Role


def behind_reshapes(value: SSAValue) -> SSAValue:
    """The value at the start of a chain of reshapes, which all share its buffer."""
    while isinstance(value.owner, nn.ReshapeOp):
        value = value.owner.operands[0]
    return value


def weight_readers(graphs: dict[str, nn.GraphOp]) -> Iterator[tuple[nn.WeightOp, Operation, nn.CallOp]]:
    """Yields (weight, op, call) for each op that uses a weight inside a kernel that `main` calls."""
    for call in graphs[MAIN].all(nn.CallOp):
        for operand, port in zip(call.operands, graphs[call.kernel].all(nn.InputOp), strict=True):
            if isinstance(operand.owner, nn.WeightOp):
                yield from ((operand.owner, use.operation, call) for use in port.result.uses)


def updated_state(call: nn.CallOp, graphs: dict[str, nn.GraphOp]) -> SSAValue | None:
    """The operand that a call overwrites in place, if any."""
    ports = graphs[call.kernel].all(nn.InputOp)
    return next((operand for operand, port in zip(call.operands, ports, strict=True) if port.role == Role.STATE), None)


def graph_symbols(graph: nn.GraphOp) -> list[str]:
    ports = graph.all(nn.InputOp)
    sizes = {port.named for port in ports if port.role == Role.SIZE}
    return sorted(sizes | dims.symbols(*(size for port in ports for size in port.spec.shape)))


def growing_slots(graph: nn.GraphOp) -> dict[int, Dim]:
    """The sizes of the slots that depend on a found size. Each is a buffer of its own, outside the arena."""
    found = graph.finders.keys()
    return {slot: size for slot, size in enumerate(graph.slots) if not found.isdisjoint(dims.symbols(size))}


def _end_of(value: SSAValue) -> Use | None:
    """Where the value, or a reshape of it, leaves its graph or its branch."""
    use: Use
    for use in value.uses:
        ends_branch = isinstance(use.operation, nn.YieldOp) and isinstance(use.operation.holder, nn.IfOp)
        if ends_branch or isinstance(use.operation, nn.OutputOp):
            return use
        if isinstance(use.operation, nn.ReshapeOp) and (end := _end_of(use.operation.result)):
            return end
    return None


def _reads_only_its_own_place(kernel: nn.GraphOp, value: SSAValue) -> bool:
    """Whether each element of the kernel's value goes only into the same element of its result."""
    reached = {value}
    for op in kernel.walk():
        if isinstance(op, nn.OutputOp) or reached.isdisjoint(op.operands):
            continue
        if not isinstance(op, nn.ElementwiseOp) or op.spec.shape != spec_of(value).shape:
            return False
        reached.add(op.result)
    return True


def _overwritten(call: nn.CallOp) -> nn.CarriedOp | None:
    """The carried value whose next one the call can write in its place, since nothing reads the old one afterwards."""
    loop, module = call.parent_op(), call.get_toplevel_object()
    if not (isinstance(loop, nn.LoopOp) and isinstance(module, ModuleOp)) or loop.inner_sizes:
        return None
    for number, carried in loop.carried.items():
        if loop.yields[0].operands[number] is not call.result or call.spec != carried.spec:
            continue
        readers = [use.operation for use in carried.result.uses if use.operation is not call]
        are_done = all(
            isinstance(op, nn.CallOp) and op.parent is call.parent and op.is_before_in_block(call) for op in readers
        )
        kernel = nn.graphs(module)[call.kernel]
        ports = zip(call.operands, kernel.all(nn.InputOp), strict=True)
        if are_done and all(_reads_only_its_own_place(kernel, port.result) for x, port in ports if x is carried.result):
            return carried
    return None


def buffer_of(value: SSAValue) -> SSAValue:
    """What a branch yields is written straight into its `nn.if`'s result. A carried value lies in its loop's."""
    op = (value := behind_reshapes(value)).owner
    if isinstance(carried := _overwritten(op) if isinstance(op, nn.CallOp) else op, nn.CarriedOp):
        return carried.loop.results[carried.number]
    end = _end_of(value)
    return end.operation.holder.results[end.index] if end and isinstance(end.operation, nn.YieldOp) else value


def needs_slot(call: nn.CallOp) -> bool:
    """Whether the call's result lives in the arena, rather than in an output or in the state that it updates."""
    if (end := _end_of(call.result)) and isinstance(end.operation, nn.OutputOp):
        return False
    module = call.get_toplevel_object()
    return isinstance(module, ModuleOp) and updated_state(call, nn.graphs(module)) is None


class Write(NamedTuple):
    """A value of a call or a loop that goes into a buffer, which is in use from op number `first` to `last`."""

    value: OpResult
    buffer: SSAValue
    sizes: list[Dim]
    first: int
    last: int

    @property
    def slot(self) -> int | None:
        op = cast(nn.CallOp | nn.LoopOp, self.value.op)
        return op.slot if isinstance(op, nn.CallOp) else dict(enumerate(op.slots)).get(self.value.index)


def arena_writes(graph: nn.GraphOp) -> list[Write]:
    """In order. Both branches count as if they ran in turn, and what a loop takes from outside lasts to its end."""
    position, last = {op: number for number, op in enumerate(graph.ops)}, dict[SSAValue, int]()
    for op in position:
        loops = nn.loops_around(op)
        for buffer in map(buffer_of, (*op.operands, *op.results)):
            readers = [op, *(loop for loop in loops if not loop.is_ancestor(buffer.owner))]
            last[buffer] = max(last.get(buffer, 0), position[readers[-1]])
    writes = []
    for op in position:
        if isinstance(op, nn.CallOp) and needs_slot(op):
            buffer = buffer_of(op.output)
            writes.append(Write(op.output, buffer, [op.spec.nbytes], position[op], last[buffer]))
        elif isinstance(op, nn.LoopOp):
            first, carried = min(map(position.__getitem__, op.inner_ops)), op.carried
            for number, (result, new) in enumerate(zip(op.results, op.yields[0].operands, strict=True)):
                held = [carried[number].initial, new, result] if number in carried else [result]
                writes.append(Write(result, result, [spec_of(x).nbytes for x in held], first, last[result]))
    return sorted(writes, key=lambda write: write.first)
