"""Lets an embedding table read the packed weights of the head that is tied to it, so that they are stored once."""

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir.builder import place_outside_branches
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.ir.tensor import Tensor


def table_sources(graph: nn.GraphOp, constant: set[SSAValue]) -> set[nn.TensorOp]:
    """The lookups in constant tables, and the ops that only widen or dequantize those tables."""

    def dequantizes(op: nn.TensorOp) -> bool:
        return isinstance(op, lowfp.DecodeOp | nn.RepeatOp) or nn.is_function(op, "cast", "sub", "mul", "add", "div")

    lookups = [op for op in graph.all(nn.GatherOp) if op.operands[0] in constant and op.result not in constant]
    return {
        *lookups,
        *(op for lookup in lookups for op in backward_slice(lookup.operands[0], dequantizes) if dequantizes(op)),
    }


def share_with_tables(weights: Tensor, packed: Tensor, tables: set[nn.TensorOp]) -> bool:
    """Where a part of `weights` is the transpose of what an op of `tables` reads, that op reads the packed part.

    Says whether any does.
    """
    is_shared = False
    for part, panels in zip(weights.plain_parts().values(), packed.plain_parts().values(), strict=True):
        if not (part.rank == 2 and isinstance(part.op, nn.TransposeOp) and isinstance(panels.op, lowfp.UnpackOp)):
            continue
        packing = backward_slice(panels.value)
        uses = [use for use in part.op.operands[0].uses if use.operation in tables and use.operation not in packing]
        if uses:
            shared = panels.transpose()
            for use in uses:
                use.operation.operands[use.index] = shared.value
            _move_up(weights.builder.graph, {shared.op, *packing}, before={use.operation for use in uses})
            is_shared = True
    return is_shared


def _move_up(graph: nn.GraphOp, moved: set[nn.TensorOp], before: set[object]) -> None:
    first = None
    for op in graph.ops:
        first = first or (op if op in before else None)
        if first and op in moved:
            place_outside_branches(op, first)
