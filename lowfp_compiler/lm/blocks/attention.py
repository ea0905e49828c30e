"""Grouped-query attention over a KV cache, with an optional sliding window and sinks."""

from collections.abc import Callable
from functools import cache

from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.attention import causal_attention
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.cache import Cache
from lowfp_compiler.lm.blocks.context import Cached, Context
from lowfp_compiler.lm.families.description import Attention
from lowfp_compiler.lm.independence import changes_attention
from lowfp_compiler.numerics.attention import rotated
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims


def attention(context: Context, name: str, x: Tensor, how: Attention) -> Tensor:
    """Heads are [sequences, each, heads, size]."""
    lead, size, names = x.shape[:2], how.head_size, how.names

    def turned(projected: Tensor, norm: str, count: int) -> Tensor:
        projected = context.norm(f"{name}.{norm}", projected) if how.norms_projections else projected
        heads = projected.reshape(*lead, count, size)
        return context.rotated(context.norm(f"{name}.{norm}", heads) if how.norms_heads else heads, how.rope)

    with context.graph.layer(name):
        project = _projections(context, name, x, how)
        queries, gates = project("q_proj"), None
        if how.is_gated:
            queries, gates = queries.reshape(*lead, how.heads, 2 * size).split(size, size)
        queries = turned(queries, names.query_norm, how.heads)
        if growth := how.query_growth:
            periods = (context.positions / growth.period).cast(F32).reshape(*lead, 1, 1)
            queries = queries * (1 + growth.rate * (1 + periods).log())
        if how.reads_cache_of is None:
            keys = turned(project("k_proj"), names.key_norm, how.kv_heads)
            values = project("v_proj" if how.projects_values else "k_proj").reshape(*lead, how.kv_heads, size)
            append(context, name, keys, context.bare_norm(values) if how.norms_values else values, how.window)
        sinks = context.weights.vector(f"{name}.sinks", how.heads) if how.has_sinks else None
        cached = context.cached[how.reads_cache_of or name]
        mixed = attend(context, queries, cached, how.scale, window=how.window, sinks=sinks, cap=how.score_cap)
        mixed = mixed if gates is None else mixed * composites.sigmoid(gates.reshape(*mixed.shape))
        joined = mixed.reshape(*lead, how.heads * size)
    return context.linear(f"{name}.{names.output}", joined, context.config.width, "o_proj" in how.biased)


def _projections(context: Context, name: str, x: Tensor, how: Attention) -> Callable[[str], Tensor]:
    """Gives each projection by its name. A checkpoint may store all three as one layer."""
    heads = {"q_proj": how.heads * (2 if how.is_gated else 1), "k_proj": how.kv_heads, "v_proj": how.kv_heads}
    widths = {part: count * how.head_size for part, count in heads.items()}
    if context.weights.has_layer(f"{name}.q_proj") or not context.weights.has_layer(f"{name}.qkv_proj"):
        return cache(lambda part: context.linear(f"{name}.{part}", x, widths[part], part in how.biased))
    fused = context.linear(f"{name}.qkv_proj", x, sum(widths.values()), "q_proj" in how.biased)
    return dict(zip(widths, fused.split(*widths.values()), strict=True)).__getitem__


def append(context: Context, name: str, keys: Tensor, values: Tensor, window: int | None = None) -> Cached:
    """Appends the call's keys and values to the cache `name`."""
    keys, values = keys.transpose(0, 2, 1, 3), values.transpose(0, 2, 1, 3)
    recipe, is_masked_exactly = context.recipe, not changes_attention(context.recipe, name)
    format = recipe.attention if recipe.override_for([name]) is None else None
    keys = rotated(keys, Quantizer(format), is_query=False) if format else keys
    how = Quantizer(stored) if (stored := format or recipe.kv_cache) else None
    if is_masked_exactly:
        keys, values = _with_finite_values(keys, values, is_rounded=how is not None)
    states = Cache(context, name, how, window if context.is_batch_invariant else None)
    context.cached[name] = Cached(states.keys(keys), states.values(values), format, is_masked_exactly)
    return context.cached[name]


def attend(
    context: Context,
    queries: Tensor,
    cached: Cached,
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """Each query's mix of the values that it sees.

    The result's last three axes are the key heads, the query heads that share one, and a value's elements.
    """
    sequences, each, heads, size = queries.shape
    shared = cached.keys.shape[1]
    group = dims.evaluate(heads // shared, {})
    # Query heads that share a key head are stacked as rows.
    queries = queries.reshape(sequences, each, shared, group, size).transpose(0, 2, 1, 3, 4)
    queries = queries.reshape(sequences, shared, each * group, size)
    queries = rotated(queries, Quantizer(cached.format), is_query=True) if cached.format else queries

    own = context.positions.repeat(1, group).reshape(sequences, 1, each * group, 1)
    if sinks is not None:
        by_row = sinks.reshape(1, shared, 1, group).broadcast_to((1, shared, each, group))
        sinks = by_row.reshape(1, shared, each * group, 1)
    mixed = causal_attention(
        queries,
        cached.keys,
        cached.values,
        own,
        scale=scale,
        window=window,
        sinks=sinks,
        cap=cap,
        finite_values=cached.has_finite_values,
    )
    return mixed.reshape(sequences, shared, each, group, mixed.shape[-1]).transpose(0, 2, 1, 3, 4)


def _with_finite_values(keys: Tensor, values: Tensor, is_rounded: bool) -> tuple[Tensor, Tensor]:
    """Moves a value's infinity or NaN to its key, so that it gives NaN to the queries that see it, and only to those.

    A weight of zero times infinity would reach the others too. Rounding may take the largest binade to infinity.
    """
    zero_or_nan = ((values * 2 if is_rounded else values) * 0).sum(-1)
    return keys + zero_or_nan, zero_or_nan.eq(0).select(values, 0)
