"""`differentiate`: reverse-mode differentiation. Each `nn.gradient` becomes the ops that compute it."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import count

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.attention import raise_attention
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import replace, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.training._gradient_rules import flows, operand_gradient


class Differentiate(CompilerPass):
    """Runs before `apply-recipe`, so that a recipe rounds the operands of each of a layer's three matmuls."""

    name = "differentiate"
    illegal_before = (legality.KERNEL_CALLS, legality.QUANTIZE_PAIRS)
    illegal_after = (legality.GRADIENTS,)

    def transform(self, program: Program) -> None:
        graph, numbers = program.main, count()
        by_loss = defaultdict(list)
        for wanted in graph.all(nn.GradientOp):
            by_loss[wanted.operands[:2]].append(wanted)
        for group in by_loss.values():
            builder = Builder(graph)
            builder.anchor = group[0]
            loss, seed, _ = builder.operands(group[0])
            gradients = _backward(loss, seed, {wanted.operands[2] for wanted in group}, numbers)
            for wanted in group:
                builder.anchor = wanted
                zeros = builder.zeros(wanted.spec.shape, wanted.spec.element)
                replace(wanted, gradients.get(wanted.operands[2], zeros).value)
        if by_loss:
            tidy(graph)
            raise_attention(graph)


def reached(loss: Tensor) -> set[SSAValue]:
    """The values that the gradient of `loss` flows to."""
    found = {loss.value}
    for op in reversed(loss.builder.graph.ops):
        if op.regions and not found.isdisjoint(op.results):
            raise LowfpError(f"{op.at!r}: there is no gradient rule for {op.name}; train the model without it")
        if op.results and op.result in found:
            found.update(op.operands[index] for index in flows(op))
    return found


def _backward(
    loss: Tensor, seed: Tensor, targets: Collection[SSAValue], numbers: Iterator[int]
) -> dict[SSAValue, Tensor]:
    builder, varied = loss.builder, set(targets)
    on_the_way = reached(loss)
    ops = [op for op in builder.graph.ops if not on_the_way.isdisjoint(op.results)]
    for op in ops:
        if any(op.operands[index] in varied for index in flows(op)):
            varied.add(op.result)
    gradients = {loss.value: seed.cast(nn.gradient_element(loss.element)).broadcast_to(loss.shape)}
    for op in reversed(ops):
        if op.result not in gradients:
            continue
        if isinstance(op, nn.MatmulOp) and op.product is None:
            op.product = next(numbers)
        builder.layer_name = op.at
        for index in flows(op):
            if (operand := op.operands[index]) in varied:
                part = operand_gradient(builder.tensor(op.result), index, gradients[op.result])
                gradients[operand] = gradients[operand] + part if operand in gradients else part
    return gradients
