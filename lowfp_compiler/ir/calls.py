"""Queries on the IR after `form-kernels`: where each value is stored, and which symbolic sizes a graph takes."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue, Use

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


def _end_of(value: SSAValue) -> Use | None:
    """Where the value, or a reshape of it, leaves its graph or its branch."""
    use: Use
    for use in value.uses:
        if isinstance(use.operation, nn.OutputOp | nn.YieldOp):
            return use
        if isinstance(use.operation, nn.ReshapeOp) and (end := _end_of(use.operation.result)):
            return end
    return None


def buffer_of(value: SSAValue) -> SSAValue:
    """What a branch yields is written straight into the buffer of its `nn.if`'s result."""
    end = _end_of(value)
    return end.operation.holder.results[end.index] if end and isinstance(end.operation, nn.YieldOp) else value


def needs_slot(call: nn.CallOp) -> bool:
    """Whether the call's result lives in the arena, rather than in an output or in the state that it updates."""
    if (end := _end_of(call.result)) and isinstance(end.operation, nn.OutputOp):
        return False
    module = call.get_toplevel_object()
    return isinstance(module, ModuleOp) and updated_state(call, nn.graphs(module)) is None


def last_steps(graph: nn.GraphOp) -> dict[SSAValue, int]:
    """For each buffer, the number of the last call that needs it kept. A branch is counted as if both ran in turn."""
    last, step = dict[SSAValue, int](), -1
    for op in graph.ops:
        step += isinstance(op, nn.CallOp)
        if isinstance(op, nn.CallOp | nn.IfOp):
            last |= dict.fromkeys(map(buffer_of, (*op.operands, *op.results)), step)
    return last
