"""The matrix products of a fit, as compiled kernels. Most need only bfloat16, which many CPUs sum twice as fast."""

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.wide import BF16, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.rotation import rotated_operand


def product(left: Array, right: Array, threads: int, *, rough: bool = True) -> Array:
    """Either may be a view. A `rough` product rounds both to bfloat16."""
    is_turned = left.strides[0] < left.strides[1]
    inputs = {"left": np.ascontiguousarray(left.T if is_turned else left), "right": np.ascontiguousarray(right)}
    return compiled(_product, is_turned, rough).run(inputs, threads)["product"]


def _product(builder: Builder, is_turned: bool, rough: bool) -> dict[str, Tensor]:
    rows, depth, columns = symbolic(3)
    left = builder.input("left", (depth, rows)).transpose() if is_turned else builder.input("left", (rows, depth))
    right = builder.input("right", (depth, columns))
    return {"product": rough_product(left, right) if rough else left @ right}


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    result = left.widened() @ right.widened()
    make_rough(left.builder, result.op)
    return result


def make_rough(builder: Builder, matmul: nn.TensorOp) -> None:
    with builder.before(matmul):
        for side, x in enumerate(builder.operands(matmul)[:2]):
            is_narrow = widens_exactly(x.op) and x.operands[0].element is BF16
            matmul.operands[side] = (x if is_narrow else x.cast(BF16).widened()).value
    matmul.configure({"accumulate": Accumulator.BF16_DOT})


def in_bfloat16(array: Array, threads: int) -> Array:
    return compiled(_narrowed).run({"x": array.reshape(-1)}, threads)["x in bfloat16"].reshape(array.shape)


def _narrowed(builder: Builder) -> dict[str, Tensor]:
    return {"x in bfloat16": builder.input("x", symbolic(1)).cast(BF16)}


def rotated(array: Array, axis: int, threads: int, *, is_weight: bool) -> Array:
    """As a recipe's `rotate` does along `axis`. The rotation of activations is the inverse of that of weights."""
    return compiled(_rotated, array.shape, axis, is_weight).run({"x": np.ascontiguousarray(array)}, threads)["rotated"]


def _rotated(builder: Builder, shape: tuple[int, ...], axis: int, is_weight: bool) -> dict[str, Tensor]:
    return {"rotated": rotated_operand(builder.input("x", shape), axis, is_weight)}
