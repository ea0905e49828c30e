"""DequantizePacked, for GGUF's formats that need no codebook of vectors. Each decodes a row of bytes for each block."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowfp_compiler.formats.catalog import E2M1, E4M3
from lowfp_compiler.formats.wide import F16, F32, I8, I32, U8, U16, U32, Wide
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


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
        """Each `run` of bytes gives the lowest fields of all, then the next ones, and so on."""
        shifts = (self.builder.iota(8 // bits) * bits).cast(U8).unsqueeze(1)
        fields: Tensor = (self.bytes(start, size).reshape(self.count, size // run, 1, run) >> shifts) & (2**bits - 1)
        return fields.reshape(self.count, size * 8 // bits).cast(I32)

    def trits(self, start: int, size: int, count: int) -> Tensor:
        """A byte is a fraction of 256 with `count` digits in base 3, and they are laid out as `fields` are."""
        powers = self.builder.literal(3 ** np.arange(count, dtype=np.uint8)).unsqueeze(1)
        digits: Tensor = ((self.bytes(start, size).unsqueeze(1) * powers).cast(I32) * 3) >> 8
        return digits.reshape(self.count, count * size)


def _spread(scales: Tensor, to: int = 256) -> Tensor:
    return scales.repeat(1, to // dims.evaluate(scales.shape[1], {}))


def _scaled(scales: Tensor, codes: Tensor) -> Tensor:
    return _spread(scales, dims.evaluate(codes.shape[1], {})) * codes.cast(F32)


def _five_bits(b: Blocks, start: int) -> Tensor:
    return b.fields(start + 4, 16, 4, 16) | (b.fields(start, 4, 1, 1) << 4)


def _with_minimums(b: Blocks, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K have eight scales and eight minimums of 6 bits. The last four of each are stored in two pieces."""
    low = b.fields(12, 4, 4, 4)
    scales, minimums = (
        b.builder.concat([first & 63, low.slice(1, 4 * side, 4) | ((first >> 6) << 4)], 1).cast(F32)
        for side, first in enumerate(b.bytes(start, 4).cast(I32) for start in (4, 8))
    )
    return _scaled(b.scale(0) * scales, codes) - _spread(b.scale(2) * minimums)


def _q2_k(b: Blocks) -> Tensor:
    scales, minimums = (b.fields(0, 16, 4, 16).slice(1, first, 16).cast(F32) for first in (0, 16))
    return _scaled(b.scale(80) * scales, b.fields(16, 64, 2, 32)) - _spread(b.scale(82) * minimums)


def _q3_k(b: Blocks) -> Tensor:
    scales = (b.fields(96, 8, 4, 8) | (b.fields(104, 4, 2, 4) << 4)) - 32
    return _scaled(b.scale(108) * scales.cast(F32), (b.fields(32, 64, 2, 32) | (b.fields(0, 32, 1, 32) << 2)) - 4)


def _q6_k(b: Blocks) -> Tensor:
    codes = (b.fields(0, 128, 4, 64) | (b.fields(128, 64, 2, 32) << 4)) - 32
    return _scaled(b.scale(208) * b.signed(192, 16).cast(F32), codes)


def _iq4(b: Blocks, start: int, size: int) -> Tensor:
    return b.builder.literal(np.array(IQ4_VALUES, np.float32)).gather(b.fields(start, size, 4, 16))


def _iq4_xs(b: Blocks) -> Tensor:
    scales = (b.fields(4, 4, 4, 1) | (b.fields(2, 2, 2, 1) << 4)) - 32
    return _scaled(b.scale(0) * scales.cast(F32), _iq4(b, 8, 128))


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


class BlockFormat(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Blocks], Tensor]


FORMATS = {
    "q1_0": BlockFormat(128, 18, lambda b: _scaled(b.scale(0), 2 * b.fields(2, 16, 1, 1) - 1)),
    "q2_0": BlockFormat(64, 18, lambda b: _scaled(b.scale(0), b.fields(2, 16, 2, 1) - 1)),
    "q4_0": BlockFormat(32, 18, lambda b: _scaled(b.scale(0), b.fields(2, 16, 4, 16) - 8)),
    "q4_1": BlockFormat(32, 20, lambda b: _scaled(b.scale(0), b.fields(4, 16, 4, 16)) + b.scale(2)),
    "q5_0": BlockFormat(32, 22, lambda b: _scaled(b.scale(0), _five_bits(b, 2) - 16)),
    "q5_1": BlockFormat(32, 24, lambda b: _scaled(b.scale(0), _five_bits(b, 4)) + b.scale(2)),
    "q8_0": BlockFormat(32, 34, lambda b: _scaled(b.scale(0), b.signed(2, 32))),
    "q8_1": BlockFormat(32, 36, lambda b: _scaled(b.scale(0), b.signed(4, 32))),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, lambda b: _with_minimums(b, b.fields(16, 128, 4, 32))),
    "q5_k": BlockFormat(
        256, 176, lambda b: _with_minimums(b, b.fields(48, 128, 4, 32) | (b.fields(16, 32, 1, 32) << 4))
    ),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, lambda b: _scaled(b.scale(0, F32), b.signed(4, 256))),
    "iq4_nl": BlockFormat(32, 18, lambda b: _scaled(b.scale(0), _iq4(b, 2, 16))),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "tq2_0": BlockFormat(256, 66, lambda b: _scaled(b.scale(64), b.fields(0, 64, 2, 32) - 1)),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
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
    return values.reshape(*shape).cast(types.element(node.attr("output_dtype", 1)))
