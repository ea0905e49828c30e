"""`expand-quantize`: spells quantization out in reductions, views, encode and decode."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.program import main_graph
from lowfp_compiler.dialects.tensor import Tensor, rounding_settings
from lowfp_compiler.dialects.types import Block, QuantizedSpec
from lowfp_compiler.formats.catalog import E8M0, Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding
from lowfp_compiler.formats.scaling import ScaleRule
from lowfp_compiler.formats.wide import F32, F64, I64
from lowfp_compiler.passes.rewriting import sweep, tidy

# Given the name of a part and the amax at hand, gives the amax that the part is derived from.
AmaxPool = Callable[[str, Tensor], Tensor]


@dataclass(frozen=True)
class ExpandQuantize(ModulePass):
    """Afterwards the only quantized values are the `lowfp.assemble` operands of scaled matmuls."""

    name = "expand-quantize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = main_graph(op)
        sweep(graph, nn.TensorOp, _expand)
        tidy(graph)


def _expand(builder: Builder, op: nn.TensorOp) -> Tensor | None:
    match op:
        case lowfp.QuantizeOp():
            return _quantize(builder, op)
        case lowfp.DequantizeOp():
            return _dequantize(builder.operands(op)[0])
        case lowfp.PartOp():
            return builder.operands(op)[0].parts()[op.named]
        case lowfp.ArithmeticOp():
            return _arithmetic(builder, op)
    return None


def _own(part: str, amax: Tensor) -> Tensor:
    return amax


def _spread(grid: Tensor, spec: QuantizedSpec) -> Tensor:
    """One value per block, in a shape that broadcasts against the elements."""
    for axis, size in enumerate(spec.block):
        if size and spec.varies_along(axis):
            grid = grid.repeat(axis, size, spec.shape[axis])
    return grid


def _dequantize(q: Tensor) -> Tensor:
    spec, parts = q.quantized, q.parts()
    values = parts["codes"].widened()
    if spec.zero_point:
        values = values - _spread(parts["zero-points"].widened(), spec)
    if spec.scale:
        values = values * _spread(parts["scales"].widened(), spec)
    if spec.global_scale:
        values = values.apply("mul" if spec.global_scale == "multiply" else "div", values, parts["global-scale"])
    return values


def _with_scales(
    builder: Builder, op: lowfp.QuantizeOp, pool: AmaxPool = _own
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """What `op` divides, what it divides that by, and all its parts but the codes."""
    spec = lowfp.quantized(op, op.spec)
    assert spec.scale is not None
    x, *others = builder.operands(op)
    parts = dict(zip(op.given, others, strict=False))
    if op.nan_to_zero:
        x = x.is_nan().select(0.0, x)
    amax = block_amax(x, spec.block)
    if spec.global_scale and "global-scale" not in parts:
        rule = ScaleRule("amax", op.target * spec.scale.largest, op.amax_floor)
        parts["global-scale"] = scales_for(pool("global-scale", amax.max(keepdims=False)), rule, F32)
    if "scales" not in parts:
        parts["scales"] = scales_for(pool("scales", amax), op.scale_rule, spec.scale, parts.get("global-scale"))

    step = parts["scales"].widened()
    if spec.global_scale:
        step = (step * parts["global-scale"]).maximum(F32.smallest)
    return x, step, parts


def with_given_scales(builder: Builder, op: lowfp.QuantizeOp, pool: AmaxPool = _own) -> Tensor:
    """The same quantization, with its scales derived by ops of the graph."""
    x, _, parts = _with_scales(builder, op, pool)
    key = builder.operands(op)[-1:] if op.key else []
    settings = rounding_settings(replace(op.round, nan_to_zero=False))
    return builder.emit(lowfp.QuantizeOp, x, *parts.values(), *key, spec=op.spec, given=tuple(parts), **settings)


def scaled(builder: Builder, op: lowfp.QuantizeOp) -> tuple[Tensor, dict[str, Tensor]]:
    """What `op` rounds to its format, and all its parts but the codes."""
    spec = lowfp.quantized(op, op.spec)
    x, step, parts = _with_scales(builder, op)
    quotient = x / _spread(step.cast(x.element), spec)
    if spec.zero_point:
        quotient = quotient.round() + _spread(parts["zero-points"].cast(x.element), spec)
    return quotient, parts


def _quantize(builder: Builder, op: lowfp.QuantizeOp) -> Tensor:
    spec = lowfp.quantized(op, op.spec)
    quotient, parts = scaled(builder, op)
    parts["codes"] = quotient.encode(spec.element, op.round, builder.tensor(op.key) if op.key else None)
    return builder.emit(lowfp.AssembleOp, *(parts[name] for name in spec.parts), spec=spec)


def block_amax(x: Tensor, block: Block) -> Tensor:
    amax = x
    for axis, size in reversed(list(enumerate(block))):
        length = x.shape[axis]
        if size == 1 or length == 1:
            continue
        # Only once: the largest of nothing is minus infinity.
        magnitudes = abs if amax is x else lambda same: same
        count = dims.ceil_div(length, size) if size else 1
        if count != 1:
            assert size is not None
            amax = amax.pad(axis, 0, count * size - length)
            amax = amax.reshape(*amax.spec.resized(axis, count, size).shape)
            amax = magnitudes(amax).max(axis + 1, keepdims=False)
        else:
            amax = magnitudes(amax).max(axis)
    return abs(x) if amax is x else amax


def scales_for(amax: Tensor, rule: ScaleRule, stored: Element, global_scale: Tensor | None = None) -> Tensor:
    amax = amax.maximum(rule.floor)
    target = amax.builder.constant(2.0**rule.target_exponent if rule.name == "mx" else rule.target, amax.element)
    if global_scale is not None:
        target = target * global_scale.cast(amax.element)
    if rule.name == "amax":
        scale = amax / target if global_scale is not None else amax.eq(0).select(1.0, amax / target)
    else:
        direction = Rounding("away-from-zero" if rule.name == "pow2" else "toward-zero")
        scale = (amax.cast(F64) / target.cast(F64)).encode(E8M0, direction).widened()
    scale = (amax < math.inf).select(scale.clamp(stored.smallest, stored.largest), math.nan)
    return scale.cast(stored)


def _arithmetic(builder: Builder, op: lowfp.ArithmeticOp) -> Tensor:
    format, operands = op.spec.element, builder.operands(op)
    assert isinstance(format, Format)
    left, right = (x.cast(F64) for x in operands[:2])
    if op.function in ("add", "sub"):
        result = _sticky_sum(left, right if op.function == "add" else -right)
    else:
        result = left.apply(op.function, left, right)
    return result.encode(format, op.round, operands[2] if op.key else None)


def _sticky_sum(left: Tensor, right: Tensor) -> Tensor:
    """Rounds to odd, so that a term too small for float64 still decides a directed rounding."""
    total = left + right
    from_right = total - left
    error = (left - (total - from_right)) + (right - from_right)
    toward_zero = total.bitcast(I64) - ((error < 0) ^ (total < 0)).cast(I64)
    return (abs(error) > 0).select((toward_zero | 1).bitcast(F64), total)
