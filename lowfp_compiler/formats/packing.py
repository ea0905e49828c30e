"""Codes of fewer than 8 bits, as files and packed weights hold them."""

import numpy as np

from lowfp_compiler.formats.wide import Array


def packed_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(codes: Array, bits: int) -> Array:
    """Each row as a stream of fields: each from its lowest bit, and the first in the lowest bits of the first byte."""
    groups = _in_groups(codes & np.uint8(2**bits - 1), 8)
    words: Array = np.zeros(groups.shape[:-1], "<u8")
    for place in range(8):
        words |= groups[..., place].astype("<u8") << np.uint64(place * bits)
    stream = words[..., None].view(np.uint8)[..., :bits].reshape(*codes.shape[:-1], words.shape[-1] * bits)
    return stream[..., : packed_bytes(codes.shape[-1], bits)]


def unpack(stream: Array, bits: int, count: int) -> Array:
    """The first `count` fields of each row, a byte for each."""
    groups = _in_groups(stream, bits)
    words: Array = _in_groups(groups, 8).view("<u8").reshape(groups.shape[:-1])
    fields: Array = np.stack([(words >> np.uint64(place * bits)).astype(np.uint8) for place in range(8)], -1)
    return fields.reshape(*stream.shape[:-1], 8 * words.shape[-1])[..., :count] & np.uint8(2**bits - 1)


def _in_groups(rows: Array, size: int) -> Array:
    """Splits the last axis, after zeros fill its last group. Eight fields of any width fill whole bytes."""
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % size)])
    return padded.reshape(*rows.shape[:-1], padded.shape[-1] // size, size)


def panel_numbers(rows: Array, bits: int) -> Array:
    """The rows of packed panels, a byte for each number. `lowfp.unpack` describes their layout."""
    if bits == 8:
        return rows
    low, high = np.split(rows, [rows.shape[-1] * 4 // bits], -1)
    numbers = np.concatenate([low & 15, low >> 4], -1)
    return numbers if bits == 4 else numbers | np.concatenate([high >> shift & 3 for shift in (0, 2, 4, 6)], -1) << 4
