"""Matches a value against a formula of elementwise ops and reductions.

In a pattern, a text names the tensor there, and a number is a scalar of that value. A tuple is an op and its operands:
("div", "x", ("sqrt", "y")). A reduction is ("reduce add", ...), and an ONNX op goes by its own name.
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from lowfp_compiler.dialects import nn
from lowfp_compiler.exports.foreign import ForeignOp
from lowfp_compiler.formats.wide import Arrays, Wide
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims

Pattern: TypeAlias = str | float | tuple[Any, ...]
Found: TypeAlias = dict[str, Tensor]
_COMMUTATIVE = ("add", "mul", "min", "max")


class Matcher:
    def __init__(self, weights: Arrays) -> None:
        self._weights = weights

    def number(self, x: Tensor) -> float | None:
        """Its value, if it is one known number."""
        op = nn.producer(x.value, behind=lambda op: isinstance(op, nn.ReshapeOp))
        if isinstance(op, nn.WeightOp) and op.spec.size == 1 and isinstance(op.spec.element, Wide):
            return float(self._weights[op.named].item())
        return float(op.value) if isinstance(op, nn.ConstantOp) else None

    def all(self, x: Tensor, pattern: Pattern, found: Found | None = None) -> Iterator[Found]:
        """Each way in which the pattern fits."""
        found = found or {}
        if isinstance(pattern, str):
            if pattern not in found or found[pattern].value is x.value:
                yield found | {pattern: x}
        elif not isinstance(pattern, tuple):
            if (number := self.number(x)) is not None and math.isclose(number, pattern, rel_tol=1e-7):
                yield found
        elif kind_of(x) == pattern[0] and len(operands := x.operands) == len(pattern) - 1:
            for order in (operands, operands[::-1]) if pattern[0] in _COMMUTATIVE else (operands,):
                yield from self._each(order, pattern[1:], found)

    def _each(self, operands: list[Tensor], patterns: tuple[Pattern, ...], found: Found) -> Iterator[Found]:
        if not operands:
            yield found
            return
        for so_far in self.all(operands[0], patterns[0], found):
            yield from self._each(operands[1:], patterns[1:], so_far)

    def first(self, x: Tensor, *patterns: Pattern) -> Found | None:
        return next((found for pattern in patterns for found in self.all(x, pattern)), None)

    def mean(self, x: Tensor) -> tuple[Tensor, set[int]] | None:
        """The tensor that `x` is a mean of, and the axes."""
        if not (found := self.first(x, ("div", "terms", "count"))):
            return None
        terms, count, axes = found["terms"], found["count"], set[int]()
        while isinstance(op := terms.op, nn.ReduceOp) and op.by == "add":
            terms, axes = terms.operands[0], axes | {op.axis}
        size = nn.producer(count.value, behind=lambda op: nn.is_function(op, "cast"))
        divisor = size.value if isinstance(size, nn.SizeOp) else self.number(count)
        return (terms, axes) if axes and divisor == dims.product(terms.shape[axis] for axis in axes) else None


def kind_of(x: Tensor) -> str | None:
    match op := x.op:
        case ForeignOp():
            return op.named
        case nn.ReduceOp():
            return f"reduce {op.by}"
    return op.function if isinstance(op, nn.FunctionOp) else None


def behind_reshape(x: Tensor) -> Tensor:
    return x.operands[0] if isinstance(x.op, nn.ReshapeOp) else x


def options_of(x: Tensor) -> dict[str, Any]:
    return dict(x.op.options) if isinstance(x.op, ForeignOp) else {}


def varies_only_along(factor: Tensor, x: Tensor, axes: range) -> bool:
    """Whether `factor` broadcasts to `x`, has its size on these axes, and has 1 on the others."""
    wanted = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    return (1,) * (x.rank - factor.rank) + factor.shape == wanted
