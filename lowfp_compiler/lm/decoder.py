"""Builds a decoder's graph. One graph takes a prompt or a single token, and gives the same bits either way.

Its inputs are `ids` and three sizes: `past`, the number of tokens in the KV cache; `capacity`, the number that the
cache can hold; and `keep`, the number of final tokens to compute logits for.

The caches may hold several sequences. `ids` then has equally many tokens for each, one sequence after another, and so
have the logits. `past` counts the longest, and the state `lags` says how much shorter each one is.
"""

from dataclasses import replace

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import find_format
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.attention import attention
from lowfp_compiler.lm.blocks.context import Context, times
from lowfp_compiler.lm.blocks.experts import experts
from lowfp_compiler.lm.blocks.latent_attention import latent_attention
from lowfp_compiler.lm.blocks.mlp import mlp
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.families.description import Attention, Layer, Mlp
from lowfp_compiler.recipes.recipe import Recipe

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class Decoder:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        if recipe.kv_cache and find_format(recipe.kv_cache).lowest >= 0:
            raise LowfpError(f"keys and values are signed, so kv_cache cannot be {recipe.kv_cache}")
        self.config, self.description = checkpoint.config, checkpoint.config.describe()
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
        for number, layer in enumerate(self.description.layers):
            with self.graph.layer(name := f"model.layers.{number}"):
                x = self._layer(name, x, layer)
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
        context, norms_outputs = self.context, self.description.norms_outputs

        def added(x: Tensor, output: Tensor, norm: str) -> Tensor:
            output = context.norm(f"{name}.{norm}", output) if norms_outputs else output
            return x + times(output, self.description.residual_scale)

        y = context.norm(f"{name}.input_layernorm", x)
        if isinstance(layer.attention, Attention):
            y = attention(context, f"{name}.self_attn", y, layer.attention)
        else:
            y = latent_attention(context, f"{name}.self_attn", y, layer.attention)
        x = added(x, y, "post_attention_layernorm")
        y = context.norm(f"{name}.{'pre_feedforward' if norms_outputs else 'post_attention'}_layernorm", x)
        if isinstance(layer.mlp, Mlp):
            y = mlp(context, f"{name}.mlp", y, layer.mlp)
        else:
            y = experts(context, name, y, layer.mlp)
        return added(x, y, "post_feedforward_layernorm")

    def _logits(self, head_layer: str, x: Tensor) -> Tensor:
        context, divisor, cap = self.context, self.description.logit_divisor, self.description.logit_cap
        last = context.norm("model.norm", x.slice(1, context.each - context.keep, context.keep))
        logits = self.graph.mark_head(self.weights.linear(head_layer, last, self.config.vocabulary))
        logits = logits if divisor == 1 else logits / divisor
        logits = logits if cap is None else (logits / cap).tanh() * cap
        return logits.reshape(context.sequences * context.keep, self.config.vocabulary)
