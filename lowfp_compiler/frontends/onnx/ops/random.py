"""The ops that draw random numbers."""

import numpy as np

from lowfp_compiler.formats.wide import BOOL, F32, F64, I32, I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir import random
from lowfp_compiler.ir.tensor import Tensor


def _key(node: Node) -> Tensor:
    """A node's own seed is a float, whose bits tell streams apart."""
    seed = node.attr("seed", None)
    return random.new_key(node.builder, None if seed is None else int(np.float64(seed).view(np.uint64)))


@decomposes("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def draw(node: Node) -> Tensor:
    is_like = node.op_type.endswith("Like")
    shape = node[0].shape if is_like else node.attr("shape")
    element = node.element("dtype", node[0].element if is_like else F32)
    wide = F64 if element is F64 else F32
    if "Normal" in node.op_type:
        values: Tensor = random.normal(_key(node), shape, wide) * node.attr("scale", 1.0) + node.attr("mean", 0.0)
    else:
        low, high = node.attr("low", 0.0), node.attr("high", 1.0)
        values = random.uniform(_key(node), shape, wide) * (high - low) + low
    return values.cast(element)


@decomposes("Bernoulli")
def bernoulli(node: Node) -> Tensor:
    is_drawn = random.uniform(_key(node), node[0].shape, F64) < node[0].cast(F64)
    return is_drawn.cast(node.element("dtype", node[0].element))


@decomposes("Multinomial")
def multinomial(node: Node) -> Tensor:
    logits = node[0].cast(F64)
    below = (logits - logits.max(1)).exp().scan("add", 1).unsqueeze(1)
    drawn = random.uniform(_key(node), (logits.shape[0], node.attr("sample_size", 1), 1), F64) * below.max(2)
    return (below <= drawn).cast(I64).sum(2, keepdims=False).cast(node.element("dtype", I32))


@decomposes("Dropout")
def dropout(node: Node) -> tuple[Tensor, Tensor]:
    node.read |= {"ratio", "seed"}
    builder, x = node.builder, node[0]
    if node.optional(2) is None or not (node.is_computed(2) or node.numbers(2).any()):
        return x, builder.constant(1, BOOL).broadcast_to(x.shape)
    ratio = builder.constant(0.5) if node.optional(1) is None else node[1].widened().reshape()
    # A seed of its own would drop the same elements in every step of training.
    key = random.new_key(builder) if node.trains else _key(node)
    dropped, is_kept = random.dropout(x, node[2].reshape().select(ratio, 0), key)
    return node.in_training(x, dropped), is_kept
