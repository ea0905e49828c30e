"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce

from lowfp_compiler.formats.wide import F32, F64, I64, Wide
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor

_PRIMITIVES = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt", "Floor", "Ceil", "Round")},
    **{name: name.lower() for name in ("And", "Or", "Xor", "Exp", "Expm1", "Log1p", "Erf", "Tanh")},
    **{name: name.lower() for name in ("Sin", "Cos", "Atan")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Where": "select",
}


@decomposes(*_PRIMITIVES)
def primitive(node: Node) -> Tensor:
    return node.builder.apply(_PRIMITIVES[node.op_type], *node.tensors)


_EXPRESSIONS: dict[str, Callable[[Node], Tensor]] = {
    "Not": lambda node: ~node[0],
    "BitwiseNot": lambda node: ~node[0],
    "Greater": lambda node: node[0] > node[1],
    "GreaterOrEqual": lambda node: node[0] >= node[1],
    "IsNaN": lambda node: node[0].widened().is_nan(),
    "Relu": lambda node: composites.relu(node[0]),
    "PRelu": lambda node: (node[0] > 0).select(node[0], node[0] * node[1]),
    "Gelu": lambda node: composites.gelu(node[0], tanh=node.choice("approximate", "none", "tanh") == "tanh"),
}
for _op_type, _expression in _EXPRESSIONS.items():
    decomposes(_op_type)(_expression)


def _with_sign_of(x: Tensor, magnitude: Tensor) -> Tensor:
    return x.eq(0).select(x, (x < 0).select(-magnitude, magnitude))


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.apply(function, x)


_expm1, _log1p, _atan, _sin, _cos = map(_unary, ("expm1", "log1p", "atan", "sin", "cos"))

# Written so that none cancels; computed in float64 and rounded once.
_IN_FLOAT64: dict[str, Callable[[Tensor], Tensor]] = {
    "Sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "Cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "Asin": lambda x: _atan(x / ((1 - x) * (1 + x)).sqrt()),
    "Acos": lambda x: 2 * _atan(((1 - x) / (1 + x)).sqrt()),
    "Asinh": lambda x: _with_sign_of(x, _log1p(abs(x) + abs(x) / (1 / abs(x) + (1 / (x * x) + 1).sqrt()))),
    "Acosh": lambda x: _log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()),
    "Atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "Softplus": composites.softplus,
}
_IN_FLOAT32: dict[str, Callable[[Tensor], Tensor]] = {
    "Sigmoid": composites.sigmoid,
    "Tan": lambda x: _sin(x) / _cos(x),
    "Reciprocal": lambda x: 1 / x,
}


@decomposes(*_IN_FLOAT64, *_IN_FLOAT32)
def formula(node: Node) -> Tensor:
    x = node[0].cast(F64) if node.op_type in _IN_FLOAT64 else node[0].widened()
    return (_IN_FLOAT64 | _IN_FLOAT32)[node.op_type](x).cast(node[0].element)


@decomposes("Min", "Max", "Sum", "Mean")
def variadic(node: Node) -> Tensor:
    function = {"Min": "min", "Max": "max"}.get(node.op_type, "add")
    result = reduce(partial(node.builder.apply, function), node.tensors)
    return result / len(node.tensors) if node.op_type == "Mean" else result


@decomposes("Clip")
def clip(node: Node) -> Tensor:
    x, low, high = node[0], node.optional(1), node.optional(2)
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@decomposes("Sign")
def sign(node: Node) -> Tensor:
    x = node[0]
    return (x > 0).select(x.builder.constant(1, x.element), (x < 0).select(x.builder.constant(-1, x.element), x))


@decomposes("IsInf")
def is_inf(node: Node) -> Tensor:
    x = node[0].widened()
    is_positive = x.eq(math.inf) & bool(node.attr("detect_positive", 1))
    return is_positive | (x.eq(-math.inf) & bool(node.attr("detect_negative", 1)))


@decomposes("Mod")
def mod(node: Node) -> Tensor:
    left, right = node[0].widened(), node[1].widened()
    remainder = left.apply("rem", left, right)
    if not node.choice("fmod", 0, 1):
        remainder = (remainder.ne(0) & ((remainder < 0) ^ (right < 0))).select(remainder + right, remainder)
        if left.is_float:
            remainder = remainder.eq(0).select((right < 0).select(-abs(remainder), abs(remainder)), remainder)
    return remainder.cast(node[0].element)


@decomposes("BitShift")
def bit_shift(node: Node) -> Tensor:
    x, count = node[0], node[1]
    last = x.element.bits - 1
    in_range = (count >= 0) & (count <= last)
    if node.choice("direction", "LEFT", "RIGHT") == "LEFT":
        return in_range.select(x << count, 0)
    return in_range.select(x >> count, x >> last >> 1)


@decomposes("Pow")
def power(node: Node) -> Tensor:
    base, exponent = node[0].widened(), node[1].widened()
    known = node.static.find(exponent) if exponent.spec.size == 1 and exponent.rank <= base.rank else None
    if known is not None and known.item() in (1, 2, 3):
        result = reduce(Tensor.__mul__, [base] * int(known.item()))
    elif not base.is_float and not exponent.is_float:
        result = _integer_power(base, exponent.cast(I64))
    else:
        work = F64 if base.element is F64 else F32
        result = base.apply("pow", base.cast(work), exponent.cast(work))
        if not base.is_float:
            # A whole power of an integer is exact, which float32 would not keep.
            whole = _integer_power(base, exponent.cast(I64))
            result = (exponent.floor().eq(exponent) & (exponent >= 0)).select(whole, result.cast(base.element))
    return result.cast(node[0].element)


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring. Past an exponent of 63 only 0, 1 and -1 do not overflow, and for those its parity is enough."""
    assert isinstance(base.element, Wide)
    count = (abs(exponent) > 63).select(62 + (exponent & 1), abs(exponent))
    result, square = base.builder.constant(1, base.element), base
    for bit in range(6):
        result, square = (count & (1 << bit)).ne(0).select(result * square, result), square * square
    return ((exponent < 0) & abs(base).ne(1)).select(0, result)
