"""Elementwise functions and reductions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BOOL, Array, Wide
from lowfp_compiler.interpreter import exact


def _divide(left: Array, right: Array) -> Any:
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _shift_count(count: Array) -> Any:
    return count & (8 * count.itemsize - 1)


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """The ideal function, rounded to its operand's type: the meaning before `expand-math`."""
    return lambda *values: np.asarray(function(*(v.astype(np.float64) for v in values))).astype(values[0].dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "min": lambda a, b: np.where((a < b) | (a != a), a, b),
    "max": lambda a, b: np.where((a > b) | (a != a), a, b),
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda a, count: a << _shift_count(count),
    "shr": lambda a, count: a >> _shift_count(count),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "copy": np.copy,
    "fma": exact.fma,
    "select": np.where,
    "exp": _in_float64(np.exp),
    "expm1": _in_float64(np.expm1),
    "log": _in_float64(np.log),
    "log1p": _in_float64(np.log1p),
    "erf": _in_float64(np.vectorize(math.erf, otypes=[np.float64])),
    "tanh": _in_float64(np.tanh),
    "sin": _in_float64(np.sin),
    "cos": _in_float64(np.cos),
    "atan": _in_float64(np.arctan),
    # Given one exponent of 0.5, `np.power` takes a square root. That is NaN for -inf, where pow is inf.
    "pow": _in_float64(np.float_power),
}


def cast(values: Array, source: Wide, to: Wide) -> Array:
    if to is BOOL:
        return np.asarray(values != 0)
    if to.is_half:
        # A long integer goes to a half float by way of float64.
        return exact.narrow(values.astype(np.float64), to)
    if source.is_float and to.is_integer:
        wide = np.nan_to_num(np.trunc(values.astype(np.float64)), nan=0)
        too_large = wide >= float(to.largest + 1)
        inside = np.where(too_large, 0, np.maximum(wide, to.lowest)).astype(to.storage)
        return np.where(too_large, to.storage.type(to.largest), inside)
    return values.astype(to.storage)


def bitcast(values: Array, to: Element) -> Array:
    """A narrow format keeps only the bits that it has."""
    seen = values.view(to.storage)
    return np.asarray(seen & (2**to.bits - 1)) if isinstance(to, Format) else seen


def function(op: nn.FunctionOp, *operands: Array) -> Array:
    source, result = op.source.element, op.spec.element
    if op.function == "cast":
        assert isinstance(source, Wide) and isinstance(result, Wide)
        return cast(operands[0], source, result)
    if op.function == "bitcast":
        return bitcast(operands[0], result)
    return np.asarray(FUNCTIONS[op.function](*operands))


def fold(by: str, values: Array, axis: int, identity: float) -> Array:
    """In the order that `nn.reduce` defines."""
    combine, terms = FUNCTIONS[by], np.moveaxis(values, axis, 0)
    lanes = nn.REDUCTION_LANES if axis in (-1, values.ndim - 1) else 1
    running = np.full((lanes, *terms.shape[1:]), identity, values.dtype)
    for start in range(0, len(terms), lanes):
        group = terms[start : start + lanes]
        running[: len(group)] = combine(running[: len(group)], group)
    while len(running) > 1:
        running = combine(*np.split(running, 2))
    return np.moveaxis(running, 0, axis)


def top_k(x: Array, count: int) -> Array:
    # A stable sort puts NaN last and keeps equals in order. Done on the reversed row and read backwards, it gives
    # the largest first, and the earlier of equals first.
    ascending = np.argsort(x[..., ::-1], -1, kind="stable")
    return np.asarray(x.shape[-1] - 1 - ascending[..., ::-1][..., :count], np.int64)
