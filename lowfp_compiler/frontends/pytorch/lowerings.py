"""lowfp's own translations of ATen's ops to ONNX, for what no decomposition into other ATen ops can say."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
import torch.ao.quantization.fx._decomposed  # Defines the ops of PyTorch's own quantized models.
from onnxscript import opset20 as op
from torch.onnx._internal.exporter import _core

from lowfp_compiler.frontends.onnx.ops.pytorch import DOMAIN
from lowfp_compiler.frontends.pytorch.decompositions.table import aten, per_axis, registers

DOUBLE = ir.DataType.DOUBLE
# Takes the exporter's translation, if that is trusted, and then the op's arguments, with tensors as ONNX values.
Lowering: TypeAlias = Callable[..., Any]
LOWERINGS: dict[Any, Lowering] = {}
_lowers = partial(registers, LOWERINGS)


def onnx_node(op_type: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> Any:
    """For the ops that onnxscript lacks. lowfp takes those of newer opsets in any opset."""
    node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs)
    _core.current_tracer.nodes.append(node)
    return node.outputs if outputs > 1 else node.outputs[0]


def _scalar(value: Any, dtype: Any) -> Any:
    return value if isinstance(value, ir.Value) else op.Constant(value=ir.tensor(value, dtype))


LOWERINGS |= {aten.expm1.default: partial(onnx_node, "Expm1"), aten.log1p.default: partial(onnx_node, "Log1p")}


@_lowers(aten.cumprod.default)
def _cumprod(x: Any, dim: int, dtype: Any = None) -> Any:
    return onnx_node("CumProd", x, op.Constant(value_int=dim))


@_lowers(aten._safe_softmax)
def _safe_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    return onnx_node("SafeSoftmax", x if dtype in (None, -1) else op.Cast(x, to=dtype), domain=DOMAIN, axis=dim)


@_lowers(aten.view.dtype)
def _bitcast(x: Any, dtype: Any) -> Any:
    return onnx_node("BitCast", x, to=int(dtype))


@_lowers(aten.signbit.default)
def _signbit(x: Any) -> Any:
    if not x.dtype.is_floating_point():
        return op.Less(op.Cast(x, to=ir.DataType.INT64), 0)
    bits = onnx_node("BitCast", op.Cast(x, to=DOUBLE), to=int(ir.DataType.INT64))
    return op.Less(bits, op.Constant(value_int=0))


@_lowers(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(original: Lowering, *args: Any, **kwargs: Any) -> Any:
    """On a CPU the statistics that it saves are empty."""
    result, mean, *_ = original(*args, **kwargs)
    return result, *(op.Slice(mean, [0], [0]) for _ in range(2))


@_lowers(aten._native_batch_norm_legit_functional.default)
def _batch_norm_in_training(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, epsilon: float
) -> Any:
    """The statistics that it saves are for PyTorch's own backward pass, which is not used."""
    scale, shift = (
        op.Expand(_scalar(default, mean.dtype), op.Shape(mean)) if given is None else given
        for given, default in ((weight, 1), (bias, 0))
    )
    settings = {"training_mode": 1, "momentum": 1.0 - momentum, "epsilon": epsilon}
    result, *running = onnx_node(
        "BatchNormalization", x, scale, shift, mean, variance, domain=DOMAIN, outputs=3, **settings
    )
    return result, op.Identity(mean), op.Identity(variance), *running


@_lowers(aten.native_dropout.default)
def _dropout(x: Any, p: float, train: bool | None) -> Any:
    return onnx_node("Dropout", x, _scalar(p, ir.DataType.FLOAT), _scalar(True, ir.DataType.BOOL), outputs=2)


@_lowers(aten.bernoulli.p)
def _kept_channels(like: Any, p: float, generator: Any = None) -> Any:
    """Only dropout of whole channels gets here. It divides this by `p`, which is the result once training is over."""
    return _dropout(op.Expand(_scalar(p, like.dtype), op.Shape(like)), 1 - p, True)[0]


@_lowers(aten.nonzero.default)
def _nonzero(x: Any) -> Any:
    return op.Slice(op.Transpose(op.NonZero(x)), [0], [len(x.shape)], [1])


@_lowers(aten.unique_dim.default)
def _unique_along(x: Any, dim: int, *_: Any, **__: Any) -> Any:
    """On a CPU its results are always sorted, and all there."""
    values, _first, inverse, counts = onnx_node("Unique", x, domain=DOMAIN, outputs=4, axis=dim)
    return values, inverse, counts


