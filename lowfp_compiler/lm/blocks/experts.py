"""A mixture of experts. Each matmul covers all the experts of a layer, and computes only the chosen ones."""

from dataclasses import dataclass
from statistics import mode

from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, width_of
from lowfp_compiler.lm.blocks.mlp import gated, mlp
from lowfp_compiler.lm.blocks.routers import route
from lowfp_compiler.lm.families.description import Experts
from lowfp_compiler.lm.weights import StoredExperts


def experts(context: Context, layer: str, x: Tensor, how: Experts) -> Tensor:
    stored = (each for each in how.names if context.weights.has_layer(f"{layer}.{each.block}.{each.router}"))
    names = next(stored, how.names[0])
    block, inner = f"{layer}.{names.block}", how.each.inner_width
    chosen, weights = route(context, f"{block}.{names.router}", x, how)
    stacks = _Stacks(context, block, how, chosen)
    with context.graph.layer(block):
        rows = x.unsqueeze(-2)
        if context.weights.has_layer(f"{block}.experts.0.{names.separate[0]}") and not how.interleaved:
            gate, up = (stacks.separate(part, rows, inner) for part in names.separate[:2])
            results = stacks.separate(names.separate[2], gated(gate, up, how.each.activation), width_of(x))
        else:
            both = stacks.fused(names.fused[0], rows, 2 * inner)
            halves = [
                both.slice(-1, n, inner, 2) if how.interleaved else both.slice(-1, n * inner, inner) for n in (0, 1)
            ]
            results = stacks.fused(names.fused[1], gated(halves[0], halves[1], how.each.activation), width_of(x))
        mixed = (results * weights.unsqueeze(-1)).sum(-2, keepdims=False)
        return mixed if how.shared is None else mixed + mlp(context, f"{block}.shared_experts", x, how.shared)


@dataclass(frozen=True)
class _Stacks:
    """The matmuls of one block. Each takes [..., chosen or 1, K] to [..., chosen, outputs]."""

    context: Context
    block: str
    how: Experts
    chosen: Tensor

    def separate(self, part: str, x: Tensor, outputs: int) -> Tensor:
        """Only experts in the commonest layout are stacked. Any other multiplies every row, as a dense layer does.

        GPTQ leaves an expert in floats if no token of its calibration data chose it.
        """
        weights = self.context.weights
        layers = [f"{self.block}.experts.{number}.{part}" for number in range(self.how.count)]
        layouts = [weights.layout(layer) for layer in layers]
        usual = mode(layouts)
        others = [number for number, layout in enumerate(layouts) if layout != usual]
        # A usual expert fills the others' places in the stack, so that every expert keeps its number.
        members = [layers[layouts.index(usual)] if number in others else layer for number, layer in enumerate(layers)]
        with self.context.graph.layer(f"{self.block}.experts.{part}"):
            y = self._product(x, weights.stack(members, outputs, width_of(x), sort=True))
            for number in others:
                y = self.chosen.eq(number).unsqueeze(-1).select(weights.linear(layers[number], x, outputs), y)
            return y

    def fused(self, part: str, x: Tensor, outputs: int) -> Tensor:
        name, weights, count = f"{self.block}.{part}", self.context.weights, self.how.count
        with self.context.graph.layer(name.removesuffix(".weight")):
            y = self._product(x, weights.fused_stack(name, count, outputs, width_of(x), self.how.interleaved))
            if not self.how.each.is_biased:
                return y
            # With a third axis, recipes do not take the biases for an embedding table.
            biases = weights.take(f"{name}_bias", count, outputs).cast(F32).unsqueeze(1)
            return y + biases.gather(self.chosen).reshape(*y.shape)

    def _product(self, x: Tensor, stack: StoredExperts) -> Tensor:
        y = stack.inputs(x, self.chosen).routed_matmul(stack.values.transpose(0, 2, 1), self.chosen)
        if stack.multipliers is not None:
            y = y * stack.multipliers.gather(self.chosen).unsqueeze(-1)
        return y if stack.divisors is None else y / stack.divisors.gather(self.chosen).unsqueeze(-1)
