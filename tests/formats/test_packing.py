"""Bit fields of any width."""

import numpy as np
import pytest

from lowfp_compiler.formats.packing import pack, unpack


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [0, 1, 8, 21])
def test_fields_lie_from_the_lowest_bit_up(bits, count):
    codes = np.random.default_rng(0).integers(0, 2**bits, (3, count), np.uint8)
    each_bit = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(3, count * bits)
    np.testing.assert_array_equal(stream := pack(codes, bits), np.packbits(each_bit, axis=-1, bitorder="little"))
    np.testing.assert_array_equal(unpack(stream, bits, count), codes)
