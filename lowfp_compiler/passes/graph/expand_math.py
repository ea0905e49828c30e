"""`expand-math`: exp, erf and the like become polynomials. From here on every bit of a result is defined."""

import math
from collections.abc import Callable, Sequence

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.functions import MATH
from lowfp_compiler.formats.wide import F32, F64, I32, I64
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import sweep, tidy
from lowfp_compiler.ir.tensor import Tensor

# The most that an expansion differs from the ideal function, in units in the last place.
MAX_ULP = 8

# ln 2 as a high and a low part (Cody-Waite). The high part has few bits, so its product with an exponent is exact.
_LN2_F32 = (0.693359375, math.log(2) - 0.693359375)
_LN2_F64 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)
# erf(x) / x as a ratio of polynomials in x * x: a minimax fit up to where erf rounds to 1.
_ERF_LIMIT = 3.92
_ERF_NUMERATOR = (1.1283791, 0.19040725, 0.052748833, 0.003765652, 0.00028488372, 2.0500838e-06)
_ERF_DENOMINATOR = (1.0, 0.5020768, 0.11410944, 0.0149692865, 0.0011625445, 3.8091734e-05)
# 1 / pi in pieces of 28 bits, each of which multiplies a float32 exactly in float64.
_INVERSE_PI_DIGITS = "517cc1b727220a94fe13abe8fa9a6ee06db14acc9e21c820ff28b1d5"
_INVERSE_PI = [int(_INVERSE_PI_DIGITS[i : i + 7], 16) / 16 ** (i + 7) for i in range(0, 56, 7)]


class ExpandMath(CompilerPass):
    """exp, erf and tanh are on hot paths, so they are computed in float32. The others use float64 and round once."""

    name = "expand-math"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.SOFTMAXES))
    illegal_after = (legality.MATH_FUNCTIONS,)

    def transform(self, program: Program) -> None:
        graph = program.main
        sweep(graph, nn.FunctionOp, _expand_function)
        tidy(graph)


def _expand_function(builder: Builder, op: nn.FunctionOp) -> Tensor | None:
    """A function of `MATH` becomes its polynomial."""
    if op.function not in MATH:
        return None
    operands, element = builder.operands(op), op.spec.element
    if element is F32 and op.function in _IN_FLOAT32:
        return _IN_FLOAT32[op.function](*operands)
    if element is F64 and op.function in ("erf", "sin", "cos", "pow"):
        raise builder.error(f"{op.function} is not supported in float64; cast its input to float32")
    return _IN_FLOAT64[op.function](*(x.cast(F64) for x in operands)).cast(element)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    result = x.builder.constant(coefficients[-1], x.element)
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient) if x.element is F32 else result * x + coefficient
    return result


def _with_sign_of(x: Tensor, magnitude: Tensor) -> Tensor:
    return (x.bitcast(I64) < 0).select(-magnitude, magnitude)


def _reduced_f32(x: Tensor) -> tuple[Tensor, Tensor]:
    """Splits x into n ln 2 + r. Returns a float with n in its low bits, and r."""
    shifter = 1.5 * 2**23
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    return shifted, n.fma(-_LN2_F32[1], n.fma(-_LN2_F32[0], x))


def _exp_f32(x: Tensor) -> Tensor:
    shifted, r = _reduced_f32(x.clamp(-104.0, 89.0))
    growth = _polynomial(r, [1 / math.factorial(k) for k in range(8)])
    # Apply 2^n as two factors, so that the result can be subnormal or infinite. For very negative x, such as a masked
    # score, the second is zero, which avoids slow subnormal arithmetic.
    twice_biased = shifted.bitcast(I32) - (0x4B400000 - 254)
    half = twice_biased >> 1
    first, second = ((exponent << 23).bitcast(F32) for exponent in (half, twice_biased - half))
    return growth * first * (x <= -104.0).select(0.0, second)


def _erf_f32(x: Tensor) -> Tensor:
    bounded = x.clamp(-_ERF_LIMIT, _ERF_LIMIT)
    square = bounded * bounded
    ratio = bounded * _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR)
    return (abs(x) >= _ERF_LIMIT).select(x, ratio).clamp(-1.0, 1.0)


def _tanh_f32(x: Tensor) -> Tensor:
    """From expm1(2x), which loses nothing near 0. Past 10 the result rounds to 1."""
    shifted, r = _reduced_f32(abs(x).minimum(10.0) * 2)
    power = ((shifted.bitcast(I32) + 127) << 23).bitcast(F32)
    rise = power.fma(r * _polynomial(r, [1 / math.factorial(k) for k in range(1, 8)]), power - 1)
    return ((rise / (rise + 2)).bitcast(I32) | (x.bitcast(I32) & I32.lowest)).bitcast(F32)


