"""Sizes and indices that are known only at run time, as polynomials over non-negative symbols.

Shapes use them to follow ONNX's shape arithmetic. Lowering uses them for addresses: a reshape's
divisions cancel in the polynomial, and what is left shows whether a vector load is contiguous.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any, TypeAlias, TypeVar

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.locks import cached_property
from lowfp_compiler.shapes import reals

T = TypeVar("T")

# No axis is this long, so a slice that ends further out simply runs to the end.
SIZE_LIMIT = 2**40
# Limits on the size of an expression, so that a model's shape arithmetic cannot exhaust time or memory.
MOST_PRODUCTS = 2**12
MOST_CHARACTERS = 2**18


@dataclass(frozen=True, order=True)
class Atom:
    """A factor of a monomial: a symbol, `div`, `min` or `max` of two dims, or `int` of a `formula` over dims.

    Its value lies from `low` to `high`, and is a multiple of `multiple`.
    """

    text: str
    function: str = field(default="", compare=False)
    arguments: tuple[Dim, ...] = field(default=(), compare=False)
    low: float = field(default=0, compare=False)
    high: float = field(default=math.inf, compare=False)
    multiple: int = field(default=1, compare=False)
    formula: reals.Formula | None = field(default=None, compare=False)


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expr:
    """A polynomial that is not a constant; arithmetic gives a plain int wherever it can."""

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))

    @cached_property
    def text(self) -> str:
        words = []
        for monomial, factor in self.terms.items():
            factors = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            words += ["-" if factor < 0 else "+", "*".join(factors + [atom.text for atom in monomial])]
        return ("-" if words[0] == "-" else "") + " ".join(words[1:])

    @cached_property
    def symbols(self) -> frozenset[str]:
        atoms = {atom for monomial in self.terms for atom in monomial}
        names = frozenset(atom.text for atom in atoms if not atom.function)
        return names.union(*(symbols(*atom.arguments) for atom in atoms))

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        _check_growth(sum(map(len, self.terms)) * len(terms(other)) <= MOST_PRODUCTS)
        pairs = ((m, f, n, g) for m, f in self.terms.items() for n, g in terms(other).items())
        return _collect((tuple(sorted(m + n)), f * g) for m, f, n, g in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _check_growth(is_within_bounds: bool) -> None:
    if not is_within_bounds:
        raise LowfpError("the model's arithmetic on sizes is too intricate to follow; give its inputs fixed shapes")


def terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def _collect(items: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: Terms = {}
    for monomial, factor in items:
        sums[monomial] = sums.get(monomial, 0) + factor
    sums = {monomial: factor for monomial, factor in sums.items() if factor}
    return Expr(sums) if any(sums) else sums.get((), 0)


def symbol(name: str, limit: float = math.inf) -> Expr:
    """A value from 0 up to, but not including, `limit`."""
    return Expr({(Atom(name, high=limit - 1),): 1})


def symbols(*dims: Dim) -> frozenset[str]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def bounds(dim: Dim) -> tuple[float, float]:
    low: float = 0
    high: float = 0
    for monomial, factor in terms(dim).items():
        ends: list[float] = [factor]
        for atom in monomial:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in (atom.low, atom.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


@lru_cache(4096)
def gap(dim: Dim, other: Dim) -> tuple[float, float]:
    """The bounds of `dim - other`. Cached, because every layer of a model compares the same few sizes."""
    return bounds(dim - other)


def at_least(dim: Dim, other: Dim) -> bool:
    """Whether `dim >= other` whatever the symbols are."""
    return gap(dim, other)[0] >= 0


def multiple(dim: Dim) -> int:
    """A number that always divides `dim`; 0 for zero."""
    return math.gcd(*(f * math.prod(atom.multiple for atom in m) for m, f in terms(dim).items()))


def _call(function: str, left: Dim, right: Dim, low: float, high: float, multiple: int = 1) -> Expr:
    _check_growth(len(text := f"{function}({left}, {right})") <= MOST_CHARACTERS)
    return Expr({(Atom(text, function, (left, right), low, high, multiple),): 1})


def truncated(real: reals.Real) -> Dim:
    """Rounds toward zero, and to within `SIZE_LIMIT`. NaN gives 0."""
    if not isinstance(real, reals.Formula):
        return 0 if math.isnan(real) else int(max(-SIZE_LIMIT, min(real, SIZE_LIMIT)))
    _check_growth(len(text := f"int({real})") <= MOST_CHARACTERS)
    return Expr({(Atom(text, "int", tuple(reals.sizes_in(real)), -math.inf, formula=real),): 1})


def linear_calls(dim: Dim) -> list[tuple[Atom, int, Dim]]:
    """Each way to write `dim` as `factor * call + rest`, the longest call first. No call divides by a symbol."""
    calls = [(m[0], factor) for m, factor in terms(dim).items() if len(m) == 1 and m[0].function in _ON_INTS]
    return [
        (call, factor, dim - Expr({(call,): factor}))
        for call, factor in sorted(calls, key=lambda pair: -len(pair[0].text))
        if call.function != "div" or isinstance(call.arguments[1], int)
    ]


def collapsed(dim: Dim) -> Dim:
    """Makes a quotient of a quotient one quotient, as exporters write the length after a chain of convolutions.

    `//` itself does not, so that a size reads back from text as it was written.
    """
    for outer, factor, rest in linear_calls(dim):
        if outer.function == "div":
            for inner, times, added in linear_calls(outer.arguments[0]):
                if (inner.function, times) == ("div", 1):
                    (dividend, first), second = inner.arguments, outer.arguments[1]
                    return collapsed(rest + factor * ((dividend + added * first) // (first * second)))
    return dim


def minimum(left: Dim, right: Dim) -> Dim:
    if at_least(left, right):
        return right
    return left if at_least(right, left) else _extreme(min, left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    if at_least(left, right):
        return left
    return right if at_least(right, left) else _extreme(max, left, right)


def largest(sizes: Iterable[Dim]) -> Dim:
    start: Dim = 0
    return reduce(maximum, sizes, start)


def _extreme(pick: Callable[[float, float], float], *pair: Dim) -> Dim:
    left, right = sorted(pair, key=str, reverse=True)
    low, high = map(pick, bounds(left), bounds(right))
    return _call(pick.__name__, left, right, low, high, math.gcd(multiple(left), multiple(right)))


def without_small_terms(dim: Dim, step: int) -> Dim:
    """Drops the bounded terms of `dim` that cannot change `dim // step`, such as a vector's lane index."""
    small = _collect((m, f) for m, f in terms(dim).items() if m and bounds(Expr({m: f}))[1] < step)
    low, high = bounds(small)
    return dim - small if low >= 0 and high < math.gcd(multiple(dim - small), step) else dim


