"""Elementwise functions, and ranges."""

import math
from functools import partial, reduce
from typing import Any

import torch

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.decompositions.table import aten, decomposes, is_empty, is_half, prims, widened

# PyTorch's decompositions end in these primitives, each of which is an ATen op that is translated.
_UNARY = "signbit trunc sign reciprocal rsqrt expm1 log1p log2 log10 exp2 tan tanh sinh cosh asin acos atan asinh acosh"
_BINARY = "fmod remainder maximum minimum atan2 hypot bitwise_and bitwise_or bitwise_xor"


def _on_tensors(function: Any, a: Any, b: Any) -> Any:
    dtype = (a if isinstance(a, torch.Tensor) else b).dtype
    return function(*(x if isinstance(x, torch.Tensor) else torch.full((), x, dtype=dtype) for x in (a, b)))


for _name in (*_UNARY.split(), "atanh", "amax", "amin", "bitwise_not"):
    decomposes(getattr(prims, _name).default)(getattr(torch, _name))
for _name in _BINARY.split():
    decomposes(getattr(prims, _name).default)(partial(_on_tensors, getattr(torch, _name)))
_shift_left, _shift_right = (partial(_on_tensors, by) for by in (torch.bitwise_left_shift, torch.bitwise_right_shift))
decomposes(prims.shift_left.default, aten.__lshift__.Scalar, aten.__lshift__.Tensor)(_shift_left)
decomposes(prims.shift_right_arithmetic.default, aten.__rshift__.Scalar, aten.__rshift__.Tensor)(_shift_right)


def _floating(dtype: Any) -> Any:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


@decomposes(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, with_op=True)
def scaled(op: Any, x: Any, by: Any) -> Any:
    """A number is not rounded to half precision, in which 2 ** 16 would be infinite."""
    is_number = not isinstance(by, torch.Tensor) or (by.dim() == 0 and by.dtype in (torch.float32, torch.float64))
    if is_half(x) and is_number and not isinstance(by, complex) and torch.result_type(x, by) == x.dtype:
        return op(x.float(), by).to(x.dtype)
    return NotImplemented


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode, with_op=True)
def rounded_quotient(op: Any, x: Any, by: Any, rounding_mode: str | None = None) -> Any:
    """A quotient is rounded to its own type before it is truncated."""
    if rounding_mode == "trunc" and torch.result_type(x, by).is_floating_point:
        return (x / by).trunc()
    return torch._decomp.decomposition_table[op](x, by, rounding_mode=rounding_mode)


@decomposes(aten.pow.Tensor_Scalar)
def power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return NotImplemented


@decomposes(aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default)
def rounded(x: Any) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


@decomposes(aten.sign.default)
def sign(x: Any) -> Any:
    """That of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@decomposes(aten.atan2.default)
def atan2(y: Any, x: Any) -> Any:
    dtype = _floating(torch.result_type(y, x))
    y, x = widened(y.to(dtype)), widened(x.to(dtype))
    # 0 / 0 and inf / inf have angles too.
    slope = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), y.abs() / x.abs())
    angle = torch.where(x.signbit(), math.pi - slope.atan(), slope.atan())
    return angle.copysign(y).to(dtype)


@decomposes(aten.angle.default)
def angle(x: Any) -> Any:
    if x.is_complex():
        return torch.atan2(*torch.view_as_real(x).flip(-1).unbind(-1))
    x = x.to(_floating(x.dtype))
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.fmax.default, aten.fmin.default, with_op=True)
def extreme_ignoring_nan(op: Any, a: Any, b: Any) -> Any:
    return torch.where(b.isnan() | (a >= b if op is aten.fmax.default else a <= b), a, b)


# A Chebyshev interpolant of erfcx(x) / t, in t = 2 / (2 + x), from the highest power down.
_ERFCX = (
    *(-0.0040495810099, 0.065370678882, -0.28711965506, 0.56354580345, -0.51271866357, 0.16278257057),
    *(-0.069602721401, 0.095654746223, 0.1750473186, 0.24690136126, 0.28209334797, 0.28209479679),
)


def _erfcx_of_magnitude(x: Any) -> Any:
    if x.dtype == torch.float64:
        raise LowfpError("aten.erfc is not supported in float64; convert its input to float32")
    t = 2 / (2 + x.double().abs())
    return t * reduce(lambda total, coefficient: total * t + coefficient, _ERFCX)


@decomposes(aten.erfc.default, prims.erfc.default)
def erfc(x: Any) -> Any:
    """1 - erf(x) would be 0 from x = 4 on."""
    tail = _erfcx_of_magnitude(x) * (-x.double().square()).exp()
    return torch.where(x < 0, 2 - tail, tail).to(_floating(x.dtype))


@decomposes(aten.special_erfcx.default, prims.erfcx.default)
def erfcx(x: Any) -> Any:
    tail = _erfcx_of_magnitude(x)
    return torch.where(x < 0, 2 * x.double().square().exp() - tail, tail).to(_floating(x.dtype))


@decomposes(prims.scalar_tensor.default)
def scalar_tensor(value: Any, dtype: Any = None, device: Any = None) -> Any:
    return torch.full((), value, dtype=dtype)


@decomposes(aten.hypot.default)
def hypot(a: Any, b: Any) -> Any:
    length = (a.double().square() + b.double().square()).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length).to(torch.result_type(a, b))


@decomposes(aten._to_copy.default)
def convert(x: Any, dtype: Any = None, **options: Any) -> Any:
    """A float wraps around in a short integer, where lowfp's own conversion saturates."""
    wraps = x.is_floating_point() and dtype in (torch.uint8, torch.int8, torch.int16)
    return x.long().to(dtype) if wraps else NotImplemented


