"""The elementwise functions on symbolic sizes. Integers are dims, truths are 0 or 1, and floats are formulas."""

import math
import operator
from typing import Any

from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import BOOL, F32, F64, I32, I64
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.facts import SizeFacts
from lowfp_compiler.shapes.reals import Formula, Real

ELEMENTS = (I32, I64, BOOL, F32, F64)
# Float32 has 24 bits, so it holds any size under 2^17 times a constant of this many, exactly.
SHORT_CONSTANT_BITS = 7


class Undecided(Exception):
    """No dim says this, or none that is simple enough for a value that no shape needs."""


class SizeArithmetic:
    """Where a shape `is_needed`, it may give intricate dims, and add constraints that each call checks."""

    def __init__(self, builder: Builder, facts: SizeFacts, is_needed: bool) -> None:
        self.builder, self.facts, self.is_needed = builder, facts, is_needed

    def apply(self, function: str, source: Element, result: Element, *operands: Any) -> Any:
        """`source` is the type of the last operand."""
        if source not in ELEMENTS or result not in ELEMENTS:
            raise Undecided
        if function == "copy":
            return operands[0]
        if source in (F32, F64) or result in (F32, F64):
            self._check_needed()
            return self._on_reals(function, source, result, *operands)
        integers = [int(operand) if isinstance(operand, bool) else operand for operand in operands]
        if function == "cast":
            return self._on_integers("ne", *integers, 0) if result is BOOL else integers[0]
        if function in ("and", "or", "xor") and source is BOOL:
            function = {"and": "min", "or": "max", "xor": "ne"}[function]
        return self._on_integers(function, *integers)

    def _check_needed(self) -> None:
        if not self.is_needed:
            raise Undecided

    def _on_integers(self, function: str, *operands: Dim) -> Any:
        a, b = operands[-2:] if operands[1:] else operands * 2
        match function:
            case "add" | "sub" | "mul" | "neg":
                return getattr(operator, function)(*operands)
            case "min":
                return self.facts.minimum(a, b)
            case "max":
                return self.facts.maximum(a, b)
            case "abs":
                return self.facts.maximum(a, -a)
            case "div":
                return self._quotient(a, b)
            case "rem":
                return a - self._quotient(a, b) * b
            case "lt":
                return self._is_positive(b - a)
            case "le":
                return self._is_positive(b - a + 1)
            case "ne":
                return self._is_positive(self.facts.maximum(a - b, b - a))
            case "eq":
                return 1 - self._on_integers("ne", a, b)
            case "select":
                return b + operands[0] * (a - b)
        raise Undecided

    def _is_positive(self, dim: Dim) -> Dim:
        truth = self.facts.minimum(self.facts.maximum(dim, 0), 1)
        if not isinstance(truth, int):
            self._check_needed()
        return truth

    def _quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        """ONNX divides toward zero and dims divide downward, which agree unless an operand is negative."""
        facts = self.facts
        if facts.at_least(-1, divisor):
            return -self._quotient(dividend, -divisor)
        if divisor == 0 or not facts.at_least(divisor, 0):
            raise Undecided
        downward = dims.collapsed(dividend // divisor)
        if facts.at_least(dividend, 0):
            return downward
        exact = facts.maximum(dividend, 0) // divisor - facts.maximum(-dividend, 0) // divisor
        if not isinstance(exact, int):
            self._check_needed()
        low, high = dims.bounds(dividend)
        if low == -math.inf or high < math.inf:
            return exact
        # Exporters write `(n - 3) // 2` so, for sizes that are large enough. The simple form matches other sizes.
        self.builder.require(equal(downward, exact, f"{dividend} is too small for the model to divide"))
        return downward

    def _on_reals(self, function: str, source: Element, result: Element, *operands: Any) -> Any:
        if function == "cast" and result in (I32, I64):
            return self.truncated(*operands)
        if function == "cast" and result is not BOOL:
            real = operands[0] if source in (F32, F64) else reals.of_size(operands[0] + 0)
        elif function in reals.FUNCTIONS:
            real = reals.apply(function, *operands)
        elif function == "pow" and operands[1] == 0.5:
            real = reals.apply("sqrt", operands[0])
        else:
            raise Undecided
        # Rounding twice, to float64 first, changes none of these functions' results.
        return reals.apply("f32", real) if result is F32 else real

    def truncated(self, real: Real) -> Dim:
        """A float as a size. Where integers give the same, as for half a length, they are used, and checked."""
        exact = dims.truncated(real)
        if not isinstance(real, Formula) or (fraction := _as_fraction(real)) is None:
            return exact
        whole = self._quotient(*fraction)
        self.builder.require(equal(whole, exact, "a size is too large to be computed in floats"))
        return whole


def _as_fraction(real: Real) -> tuple[Dim, int] | None:
    """The numerator and denominator of a formula that rounds nowhere before its last division, for usual sizes."""
    if not isinstance(real, Formula):
        return real.as_integer_ratio()
    if real.function == "f64":
        return real.arguments[0], 1
    fractions = [fraction for fraction in map(_as_fraction, real.arguments) if fraction]
    if len(fractions) < len(real.arguments):
        return None
    (a, b), (c, d) = fractions[0], fractions[-1]
    is_exact = all(_is_short(denominator, 1) and denominator < 2**SHORT_CONSTANT_BITS for denominator in (b, d))
    match real.function:
        case "f32":
            return a, b
        case "floor" | "ceil":
            return dims.collapsed(a // b if real.function == "floor" else dims.ceil_div(a, b)), 1
        case "add" | "sub" if is_exact:
            return getattr(operator, real.function)(a * d, c * b), b * d
        case "mul" if is_exact and any(isinstance(x, int) and _is_short(x) for x in (a, c)):
            return a * c, b * d
        case "div" if is_exact and isinstance(c, int) and c > 0:
            return a * d, b * c
    return None


def _is_short(number: int, bits: int = SHORT_CONSTANT_BITS) -> bool:
    """Whether it has at most that many bits, once its trailing zeros are dropped."""
    return abs(number) < (number & -number) << bits
