"""Checks the memory plan of IR that a user may have edited. Generated code trusts it."""

import zlib
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.calls import behind_reshapes, buffer_of, last_steps, needs_slot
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
    return f"{zlib.crc32(repr(numbers).encode()):08x}"


def _planned_graphs(module: ModuleOp) -> list[nn.GraphOp]:
    graphs = nn.graphs(module)
    return [graphs[name] for name in (PREPARE, MAIN) if name in graphs]


def _check_yields(graph: nn.GraphOp) -> None:
    if not graph.all(nn.CallOp):
        return
    for end in graph.all(nn.YieldOp):
        for value, result in zip(map(behind_reshapes, end.operands), end.holder.results, strict=True):
            is_own = isinstance(value.owner, nn.CallOp) and value.owner.parent is end.parent
            if not is_own or buffer_of(value) is not result:
                raise LowfpError(f"each result of {end.holder.at!r} needs a call of its own in each branch; {_REMEDY}")


def _check_slots(graph: nn.GraphOp) -> None:
    calls, last, slots = graph.all(nn.CallOp), last_steps(graph), dict[SSAValue, int]()
    tenants: list[list[dims.Dim]] = [[] for _ in graph.slots]
    taken_until = [-1] * len(graph.slots)
    for step, call in enumerate(calls):
        if call.slot is None:
            continue
        is_new = (buffer := buffer_of(call.result)) not in slots
        is_shared_rightly = slots.setdefault(buffer, call.slot) == call.slot
        if not (0 <= call.slot < len(graph.slots) and needs_slot(call) and is_shared_rightly):
            raise LowfpError(f"the result of {call.kernel} at {call.at!r} cannot be in slot {call.slot}; {_REMEDY}")
        if is_new and taken_until[call.slot] >= step:
            raise LowfpError(f"slot {call.slot} is still in use when {call.at!r} writes to it; {_REMEDY}")
        taken_until[call.slot] = last[buffer]
        tenants[call.slot].append(call.spec.nbytes)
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
