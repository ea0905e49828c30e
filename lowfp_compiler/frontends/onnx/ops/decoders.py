"""Rotary embeddings, and the onnxruntime contrib ops that published decoders use."""

import math

from lowfp_compiler.formats.wide import F32, I64
from lowfp_compiler.frontends.onnx.node import CONTRIB, Node, decomposes
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Dim

# The values at which these attributes of GroupQueryAttention do nothing.
_IDLE_ATTENTION_SETTINGS = {
    "smooth_softmax": (-1, 0),
    "qk_output": (0,),
    "causal": (1,),
    "sliding_window_cache": (0,),
    "kv_cache_bit_width": (0,),
    "k_quant_type": ("NONE",),
    "v_quant_type": ("NONE",),
}


def as_heads(x: Tensor, heads: Dim) -> Tensor:
    """[batch, tokens, heads * size] to [batch, heads, tokens, size]."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def looked_up(table: Tensor, ids: Tensor) -> Tensor:
    """Rows of a table. Unlike Gather, onnxruntime's own ops take no negative ids."""
    return table.gather(ids.checked_below(table.shape[0])).widened()


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    cos, sin = (looked_up(table, positions).unsqueeze(1) for table in (cos, sin))
    return composites.rotate(x, cos, sin, interleaved)


@decomposes("RotaryEmbedding", domain=CONTRIB)
def rotary_embedding(node: Node) -> Tensor:
    x, positions, cos, sin = node[0].widened(), node[1], node[2], node[3]
    node.choice("scale", 1.0)
    node.choice("is_packed_batching", 0)
    pairs = node.attr("rotary_embedding_dim", 0) // 2 or cos.shape[1]
    heads = node.attr("num_heads", 0) or x.shape[2] // (2 * pairs)
    split = x if x.rank == 4 else as_heads(x, heads)
    if positions.rank < 2 or positions.spec.size == 1:
        positions = positions.reshape(1, 1) + node.builder.iota(split.shape[2])
    # onnxruntime takes a table's rows to be `pairs` long, even if they are longer.
    cos, sin = (table.reshape(-1).slice(0, 0, table.shape[0] * pairs).reshape(-1, pairs) for table in (cos, sin))
    result = _rotated(split, cos, sin, positions, bool(node.attr("interleaved", 0)))
    return (result if x.rank == 4 else result.transpose(0, 2, 1, 3).reshape(*x.shape)).cast(node[0].element)


