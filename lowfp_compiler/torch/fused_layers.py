"""In eval mode, PyTorch's transformer layers each call one fused op. These spell them out, under the layers' names."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from lowfp_compiler.frontends.pytorch.translation import in_layer


def _attention(
    layer: str,
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """The fused op takes only self-attention. A mask of type 1 is [batch, keys], and any that is not 0 hides a key."""
    projected = functional.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
    queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
    scores = (queries / math.sqrt(width // heads)) @ keys.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ values).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(layer: str, x: Any, width: int, heads: int, *arguments: Any) -> Any:
    in_weight, in_bias, out_weight, out_bias, use_gelu, norm_first, epsilon = arguments[:7]
    norm1, norm2, linear1, linear2 = zip(arguments[7:15:2], arguments[8:15:2], strict=True)
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        with in_layer(f"{layer}.self_attn"):
            projections = in_weight, in_bias, out_weight, out_bias
            return _attention(layer, x, x, x, width, heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Any) -> Any:
        with in_layer(f"{layer}.linear1"):
            x = functional.linear(x, *linear1)
        x = functional.gelu(x) if use_gelu else x.relu()
        with in_layer(f"{layer}.linear2"):
            return functional.linear(x, *linear2)

    def normed(x: Any, name: str, affine: tuple[Any, Any]) -> Any:
        with in_layer(f"{layer}.{name}"):
            return functional.layer_norm(x, [width], *affine, epsilon)

    for block, name, affine in ((attend, "norm1", norm1), (feed_forward, "norm2", norm2)):
        x = x + block(normed(x, name, affine)) if norm_first else normed(x + block(x), name, affine)
    return x


# Each takes the name of the layer, and then the fused op's arguments.
FUSED_LAYERS: dict[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
