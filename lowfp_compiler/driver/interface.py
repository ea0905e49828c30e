"""Extracts from a graph the `Signature` and `CallInterface` that the runtime calls it with."""

from collections import defaultdict
from collections.abc import Mapping

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir.calls import behind_reshapes, graph_symbols, growing_slots, updated_state
from lowfp_compiler.ir.checkpoints import checkpoints
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.runtime import abi
from lowfp_compiler.runtime.interface import CallInterface, ExpertStack, FoundSizes
from lowfp_compiler.runtime.signature import Port, Signature
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

LAUNCH_COST = 1024


def signature_of(graph: nn.GraphOp, kernels: Mapping[str, nn.GraphOp]) -> Signature:
    """The graph's inputs and outputs, and the shape constraints that are checked before a call."""
    return Signature(
        tuple(Port(op.named, op.spec, op.role, op.window) for op in graph.all(nn.InputOp)),
        tuple(Port(op.named, op.source, op.role) for op in graph.all(nn.OutputOp)),
        tuple(graph_symbols(graph)),
        checkpoints(graph, kernels)[None],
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


def _cost(kernel: nn.GraphOp) -> Dim:
    return LAUNCH_COST + sum(op.work * _step_cost(op) for op in kernel.ops)


def _iterations(loop: nn.LoopOp) -> Dim:
    return dims.SIZE_LIMIT if loop.conditional else loop.count or 0


def call_interface(graph: nn.GraphOp, kernels: dict[str, nn.GraphOp]) -> CallInterface:
    """Describes the entry function of a lowered graph."""
    calls = graph.all(nn.CallOp)
    updates = {call.result for call in calls if updated_state(call, kernels)}
    counts: dict[str, Dim] = defaultdict(int)
    for call in calls:
        counts[call.kernel] += dims.product(map(_iterations, nn.loops_around(call)))
    later = [checks for start, checks in checkpoints(graph, kernels).items() if start]
    found = {name: op.at for name, op in graph.finders.items()}
    growing = growing_slots(graph).values()
    ends = [(op.offset or 0) + dims.evaluate(op.spec.nbytes, {}) for op in graph.all(nn.WeightOp)]
    return CallInterface(
        entry=abi.entry_name(graph.named),
        signature=signature_of(graph, kernels),
        arena=sum(size for size in graph.slots if size not in growing),
        scratch=graph.scratch,
        work=sum(count * _cost(kernels[name]) for name, count in counts.items()),
        in_place=tuple(op.named for op in graph.all(nn.OutputOp) if behind_reshapes(op.operands[0]) in updates),
        checks={str(step): list(call.checks) for step, call in enumerate(calls) if call.checks},
        weight_bytes=max(ends, default=0),
        stacks=_expert_stacks(calls, kernels),
        found=FoundSizes(found, later, list(growing)) if later else None,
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