def _exp_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns exp(x) and expm1(r), where r is x minus the nearest multiple of ln 2."""
    bounded = x.clamp(-746.0, 710.0)
    n = (bounded * (1 / math.log(2))).round()
    r = bounded - n * _LN2_F64[0] - n * _LN2_F64[1]
    rise = r * _polynomial(r, [1 / math.factorial(k) for k in range(1, 14)])
    twice_biased = n.cast(I32).cast(I64) + 2046
    half = twice_biased >> 1
    first, second = ((exponent << 52).bitcast(F64) for exponent in (half, twice_biased - half))
    return (rise + 1) * first * second, rise


def _expm1(x: Tensor) -> Tensor:
    exp, rise = _exp_parts(x)
    return x.eq(0).select(x, (abs(x) < 0.346).select(rise, exp - 1))


def _log(x: Tensor) -> Tensor:
    is_subnormal = x < 2.0**-1022
    bits = is_subnormal.select(x * 2.0**54, x).bitcast(I64)
    # Splits x into 2^exponent times a mantissa between 1 / sqrt(2) and sqrt(2).
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52
    mantissa = (bits - (exponent << 52)).bitcast(F64)
    s = (mantissa - 1) / (mantissa + 1)
    n = exponent.cast(I32).cast(F64) - is_subnormal.cast(F64) * 54
    log = n * _LN2_F64[0] + (s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(11)]) + n * _LN2_F64[1])
    at_the_ends = x.eq(0).select(-math.inf, x.builder.constant(math.nan, F64))
    return (x > 0).select((x < math.inf).select(log, x), at_the_ends)


def _log1p(x: Tensor) -> Tensor:
    rounded = x + 1
    return (rounded.eq(1) | x.eq(math.inf)).select(x, _log(rounded) * (x / (rounded - 1)))


def _tanh(x: Tensor) -> Tensor:
    rise = _expm1(abs(x).minimum(20.0) * 2)
    return _with_sign_of(x, rise / (rise + 2))


def _atan(x: Tensor) -> Tensor:
    is_steep = abs(x) > 1
    t = is_steep.select(1 / abs(x), abs(x))
    quartered = t
    for _ in range(2):
        quartered = quartered / (1 + (1 + quartered * quartered).sqrt())
    angle = quartered * _polynomial(quartered * quartered, [4 * (-1) ** k / (2 * k + 1) for k in range(12)])
    angle = (t < 2.0**-30).select(t, angle)
    return _with_sign_of(x, is_steep.select(math.pi / 2 - angle, angle))


def _half_turns(x: Tensor) -> Tensor:
    """Range reduction: x / pi modulo 2, in [-1, 1], accurate even for a large x."""

    def wrapped(turns: Tensor) -> Tensor:
        return turns - (turns * 0.5).round() * 2

    turns = wrapped(x * _INVERSE_PI[0])
    for piece in _INVERSE_PI[1:]:
        turns = wrapped(turns + wrapped(x * piece))
    return turns


def _sin_of_half_turns(turns: Tensor) -> Tensor:
    angle = turns * math.pi
    return angle * _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)])


def _sin(x: Tensor) -> Tensor:
    turns = _half_turns(x)
    return x.eq(0).select(x, _with_sign_of(turns, _sin_of_half_turns(abs(turns).minimum(1 - abs(turns)))))


def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    magnitude = abs(base).eq(1).select(1.0, _exp_parts(exponent * _log(abs(base)))[0])
    is_whole = exponent.floor().eq(exponent)
    is_odd = is_whole & (exponent * 0.5).floor().ne(exponent * 0.5)
    has_no_root = (base < 0) & (base > -math.inf) & ~is_whole
    power = has_no_root.select(math.nan, is_odd.select(_with_sign_of(base, magnitude), magnitude))
    return exponent.eq(0).select(1.0, power)


_IN_FLOAT32: dict[str, Callable[..., Tensor]] = {"exp": _exp_f32, "erf": _erf_f32, "tanh": _tanh_f32}
_IN_FLOAT64: dict[str, Callable[..., Tensor]] = {
    "exp": lambda x: _exp_parts(x)[0],
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "atan": _atan,
    "sin": _sin,
    "cos": lambda x: _sin_of_half_turns(0.5 - abs(_half_turns(x))),
    "pow": _pow,
}
