"""Codes of fewer than 8 bits, as files and packed weights hold them."""

import numpy as np

from lowfp_compiler.formats.wide import Array


def packed_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(codes: Array, bits: int) -> Array:
    """One stream of 4- or 6-bit fields, each from its lowest bit, the first in the lowest bits of the first byte."""
    flat = codes.reshape(-1)
    a, b, c, d = np.append(flat, np.zeros(-flat.size % 4, np.uint8)).reshape(-1, 4).T
    pieces = (a | b << 4, c | d << 4) if bits == 4 else (a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2)
    return np.stack(pieces, -1).reshape(-1)[: packed_bytes(flat.size, bits)]


def unpack(stream: Array, bits: int, count: int) -> Array:
    group = bits // 2
    a, b, *rest = np.append(stream, np.zeros(-stream.size % group, np.uint8)).reshape(-1, group).T
    fields = (a, a >> 4, b, b >> 4) if bits == 4 else (a, a >> 6 | b << 2, b >> 4 | rest[0] << 4, rest[0] >> 2)
    return np.stack(fields, -1).reshape(-1)[:count] & np.uint8(2**bits - 1)


def panel_numbers(rows: Array, bits: int) -> Array:
    """The rows of packed panels, a byte for each number. `lowfp.unpack` describes their layout."""
    if bits == 8:
        return rows
    low, high = np.split(rows, [rows.shape[-1] * 4 // bits], -1)
    numbers = np.concatenate([low & 15, low >> 4], -1)
    return numbers if bits == 4 else numbers | np.concatenate([high >> shift & 3 for shift in (0, 2, 4, 6)], -1) << 4
