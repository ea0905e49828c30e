"""Python's operators for the elementwise functions, shared by tensors and vectors."""

from abc import ABC, abstractmethod
from typing import Any, Self


class Operators(ABC):
    """An operand is another value of the same kind, or a Python number."""

    @abstractmethod
    def apply(self, function: str, *operands: Any) -> Self: ...

    def __add__(self, other: Any) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.apply("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.apply("mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.apply("mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply("div", other, self)

    def __and__(self, other: Any) -> Self:
        return self.apply("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self.apply("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self.apply("xor", self, other)

    def __lshift__(self, other: Any) -> Self:
        return self.apply("shl", self, other)

    def __rshift__(self, other: Any) -> Self:
        return self.apply("shr", self, other)

    def __lt__(self, other: Any) -> Self:
        return self.apply("lt", self, other)

    def __le__(self, other: Any) -> Self:
        return self.apply("le", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.apply("lt", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.apply("le", other, self)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __invert__(self) -> Self:
        return self.apply("xor", self, -1)

    def __bool__(self) -> bool:
        raise TypeError("this value exists only at run time; use select")

    def eq(self, other: Any) -> Self:
        return self.apply("eq", self, other)

    def ne(self, other: Any) -> Self:
        return self.apply("ne", self, other)

    def is_nan(self) -> Self:
        return self.ne(self)

    def minimum(self, other: Any) -> Self:
        return self.apply("min", self, other)

    def maximum(self, other: Any) -> Self:
        return self.apply("max", self, other)

    def clamp(self, low: Any, high: Any) -> Self:
        return self.maximum(low).minimum(high)

    def select(self, if_true: Any, if_false: Any) -> Self:
        """`if_true` where this is true, and `if_false` elsewhere."""
        return self.apply("select", self, if_true, if_false)

    def fma(self, factor: Any, addend: Any) -> Self:
        """self * factor + addend, rounded once."""
        return self.apply("fma", self, factor, addend)

    def sqrt(self) -> Self:
        return self.apply("sqrt", self)

    def floor(self) -> Self:
        return self.apply("floor", self)

    def round(self) -> Self:
        """To the nearest whole number, with ties to even."""
        return self.apply("round", self)
