"""`sink-transposes`: moves transposes past elementwise ops, until they meet and cancel."""

from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import TensorRewrite, apply_pattern, constant_values, tidy
from lowfp_compiler.ir.tensor import Tensor


@dataclass(frozen=True)
class SinkTransposes(CompilerPass):
    """A convolution is a channels-last matmul between two transposes; this keeps a CNN channels-last."""

    name = "sink-transposes"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)

    def transform(self, program: Program) -> None:
        graph = program.main
        apply_pattern(graph, SinkTranspose(constant_values(graph)))
        tidy(graph)


class SinkTranspose(TensorRewrite[nn.TensorOp]):
    """Merges two transposes, or moves an elementwise op's transposes from its operands to its result."""

    root = nn.TensorOp

    def __init__(self, constant: set[SSAValue]) -> None:
        self.constant = constant

    def rewrite(self, builder: Builder, op: nn.TensorOp) -> Tensor | None:
        operands = builder.operands(op)
        if isinstance(op, nn.TransposeOp) and isinstance(inner := operands[0].op, nn.TransposeOp):
            return operands[0].operands[0].transpose(*(inner.order[axis] for axis in op.order))
        if not isinstance(op, nn.FunctionOp):
            return None

        varying = [x for x in operands if x.value not in self.constant and x.spec.size != 1]
        orders = {x.op.order if isinstance(x.op, nn.TransposeOp) and x.rank == op.spec.rank else None for x in varying}
        order = orders.pop() if len(orders) == 1 else None
        if order is None:
            return None
        undo = [order.index(axis) for axis in range(len(order))]

        def untransposed(x: Tensor) -> Tensor:
            if x in varying:
                return x.operands[0]
            full = x.with_rank(len(order)) if x.rank else x
            if sum(size != 1 for size in x.shape) <= 1:
                return x.reshape(*(full.shape[axis] for axis in undo)) if x.rank else x
            return full.transpose(*undo)

        spec = replace(op.spec, shape=tuple(op.spec.shape[axis] for axis in undo))
        return builder.like(op, *map(untransposed, operands), spec=spec).transpose(*order)
