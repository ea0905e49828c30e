"""`plan-memory`: places weights in one block, and intermediates in the slots of one arena."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from lowfp_compiler.codegen.abi import ALIGNMENT
from lowfp_compiler.dialects import dims, nn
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
        offset = 0
        for weight in graphs[MAIN].all(nn.WeightOp):
            weight.offset = offset
            offset += dims.evaluate(dims.round_up(weight.spec.nbytes, ALIGNMENT), {})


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
