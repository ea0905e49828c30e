"""The contrib ops into which onnxruntime's optimizers fuse a transformer, with the meaning of its CPU kernels."""

import math
from typing import NamedTuple

from lowfp_compiler.formats.wide import F32, I32, I64
from lowfp_compiler.frontends.onnx.node import CONTRIB, Node, decomposes
from lowfp_compiler.frontends.onnx.ops.decoders import as_heads, looked_up
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.constraints import at_least, broadcast_constraints, equal


class SplitHeads(NamedTuple):
    """Queries, keys and values, each [batch, heads, tokens, size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor

    def after(self, past_keys: Tensor, past_values: Tensor) -> "SplitHeads":
        concat = self.keys.builder.concat
        keys, values = [past_keys.widened(), self.keys], [past_values.widened(), self.values]
        return SplitHeads(self.queries, concat(keys, 2), concat(values, 2))


def _ranked(node: Node, position: int, what: str, *ranks: int) -> Tensor:
    if node[position].rank not in ranks:
        raise node.error(f"takes {what} of rank {' or '.join(map(str, ranks))}, not {node[position].spec}")
    return node[position]


@decomposes("Attention", domain=CONTRIB)
def attention(node: Node) -> list[Tensor | None]:
    x, weights = _ranked(node, 0, "an input", 3), _ranked(node, 1, "weights", 2)
    node.choice("do_rotary", 0)
    node.attr("rotary_embedding_dim", 0)
    node.choice("past_present_share_buffer", 0)
    if node.optional(6) is not None:
        raise node.unsupported("past_sequence_length")
    widths = node.attr("qkv_hidden_sizes", None) or [weights.shape[1] // 3] * 3
    if len(widths) != 3:
        raise node.error(f"takes three qkv_hidden_sizes, not {widths}")
    node.require(equal(sum(widths), weights.shape[1], "queries, keys and values must cover the weights"))
    packed = x.widened() @ weights.widened()
    packed = packed if node.optional(2) is None else packed + _ranked(node, 2, "a bias", 1).widened()
    heads = new = SplitHeads(*(as_heads(part, node.attr("num_heads")) for part in packed.split(*widths)))
    if node.optional(4) is not None:
        past = _ranked(node, 4, "a past", 5)
        node.require(equal(past.shape[0], 2, "the past holds keys and values"))
        heads = new.after(*(past.slice(0, part, 1).reshape(*past.shape[1:]) for part in (0, 1)))
    result = _attended(heads, _scores(node, heads, new, mask_position=3)).cast(x.element)
    if node.outputs < 2:
        return [result]
    return [result, node.builder.concat([heads.keys.unsqueeze(0), heads.values.unsqueeze(0)], 0).cast(x.element)]


@decomposes("MultiHeadAttention", domain=CONTRIB)
def multi_head_attention(node: Node) -> list[Tensor]:
    if any(tensor is not None for tensor in node.inputs[8:]):
        raise node.unsupported("past_sequence_length or cache_indirection")
    heads = new = _given_heads(node)
    if node.optional(6) is not None or node.optional(7) is not None:
        heads = new.after(node[6], node[7])
    scores = _scores(node, heads, new, mask_position=4)
    return [x.cast(node[0].element) for x in (_attended(heads, scores), heads.keys, heads.values, scores)]


def _given_heads(node: Node) -> SplitHeads:
    count = node.attr("num_heads")

    def unpacked(x: Tensor, parts: int) -> list[Tensor]:
        """[batch, tokens, heads, parts, size] to each part's heads."""
        node.require(equal(x.shape[3], parts, f"a packed input holds {parts} parts"))
        shape = x.spec.resized(3).shape
        return [x.widened().slice(3, part, 1).reshape(*shape).transpose(0, 2, 1, 3) for part in range(parts)]

    ranks = [x.rank if x is not None else 0 for x in map(node.optional, range(3))]
    match ranks:
        case [5, 0, 0]:
            parts = unpacked(node[0], 3)
        case [3, 5, 0]:
            parts = [as_heads(node[0].widened(), count), *unpacked(node[1], 2)]
        case [3, 3, 3]:
            parts = [as_heads(node[position].widened(), count) for position in range(3)]
        case [3, 4, 4]:
            parts = [as_heads(node[0].widened(), count), node[1].widened(), node[2].widened()]
        case _:
            raise node.unsupported(f"a query, key and value of ranks {ranks}")
    for part in parts:
        node.require(equal(part.shape[1], count, "each input must have num_heads heads"))
    if node.optional(3) is not None:
        bias, start = _ranked(node, 3, "a bias", 1).widened(), 0
        # Keys and values that come as heads are from a cache, and have their bias already.
        for position, part in enumerate(parts[: 1 if ranks[1] == 4 else 3]):
            size = part.shape[3]
            parts[position] = part + bias.slice(0, start, count * size).reshape(count, 1, size)
            start += count * size
    return SplitHeads(*parts)


