"""Extracts from a graph the `Signature` and `CallInterface` that the runtime calls it with."""

from collections import Counter
from collections.abc import Mapping

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir.calls import behind_reshapes, graph_symbols, updated_state
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.runtime import abi
from lowfp_compiler.runtime.interface import CallInterface, ExpertStack
from lowfp_compiler.runtime.signature import Port, Signature
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least


def signature_of(graph: nn.GraphOp, kernels: Mapping[str, nn.GraphOp]) -> Signature:
    """The graph's inputs and outputs, and each unproved shape constraint with the layer to name if it fails."""
    constraints: dict[object, tuple[ShapeConstraint, str]] = {}
    shapes: dict[dims.Shape, str] = {}
    seen: set[str] = set()
    for op in graph.ops:
        if isinstance(op, nn.CallOp):
            if op.kernel in seen:
                continue
            seen.add(op.kernel)
        for member in kernels[op.kernel].ops if isinstance(op, nn.CallOp) else [op]:
            shapes.setdefault(member.spec.shape if member.results else (), op.at)
            for constraint in member.open_constraints():
                constraints.setdefault(constraint[:3], (constraint, op.at))
    for shape, layer in shapes.items():
        # Indices must not overflow 64 bits, even those of a fused tensor that is never stored.
        if dims.symbols(size := dims.product(shape)):
            constraint = at_least(dims.SIZE_LIMIT, size, "a tensor has at most 2^40 elements")
            constraints.setdefault(constraint[:3], (constraint, layer))
    return Signature(
        tuple(Port(op.named, op.spec, op.role, op.window) for op in graph.all(nn.InputOp)),
        tuple(Port(op.named, op.source, op.role) for op in graph.all(nn.OutputOp)),
        tuple(graph_symbols(graph)),
        tuple(constraints.values()),
    )


def main_signature(program: Program) -> Signature:
    return signature_of(program.main, nn.graphs(program.module))


def _step_cost(op: nn.TensorOp) -> int:
    """Roughly how long a step of the op's work takes, counted in a fast matmul's multiply-adds."""
    if not isinstance(op, lowfp.ScaledMatmulOp):
        return 16
    if op.accumulator.is_modelled:
        return 256
    return 1 if op.accumulator.element.bits == 32 else 8


def call_interface(graph: nn.GraphOp, kernels: dict[str, nn.GraphOp]) -> CallInterface:
    """Describes the entry function of a lowered graph."""
    calls = graph.all(nn.CallOp)
    updates = {call.result for call in calls if updated_state(call, kernels)}
    counts = Counter(call.kernel for call in calls)
    ends = [(op.offset or 0) + dims.evaluate(op.spec.nbytes, {}) for op in graph.all(nn.WeightOp)]
    return CallInterface(
        entry=abi.entry_name(graph.named),
        signature=signature_of(graph, kernels),
        arena=sum(graph.slots),
        scratch=graph.scratch,
        work=sum(count * sum(op.work * _step_cost(op) for op in kernels[name].ops) for name, count in counts.items()),
        in_place=tuple(op.named for op in graph.all(nn.OutputOp) if behind_reshapes(op.operands[0]) in updates),
        checks={str(step): list(call.checks) for step, call in enumerate(calls) if call.checks},
        weight_bytes=max(ends, default=0),
        stacks=_expert_stacks(calls, kernels),
    )


def _expert_stacks(calls: list[nn.CallOp], kernels: Mapping[str, nn.GraphOp]) -> tuple[ExpertStack, ...]:
    stacks: dict[nn.WeightOp, ExpertStack] = {}
    routings: dict[object, int] = {}
    for step, call in enumerate(calls):
        kernel = kernels[call.kernel]
        for field in kernel.all(lowfp.FieldOp)[:1]:
            arguments = {port.result: x for port, x in zip(kernel.all(nn.InputOp), call.operands, strict=True)}
            if isinstance(records := getattr(arguments.get(field.operands[0]), "owner", None), nn.WeightOp):
                indices = [op.result for x in kernel.all(lowfp.ScaledMatmulOp) for op in backward_slice(x.operands[-1])]
                routing = routings.setdefault(tuple(arguments[value] for value in indices if value in arguments), step)
                experts, size = dims.concrete(records.spec.shape, {})
                stack = stacks.setdefault(records, ExpertStack(records.offset or 0, experts, size, [], routing))
                stack.steps.append(step)
    return tuple(stacks.values())
