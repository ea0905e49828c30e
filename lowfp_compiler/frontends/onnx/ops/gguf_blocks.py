"""DequantizePacked, for GGUF's formats that need no codebook of vectors. Each decodes a row of bytes for each block."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowfp_compiler.formats.block_types import TYPES, Bits, BlockType
from lowfp_compiler.formats.catalog import E2M1, E4M3
from lowfp_compiler.formats.wide import F16, F32, I8, I32, U8, U16, U32, Wide
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.block_types import fields, from_blocks
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal


class Blocks:
    """Reads the fields of [blocks, bytes], each from the byte `start` on. All give a row for each block."""

    def __init__(self, content: Tensor) -> None:
        self.content, self.builder, self.count = content, content.builder, content.shape[0]

    def bytes(self, start: int, size: int) -> Tensor:
        return self.content.slice(1, start, size)

    def signed(self, start: int, size: int) -> Tensor:
        return self.bytes(start, size).bitcast(I8)

    def scale(self, start: int, element: Wide = F16) -> Tensor:
        word = U16 if element is F16 else U32
        shifts = (self.builder.iota(word.bits // 8) * 8).cast(word)
        return (self.bytes(start, word.bits // 8).cast(word) << shifts).sum(1).bitcast(element).cast(F32)

    def fields(self, start: int, size: int, bits: int, run: int) -> Tensor:
        return fields(self.content, Bits(start, size, bits, run)).cast(I32)

    def trits(self, start: int, size: int, count: int) -> Tensor:
        """A byte is a fraction of 256 with `count` digits in base 3, and they are laid out as `fields` are."""
        powers = self.builder.literal(3 ** np.arange(count, dtype=np.uint8)).unsqueeze(1)
        digits: Tensor = ((self.bytes(start, size).unsqueeze(1) * powers).cast(I32) * 3) >> 8
        return digits.reshape(self.count, count * size)


def _scaled(scales: Tensor, codes: Tensor) -> Tensor:
    return scales.repeat(1, dims.evaluate(codes.shape[1] // scales.shape[1], {})) * codes.cast(F32)


def _fp4(codes: Tensor) -> Tensor:
    """GGUF has no negative zero."""
    return codes.cast(U8).bitcast(E2M1).cast(F32) + 0.0


def _mxfp4(b: Blocks) -> Tensor:
    """Its largest exponent is no NaN."""
    exponent = b.bytes(0, 1).cast(U32)
    halved = (exponent < 2).select(b.builder.constant(2**21, U32) << exponent, (exponent - 1) << 23)
    return _scaled(halved.bitcast(F32), 2 * _fp4(b.fields(1, 16, 4, 16)))


def _nvfp4(b: Blocks) -> Tensor:
    """A scale has no sign. Its code 127 is 0, and 255 is 480."""
    codes = b.bytes(0, 4)
    scales = codes.eq(127).select(0.0, codes.eq(255).select(480.0, (codes & 127).bitcast(E4M3).cast(F32)))
    return _scaled(scales, _fp4(b.fields(4, 32, 4, 8)))


def _tq1_0(b: Blocks) -> Tensor:
    return _scaled(b.scale(52), b.builder.concat([b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)], 1) - 1)


class PackedFormat(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Blocks], Tensor]


def _described(kind: BlockType) -> PackedFormat:
    return PackedFormat(kind.weights, kind.size, lambda b: from_blocks(b.content.unsqueeze(1), kind).dequantize())


FORMATS = {name: _described(kind) for name, kind in TYPES.items()} | {
    "q1_0": PackedFormat(128, 18, lambda b: _scaled(b.scale(0), 2 * b.fields(2, 16, 1, 1) - 1)),
    "q2_0": PackedFormat(64, 18, lambda b: _scaled(b.scale(0), b.fields(2, 16, 2, 1) - 1)),
    "q8_1": PackedFormat(32, 36, lambda b: _scaled(b.scale(0), b.signed(4, 32))),
    "q8_k": PackedFormat(256, 292, lambda b: _scaled(b.scale(0, F32), b.signed(4, 256))),
    "tq1_0": PackedFormat(256, 54, _tq1_0),
    "tq2_0": PackedFormat(256, 66, lambda b: _scaled(b.scale(64), b.fields(0, 64, 2, 32) - 1)),
    "mxfp4": PackedFormat(32, 17, _mxfp4),
    "nvfp4": PackedFormat(64, 36, _nvfp4),
}


@decomposes("DequantizePacked")
def dequantize_packed(node: Node) -> Tensor:
    x, shape, name = node[0], node.attr("shape"), node.attr("format")
    if not name.startswith("gguf:") or (format := FORMATS.get(name.removeprefix("gguf:"))) is None:
        raise node.unsupported(f"the format {name!r}")
    if (x.element, x.rank) != (U8, 1) or shape[-1] % format.elements:
        raise node.error(f"takes a vector of bytes, for rows of a multiple of {format.elements} elements")
    count = math.prod(shape) // format.elements
    node.require(equal(x.shape[0], count * format.size, f"{count} blocks of {name} take {format.size} bytes each"))
    values = format.decode(Blocks(x.reshape(count, format.size)))
    return values.reshape(*shape).cast(node.element("output_dtype", F32))
