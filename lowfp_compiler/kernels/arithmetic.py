"""Elementwise functions and casts on vectors, with the cases that the machine leaves undefined filled in."""

import math
from collections.abc import Sequence

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BF16, BOOL, F16, F32, F64, I8, I16, I32, U8, U16, U32, Wide, signed

# By the number of bytes in a vector.
_BYTE_MULTIPLIES = {
    16: "llvm.x86.ssse3.pmadd.ub.sw.128",
    32: "llvm.x86.avx2.pmadd.ub.sw",
    64: "llvm.x86.avx512.pmaddubs.w.512",
}


def carrier(element: Element) -> Wide:
    """The type that holds an element in a register."""
    return U8 if isinstance(element, Format) else U16 if element.is_half else element


def apply(function: str, operands: Sequence[Val], source: Element, result: Element) -> Val:
    first, last = operands[0], operands[-1]
    if function == "copy":
        return first
    if function == "bitcast":
        bits = first.bitcast(carrier(result))
        return bits & (2**result.bits - 1) if isinstance(result, Format) and result.bits < 8 else bits
    if function == "cast":
        assert isinstance(source, Wide) and isinstance(result, Wide)
        return cast(widen(first, source), result)
    if function == "fma":
        return fma(*operands)
    bound = last.constant
    if function in ("min", "max") and last.element.is_float and bound is not None and not math.isnan(bound):
        # One comparison passes NaN on, and x86 has that as one instruction. A tie matters only between the two zeros.
        low, high = (first, last) if function == "max" else (last, first)
        return (low < high if bound else low <= high).select(last, first)
    if function in ("min", "max") and last.element.is_float and last.width == 1 < first.width:
        return _bounded(first, first <= last if function == "max" else last <= first, last)
    if function in ("shl", "shr"):
        return first.apply(function, first, last & (last.element.bits - 1))
    if function in ("div", "rem") and first.element.is_integer:
        # Zero, and -1 under the lowest value, would trap.
        traps = last.eq(0) | last.eq(-1) if last.element.kind == "int" else last.eq(0)
        outcome = first.apply(function, first, traps.select(1, last))
        return last.eq(0).select(0, traps.select(-outcome, outcome))
    return first.apply(function, *operands)


def _bounded(values: Val, yields: Val, bound: Val) -> Val:
    """The bound where a value `yields` to it, or everywhere if it is NaN. That test leaves the loop."""
    if values.code.target.has_avx512:
        return (yields | bound.is_nan().splat(values.width)).select(bound, values)
    # With no mask registers, LLVM would narrow both masks to bytes and widen them again. Adding -0 changes nothing.
    return yields.select(bound, values) + bound.is_nan().select(bound, -0.0)


def widen(value: Val, element: Wide) -> Val:
    """The bits of a half float as float32. Any other value is itself."""
    if element is BF16:
        return (value.cast(U32) << 16).bitcast(F32)
    if element is not F16:
        return value
    if value.code.target.converts_half:
        return value.bitcast(F16).cast(F32)
    magnitude = (value & 0x7FFF).cast(I32)
    rebias = (magnitude >= 0x7C00).select(value.code.constant(224 << 23, I32), 112 << 23)
    normal = ((magnitude << 13) + rebias).bitcast(F32)
    unsigned = (magnitude < 0x400).select(magnitude.cast(F32) * F16.smallest, normal)
    return (value >= 0x8000).select(-unsigned, unsigned)


def cast(value: Val, to: Wide) -> Val:
    source = value.element
    if to.is_half:
        single = value if source is F32 else _float32_to_odd(value.cast(F64))
        return _to_float16(single) if to is F16 else _to_bfloat16(single)
    if source.is_float and to.is_integer:
        too_large = value >= float(to.largest + 1)
        inside = (too_large | value.is_nan()).select(0, value.maximum(to.lowest))
        return too_large.select(to.largest, inside.cast(to))
    return value.ne(0) if to is BOOL else value.cast(to)


def _to_bfloat16(value: Val) -> Val:
    bits = value.bitcast(U32)
    return (value.is_nan().select(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast(U16)


def _to_float16(value: Val) -> Val:
    if value.code.target.converts_half:
        return value.cast(F16).bitcast(U16)
    rounded = round_to(abs(value).minimum(2.0**16), F16)
    magnitude = value.is_nan().select(0x7E00, (rounded * 2.0**-112).bitcast(U32) >> 13)
    return (magnitude | ((value.bitcast(U32) >> 16) & 0x8000)).cast(U16)


def round_to(magnitude: Val, precision: Wide) -> Val:
    """Rounds to nearest-even at another type's precision, by adding a number whose last bit is worth its step."""
    work = magnitude.element
    binade = binade_of(magnitude).maximum(2.0**precision.min_exponent)
    shifter = binade * 2.0 ** (work.mantissa_bits - precision.mantissa_bits)
    return magnitude + shifter - shifter


def binade_of(value: Val) -> Val:
    """The power of two at or below a value's magnitude: 0 for a subnormal, infinity for NaN."""
    integer = signed(value.element.bits)
    exponent = value.bitcast(integer) & value.code.constant(math.inf, value.element).bitcast(integer)
    return exponent.bitcast(value.element)


def _to_odd(rounded: Val, error: Val) -> Val:
    """`rounded` fell short by `error`. Gives the odd neighbour of the true value, which rounds again safely."""
    integer = signed(rounded.element.bits)
    bits = rounded.bitcast(integer)
    toward_zero = bits - ((error < 0) ^ (bits < 0)).cast(integer)
    return (abs(error) > 0).select(toward_zero | 1, bits).bitcast(rounded.element)


def _float32_to_odd(value: Val) -> Val:
    single = value.cast(F32)
    return _to_odd(single, value - single.cast(F64))


def add_to_odd(left: Val, right: Val) -> Val:
    total = left + right
    from_right = total - left
    return _to_odd(total, (left - (total - from_right)) + (right - from_right))


def multiply_bytes(unsigned: Val, signed: Val) -> Val:
    """x86's `pmaddubsw`, on one register: each 16-bit lane gets the sum of its two 8-bit products, saturated."""
    operands = unsigned.bitcast(U8), signed.bitcast(I8)
    return signed.code.intrinsic(_BYTE_MULTIPLIES[operands[0].width], operands, I16, operands[0].width // 2)


def fma(left: Val, right: Val, addend: Val) -> Val:
    """A CPU with no FMA gets the same bits from float64."""
    if left.code.target.has_fma:
        return left.fma(right, addend)
    return add_to_odd(left.cast(F64) * right.cast(F64), addend.cast(F64)).cast(F32)
