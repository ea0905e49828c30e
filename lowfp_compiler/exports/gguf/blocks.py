"""Packs a quantized matrix into GGUF's blocks of bytes, as `formats/block_types.py` describes them."""

from functools import reduce

import numpy as np

from lowfp_compiler.formats.block_types import BlockType, Codes, Factors
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.shapes.spec import Part, Parts


def to_blocks(parts: Parts[Array], kind: BlockType) -> Array:
    """From the plain parts of [..., K] to [..., blocks, bytes]."""
    blocks = np.zeros((*parts.codes.shape[:-1], parts.codes.shape[-1] // kind.weights, kind.size), np.uint8)
    _put_codes(blocks, kind.codes, parts.codes)
    for name, place in ((Part.SCALES, kind.scales), (Part.OFFSETS, kind.offsets)):
        if isinstance(place, Codes):
            _put_codes(blocks, place, parts[name])
        elif place and place.codes:
            _put_codes(blocks, place.codes, parts.within(name).codes)
            _put_float(blocks, place, parts.within(name).scales)
        elif place:
            _put_float(blocks, place, parts[name])
    return blocks


def _put_float(blocks: Array, place: Factors, values: Array) -> None:
    blocks[..., place.start : place.start + 2] = (-values if place.is_negated else values)[..., None].view(np.uint8)


def _put_codes(blocks: Array, place: Codes, codes: Array) -> None:
    lead, first = blocks.shape[:-1], 0
    numbers: Array = codes.reshape(*lead, place.fields) ^ np.uint8(place.bias)
    for group in place.groups:
        rest, first = numbers[..., first : first + group[0].fields], first + group[0].fields
        for bits in group:
            fields, rest = rest & (2**bits.width - 1), rest >> bits.width
            shifts = range(0, 8, bits.width) if bits.shift is None else [bits.shift]
            runs = fields.reshape(*lead, bits.size // bits.run, len(shifts), bits.run)
            stored = reduce(np.bitwise_or, (runs[..., number, :] << shift for number, shift in enumerate(shifts)))
            blocks[..., bits.start : bits.start + bits.size] |= stored.reshape(*lead, bits.size)