@decomposes("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=CONTRIB)
def skip_layer_norm(node: Node) -> list[Tensor | None]:
    is_simplified, epsilon = "Simplified" in node.op_type, node.attr("epsilon", 1e-12)
    total, scale = node[0].widened() + node[1].widened(), node[2].widened()
    shift, bias = (None, node.optional(3)) if is_simplified else (node.optional(3), node.optional(4))
    total = total if bias is None else total + bias.widened()
    if is_simplified:
        result = composites.rms_norm(total, scale, epsilon)
    else:
        result = composites.standardize(total, [-1], epsilon)[0] * scale
    result = result if shift is None else result + shift.widened()
    return [result.cast(node[0].element), None, None, total.cast(node[0].element)]


@decomposes("Gelu", "BiasGelu", "FastGelu", domain=CONTRIB)
def gelu(node: Node) -> Tensor:
    bias = node.optional(1)
    return composites.gelu(node[0] if bias is None else node[0] + bias, tanh=node.op_type == "FastGelu")


@decomposes("GroupQueryAttention", domain=CONTRIB)
def group_query_attention(node: Node) -> list[Tensor]:
    builder, element = node.builder, node[0].element
    heads, shared = node.attr("num_heads"), node.attr("kv_num_heads")
    if any(tensor is not None for tensor in node.inputs[11:]):
        raise node.unsupported("head sinks, a quantized cache, norms of the heads or lengths of the queries")
    for name, idle in _IDLE_ATTENTION_SETTINGS.items():
        node.choice(name, *idle)
    # These matter only with the inputs that are refused above.
    node.read |= {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}
    if node.optional(1) is None:
        packed = as_heads(node[0].widened(), heads + 2 * shared)
        q, k, v = packed.split(heads, shared, shared, axis=1)
    else:
        q, k, v = (as_heads(node[position].widened(), count) for position, count in enumerate((heads, shared, shared)))
    batch, _, tokens, size = q.shape
    for x in (k, v):
        node.require(equal(x.shape[2], tokens, "GroupQueryAttention takes a key and a value for each query"))

    # A first prompt may be padded on the right; any other call's tokens end where its row's length says.
    lengths = node[5].cast(I64).reshape(batch, 1) + 1
    is_first_prompt = node[6].cast(I64).reshape().eq(tokens)
    first = is_first_prompt.select(0, lengths - tokens)
    positions = first + builder.iota(tokens)
    interleaved = bool(node.attr("rotary_interleaved", 0))
    if node.attr("do_rotary", 0):
        if (named := node.optional(9)) is not None:
            # On a first prompt, onnxruntime counts every row on from the very first id.
            named = is_first_prompt.select(named.reshape(-1).slice(0, 0, 1) + builder.iota(tokens), named)
        q, k = (_rotated(x, node[7], node[8], positions if named is None else named, interleaved) for x in (q, k))
    keys = _appended(node, node.optional(3), k.cast(element), first)
    values = _appended(node, node.optional(4), v.cast(element), first)

    scale = node.attr("scale", 0.0) or 1 / math.sqrt(node.fixed(size))
    scores = composites.grouped_matmul(q, keys.widened().transpose(0, 1, 3, 2)) * scale
    if cap := node.attr("softcap", 0.0):
        scores = (scores / cap).tanh() * cap
    if (bias := node.optional(10)) is not None:
        scores = scores + bias.widened().pad(3, 0, keys.shape[2] - bias.shape[3])
    ends = (lengths - 1).checked_below(keys.shape[2] if bias is None else bias.shape[3]).reshape(batch, 1, 1, 1)
    weights = _attention_weights(node, scores, positions.reshape(batch, 1, tokens, 1), ends)
    attended = composites.grouped_matmul(weights, values.widened())
    return [attended.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size).cast(element), keys, values]


def _attention_weights(node: Node, scores: Tensor, positions: Tensor, ends: Tensor) -> Tensor:
    """The causal softmax for queries at `positions`, in rows whose last tokens are at `ends`.

    onnxruntime's kernel for float32 with no cap gives zeros to a query that sees no key, as when its window lies in
    the padding. Its other kernel gives a query in the padding the window of the row's last token.
    """
    allows_blind = node[0].element is F32 and not node.attr("softcap", 0.0)
    places, last = node.builder.iota(scores.shape[3]), positions.minimum(ends)
    visible, window = places <= last, node.attr("local_window_size", -1)
    if window == 0:
        raise node.unsupported("local_window_size = 0")
    if window > 0:
        visible = visible & (places > (positions if allows_blind else last) - window)
    scores = visible.select(scores, -math.inf)
    if not allows_blind or (window < 0 and node.optional(10) is None):
        return composites.softmax(scores)
    # For a query that sees a key, neither maximum changes anything.
    weights = (scores - scores.max(-1).maximum(F32.lowest)).exp()
    return weights / weights.sum(-1).maximum(1)


def _appended(node: Node, past: Tensor | None, new: Tensor, first: Tensor) -> Tensor:
    """The cache with each row's new tokens from its position `first`, and zeros after them."""
    if past is None:
        return new
    batch, _, tokens, _ = new.shape
    # A cache with room to spare keeps its size, which shows only where a shape gives the total length.
    total = past.shape[2] + tokens
    if node.static.find(node[6]) is not None:
        total = node.sizes(6)[0]
    elif node.optional(10) is not None:
        total = node[10].shape[-1]
    grown = past.pad(2, 0, dims.maximum(total - past.shape[2], 0))
    offsets = (new.builder.iota(grown.shape[2]) - first).reshape(batch, 1, grown.shape[2], 1)
    sources = offsets.clamp(0, tokens - 1).broadcast_to((*grown.shape[:3], 1)).broadcast_to(grown.shape)
    fresh = new.gather(sources, 2, pointwise=True)
    return (offsets < 0).select(grown, (offsets < tokens).select(fresh, 0))
