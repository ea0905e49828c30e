"""Grouped-query attention over a KV cache, with an optional sliding window and sinks."""

from typing import NamedTuple

from lowfp_compiler.ir.attention import causal_attention
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.cache import Cache
from lowfp_compiler.lm.blocks.context import Context
from lowfp_compiler.lm.families.description import Attention
from lowfp_compiler.lm.independence import changes_attention
from lowfp_compiler.numerics.attention import rotated
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims


class Heads(NamedTuple):
    """Each is [sequences, each, heads, size]. There may be fewer heads of keys and values than of queries."""

    queries: Tensor
    keys: Tensor
    values: Tensor


def attention(context: Context, name: str, x: Tensor, how: Attention) -> Tensor:
    def heads(part: str, count: int) -> Tensor:
        projected = context.linear(f"{name}.{part}_proj", x, count * how.head_size, f"{part}_proj" in how.biased)
        split = projected.reshape(*x.shape[:2], count, how.head_size)
        if part == "v":
            return split
        return context.rotated(context.norm(f"{name}.{part}_norm", split) if how.norms_heads else split, how.rope)

    with context.graph.layer(name):
        new = Heads(heads("q", how.heads), heads("k", how.kv_heads), heads("v", how.kv_heads))
        sinks = context.weights.vector(f"{name}.sinks", how.heads) if how.has_sinks else None
        joined = attend(context, name, new, how.scale, window=how.window, sinks=sinks).reshape(
            *x.shape[:2], how.heads * how.head_size
        )
    return context.linear(f"{name}.o_proj", joined, context.config.width, "o_proj" in how.biased)


def attend(
    context: Context, name: str, new: Heads, scale: float, *, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    """Appends the keys and values to the cache `name`, and gives each query's mix of the values that it sees.

    The result's last three axes are the key heads, the query heads that share one, and a value's elements.
    """
    sequences, each, heads, size = new.queries.shape
    shared = new.keys.shape[2]
    group = dims.evaluate(heads // shared, {})
    # Query heads that share a key head are stacked as rows.
    queries = new.queries.reshape(sequences, each, shared, group, size).transpose(0, 2, 1, 3, 4)
    queries = queries.reshape(sequences, shared, each * group, size)
    keys, values = new.keys.transpose(0, 2, 1, 3), new.values.transpose(0, 2, 1, 3)
    recipe, is_masked_exactly = context.recipe, not changes_attention(context.recipe, name)
    format = recipe.attention if recipe.override_for([name]) is None else None
    if format:
        queries, keys = (rotated(x, Quantizer(format), is_query=x is queries) for x in (queries, keys))
    how = Quantizer(stored) if (stored := format or recipe.kv_cache) else None
    if is_masked_exactly:
        keys, values = _with_finite_values(keys, values, is_rounded=how is not None)
    cache = Cache(context, name, how, window if context.is_batch_invariant else None)

    own = context.positions.repeat(1, group).reshape(sequences, 1, each * group, 1)
    if sinks is not None:
        by_row = sinks.reshape(1, shared, 1, group).broadcast_to((1, shared, each, group))
        sinks = by_row.reshape(1, shared, each * group, 1)
    seen = cache.keys(keys), cache.values(values)
    mixed = causal_attention(
        queries, *seen, own, scale=scale, window=window, sinks=sinks, finite_values=is_masked_exactly
    )
    return mixed.reshape(sequences, shared, each, group, values.shape[-1]).transpose(0, 2, 1, 3, 4)


def _with_finite_values(keys: Tensor, values: Tensor, is_rounded: bool) -> tuple[Tensor, Tensor]:
    """Moves a value's infinity or NaN to its key, so that it gives NaN to the queries that see it, and only to those.

    A weight of zero times infinity would reach the others too. Rounding may take the largest binade to infinity.
    """
    zero_or_nan = ((values * 2 if is_rounded else values) * 0).sum(-1)
    return keys + zero_or_nan, zero_or_nan.eq(0).select(values, 0)
