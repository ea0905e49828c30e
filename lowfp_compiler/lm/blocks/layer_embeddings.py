"""Embeddings that a token has for each layer, beside the one that starts the residual stream."""

from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, width_of
from lowfp_compiler.lm.blocks.mlp import gated
from lowfp_compiler.lm.families.description import LayerEmbeddings

TABLE, PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"


def layer_inputs(context: Context, embedded: Tensor, how: LayerEmbeddings) -> list[Tensor]:
    """For each layer, a token's row of the table, mixed with a projection of its usual embedding."""
    layers = context.config.layers
    shape = *embedded.shape[:2], layers, how.width
    with context.graph.layer(TABLE):
        rows = context.weights.matrix(TABLE, how.vocabulary, layers * how.width).gather(context.ids) * how.width**0.5
        projected = context.linear(PROJECTION, embedded, layers * how.width) * width_of(embedded) ** -0.5
        both = context.norm("model.per_layer_projection_norm", projected.reshape(*shape)) + rows.reshape(*shape)
        mixed: Tensor = both * 0.5**0.5
        return mixed.reshape(*rows.shape).split(*(how.width,) * layers)


def with_layer_input(context: Context, layer: str, x: Tensor, own: Tensor, how: LayerEmbeddings) -> Tensor:
    gate = context.linear(f"{layer}.per_layer_input_gate", x, how.width)
    y = context.linear(f"{layer}.per_layer_projection", gated(gate, own, how.activation), width_of(x))
    return x + context.norm(f"{layer}.post_per_layer_input_norm", y)
