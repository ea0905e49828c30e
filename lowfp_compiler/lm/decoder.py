"""Builds a decoder's graph. One graph takes a prompt or a single token, and gives the same bits either way.

Its inputs are `ids` and three sizes: `past`, the number of tokens in the KV cache; `capacity`, the number that the
cache can hold; and `keep`, the number of final tokens to compute logits for.
"""

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E4M3, find_format
from lowfp_compiler.formats.wide import F32, Array
from lowfp_compiler.frontends.graph import Graph
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.checkpoint import Checkpoint
from lowfp_compiler.lm.weights import CheckpointWeights
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.shapes.spec import Role

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


def decoder_feeds(ids: Array, past: int = 0, capacity: int | None = None, keep: int | None = None) -> dict[str, Array]:
    """The decoder's inputs. The defaults treat `ids` as a whole sequence, and keep all its logits."""
    sizes = {"past": past, "capacity": capacity or len(ids), "keep": len(ids) if keep is None else keep}
    return {"ids": ids} | {name: np.array(size, np.int64) for name, size in sizes.items()}


class Decoder:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        if recipe.kv_cache and find_format(recipe.kv_cache).lowest >= 0:
            raise LowfpError(f"keys and values are signed, so kv_cache cannot be {recipe.kv_cache}")
        self.config, self.recipe = checkpoint.config, recipe
        self.graph = graph = Graph()
        self.weights = CheckpointWeights(graph, checkpoint)
        self.ids = graph.input("ids", ["tokens"], np.int64)
        self.tokens = self.ids.shape[0]
        self.past, self.capacity, self.keep = map(graph.size_input, ("past", "capacity", "keep"))
        with graph.layer("rotary"):
            self.positions = graph.iota(self.tokens) + self.past
            angles = self.positions.cast(F32).reshape(self.tokens, 1, 1) * graph.weight(
                "rotary frequencies", self.config.rotary_frequencies()
            )
            self.cos, self.sin = (graph.apply(function, angles) for function in ("cos", "sin"))

    def program(self) -> Program:
        config, graph = self.config, self.graph
        table_layer, head_layer = self._table_and_head()
        with graph.layer(EMBEDDING):
            x = self.weights.matrix(table_layer, config.vocabulary, config.width).gather(self.ids)
        for number in range(config.layers):
            block = f"model.layers.{number}"
            with graph.layer(block):
                x = x + self._attention(f"{block}.self_attn", self._norm(f"{block}.input_layernorm", x))
                x = x + self._mlp(f"{block}.mlp", self._norm(f"{block}.post_attention_layernorm", x))
        with graph.layer(HEAD):
            last = self._norm("model.norm", x.slice(0, self.tokens - self.keep, self.keep))
            head = self.weights.matrix(head_layer, config.vocabulary, config.width)
            graph.output("logits", graph.mark_head(last @ head.transpose()))
        self.weights.check_all_taken(ignoring=(HEAD,) if head_layer != HEAD else ())
        return graph.program()

    def _table_and_head(self) -> tuple[str, str]:
        """The layers whose weights serve as each. As in transformers, a tie holds unless both are stored and differ."""
        if not self.config.ties_embeddings:
            return EMBEDDING, HEAD
        if not self.weights.has_layer(HEAD) or self.weights.are_equal(EMBEDDING, HEAD):
            return EMBEDDING, EMBEDDING
        return EMBEDDING if self.weights.has_layer(EMBEDDING) else HEAD, HEAD

    def _norm(self, name: str, x: Tensor) -> Tensor:
        size = x.shape[-1]
        assert isinstance(size, int)
        with self.graph.layer(name):
            return composites.rms_norm(x, self.weights.vector(f"{name}.weight", size), self.config.epsilon)

    def _linear(self, name: str, x: Tensor, outputs: int) -> Tensor:
        inputs = x.shape[-1]
        assert isinstance(inputs, int)
        with self.graph.layer(name):
            y = self._with_input_scale(name, x) @ self.weights.matrix(name, outputs, inputs).transpose()
            # transformers starts a bias that is not stored at zero.
            has_bias = name.rpartition(".")[2] in self.config.biased and f"{name}.bias" in self.weights
            return y + self.weights.vector(f"{name}.bias", outputs) if has_bias else y

    def _with_input_scale(self, name: str, x: Tensor) -> Tensor:
        """Quantizes `x` with the checkpoint's calibrated scale, if it has one and the recipe asks for plain E4M3."""
        how = (self.recipe.override_for([name, f"{name}.weight"]) or self.recipe).activations
        is_fp8 = f"{name}.input_scale" in self.weights and f"{name}.weight_scale_2" not in self.weights
        if not is_fp8 or how != Quantizer(E4M3):
            return x
        scale = self.weights.take(f"{name}.input_scale").reshape(1, 1).cast(F32)
        return self.graph.quantize(x, Quantizer(E4M3), (None, None), {"scales": scale}).dequantize()

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        gate, up = (self._linear(f"{name}.{part}_proj", x, self.config.inner_width) for part in ("gate", "up"))
        with self.graph.layer(name):
            return self._linear(f"{name}.down_proj", composites.silu(gate) * up, self.config.width)

    def _heads(self, name: str, part: str, x: Tensor, count: int) -> Tensor:
        """Projects `x` to the q, k or v heads, [tokens, count, head size]. q and k get the rotary embedding."""
        heads = self._linear(f"{name}.{part}_proj", x, count * self.config.head_size).reshape(
            self.tokens, count, self.config.head_size
        )
        if part == "v":
            return heads
        return composites.rotate(
            self._norm(f"{name}.{part}_norm", heads) if self.config.norms_heads else heads, self.cos, self.sin
        )

    def _attention(self, name: str, x: Tensor) -> Tensor:
        config, graph, tokens = self.config, self.graph, self.tokens
        shared, group, size = config.kv_heads, config.heads // config.kv_heads, config.head_size
        with graph.layer(name):
            # Query heads that share a key head are stacked as rows. Keys are cached transposed, as the matmul reads
            # them.
            queries = self._heads(name, "q", x, config.heads).reshape(tokens, shared, group, size)
            queries = queries.transpose(1, 0, 2, 3).reshape(shared, tokens * group, size)
            keys = self._cached(f"{name}.keys", self._heads(name, "k", x, shared), order=(1, 2, 0))
            values = self._cached(f"{name}.values", self._heads(name, "v", x, shared), order=(1, 0, 2))
            is_visible = graph.iota(self.past + tokens) <= self.positions.repeat(0, group).unsqueeze(1)
            attended = composites.softmax(is_visible.select(queries @ keys * size**-0.5, -np.inf)) @ values
            joined = (
                attended.reshape(shared, tokens, group, size).transpose(1, 0, 2, 3).reshape(tokens, config.heads * size)
            )
        return self._linear(f"{name}.o_proj", joined, config.width)

    def _cached(self, name: str, new: Tensor, order: tuple[int, ...]) -> Tensor:
        """Appends `new` to a KV cache, and returns all tokens so far.

        A quantized cache has a scale for each token and head.
        """
        if self.recipe.kv_cache is None:
            return self._appended(name, new, order)
        parts = self.graph.quantize(new, Quantizer(self.recipe.kv_cache), (1, 1, None)).parts()
        codes, scales = (self._appended(f"{name} {part}", tensor, order) for part, tensor in parts.items())
        return self.graph.assemble(codes, scales, tuple(None if axis == 2 else 1 for axis in order)).dequantize()

    def _appended(self, name: str, new: Tensor, order: tuple[int, ...]) -> Tensor:
        axis, placed = order.index(0), new.transpose(*order)
        cache = self.graph.input(name, placed.spec.resized(axis, self.capacity).shape, new.element, role=Role.STATE)
        updated = cache.update(placed, axis, self.past)
        self.graph.output(name, updated, role=Role.STATE)
        return updated.slice(axis, 0, self.past + self.tokens)
