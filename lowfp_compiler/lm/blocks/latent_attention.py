"""Latent attention, which caches each token's latent vector rather than every head's key and value.

`kv_b_proj` maps a latent vector to each head's key and value. It is linear, so its key half moves onto the queries and
its value half onto the result. What is left is attention with one key head, whose values are the latent vectors.
"""

from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.attention import append, attend
from lowfp_compiler.lm.blocks.context import Context
from lowfp_compiler.lm.families.description import LatentAttention


def latent_attention(context: Context, name: str, x: Tensor, how: LatentAttention) -> Tensor:
    graph, lead = context.graph, x.shape[:2]
    plain, turned, rank = how.plain_size, 2 * len(how.rope.frequencies), how.kv_rank
    with graph.layer(name):
        queries = _queries(context, name, x, how, how.heads * (plain + turned))
        queries = queries.reshape(*lead, how.heads, plain + turned)
        compressed = context.linear(f"{name}.kv_a_proj_with_mqa", x, rank + turned, how.is_biased).unsqueeze(2)
        latent = context.norm(f"{name}.kv_a_layernorm", compressed.slice(-1, 0, rank), how.epsilon)
        keys = graph.concat([latent, context.rotated(compressed.slice(-1, rank, turned), how.rope)], -1)

        with graph.layer(f"{name}.kv_b_proj"):
            key_maps, value_maps = _maps(context, name, how)
            absorbed = _by_head(queries.slice(-1, 0, plain), key_maps)
        queries = graph.concat([absorbed, context.rotated(queries.slice(-1, plain, turned), how.rope)], -1)
        mixed = attend(context, queries, append(context, name, keys, latent), how.scale).reshape(*lead, how.heads, rank)
        with graph.layer(f"{name}.kv_b_proj"):
            values = _by_head(mixed, value_maps.transpose(0, 2, 1))
        joined = values.reshape(*lead, how.heads * how.value_size)
    return context.linear(f"{name}.o_proj", joined, context.config.width, how.is_biased)


def _maps(context: Context, name: str, how: LatentAttention) -> tuple[Tensor, Tensor]:
    """From a latent vector to each head's key, and to its value: [heads, size, rank]. GGUF stores the two apart."""
    weights, plain, value, rank = context.weights, how.plain_size, how.value_size, how.kv_rank
    if weights.has_layer(f"{name}.k_b_proj"):
        keys = weights.fused_stack(f"{name}.k_b_proj.weight", how.heads, rank, plain).values.transpose(0, 2, 1)
        return keys, weights.fused_stack(f"{name}.v_b_proj.weight", how.heads, value, rank).values
    maps = weights.matrix(f"{name}.kv_b_proj", how.heads * (plain + value), rank).reshape(
        how.heads, plain + value, rank
    )
    return maps.slice(1, 0, plain), maps.slice(1, plain, value)


def _queries(context: Context, name: str, x: Tensor, how: LatentAttention, outputs: int) -> Tensor:
    if how.query_rank is None:
        return context.linear(f"{name}.q_proj", x, outputs)
    narrow = context.linear(f"{name}.q_a_proj", x, how.query_rank, how.is_biased)
    return context.linear(f"{name}.q_b_proj", context.norm(f"{name}.q_a_layernorm", narrow, how.epsilon), outputs)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[sequences, each, heads, K] times each head's own [K, N]."""
    sequences, each, heads, depth = x.shape
    product = x.reshape(sequences * each, heads, depth).transpose(1, 0, 2) @ matrices
    return product.transpose(1, 0, 2).reshape(sequences, each, heads, matrices.shape[-1])
