"""Integer codes of x / scale, where all elements share the scale. Dividing would take most of such a loop's time.

With r = 1 / scale, q = x * r and e = fma(-q, scale, x), fma(e, r, q) is the correctly rounded quotient, as long as
nothing overflows or underflows (Brisebarre, Muller and Raina, 2004, "Accelerating correctly rounded floating-point
division when the divisor is known in advance").
"""

from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Val, Variable
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.kernels.codecs.encode import clamped_and_shifted, shifter

# Within this factor of 1, a scale makes nothing overflow, and only quotients that round to 0 underflow.
SAFE_SCALE = 2.0**60
LARGEST_ZERO_POINT = 2.0**10


class Quotient(NamedTuple):
    """`numbers` are the scale, and any zero point, which is added to the rounded quotient."""

    dividend: SSAValue
    numbers: list[SSAValue]


def _is_one_number(value: SSAValue) -> bool:
    return nn.producer(value, behind=lambda op: isinstance(op, nn.BroadcastOp)).spec.size == 1


def shared_quotient(op: lowfp.EncodeOp) -> Quotient | None:
    source, zeros = nn.producer(op.operands[0]), []
    if nn.is_function(source, "add") and nn.is_function(rounded := nn.producer(source.operands[0]), "round"):
        source, zeros = nn.producer(rounded.operands[0]), [source.operands[1]]
    if not nn.is_function(source, "div") or source.source.shape != op.spec.shape:
        return None
    numbers = [source.operands[1], *zeros]
    return Quotient(source.operands[0], numbers) if all(map(_is_one_number, numbers)) else None


def shifted_quotient(format: Format, x: Val, scale: Val, zero: Val | None = None) -> Val:
    """What `clamped_and_shifted` gives for the quotient."""
    code = x.code
    zero = code.constant(0, F32) if zero is None else zero
    # NaN has the code 0, as the lowest value of an unsigned format does.
    number: Val = x.is_nan().select(-zero * scale, x) if format.lowest else x
    low, high = ((end - zero) * scale for end in (format.lowest, format.largest))
    number = (number > low).select(number, low)
    number = (number < high).select(number, high)
    reciprocal = code.constant(1, F32) / scale
    estimate = number * reciprocal
    shifted = (-estimate).fma(scale, number).fma(reciprocal, estimate) + shifter(F32)
    result = Variable(shifted if zero.constant == 0 else shifted + zero)
    is_safe = (scale > 1 / SAFE_SCALE) & (scale < SAFE_SCALE) & zero.round().eq(zero) & (abs(zero) < LARGEST_ZERO_POINT)
    with code.when(code.expect(~is_safe, False)):
        result.set(clamped_and_shifted((x / scale).round() + zero, format))
    return result.get()
