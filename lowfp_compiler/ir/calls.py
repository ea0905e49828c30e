"""Queries on the IR after `form-kernels`: where each value is stored, and which symbolic sizes a graph takes."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.program import MAIN
from lowfp_compiler.shapes import dims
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


def needs_slot(call: nn.CallOp) -> bool:
    """Whether the call's result lives in the arena, rather than in an output or in the state that it updates."""
    users = [use.operation for use in call.result.uses]
    for user in users:
        users += [use.operation for use in user.result.uses] if isinstance(user, nn.ReshapeOp) else []
    if any(isinstance(user, nn.OutputOp) for user in users):
        return False
    module = call.get_toplevel_object()
    return isinstance(module, ModuleOp) and updated_state(call, nn.graphs(module)) is None
