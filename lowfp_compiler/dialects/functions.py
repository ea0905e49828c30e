"""The tables of elementwise functions that the `nn` and `simd` dialects share."""

from dataclasses import dataclass

FLOATS = ("float",)
INTEGERS = ("int", "uint")
NUMBERS = FLOATS + INTEGERS
BITS = ("bool", *INTEGERS)
ORDERED = ("bool", *NUMBERS)


@dataclass(frozen=True)
class Function:
    """`kinds` are the element kinds that the function computes in. It is empty if it only moves or converts."""

    arity: int
    kinds: tuple[str, ...] = ()
    compares: bool = False

    @property
    def operand_names(self) -> tuple[str, ...]:
        return ("first", "second", "third")[: self.arity]


# Each of these is exact or correctly rounded, so it has one result on every machine. Integer `div`
# and `rem` truncate, and give 0 for a zero divisor. `min` and `max` pass NaN on, and give their
# second operand on a tie. `round` ties to even. A shift's count is taken modulo the width.
# `cast` to an integer truncates and saturates, with 0 for NaN; between integers it wraps.
PRIMITIVES = {
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "min", "max"), Function(2, NUMBERS)),
    **dict.fromkeys(("neg", "abs"), Function(1, NUMBERS)),
    **dict.fromkeys(("sqrt", "floor", "ceil", "round"), Function(1, FLOATS)),
    **dict.fromkeys(("and", "or", "xor"), Function(2, BITS)),
    **dict.fromkeys(("shl", "shr"), Function(2, INTEGERS)),
    **dict.fromkeys(("eq", "ne", "lt", "le"), Function(2, ORDERED, compares=True)),
    **dict.fromkeys(("cast", "bitcast", "copy"), Function(1)),
    "fma": Function(3, FLOATS),
    "select": Function(3),
}

# These are approximated: `expand-math` replaces each with primitives, which defines its bits.
MATH = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "erf", "tanh", "sin", "cos", "atan"), Function(1, FLOATS)),
    "pow": Function(2, FLOATS),
}
FUNCTIONS = PRIMITIVES | MATH
