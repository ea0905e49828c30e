"""A mixture of experts. Each matmul covers all the experts of a layer, and computes only the chosen ones."""

from dataclasses import dataclass
from statistics import mode

from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, width_of
from lowfp_compiler.lm.blocks.mlp import gated, mlp
from lowfp_compiler.lm.blocks.routers import route
from lowfp_compiler.lm.families.description import ExpertNames, Experts, MlpBesideExperts

# GGUF has a tensor of all experts for each of gate, up and down.
STACKS = ("experts.gate_proj.weight", "experts.up_proj.weight", "experts.down_proj.weight")


def experts(context: Context, layer: str, x: Tensor, how: Experts, routed_by: Tensor | None = None) -> Tensor:
    """The router reads `routed_by`, or else `x`."""

    def block_of(names: ExpertNames) -> str:
        return f"{layer}.{names.block}" if names.block else layer

    has_layer = context.weights.has_layer
    names = next((each for each in how.names if has_layer(f"{block_of(each)}.{each.router}")), how.names[0])
    block, inner = block_of(names), how.each.inner_width
    chosen, weights = route(context, f"{block}.{names.router}", x if routed_by is None else routed_by, how)
    stacks = _Stacks(context, block, how, chosen)
    with context.graph.layer(block):
        rows, parts = x.unsqueeze(-2), tuple[str, ...]()
        if has_layer(f"{block}.experts.0.{names.separate[0]}") and not how.interleaved:
            project, parts = stacks.separate, names.separate
        else:
            project, parts = stacks.fused, STACKS if has_layer(f"{block}.experts.gate_proj") else names.fused
        if len(parts) == 3:
            gate, up = (project(part, rows, inner) for part in parts[:2])
        else:
            both = project(parts[0], rows, 2 * inner)
            gate, up = (both.slice(-1, n, inner, 2) for n in (0, 1)) if how.interleaved else both.split(inner, inner)
        results = project(parts[-1], gated(gate, up, how.each.activation), width_of(x))
        mixed = (results * weights.unsqueeze(-1)).sum(-2, keepdims=False)
        if how.shared is None:
            return mixed
        shared = mlp(context, name := f"{layer}.{names.shared}", x, how.shared)
        return mixed + (
            composites.sigmoid(context.linear(f"{name}_gate", x, 1)) * shared if how.gates_shared else shared
        )


def mlp_beside_experts(
    context: Context, layer: str, normalised: Tensor, stream: Tensor, how: MlpBesideExperts
) -> Tensor:
    dense = context.norm(f"{layer}.post_feedforward_layernorm_1", mlp(context, f"{layer}.mlp", normalised, how.dense))
    mixed = experts(context, layer, context.norm(f"{layer}.pre_feedforward_layernorm_2", stream), how.experts, stream)
    return dense + context.norm(f"{layer}.post_feedforward_layernorm_2", mixed)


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
        layouts = [weights.layouts[layer] for layer in layers]
        usual = mode(layouts)
        others = [number for number, layout in enumerate(layouts) if layout != usual]
        # A usual expert fills the others' places in the stack, so that every expert keeps its number.
        members = [layers[layouts.index(usual)] if number in others else layer for number, layer in enumerate(layers)]
        with self.context.graph.layer(f"{self.block}.experts.{part}"):
            y = weights.stack(members, outputs, width_of(x), sort=True).product(x, self.chosen)
            for number in others:
                y = self.chosen.eq(number).unsqueeze(-1).select(weights.linear(layers[number], x, outputs), y)
            return y

    def fused(self, part: str, x: Tensor, outputs: int) -> Tensor:
        name, weights, count = f"{self.block}.{part}", self.context.weights, self.how.count
        with self.context.graph.layer(name.removesuffix(".weight")):
            y = weights.fused_stack(name, count, outputs, width_of(x), self.how.interleaved).product(x, self.chosen)
            if not self.how.each.is_biased:
                return y
            # With a third axis, recipes do not take the biases for an embedding table.
            biases = weights.take(f"{name}_bias", count, outputs).cast(F32).unsqueeze(1)
            return y + biases.gather(self.chosen).reshape(*y.shape)
