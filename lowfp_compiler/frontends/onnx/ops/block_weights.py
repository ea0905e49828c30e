"""onnxruntime's ops on weights of 2, 4 or 8 bits that have a scale for each block.

The ops that unpack the weights depend only on constants, so `hoist-constants` runs them once.
"""

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import FORMATS, INT8
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.packing import unpack
from lowfp_compiler.formats.wide import F32, U8
from lowfp_compiler.frontends.onnx.node import CONTRIB, Node, decomposes
from lowfp_compiler.frontends.onnx.quantized import unless_zero
from lowfp_compiler.ir.composites import bit_fields
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import BlockShape

# The `accuracy_level` that lets a MatMulNBits quantize its activations to int8. The others are done in float32.
INT8_ACTIVATIONS = 4


def _shaped(node: Node, position: int, what: str, *shape: Dim) -> Tensor:
    """An input in the given shape. Older files store these inputs flat."""
    x = node[position]
    if x.spec.size != dims.product(shape):
        raise node.error(f"needs {what} of shape {list(shape)}, not {list(x.shape)}")
    return x.reshape(*shape)


def _unpacked(node: Node, packed: Tensor, bits: int, count: Dim) -> Tensor:
    """The first `count` fields along the last axis, one to a byte. A byte's first field is in its lowest bits."""
    if packed.element is not U8:
        raise node.error(f"needs its {bits}-bit values packed in uint8, not {packed.element}")
    fields: Tensor = bit_fields(packed, -1, bits, count) & (2**bits - 1)
    return fields


def _packed_zero_points(node: Node, position: int, bits: int, grid: tuple[Dim, ...]) -> Tensor | None:
    """One to a byte. None if they are absent or all the default, which is the middle of the range."""
    if node.optional(position) is None:
        return None
    packed = _shaped(node, position, "packed zero points", *grid[:-1], dims.ceil_div(grid[-1] * bits, 8))
    zeros = _unpacked(node, packed, bits, grid[-1])
    known = node.static.find(packed)
    if known is None:
        return zeros
    is_default = (unpack(known, bits, node.fixed(grid[-1])) == 2 ** (bits - 1)).all()
    return None if is_default else zeros


def _assembled(fields: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, block: BlockShape) -> Tensor:
    if zeros is None:
        # Flipping the top bit subtracts the default zero point, and leaves a signed code that needs none.
        return fields.builder.assemble((fields ^ 2 ** (bits - 1)).bitcast(FORMATS[f"int{bits}"]), scales, block)
    format = FORMATS[f"uint{bits}"]
    return fields.builder.assemble(fields.bitcast(format), scales, block, zeros.bitcast(format))


def _check_group_indices(node: Node, depth: int, size: int) -> None:
    if node.optional(4) is not None:
        known = node.static.find(node[4])
        if known is None or not np.array_equal(known.reshape(-1)[:depth], np.arange(depth) // size):
            raise node.unsupported("a g_idx that reorders the blocks")


def _weights(node: Node, depth: int, columns: int, size: int) -> tuple[Tensor, bool]:
    """A MatMulNBits's weights as float32 [N, K], and whether they are integer codes times a scale."""
    bits, blocks = node.choice("bits", 4, 2, 8), -(-depth // size)
    _check_group_indices(node, depth, size)
    if bits == 2 and node.optional(4) is not None:
        raise node.unsupported("2 bits and a g_idx, which onnxruntime reads otherwise,")
    packed = _shaped(node, 1, "packed weights", columns, blocks, size * bits // 8)
    fields = _unpacked(node, packed.reshape(columns, blocks * size * bits // 8), bits, depth)
    scales = _shaped(node, 2, "scales", columns, blocks)
    if node.optional(3) is None or not node[3].is_float:
        zeros = _packed_zero_points(node, 3, bits, (columns, blocks))
        return _assembled(fields, bits, scales, zeros, (1, size)).dequantize(), True

    zeros = _shaped(node, 3, "zero points", columns, blocks).widened()
    known = node.static.find(zeros)
    if known is not None and np.isin(known, np.arange(2**bits)).all():
        return _assembled(fields, bits, scales, zeros.cast(U8), (1, size)).dequantize(), True
    return (fields.cast(F32) - zeros.repeat(1, size, depth)) * scales.widened().repeat(1, size, depth), False


@decomposes("MatMulNBits", domain=CONTRIB)
def matmul_n_bits(node: Node) -> Tensor:
    x, depth, columns, size = node[0], node.attr("K"), node.attr("N"), node.attr("block_size")
    node.choice("weight_prepacked", 0)
    level = node.choice("accuracy_level", *range(INT8_ACTIVATIONS + 1))
    if min(depth, columns) < 1 or size < 16 or size & (size - 1):
        raise node.error("needs a positive K and N, and a block_size that is a power of two, at least 16")
    if not x.rank or x.widened().element is not F32 or node[2].element != x.element:
        raise node.error(f"needs float activations, and scales of their type; not {x.spec} and {node[2].spec}")
    node.require(equal(x.shape[-1], depth, "the activations' last axis must be K"))
    weights, has_integer_codes = _weights(node, depth, columns, size)

    rows = x.reshape(*(x.shape[:-1] or (1,)), depth).widened()
    if level == INT8_ACTIVATIONS and has_integer_codes:
        rows = node.builder.quantize(rows, Quantizer(INT8), (*(1,) * (rows.rank - 1), size)).dequantize()
        result = node.builder.emit(nn.MatmulOp, rows, weights.transpose(), accumulate=Accumulator.I32)
    else:
        result = rows @ weights.transpose()
    if node.optional(5) is not None:
        result = result + _shaped(node, 5, "a bias", columns).widened()
    return result.reshape(*x.shape[:-1], columns).cast(x.element)


@decomposes("GatherBlockQuantized", domain=CONTRIB)
def gather_block_quantized(node: Node) -> Tensor:
    """A gather from the dequantized table. A kernel computes only the elements that it reads."""
    table, scales, bits = node[0], node[2], node.choice("bits", 4, 2, 8)
    is_packed = table.element is U8
    if not (is_packed or isinstance(table.element, Format)) or not scales.is_float:
        raise node.error(f"needs a quantized table and float scales, not {table.spec} and {scales.spec}")
    if is_packed:
        table = _unpacked(node, table, bits, table.shape[-1] * (8 // bits))
    axis, size = table.axis(node.attr("quantize_axis", 1)), node.attr("block_size", 128)
    if size < 0:
        raise node.error(f"needs a positive block_size, not {size}")
    grid = table.spec.resized(axis, dims.ceil_div(table.shape[axis], size) if size else 1).shape
    if scales.rank != table.rank or any(
        have != want and (have != 1 or other == axis)
        for other, (have, want) in enumerate(zip(scales.shape, grid, strict=True))
    ):
        raise node.error(f"needs scales of shape {list(grid)}, not {list(scales.shape)}")
    block = tuple((size or None) if a == axis else None if scales.shape[a] == 1 else 1 for a in range(table.rank))

    if is_packed:
        quantized = _assembled(table, bits, scales, _packed_zero_points(node, 3, bits, scales.shape), block)
    else:
        zeros = unless_zero(node, node.optional(3))
        if zeros is not None and not isinstance(table.element, IntFormat):
            raise node.unsupported("zero points for a float table")
        quantized = node.builder.assemble(table, scales, block, zeros)
    return quantized.dequantize().gather(node[1], node.attr("gather_axis", 0)).cast(scales.element)
