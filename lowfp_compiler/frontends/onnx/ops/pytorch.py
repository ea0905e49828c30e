"""Ops that only the PyTorch front end writes, where no op of ONNX means what PyTorch's does."""

import math
from functools import partial

from lowfp_compiler.formats.wide import I64
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.frontends.onnx.ops.reductions import batch_norm
from lowfp_compiler.frontends.onnx.ops.selection import unique
from lowfp_compiler.frontends.onnx.ops.windows import max_pool
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims

DOMAIN = "lowfp.pytorch"


@decomposes("Check", domain=DOMAIN)
def check(node: Node) -> Tensor:
    """Gives its first input, and fails the call where the second, which broadcasts to it, is false."""
    x, holds, problem = node[0], node[1], node.attr("problem")
    known = node.static.find(holds)
    if known is not None and known.dtype != object and known.all():
        return x
    # The one way for a kernel to fail is an index out of range, and that error names the layer.
    with node.builder.layer(f"{node.builder.layer_name}: {problem}"):
        zeros = node.builder.iota(1).gather((~holds).cast(I64))
    return zeros.eq(0).select(x, 0)


@decomposes("SafeSoftmax", domain=DOMAIN)
def safe_softmax(node: Node) -> Tensor:
    """As softmax, but gives zeros where all of a row is -inf, as for a query that sees no key."""
    x, axis = node[0], node.attr("axis")
    top = x.max(axis)
    weights = (x - top.eq(-math.inf).select(0, top)).exp()
    total = weights.sum(axis)
    return weights / total.eq(0).select(1, total)


decomposes("BatchNormalization", domain=DOMAIN)(partial(batch_norm, unbiased=True))
decomposes("Unique", domain=DOMAIN)(partial(unique, nans_differ=True))


@decomposes("MaxPool", domain=DOMAIN)
def max_pool_with_indices(node: Node) -> list[Tensor]:
    """An index counts from the start of its own channel, and of several NaNs it names the last."""
    best, indices = max_pool(node, last_nan=True)
    return [best, indices.apply("rem", indices, dims.product(node[0].shape[2:]))]