def _divide(dividend: Dim, divisor: Dim) -> Dim:
    """Floor division. A symbolic divisor counts as at least 1, so that an empty shape never divides by zero."""
    if isinstance(divisor, Expr):
        quotient = _exact_quotient(dividend, divisor)
        if quotient is not None:
            return quotient
        return _call("div", dividend, divisor, 0 if at_least(dividend, 0) else -math.inf, math.inf)
    if divisor <= 0:
        return -dividend // -divisor if divisor else 0 // divisor
    whole = _collect((m, f // divisor) for m, f in terms(dividend).items() if f % divisor == 0 or not m)
    rest = without_small_terms(dividend - whole * divisor, divisor)
    if isinstance(rest, int):
        return whole + rest // divisor
    low, high = (end // divisor if math.isfinite(end) else end for end in bounds(rest))
    if low == high:
        return whole + int(low)
    common = math.gcd(divisor, *rest.terms.values())
    reduced = _collect((m, f // common) for m, f in rest.terms.items())
    return whole + _call("div", reduced, divisor // common, low, high)


def _exact_quotient(dividend: Dim, divisor: Expr) -> Dim | None:
    quotient: Dim = 0
    lead, lead_factor = next(iter(divisor.terms.items()))
    while dividend != 0:
        monomial, factor = next(iter(terms(dividend).items()))
        left = list(monomial)
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % lead_factor:
            return None
        term = _collect([(tuple(left), factor // lead_factor)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def ceil_div(dim: Dim, divisor: Dim) -> Dim:
    return (dim + divisor - 1) // divisor


def round_up(dim: Dim, step: int) -> Dim:
    return ceil_div(dim, step) * step


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def flat_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def split_index(flat: Dim, shape: Sequence[Dim]) -> Shape:
    """The inverse of `flat_index`, written so that the two cancel."""
    index: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        stride = product(shape[axis + 1 :])
        through = outer if size == 1 or stride == 0 else flat // stride
        index.append(through - outer * size)
        outer = through
    return tuple(index)


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "div": lambda left, right: left // maximum(right, 1) if isinstance(right, int) else left // right,
    "min": minimum,
    "max": maximum,
}
_ON_INTS: dict[str, Callable[[int, int], int]] = {"div": lambda a, b: a // max(b, 1), "min": min, "max": max}


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            if atom.formula:
                factor *= evaluate(truncated(reals.evaluate(atom.formula, lambda size: evaluate(size, sizes))), {})
            elif atom.function:
                left, right = atom.arguments
                factor *= _ON_INTS[atom.function](evaluate(left, sizes), evaluate(right, sizes))
            else:
                factor *= sizes[atom.text]
        total += factor
    return total


def fold(expr: Expr, atom: Callable[[Atom], T], number: Callable[[int], T], combine: Callable[[str, list[T]], T]) -> T:
    """The polynomial in other terms, such as ops. `combine` takes "mul" or "add", and one value or more."""
    products = []
    for monomial, factor in expr.terms.items():
        factors = list(map(atom, monomial))
        products.append(combine("mul", factors if factor == 1 and monomial else [*factors, number(factor)]))
    return combine("add", products)


def concrete(shape: Sequence[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(dim, sizes) for dim in shape)


def parse(text: str) -> Dim:
    """Reads what `str` of a dim wrote. Raises ValueError for anything else."""

    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(value)):
                return int(value)
            case ast.Name(name) if not name.startswith("_"):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -walk(operand)
            case ast.BinOp(left, ast.Add(), right):
                return walk(left) + walk(right)
            case ast.BinOp(left, ast.Sub(), right):
                return walk(left) - walk(right)
            case ast.BinOp(left, ast.Mult(), right):
                return walk(left) * walk(right)
            case ast.Call(ast.Name("int"), [formula], []):
                return truncated(reals.read(formula, walk))
            case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](walk(left), walk(right))
        raise ValueError(f"{text!r} is not a size")

    try:
        dim: Dim = walk(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a size") from error
    return dim
