"""`sink-transposes`: moves transposes past elementwise ops, until they meet and cancel."""

from dataclasses import dataclass, replace
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.program import main_graph
from lowfp_compiler.dialects.tensor import Tensor
from lowfp_compiler.passes.rewriting import constant_values, sweep, tidy


@dataclass(frozen=True)
class SinkTransposes(ModulePass):
    """A convolution is a channels-last matmul between two transposes; this keeps a CNN channels-last."""

    name = "sink-transposes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = main_graph(op)
        sweep(graph, nn.TensorOp, partial(_sink, constant_values(graph)))
        tidy(graph)


def _sink(constant: set[SSAValue], builder: Builder, op: nn.TensorOp) -> Tensor | None:
    operands = builder.operands(op)
    if isinstance(op, nn.TransposeOp) and isinstance(inner := operands[0].op, nn.TransposeOp):
        return operands[0].operands[0].transpose(*(inner.order[axis] for axis in op.order))
    if not isinstance(op, nn.FunctionOp):
        return None

    varying = [x for x in operands if x.value not in constant and x.spec.size != 1]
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