@_lowers(aten._unique2.default)
def _unique(x: Any, *_: Any, **__: Any) -> Any:
    values, _first, inverse, counts = onnx_node("Unique", x, domain=DOMAIN, outputs=4)
    return values, op.Reshape(inverse, op.Shape(x), allowzero=1), counts


@_lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _grid_sample(x: Any, grid: Any, mode: int, padding: int, align_corners: bool) -> Any:
    sampling, outside = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return onnx_node("GridSample", x, grid, align_corners=int(align_corners), mode=sampling, padding_mode=outside)


@_lowers(aten._logcumsumexp.default, aten.logcumsumexp.default)
def _log_cum_sum_exp(x: Any, dim: int) -> Any:
    return onnx_node("LogCumSumExp", x, axis=dim) if len(x.shape) else op.Identity(x)


@_lowers(torch.ops.quantized_decomposed.quantize_per_tensor)
def _quantize(original: Lowering, x: Any, scale: Any, zero: Any, low: Any, high: Any, dtype: Any) -> Any:
    """The exporter ignores a range that is narrower than the type's. Clipping first keeps the Q/DQ pair together."""
    if (low, high) != (dtype.min, dtype.max):
        step, offset = (op.Cast(_scalar(each, x.dtype), to=x.dtype) for each in (scale, zero))
        ends = (op.Cast(_scalar(end, x.dtype), to=x.dtype) for end in (low, high))
        x = op.Clip(x, *(op.Mul(op.Sub(end, offset), step) for end in ends))
    return original(x, scale, zero, low, high, dtype)


