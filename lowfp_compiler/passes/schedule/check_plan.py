"""Checks the memory plan of IR that a user may have edited. Generated code trusts it."""

import zlib
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.calls import arena_writes, behind_reshapes, buffer_of, needs_slot
from lowfp_compiler.ir.program import MAIN, PREPARE, module_attribute
from lowfp_compiler.passes.schedule.plan_memory import slot_size, typical
from lowfp_compiler.runtime.abi import ALIGNMENT
from lowfp_compiler.shapes import dims

_REMEDY = "undo that edit, or edit the IR from before plan-memory"


def check_plan(module: ModuleOp) -> None:
    for graph in _planned_graphs(module):
        _check_yields(graph)
        _check_slots(graph)
        _check_offsets(graph)
    if module_attribute(module, "plan") not in (None, plan_checksum(module)):
        raise LowfpError(f"the loops were generated for other slots, offsets or scratch than the IR has; {_REMEDY}")


def plan_checksum(module: ModuleOp) -> str:
    """Of all that `lower` writes into the loops, and that the runtime also reads from the graphs."""
    numbers: list[object] = []
    for graph in _planned_graphs(module):
        numbers += map(typical, (graph.scratch, *graph.slots))
        numbers += [op.slot for op in graph.all(nn.CallOp)] + [op.offset for op in graph.all(nn.WeightOp)]
        numbers += [op.slots for op in graph.all(nn.LoopOp)]
    return f"{zlib.crc32(repr(numbers).encode()):08x}"


def _planned_graphs(module: ModuleOp) -> list[nn.GraphOp]:
    graphs = nn.graphs(module)
    return [graphs[name] for name in (PREPARE, MAIN) if name in graphs]


def _check_yields(graph: nn.GraphOp) -> None:
    if not graph.all(nn.CallOp):
        return
    for loop in graph.all(nn.LoopOp):
        if any(isinstance(behind_reshapes(value).owner, nn.CarriedOp) for value in loop.yields[0].operands):
            raise LowfpError(f"{loop.at!r} cannot yield a carried value without a copy; {_REMEDY}")
    for end in [end for branch in graph.all(nn.IfOp) for end in branch.yields]:
        for value, result in zip(map(behind_reshapes, end.operands), end.holder.results, strict=True):
            is_own = isinstance(value.owner, nn.CallOp) and value.owner.parent is end.parent
            if not is_own or buffer_of(value) is not result:
                raise LowfpError(f"each result of {end.holder.at!r} needs a call of its own in each branch; {_REMEDY}")


def _check_slots(graph: nn.GraphOp) -> None:
    for call in graph.all(nn.CallOp):
        if call.slot is not None and not needs_slot(call):
            raise LowfpError(f"the result of {call.kernel} at {call.at!r} cannot be in slot {call.slot}; {_REMEDY}")
    slots: dict[SSAValue, int] = {}
    tenants: list[list[dims.Dim]] = [[] for _ in graph.slots]
    taken_until = [-1] * len(graph.slots)
    for write in arena_writes(graph):
        if (slot := write.slot) is None:
            continue
        op, is_new = nn.producer(write.value), write.buffer not in slots
        if not (0 <= slot < len(graph.slots) and slots.setdefault(write.buffer, slot) == slot):
            writer = op.kernel if isinstance(op, nn.CallOp) else op.name
            raise LowfpError(f"the result of {writer} at {op.at!r} cannot be in slot {slot}; {_REMEDY}")
        if is_new and taken_until[slot] >= write.first:
            raise LowfpError(f"slot {slot} is still in use when {op.at!r} writes to it; {_REMEDY}")
        taken_until[slot] = write.last
        tenants[slot] += write.sizes
    for slot, (size, held) in enumerate(zip(graph.slots, tenants, strict=True)):
        fits = dims.at_least(size, slot_size(held)) or all(dims.at_least(size, each) for each in (0, *held))
        if not fits or dims.multiple(size) % ALIGNMENT:
            raise LowfpError(
                f"slot {slot} has {size} bytes, and needs a multiple of {ALIGNMENT} that is at least "
                f"{slot_size(held)}; {_REMEDY}"
            )


def _check_offsets(graph: nn.GraphOp) -> None:
    placed = [(op.offset, op.spec.nbytes, op.named) for op in graph.all(nn.WeightOp) if op.offset is not None]
    for (start, size, _), (offset, _, name) in pairwise([(0, 0, ""), *sorted(placed)]):
        if offset % ALIGNMENT or not dims.at_least(offset, start + size):
            raise LowfpError(
                f"the weight {name!r} cannot be at offset {offset}: weights begin at multiples of {ALIGNMENT}, and do "
                f"not overlap; {_REMEDY}"
            )