@decomposes(aten.copy.default)
def copy(x: Any, source: Any, non_blocking: bool = False) -> Any:
    """With the strides of `x`, which later views rely on."""
    order = x.dim_order()
    filled = source.to(x.dtype).expand(x.shape).permute(order).clone(memory_format=torch.contiguous_format)
    return filled.permute([order.index(axis) for axis in range(x.dim())])


@decomposes(aten.cat.default, aten.stack.default, with_op=True)
def joined(op: Any, tensors: list[Any], dim: int = 0) -> Any:
    """Types are promoted, and a vector of no elements joins tensors of any rank."""
    dtype = reduce(torch.promote_types, (x.dtype for x in tensors))
    kept = [x for x in tensors if op is aten.stack.default or x.dim() != 1 or not is_empty(x)] or tensors[:1]
    if len(kept) == 1 and op is aten.cat.default:
        return kept[0].to(dtype).clone()
    if len(kept) == len(tensors) and all(x.dtype == dtype for x in tensors):
        return NotImplemented
    return op([x.to(dtype) for x in kept], dim)


@decomposes(aten.arange.start, aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, dtype: Any = None, **options: Any) -> Any:
    """The length and the values are worked out in float64."""
    bounds = start, end, step
    has_fraction = any(isinstance(bound, float) and not bound.is_integer() for bound in bounds)
    dtype = dtype or torch.get_default_dtype()
    if not (has_fraction and dtype.is_floating_point and all(isinstance(bound, int | float) for bound in bounds)):
        return NotImplemented
    steps = torch.arange(math.ceil((end - start) / step)).double()
    return (steps * step + start).to(dtype)


@decomposes(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor, with_op=True)
def linspace(op: Any, start: Any, end: Any, steps: int, dtype: Any = None, **options: Any) -> Any:
    """For a result of integers, the ends are truncated first."""
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        start, end = (x.to(dtype) if isinstance(x, torch.Tensor) else int(x) for x in (start, end))
    return torch._decomp.decomposition_table[op](start, end, steps, dtype=dtype, **options)


_COSINE_TERMS = {
    aten.hann_window: (0.5, -0.5),
    aten.hamming_window: (0.54, -0.46),
    aten.blackman_window: (0.42, -0.5, 0.08),
}


@decomposes(*(op for window in _COSINE_TERMS for op in (window.default, window.periodic)), with_op=True)
def cosine_window(op: Any, length: int, periodic: bool = True, dtype: Any = None, **options: Any) -> Any:
    angles = torch.arange(length) * (2 * math.pi / max(length - (not periodic), 1))
    terms = (weight * (angles * order).cos() for order, weight in enumerate(_COSINE_TERMS[op.overloadpacket]))
    return (torch.ones(1) if length == 1 else reduce(torch.add, terms)).to(dtype or torch.get_default_dtype())