@_lowers(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default, with_op=True)
def _max_pool_with_indices(
    pool: Any, x: Any, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    rank = 2 if pool is aten.max_pool2d_with_indices.default else 3
    is_batched = len(x.shape) == rank + 2
    results = onnx_node(
        "MaxPool",
        x if is_batched else op.Unsqueeze(x, [0]),
        domain=DOMAIN,
        outputs=2,
        kernel_shape=per_axis(kernel_size, rank),
        strides=per_axis(stride or kernel_size, rank),
        pads=per_axis(padding, rank) * 2,
        dilations=per_axis(dilation, rank),
        ceil_mode=int(ceil_mode),
    )
    return [result if is_batched else op.Squeeze(result, [0]) for result in results]


# Python's floats, which the exporter rounds to float32


def _as_float64(number: Any) -> Any:
    number = _scalar(number, DOUBLE)
    return number.meta.get("float64") or op.Cast(number, to=DOUBLE)


def _on_sizes(op_type: str, original: Lowering, *operands: Any) -> Any:
    """Also notes the result in float64, in case a size is made of it: 90 * 0.7 is less than 63."""
    result = original(*operands)
    has_float = any(isinstance(x, float) or getattr(x, "dtype", None) == ir.DataType.FLOAT for x in operands)
    if op_type == "Div" or has_float:
        result.meta["float64"] = onnx_node(op_type, *map(_as_float64, operands))
    return result


def _rounded_size(op_type: str, original: Lowering, number: Any) -> Any:
    return op.Cast(onnx_node(op_type, _as_float64(number)), to=ir.DataType.INT64)


_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
_ROUNDINGS = {"Floor": math.floor, "Ceil": math.ceil, "Identity": math.trunc}
LOWERINGS |= {function: partial(_on_sizes, op_type) for op_type, function in _ARITHMETIC.items()}
LOWERINGS |= {function: partial(_rounded_size, op_type) for op_type, function in _ROUNDINGS.items()}


@_lowers(aten.scalar_tensor.default, aten.full.default, aten.full_like.default, aten.masked_fill.Scalar)
@_lowers(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default)
def _with_numbers(original: Lowering, *args: Any, **kwargs: Any) -> Any:
    if DOUBLE in (kwargs.get("dtype"), getattr(args[0], "dtype", None)):
        args = tuple(_as_float64(each) if isinstance(each, float) else each for each in args)
    return original(*args, **kwargs)


# What eager PyTorch raises an error for


def _checked(x: Any, holds: Any, problem: str) -> Any:
    checked = onnx_node("Check", x, holds, domain=DOMAIN, problem=problem)
    checked.dtype, checked.shape = x.dtype, x.shape
    return checked


def _with_index_at(position: int, original: Lowering, *args: Any, **kwargs: Any) -> Any:
    """ONNX counts a negative index from the end."""
    index = args[position]
    checked = _checked(index, op.GreaterOrEqual(index, _scalar(0, index.dtype)), "an index is negative")
    return original(*args[:position], checked, *args[position + 1 :], **kwargs)


_SCATTERS = aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two
_lowers(aten.bincount.default)(partial(_with_index_at, 0))
_lowers(aten.embedding.default)(partial(_with_index_at, 1))
_lowers(aten.gather.default, aten.index_select.default, *_SCATTERS)(partial(_with_index_at, 2))


def _divisor(divisor: Any, dtype: Any) -> Any:
    if dtype.is_floating_point() or not isinstance(divisor, ir.Value):
        return _scalar(divisor, dtype)
    return _checked(divisor, op.Cast(divisor, to=ir.DataType.BOOL), "an integer is divided by zero")


@_lowers(torch.ops.prims.div.default, aten.fmod.Tensor)
def _divide(original: Lowering, x: Any, divisor: Any) -> Any:
    has_elements = isinstance(x, ir.Value) and 0 not in x.shape
    return original(x, _divisor(divisor, x.dtype) if has_elements else divisor)


@_lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(x: Any, divisor: Any) -> Any:
    """lowfp's Mod has Python's meaning for floats too."""
    dtype = (x if isinstance(x, ir.Value) else divisor).dtype
    return onnx_node("Mod", op.Cast(_scalar(x, dtype), to=dtype), op.Cast(_divisor(divisor, dtype), to=dtype))


@_lowers(aten._assert_async, aten._assert_scalar)
def _assert(holds: Any, message: str = "") -> Any:
    """`translation.py` makes these checks of the outputs."""
    holds = op.Reshape(op.Cast(holds, to=ir.DataType.BOOL), op.Constant(value=ir.tensor([], ir.DataType.INT64)))
    return onnx_node("Assert", holds, domain=DOMAIN, problem=f"an assertion failed ({message[:200]})")


@_lowers(aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)
def _checked_by_tracing(*args: Any, **kwargs: Any) -> Any:
    return op.Constant(value_int=0)


@_lowers(aten.scaled_dot_product_attention)
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """In float32 at least, as eager PyTorch computes it. A query that sees no key gives zeros."""
    work = DOUBLE if query.dtype == DOUBLE else ir.DataType.FLOAT
    queries, keys, values = (op.Cast(x, to=work) for x in (query, key, value))
    if enable_gqa:
        keys, values = (_with_heads_of(query, x, len(like.shape)) for x, like in ((keys, key), (values, value)))
    rank = len(key.shape)
    keys = op.Transpose(keys, perm=[*range(rank - 2), rank - 1, rank - 2])
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(op.Cast(op.Shape(query, start=-1), to=work)))
    scale = op.Cast(_scalar(scale, work), to=work)
    root = op.Sqrt(op.Abs(scale))
    scores = op.MatMul(op.Mul(queries, op.Mul(root, op.Sign(scale))), op.Mul(keys, root))
    if is_causal:
        sizes = op.Concat(op.Shape(query, start=-2, end=-1), op.Shape(key, start=-2, end=-1), axis=0)
        scores = op.Add(scores, op.Trilu(op.Expand(_scalar(-math.inf, work), sizes), op.Constant(value_int=1)))
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        attn_mask = op.Where(attn_mask, _scalar(0, work), _scalar(-math.inf, work))
    if attn_mask is not None:
        scores = op.Add(scores, op.Cast(attn_mask, to=work))
    return op.Cast(op.MatMul(_safe_softmax(scores, -1), values), to=query.dtype)


def _with_heads_of(query: Any, x: Any, rank: int) -> Any:
    """Repeats each head of `x` for all the query's heads that share it."""
    heads, rest = op.Shape(query, start=-3, end=-2), op.Shape(x, start=-2)
    times = op.Div(heads, op.Shape(x, start=-3, end=-2))
    repeated = op.Expand(op.Unsqueeze(x, [rank - 2]), op.Concat(times, rest, axis=0))
    return op.Reshape(repeated, op.Concat(op.Shape(x, end=-3), heads, rest, axis=0), allowzero=1)
