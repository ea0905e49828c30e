"""The ops that take GGUF's blocks of bytes apart, as `formats/block_types.py` describes them."""

from functools import reduce
from itertools import accumulate
from operator import or_

from lowfp_compiler.formats.block_types import Bits, BlockType, Codes, Factors
from lowfp_compiler.formats.wide import F16, U8, U16
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims


def from_blocks(blocks: Tensor, kind: BlockType) -> Tensor:
    """From [..., blocks, bytes] to the quantized tensor [..., weights]."""
    scales = _codes(blocks, kind.scales) if isinstance(kind.scales, Codes) else _factors(blocks, kind.scales)
    return _scaled(_codes(blocks, kind.codes), scales, kind.offsets and _factors(blocks, kind.offsets))


def fields(blocks: Tensor, bits: Bits) -> Tensor:
    """From [..., bytes] to [..., fields]."""
    stored, lead = blocks.slice(-1, bits.start, bits.size), blocks.shape[:-1]
    if bits.width == 8:
        return stored
    if bits.shift is None:
        shifts = (blocks.builder.iota(8 // bits.width) * bits.width).cast(U8).unsqueeze(1)
        stored = stored.reshape(*lead, bits.size // bits.run, 1, bits.run) >> shifts
    elif bits.shift:
        stored = stored >> bits.shift
    masked: Tensor = stored & (2**bits.width - 1)
    return masked.reshape(*lead, bits.fields)


def _codes(blocks: Tensor, codes: Codes) -> Tensor:
    def joined(group: tuple[Bits, ...]) -> Tensor:
        lows = accumulate((bits.width for bits in group), initial=0)
        return reduce(
            or_,
            (
                fields(blocks, bits) << low if low else fields(blocks, bits)
                for bits, low in zip(group, lows, strict=False)
            ),
        )

    numbers = blocks.builder.concat(list(map(joined, codes.groups)), -1)
    numbers = numbers ^ codes.bias if codes.bias else numbers
    return numbers.reshape(*blocks.shape[:-2], blocks.shape[-2] * numbers.shape[-1]).bitcast(codes.format)


def _factors(blocks: Tensor, factors: Factors) -> Tensor:
    low, high = (blocks.slice(-1, factors.start + n, 1).reshape(*blocks.shape[:-1]).cast(U16) for n in (0, 1))
    bits: Tensor = low | (high << 8)
    shared = (bits ^ 0x8000 if factors.is_negated else bits).bitcast(F16)
    return shared if factors.codes is None else _scaled(_codes(blocks, factors.codes), shared)


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    block = *(1,) * (codes.rank - 1), dims.evaluate(codes.shape[-1] // scales.shape[-1], {})
    return codes.builder.assemble(codes, scales, block, offsets=offsets)
