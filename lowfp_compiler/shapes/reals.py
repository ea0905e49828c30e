"""Floating-point formulas over sizes, such as a length times a scale of 0.7.

Exporters compute some sizes this way. No integer formula rounds as they do, so a dim can hold one: `int(FORMULA)`.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.locks import cached_property

T = TypeVar("T")

# Each works in float64, as the op of its name does. `f32` rounds to float32, and `f64` converts a dim.
FUNCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.absolute,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    function: str
    arguments: tuple[Any, ...]

    @cached_property
    def text(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.arguments))})"

    def __repr__(self) -> str:
        return self.text


Real: TypeAlias = float | Formula


def of_size(dim: Any) -> Real:
    return float(dim) if isinstance(dim, int) else Formula("f64", (dim,))


def apply(function: str, *arguments: Real) -> Real:
    """Raises OverflowError if a formula would hold a constant that is not finite."""
    constants = [argument for argument in arguments if not isinstance(argument, Formula)]
    if len(constants) == len(arguments):
        return _on_floats(function, *constants)
    if not all(map(math.isfinite, constants)):
        raise OverflowError("a size cannot depend on infinity or NaN")
    return Formula(function, arguments)


def _on_floats(function: str, *values: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float32(*values) if function == "f32" else FUNCTIONS[function](*values))


def sizes_in(real: Real) -> Iterator[Any]:
    if isinstance(real, Formula):
        for argument in real.arguments:
            yield from [argument] if real.function == "f64" else sizes_in(argument)


def fold(real: Real, leaf: Callable[[Any], T], combine: Callable[..., T]) -> T:
    """Computes the formula bottom up. `leaf` takes a constant or a dim, and `combine` a function and its operands."""
    if not isinstance(real, Formula):
        return leaf(real)
    if real.function == "f64":
        return leaf(*real.arguments)
    return combine(real.function, *(fold(argument, leaf, combine) for argument in real.arguments))


def evaluate(real: Real, size: Callable[[Any], int]) -> float:
    return fold(real, lambda x: x if isinstance(x, float) else float(size(x)), _on_floats)


def emit(real: Real, leaf: Callable[[Any], T]) -> T:
    """The formula as ops on tensors, or on a kernel's values. `leaf` gives a constant or a dim in float64."""

    def combine(function: str, *operands: Any) -> Any:
        return operands[0].cast(F32).cast(F64) if function == "f32" else operands[0].apply(function, *operands)

    return fold(real, leaf, combine)


def read(node: ast.expr, read_dim: Callable[[ast.expr], Any]) -> Real:
    match node:
        case ast.Constant(float(value)):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(float(value))):
            return -value
        case ast.Call(ast.Name("f64"), [dim], []):
            return of_size(read_dim(dim))
        case ast.Call(ast.Name(name), arguments, []):
            if len(arguments) == (1 if name == "f32" else FUNCTIONS[name].nin if name in FUNCTIONS else None):
                return apply(name, *(read(argument, read_dim) for argument in arguments))
    raise ValueError(f"{ast.unparse(node)!r} is not a formula")
