"""Builds a decoder's graph. One graph takes a prompt or a single token, and gives the same bits either way.

Its inputs are `ids` and three sizes: `past`, the number of tokens in the KV cache; `capacity`, the number that the
cache can hold; and `keep`, the number of final tokens to compute logits for.

The caches may hold several sequences. `ids` then has equally many tokens for each, one sequence after another, and so
have the logits. `past` counts the longest, and the state `lags` says how much shorter each one is.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import find_format
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.attention import attention
from lowfp_compiler.lm.blocks.context import Context, times
from lowfp_compiler.lm.blocks.experts import experts, mlp_beside_experts
from lowfp_compiler.lm.blocks.latent_attention import latent_attention
from lowfp_compiler.lm.blocks.layer_embeddings import layer_inputs, with_layer_input
from lowfp_compiler.lm.blocks.mlp import mlp
from lowfp_compiler.lm.blocks.recurrent_layers import delta_rule, mamba2, short_convolution
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.checkpoint.merging import merged
from lowfp_compiler.lm.families.description import (
    MIXER_NAMES,
    Attention,
    DeltaRule,
    Experts,
    LatentAttention,
    Layer,
    Mamba2,
    Mlp,
    ShortConvolution,
)
from lowfp_compiler.recipes.recipe import Recipe

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
MIXERS: dict[type, Callable[[Context, str, Tensor, Any], Tensor]] = {
    Attention: attention,
    LatentAttention: latent_attention,
    DeltaRule: delta_rule,
    Mamba2: mamba2,
    ShortConvolution: short_convolution,
}


class Decoder:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        if recipe.kv_cache and find_format(recipe.kv_cache).lowest >= 0:
            raise LowfpError(f"keys and values are signed, so kv_cache cannot be {recipe.kv_cache}")
        self.config, self.description = checkpoint.config, checkpoint.config.describe()
        checkpoint = merged(checkpoint)
        if rename := self.description.rename:
            tensors = {new: array for name, array in checkpoint.tensors.items() if (new := rename(name))}
            checkpoint = replace(checkpoint, tensors=tensors)
        self.context = Context(checkpoint, recipe, self.description.norm_offset)
        self.graph, self.weights = self.context.graph, self.context.weights

    def program(self) -> Program:
        table_layer, head_layer = self._table_and_head()
        with self.graph.layer(EMBEDDING):
            table = self.weights.matrix(table_layer, self.config.vocabulary, self.config.width)
            x = times(table.gather(self.context.ids), self.description.embedding_scale)
        embeddings = self.description.layer_embeddings
        own_inputs = layer_inputs(self.context, x, embeddings) if embeddings else []
        for number, layer in enumerate(self.description.layers):
            with self.graph.layer(name := f"model.layers.{number}"):
                x = self._layer(name, x, layer)
                x = with_layer_input(self.context, name, x, own_inputs[number], embeddings) if embeddings else x
                x = x * self.weights.floats(f"{name}.layer_scalar") if self.description.scales_layers else x
        with self.graph.layer(HEAD):
            self.graph.output("logits", self._logits(head_layer, x))
        self.weights.check_all_taken(ignoring=(HEAD,) if head_layer != HEAD else ())
        return self.graph.program()

    def _table_and_head(self) -> tuple[str, str]:
        """The layers whose weights serve as each. As in transformers, a tie holds unless both are stored and differ."""
        if not self.config.ties_embeddings:
            return EMBEDDING, HEAD
        if not self.weights.has_layer(HEAD) or self.weights.are_equal(EMBEDDING, HEAD):
            return EMBEDDING, EMBEDDING
        return EMBEDDING if self.weights.has_layer(EMBEDDING) else HEAD, HEAD

    def _layer(self, name: str, x: Tensor, layer: Layer) -> Tensor:
        context, names, scale = self.context, self.description.names, self.description.residual_scale

        def norm(part: str | None, y: Tensor) -> Tensor:
            return y if part is None else context.norm(f"{name}.{part}", y)

        kind = type(layer.mixer)
        y = MIXERS[kind](context, f"{name}.{MIXER_NAMES[kind]}", norm(names.before_mixer, x), layer.mixer)
        x = x + times(norm(names.after_mixer, y), scale)
        y = norm(names.before_mlp, x)
        if isinstance(layer.mlp, Mlp):
            y = mlp(context, f"{name}.{names.mlp}", y, layer.mlp)
        elif isinstance(layer.mlp, Experts):
            y = experts(context, name, y, layer.mlp)
        else:
            y = mlp_beside_experts(context, name, y, x, layer.mlp)
        return x + times(norm(names.after_mlp, y), scale)

    def _logits(self, head_layer: str, x: Tensor) -> Tensor:
        context, divisor, cap = self.context, self.description.logit_divisor, self.description.logit_cap
        last = context.norm(self.description.names.last_norm, x.slice(1, context.each - context.keep, context.keep))
        logits = self.graph.mark_head(self.weights.linear(head_layer, last, self.config.vocabulary))
        logits = logits if divisor == 1 else logits / divisor
        logits = logits if cap is None else (logits / cap).tanh() * cap
        return logits.reshape(context.sequences * context.keep, self.config.vocabulary)
