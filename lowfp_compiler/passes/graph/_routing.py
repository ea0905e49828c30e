"""Finds a matmul whose weights are gathered from a stack, which is how exporters spell a mixture of experts."""

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import widens_exactly
from lowfp_compiler.ir.tensor import Tensor


def route_matmul(constant: set[SSAValue], builder: Builder, op: nn.MatmulOp) -> Tensor | None:
    """x @ stack[indices], or stack[indices] @ x, becomes a routed matmul, which copies no weights."""
    if op.routed:
        return None
    operands = builder.operands(op)
    for side in (1, 0):
        if operands[side].value not in constant and (found := _stack_and_indices(operands[side], constant)):
            (stack, indices), x = found, operands[1 - side]
            rows, stack = (x, stack) if side else (_swapped(x), _swapped(stack))
            # Going through 0, 1, 2, ... checks each index, and wraps a negative one.
            experts = builder.iota(stack.shape[0]).gather(indices).unsqueeze(-1)
            product = rows.routed_matmul(stack, experts)
            product.op.configure(op.settings)
            return product if side else _swapped(product)
    return None


def _stack_and_indices(matrices: Tensor, constant: set[SSAValue]) -> tuple[Tensor, Tensor] | None:
    """If each of `matrices` is one of a constant stack: that stack, and an index for each."""
    op = matrices.op
    if isinstance(op, nn.GatherOp):
        stack, indices = matrices.operands
        is_stack = stack.rank == 3 and stack.value in constant and op.axis == 0 and not op.pointwise
        return (stack, indices) if is_stack else None
    is_view = op.has_trait(nn.Rearranges) and matrices.rank >= 2
    if not ((is_view or widens_exactly(op)) and (found := _stack_and_indices(matrices.operands[0], constant))):
        return None
    (stack, indices), batch = found, matrices.rank - 2
    if isinstance(op, nn.ReshapeOp):
        return (stack, indices.reshape(*matrices.shape[:-2])) if matrices.shape[-2:] == stack.shape[1:] else None
    if not isinstance(op, nn.TransposeOp):
        return stack.widened(), indices
    if min(op.order[batch:]) < batch:
        return None
    within = [axis - batch + 1 for axis in op.order[batch:]]
    return stack.transpose(0, *within), indices.transpose(*op.order[:batch])


def _swapped(x: Tensor) -> Tensor:
    return x.move_axis(-1, -2)
