"""Turns the stored bytes of a panel's row into one byte for each number."""

from lowfp_compiler.codegen.code import Pointer, Val, join
from lowfp_compiler.dialects import simd
from lowfp_compiler.dialects.packed import GROUP
from lowfp_compiler.formats.wide import BOOL, I64, U8, U16, U32, U64

# The bytes that `pshufb` and `tbl` permute at a time.
LANE_BYTES = 16


def from_nibbles(pairs: Val) -> Val:
    # There is no shift of bytes, so the shift is of wider lanes.
    return join([pairs & 15, (pairs.bitcast(U16) >> 4).bitcast(U8) & 15])


def from_sextets(low: Val, high: Val) -> Val:
    """`low` has the nibbles, and `high` the top two bits. Each is repeated, and each copy shifted its own way."""
    code, words = low.code, high.width // 4

    def shifts(*by_quarter: int) -> Val:
        return code.constant([shift for shift in by_quarter for _ in range(words)], U32)

    nibbles = join([low] * 2).bitcast(U32) >> shifts(0, 0, 4, 4)
    tops = (join([high] * 4).bitcast(U32) << shifts(4, 2, 0, 0)) >> shifts(0, 0, 0, 2)
    return ((nibbles & 0x0F0F0F0F) | (tops & 0x30303030)).bitcast(U8)


def bits_set(word: Val) -> Val:
    name = f"llvm.ctpop.{f'v{word.width}' * (word.width > 1)}i64"
    return word.code.intrinsic(name, [word], U64, word.width).bitcast(I64)


def expanded(values: Pointer, bitmap: Val) -> Val:
    """One group of a pruned tensor: the next of `values` for each bit that is set, and zeros between."""
    code, is_set = bitmap.code, bitmap.bitcast(BOOL)
    zeros = code.constant(0, U8, GROUP)
    if "avx512vbmi2" in code.target.features:
        # On Zen, the form that zeroes waits for its destination's old value, which would chain the loop's steps.
        stored = values.load(GROUP)
        spread = code.intrinsic("llvm.x86.avx512.mask.expand.v64i8", [stored, stored, is_set], U8, GROUP)
        return is_set.select(spread, zeros)

    # Each 16 bytes are shuffled out of a load of their own, by a running count of their bits.
    loads = [values.at(bits_set(bitmap & 2**start - 1)).load(LANE_BYTES) for start in range(0, GROUP, LANE_BYTES)]
    counts = is_set.cast(U8)
    for shift in (1, 2, 4, 8):
        counts = counts + counts.shuffle(
            [at - shift if at % LANE_BYTES >= shift else GROUP + at for at in range(GROUP)], zeros
        )
    # An index with its top bit set gives zero.
    indices, shuffle = is_set.select(counts - 1, 0x80), code.target.table_instruction(8, LANE_BYTES)
    assert shuffle is not None
    pairs = zip(join(loads).split(shuffle.lanes), indices.split(shuffle.lanes), strict=True)
    return join([code.pure(simd.IntrinsicOp, pair, U8, shuffle.lanes, named=shuffle.intrinsic) for pair in pairs])
