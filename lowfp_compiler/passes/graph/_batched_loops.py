"""Takes a matmul out of a loop if its rows do not depend on what the loop carries: all iterations then share one."""

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import backward_slice, replace
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import Spec


def batch_matmuls(loop: nn.LoopOp) -> None:
    builder, block = Builder(nn.graph_of(loop)), loop.body.block
    for op in [op for op in loop.inner_ops if isinstance(op, nn.MatmulOp) and op.parent is block]:
        if op.routed or op.operand_specs[1].rank != 2 or loop.is_ancestor(op.operands[1].owner):
            continue
        steps = {step for step in backward_slice(op.result, loop.is_ancestor) if loop.is_ancestor(step)}
        if _takes_rows(loop, steps) and all(step is op or _can_batch(loop, step) for step in steps):
            builder.anchor, stacks = loop, dict[SSAValue, Tensor]()
            for step in filter(steps.__contains__, loop.inner_ops):
                builder.layer_name = step.at
                stacks[step.result] = _batched(builder, loop, step, stacks)
            builder.anchor = op
            iteration = next(step for step in steps if isinstance(step, nn.IterationOp))
            replace(op, stacks[op.result].gather(builder.tensor(iteration.result)).value)


def _takes_rows(loop: nn.LoopOp, steps: set[nn.TensorOp]) -> bool:
    """Whether the loop runs along an axis of a tensor, which bounds the memory for all iterations' results."""
    is_steady = not loop.conditional and all(step.symbols.isdisjoint(loop.inner_sizes) for step in steps)
    gathers = [step for step in steps if isinstance(step, nn.GatherOp)]
    has_iteration = any(isinstance(step, nn.IterationOp) for step in steps)
    return is_steady and has_iteration and any(gather.old_size == loop.count for gather in gathers)


def _can_batch(loop: nn.LoopOp, op: nn.TensorOp) -> bool:
    if isinstance(op, nn.GatherOp):
        return not op.pointwise and not loop.is_ancestor(op.operands[0].owner)
    return isinstance(op, nn.IterationOp | nn.FunctionOp | nn.ReshapeOp | nn.TransposeOp | nn.ReduceOp)


def _batched(builder: Builder, loop: nn.LoopOp, op: nn.TensorOp, stacks: dict[SSAValue, Tensor]) -> Tensor:
    """The op's results in all iterations, along a new first axis."""
    count = loop.count or 0
    spec = Spec((count, *op.spec.shape), op.spec.element)
    operands = [stacks.get(x.value, x) for x in builder.operands(op)]
    match op:
        case nn.IterationOp():
            return builder.iota(count)
        case nn.GatherOp():
            is_whole = isinstance(operands[1].op, nn.IotaOp) and op.old_size == count
            rows = operands[0] if is_whole else builder.emit(nn.GatherOp, *operands, **op.settings)
            return rows.move_axis(op.axis, 0)
        case nn.ReshapeOp():
            return operands[0].reshape(*spec.shape)
        case nn.TransposeOp():
            return operands[0].transpose(0, *(axis + 1 for axis in op.order))
        case nn.ReduceOp():
            return builder.emit(nn.ReduceOp, *operands, by=op.by, axis=op.axis + 1)
    for index, value in enumerate(op.operands):
        if value in stacks:
            operands[index] = stacks[value].reshape(
                count, *(1,) * (op.spec.rank - spec_of(value).rank), *spec_of(value).shape
            )
    return builder.like(op, *operands, spec=spec)
