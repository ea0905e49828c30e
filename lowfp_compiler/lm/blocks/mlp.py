"""The gated MLP, and its activations."""

from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, width_of
from lowfp_compiler.lm.families.description import ClampedSwiglu, Mlp


def mlp(context: Context, name: str, x: Tensor, how: Mlp) -> Tensor:
    gate, up = (context.linear(f"{name}.{part}_proj", x, how.inner_width, how.is_biased) for part in ("gate", "up"))
    with context.graph.layer(name):
        return context.linear(f"{name}.down_proj", gated(gate, up, how.activation), width_of(x), how.is_biased)


def gated(gate: Tensor, up: Tensor, activation: str | ClampedSwiglu) -> Tensor:
    if isinstance(activation, ClampedSwiglu):
        gate, up = gate.minimum(activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate / (1 + (gate * -activation.alpha).exp()) * (up + 1)
    return (composites.silu(gate) if activation == "silu" else composites.gelu(gate, activation == "gelu-tanh")) * up
