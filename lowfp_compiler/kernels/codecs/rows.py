"""Turns the stored bytes of a panel's row into one byte for each number."""

from functools import cache

from lowfp_compiler.codegen.code import Pointer, Val, join
from lowfp_compiler.dialects.packed import GROUP
from lowfp_compiler.formats.packing import Plane
from lowfp_compiler.formats.wide import BOOL, I64, U8, U16, U32, U64

# The bytes that `pshufb` and `tbl` permute at a time.
LANE_BYTES = 16


def from_plane(plane: Plane, stored: Val) -> Val:
    """The plane's bits of each number, in their places."""
    if plane.width == 8:
        return stored
    if plane.width == 1:
        bits = stored.code.constant([1 << shift for shift in plane.shifts for _ in range(plane.size)], U8)
        return (join([stored] * 8) & bits).ne(0).select(stored.code.constant(1 << plane.low, U8), 0)
    # There is no shift of bytes, so the shift is of wider lanes.
    runs = [(stored.bitcast(U16) >> shift).bitcast(U8) if shift else stored for shift in plane.shifts]
    fields = join([run & plane.mask for run in runs])
    return (fields.bitcast(U16) << plane.low).bitcast(U8) if plane.low else fields


def from_sextets(low: Val, high: Val) -> Val:
    """Takes both planes of 6 bits in fewer steps: each is repeated, and each copy shifted its own way."""
    code, words = low.code, high.width // 4

    def shifts(*by_quarter: int) -> Val:
        return code.constant([shift for shift in by_quarter for _ in range(words)], U32)

    nibbles = join([low] * 2).bitcast(U32) >> shifts(0, 0, 4, 4)
    tops = (join([high] * 4).bitcast(U32) << shifts(4, 2, 0, 0)) >> shifts(0, 0, 0, 2)
    return ((nibbles & 0x0F0F0F0F) | (tops & 0x30303030)).bitcast(U8)


def bits_set(word: Val) -> Val:
    name = f"llvm.ctpop.v{word.width}i64" if word.width > 1 else "llvm.ctpop.i64"
    return word.code.intrinsic(name, [word], U64, word.width).bitcast(I64)


@cache
def _shuffle_patterns() -> tuple[bytes, bytes]:
    """A table for the low byte of 16 bits of a bitmap, and one for the high. Their entries add up to shuffle indices.

    An index with its top bit set gives zero.
    """
    places = [[(byte % 2**bit).bit_count() if byte >> bit & 1 else 0x80 for bit in range(8)] for byte in range(256)]
    low = [bytes(each + [byte.bit_count()] * 8) for byte, each in enumerate(places)]
    return b"".join(low), b"".join(bytes([0] * 8 + each) for each in places)


def expanded(values: Pointer, bits: Pointer) -> Val:
    """One group of a pruned tensor: the next of `values` for each bit that is set, and zeros between."""
    code, bitmap = bits.address.code, bits.load()
    if "avx512vbmi2" in code.target.features:
        # On Zen, the form that zeroes waits for its destination's old value, which would chain the loop's steps.
        stored, is_set = values.load(GROUP), bitmap.bitcast(BOOL)
        spread = code.intrinsic("llvm.x86.avx512.mask.expand.v64i8", [stored, stored, is_set], U8, GROUP)
        return is_set.select(spread, 0)

    # Each 16 bytes are shuffled out of a load of their own, by a pattern that their two bytes of the bitmap select.
    starts, (low, high) = range(0, GROUP, LANE_BYTES), (code.table(table, U8) for table in _shuffle_patterns())

    def pattern(table: Pointer, byte: int) -> Val:
        return table.at(bits.of(U8).at(byte).load().cast(I64) * LANE_BYTES).load(LANE_BYTES)

    loads = [values.at(bits_set(bitmap & 2**start - 1)).load(LANE_BYTES) for start in starts]
    indices = join([pattern(low, start // 8) + pattern(high, start // 8 + 1) for start in starts])
    shuffle = code.target.table_instruction(8, LANE_BYTES)
    assert shuffle is not None
    pairs = zip(join(loads).split(shuffle.lanes), indices.split(shuffle.lanes), strict=True)
    return join([code.intrinsic(shuffle.intrinsic, pair, U8, shuffle.lanes) for pair in pairs])