def _scores(node: Node, heads: SplitHeads, new: SplitHeads, mask_position: int) -> Tensor:
    """What the softmax takes. `new` is `heads` without the past."""
    builder, (batch, _, tokens, size), total = node.builder, heads.queries.shape, heads.keys.shape[2]
    for x in (heads.keys, heads.values):
        node.require(equal(x.shape[0], batch, "queries, keys and values must have one batch size"))
    scale = node.attr("scale", 0.0) or 1 / math.sqrt(node.fixed(size))
    scores = (heads.queries @ heads.keys.transpose(0, 1, 3, 2)) * scale

    # Padding is only made unlikely, by as much as the node says.
    filtered, zero = node.attr("mask_filter_value", -10000.0), builder.constant(0, scores.element)
    is_open = _open_keys(node, mask_position, scores)
    penalty = None if is_open is None else is_open.select(zero, filtered)
    if node.attr("unidirectional", 0):
        # The last query sees every key, even if there are more new keys than queries.
        queries = builder.iota(tokens).unsqueeze(1)
        is_earlier = (builder.iota(total) <= queries + (total - new.keys.shape[2])) | queries.eq(tokens - 1)
        penalty = is_earlier.select(zero if penalty is None else penalty, F32.lowest)
    if node.optional(5) is not None:
        bias = _ranked(node, 5, "an attention bias", 4).widened()
        penalty = bias if penalty is None else bias + penalty
    if penalty is None:
        return scores
    node.require(*broadcast_constraints(penalty.shape, scores.shape))
    return scores + penalty


def _open_keys(node: Node, position: int, scores: Tensor) -> Tensor | None:
    """Which keys are not padding, in a shape that broadcasts to the scores. None if all are open."""
    if node.optional(position) is None:
        return None
    mask, batch = _ranked(node, position, "a mask", 1, 2, 3), scores.shape[0]
    if mask.rank == 3:
        return mask.unsqueeze(1) > 0
    if mask.rank == 2:
        # One column is an exporter's stand-in for no mask.
        return None if mask.shape[1] == 1 else mask.unsqueeze(1).unsqueeze(1) > 0
    # First comes each row's end. Its start may follow, or else offsets that only matter on a GPU.
    if mask.shape[0] not in (2 * batch, 3 * batch + 2):
        why = "a mask of one axis has batch, 2 * batch or 3 * batch + 2 numbers"
        node.require(equal(mask.shape[0], batch, why))
    keys = node.builder.iota(scores.shape[3])

    def bounds(number: int) -> Tensor:
        return mask.slice(0, number * batch, batch).cast(I64).reshape(batch, 1, 1, 1)

    return (keys < bounds(0)) & (keys >= bounds(1)) if mask.shape[0] == 2 * batch else keys < bounds(0)


def _attended(heads: SplitHeads, scores: Tensor) -> Tensor:
    mixed = composites.softmax(scores) @ heads.values
    batch, count, tokens, size = mixed.shape
    return mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, count * size)


@decomposes("EmbedLayerNormalization", domain=CONTRIB)
def embed_layer_norm(node: Node) -> list[Tensor]:
    builder, ids, element = node.builder, _ranked(node, 0, "ids", 2), node[2].element
    batch, tokens = ids.shape

    def embedded(position: int, indices: Tensor) -> Tensor:
        node.require(*broadcast_constraints(indices.shape, ids.shape))
        return looked_up(_ranked(node, position, "a table", 2), indices)

    if node.optional(8) is None:
        node.require(at_least(node[3].shape[0], tokens, "each token needs a row of the position embedding"))
    positions = builder.iota(tokens) if node.optional(8) is None else _ranked(node, 8, "position ids", 2)
    total = embedded(2, ids) + embedded(3, positions)
    if node.optional(1) is not None or node.optional(4) is not None:
        total = total + embedded(4, _ranked(node, 1, "segment ids", 2))
    result = composites.layer_norm(total, node[5].widened(), node[6].widened(), node.attr("epsilon", 1e-12))
    # This only says whether the graph reads the lengths.
    node.choice("mask_index_type", 0, 1)
    lengths = builder.constant(0, I32).broadcast_to([batch])
    if node.optional(7) is not None:
        lengths = _ranked(node, 7, "a mask", 2).eq(1).cast(I32).sum(1).reshape(batch)
    return [result.cast(element), lengths, total.cast(element)]


@decomposes("FusedMatMul", domain=CONTRIB)
def fused_matmul(node: Node) -> Tensor:
    def operand(position: int, side: str) -> Tensor:
        x = node[position].widened()
        if node.attr(f"transBatch{side}", 0):
            if x.rank < 3 or node[0].rank != node[1].rank:
                raise node.error(f"with transBatch{side} needs operands of one rank, at least 3")
            x = x.move_axis(0, -2)
        return x.move_axis(-1, -2) if node.attr(f"trans{side}", 0) and x.rank > 1 else x

    if node.attr("transA", 0) and node[0].rank > node[1].rank == 1:
        raise node.unsupported("transA and a vector, for which onnxruntime does not transpose,")
    product, alpha = operand(0, "A") @ operand(1, "B"), node.attr("alpha", 1.0)
    return (product if alpha == 1 else product * alpha).cast(node[0].element)
