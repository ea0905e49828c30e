"""`form-kernels`: outlines each group of fused ops as a kernel, and merges identical kernels."""

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.collectives import TransferOp
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.calls import behind_reshapes
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import dissolve, remove_dead, signature
from lowfp_compiler.passes.schedule import _fusion
from lowfp_compiler.passes.schedule._fused_attention import is_one_kernel
from lowfp_compiler.shapes.spec import Role


class FormKernels(CompilerPass):
    """Afterwards a model's graphs hold only calls, their buffers, control flow, and reshapes of results."""

    name = "form-kernels"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.CONVOLUTIONS))
    illegal_after = (legality.OPS_OUTSIDE_KERNELS,)

    def transform(self, program: Program) -> None:
        outlined: dict[object, nn.GraphOp] = {}
        for graph in nn.graphs(program.module).values():
            attention = graph.all(nn.AttentionOp)
            inside = {step for op in filter(is_one_kernel, attention) for step in op.steps[:-1]}
            dissolve(attention)
            stored = _values_to_store(graph)
            position = {member: index for index, member in enumerate(graph.ops)}
            builder, results = Builder(graph), dict[SSAValue, SSAValue]()
            for kernel in _fusion.fuse(graph, stored, inside):
                members = _in_order(sorted(kernel.members, key=position.__getitem__))
                arguments = list(dict.fromkeys(x for m in members for x in m.operands if x.owner not in kernel.members))
                key = _structure(arguments, members)
                if key not in outlined:
                    outlined[key] = _outline(f"{_kind(kernel)}_{len(outlined)}", arguments, members)
                builder.anchor = kernel.root
                results[kernel.root.result] = builder.emit(
                    nn.CallOp,
                    *map(builder.tensor, arguments),
                    spec=kernel.root.spec,
                    kernel=outlined[key].named,
                    checks=tuple(member.at for member in members if member.can_fail),
                    at=(kernel.matmul or kernel.root).at,
                ).value
            for root, result in results.items():
                root.replace_all_uses_with(result)
            remove_dead(graph)
        program.module.body.block.add_ops(outlined.values())


def _values_to_store(graph: nn.GraphOp) -> set[SSAValue]:
    """What control flow reads, and what kernels write straight into the buffers of outputs and of branches' results.

    One of the latter that has a buffer already, or that is computed outside its branch, gets a copy op first. So does a
    carried value that its loop yields, since another may replace it before it is read.
    """
    builder, found = Builder(graph), graph.finders.keys()
    stored: set[SSAValue] = set()
    for end in (*(end for op in graph.all(nn.IfOp) for end in op.yields), *graph.all(nn.OutputOp)):
        builder.anchor, is_state = end, isinstance(end, nn.OutputOp) and end.role == Role.STATE
        for index, tensor in enumerate(builder.operands(end)):
            value = behind_reshapes(tensor.value)
            op = nn.producer(value)
            has_buffer = value in stored or op.has_trait(nn.HasBuffer) or (isinstance(op, nn.UpdateOp) and not is_state)
            # Sizes that are found may be known to agree only after the kernel has run.
            may_not_fit = op.spec.size != tensor.spec.size and found & (op.symbols | tensor.op.symbols)
            if has_buffer or may_not_fit or op.parent is not end.parent:
                value = end.operands[index] = builder.apply("copy", tensor).value
            stored.add(value)
    for end in (ends := [op.yields[0] for op in graph.all(nn.LoopOp)]):
        builder.anchor = end
        for index, tensor in enumerate(builder.operands(end)):
            if isinstance(behind_reshapes(tensor.value).owner, nn.CarriedOp):
                end.operands[index] = builder.apply("copy", tensor).value
    readers = [*ends, *(op for op in graph.ops if isinstance(op, nn.IfOp | nn.CarriedOp | nn.FindSizeOp))]
    return stored | {behind_reshapes(value) for op in readers for value in op.operands}


def _in_order(members: list[nn.TensorOp]) -> list[nn.TensorOp]:
    """Moves each constant to just before its first use. Layers share constants, so their order would differ."""
    constants = {member for member in members if not member.operands}
    ordered: dict[nn.TensorOp, None] = {}
    for member in members:
        if member.operands or len(members) == 1:
            ordered |= dict.fromkeys([*filter(constants.__contains__, map(nn.producer, member.operands)), member])
    return list(ordered)


def _kind(kernel: _fusion.Kernel) -> str:
    if isinstance(kernel.root, TransferOp):
        return "exchange"
    if kernel.root.has_trait(nn.KernelRoot):
        return kernel.root.function
    if kernel.matmul:
        if kernel.matmul.convolves:
            return "conv"
        return "attention" if kernel.reduces_rows else "experts" if kernel.matmul.routed else "matmul"
    return "stencil" if kernel.has_stencil else "reduce" if kernel.reduces_rows else "map"


def _structure(arguments: list[SSAValue], members: list[nn.TensorOp]) -> object:
    """A key that is equal for two kernels with the same ops, types and dataflow."""
    number = {value: index for index, value in enumerate([*arguments, *(member.result for member in members)])}
    body = tuple((signature(member), *map(number.__getitem__, member.operands)) for member in members)
    return tuple(argument.type for argument in arguments), body


def _outline(name: str, arguments: list[SSAValue], members: list[nn.TensorOp]) -> nn.GraphOp:
    builder, root = Builder(nn.GraphOp.empty(name)), members[-1]
    copies = {}
    for index, argument in enumerate(arguments):
        spec = spec_of(argument)
        role = "state" if isinstance(root, nn.UpdateOp) and argument is root.operands[0] else "data"
        copies[argument] = builder.input(f"in{index}", spec.shape, spec.element, role)
    for member in members:
        copies[member.result] = builder.copy(member, *map(copies.__getitem__, member.operands))
        copies[member.result].op.at = ""
    builder.output("out", copies[root.result])
    return builder.graph
