"""Python's operators for the elementwise functions, shared by tensors and vectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T", bound="Operators")


def unary(function: str) -> Callable[[T], T]:
    return lambda self: self.apply(function, self)


def _binary(function: str) -> Callable[[T, Any], T]:
    return lambda self, other: self.apply(function, self, other)


def _swapped(function: str) -> Callable[[T, Any], T]:
    return lambda self, other: self.apply(function, other, self)


class Operators(ABC):
    """An operand is another value of the same kind, or a Python number."""

    @abstractmethod
    def apply(self, function: str, *operands: Any) -> Self: ...

    __add__, __radd__ = _binary("add"), _swapped("add")
    __sub__, __rsub__ = _binary("sub"), _swapped("sub")
    __mul__, __rmul__ = _binary("mul"), _swapped("mul")
    __truediv__, __rtruediv__ = _binary("div"), _swapped("div")
    __lt__, __gt__ = _binary("lt"), _swapped("lt")
    __le__, __ge__ = _binary("le"), _swapped("le")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("shr")
    __neg__ = unary("neg")
    __abs__ = unary("abs")
    eq = _binary("eq")
    ne = _binary("ne")
    minimum = _binary("min")
    maximum = _binary("max")
    sqrt = unary("sqrt")
    floor = unary("floor")
    # To the nearest whole number, with ties to even.
    round = unary("round")

    def __invert__(self) -> Self:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("this value exists only at run time; use select")

    def is_nan(self) -> Self:
        return self.ne(self)

    def clamp(self, low: Any, high: Any) -> Self:
        return self.maximum(low).minimum(high)

    def select(self, if_true: Any, if_false: Any) -> Self:
        """`if_true` where this is true, and `if_false` elsewhere."""
        return self.apply("select", self, if_true, if_false)

    def fma(self, factor: Any, addend: Any) -> Self:
        """self * factor + addend, rounded once."""
        return self.apply("fma", self, factor, addend)
