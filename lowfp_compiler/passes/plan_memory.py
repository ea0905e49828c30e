"""`plan-memory`: places weights in one block, and intermediates in the slots of one arena."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from lowfp_compiler.codegen.abi import ALIGNMENT
from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.dialects.program import MAIN, PREPARE
from lowfp_compiler.passes.form_kernels import behind_reshapes

# Stands in for every symbol when two sizes cannot be compared. It affects only how tight the arena is.
TYPICAL_SIZE = 100


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """A slot is reused once its last reader has run. Slot sizes stay symbolic, so one plan serves all shapes."""

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graphs = nn.graphs(op)
        for name in graphs.keys() & {MAIN, PREPARE}:
            _plan_arena(graphs[name], graphs)
        offset, paged = 0, {weight for weight, op, _ in weight_readers(graphs) if isinstance(op, lowfp.UnpageOp)}
        for weight in graphs[MAIN].all(nn.WeightOp):
            if weight in paged:
                offset += -offset % dims.evaluate(weight.spec.shape[-1], {})
            weight.offset = offset
            offset += dims.evaluate(dims.round_up(weight.spec.nbytes, ALIGNMENT), {})


def weight_readers(graphs: dict[str, nn.GraphOp]) -> Iterator[tuple[nn.WeightOp, Operation, nn.CallOp]]:
    """Each op in a kernel that reads a weight, with that weight and the call."""
    for call in graphs[MAIN].all(nn.CallOp):
        for operand, port in zip(call.operands, graphs[call.kernel].all(nn.InputOp), strict=True):
            if isinstance(operand.owner, nn.WeightOp):
                yield from ((operand.owner, use.operation, call) for use in port.result.uses)


def updated_state(call: nn.CallOp, graphs: dict[str, nn.GraphOp]) -> SSAValue | None:
    """The operand that a call overwrites in place, if any."""
    ports = graphs[call.kernel].all(nn.InputOp)
    return next((operand for operand, port in zip(call.operands, ports, strict=True) if port.role == "state"), None)


def _typical(size: Dim) -> int:
    return dims.evaluate(size, dict.fromkeys(dims.symbols(size), TYPICAL_SIZE))


def _plan_arena(graph: nn.GraphOp, graphs: dict[str, nn.GraphOp]) -> None:
    calls = graph.all(nn.CallOp)
    outputs = {behind_reshapes(output.operands[0]) for output in graph.all(nn.OutputOp)}
    last_reader = {operand: call for call in calls for operand in call.operands}
    tenants: list[list[Dim]] = []
    free: list[int] = []
    for call in calls:
        if call.result not in outputs and updated_state(call, graphs) is None:
            size = call.spec.nbytes
            if not free:
                free.append(len(tenants))
                tenants.append([])
            call.slot = min(free, key=lambda slot: abs(max(map(_typical, tenants[slot]), default=0) - _typical(size)))
            free.remove(call.slot)
            if not any(dims.at_least(tenant, size) for tenant in tenants[call.slot]):
                tenants[call.slot] = [size, *(t for t in tenants[call.slot] if not dims.at_least(size, t))]
        for operand in dict.fromkeys(call.operands):
            source = operand.owner
            if last_reader[operand] is call and isinstance(source, nn.CallOp) and source.slot is not None:
                free.append(source.slot)
    graph.slots = tuple(dims.round_up(dims.largest(sizes), ALIGNMENT) for sizes in tenants)
