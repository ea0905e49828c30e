"""Grouped-query attention over a KV cache, with an optional sliding window and sinks."""

from typing import NamedTuple

from lowfp_compiler.ir.attention import causal_attention
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context
from lowfp_compiler.lm.families.description import Attention
from lowfp_compiler.lm.independence import changes_attention
from lowfp_compiler.recipes.recipe import DEFAULT_PROMOTION, Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Role

# A cache is [sequences, heads, ...]. Keys are cached transposed, as the matmul reads them.
_KEYS, _VALUES = (0, 2, 3, 1), (0, 2, 1, 3)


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
    first = _first_read(context, name, window)
    keys = _cached(context, f"{name}.keys", new.keys, _KEYS, first)
    values = _cached(context, f"{name}.values", new.values, _VALUES, first)

    rows = (sequences, 1, each * group, 1)
    own = (context.positions - first if first else context.positions).repeat(1, group).reshape(*rows)
    if sinks is not None:
        by_row = sinks.reshape(1, shared, 1, group).broadcast_to((1, shared, each, group))
        sinks = by_row.reshape(1, shared, each * group, 1)
    mixed = causal_attention(queries, keys, values, own, scale=scale, window=window, sinks=sinks)
    return mixed.reshape(sequences, shared, each, group, values.shape[-1]).transpose(0, 2, 1, 3, 4)


def _first_read(context: Context, name: str, window: int | None) -> Dim:
    """The first token of the cache that a layer reads. Those before it are outside every query's window.

    A softmax sums in 16 lanes by position and a matmul promotes every 128, so skipping a multiple of 128 keeps the
    bits. With several sequences nothing is skipped, since no size says how far the shortest lags.
    """
    if window is None or changes_attention(context.recipe, name):
        return 0
    is_alone = dims.maximum(2 - context.sequences, 0)
    skipped = dims.maximum(context.past + 1 - window, 0) // DEFAULT_PROMOTION * DEFAULT_PROMOTION
    return skipped * is_alone


def _cached(context: Context, name: str, new: Tensor, order: tuple[int, ...], first: Dim) -> Tensor:
    """Appends `new` to a KV cache, and returns the tokens from `first` on.

    A quantized cache has a scale for each token and head.
    """
    graph, axis = context.graph, order.index(1)

    def appended(state: str, tensor: Tensor) -> Tensor:
        placed = tensor.transpose(*order)
        cache = graph.input(state, placed.spec.resized(axis, context.capacity).shape, tensor.element, Role.STATE)
        updated = cache.update(placed, axis, context.past, context.offsets)
        graph.output(state, updated, Role.STATE)
        return updated.slice(axis, first, context.past + context.each - first)

    if context.recipe.kv_cache is None:
        return appended(name, new)
    parts = graph.quantize(new, Quantizer(context.recipe.kv_cache), (1, 1, 1, None)).parts()
    codes, scales = (appended(f"{name} {part}", tensor) for part, tensor in parts.items())
    return graph.assemble(codes, scales, tuple(None if source == 3 else 1 for source in order)).dequantize()
