"""Finds the layers that ONNX has an op for among the primitives that a front end made of them.

Each rule takes a value and gives its replacement, if it has one. Rules see ops in order, so a larger layer is found in
steps: a norm first, then its scale, then its bias.
"""

import math
from collections.abc import Callable
from typing import Any

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.exports.foreign import foreign
from lowfp_compiler.exports.onnx.patterns import (
    Matcher,
    Pattern,
    behind_reshape,
    kind_of,
    options_of,
    varies_only_along,
)
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import QuantizedSpec

Rule = Callable[[Matcher, Tensor], Tensor | None]
_ERF = ("add", 1, ("erf", ("mul", "x", math.sqrt(0.5))))
_CUBIC = ("add", "x", ("mul", 0.044715, ("mul", ("mul", "x", "x"), "x")))
_ACTIVATIONS: list[tuple[Pattern, str, dict[str, Any]]] = [
    (("max", "x", 0), "Relu", {}),
    (("div", 1, ("add", 1, ("exp", ("neg", "x")))), "Sigmoid", {}),
    (("mul", ("mul", 0.5, "x"), _ERF), "Gelu", {}),
    (("div", "x", ("add", 1, ("exp", ("mul", _CUBIC, -math.sqrt(8 / math.pi))))), "Gelu", {"approximate": "tanh"}),
]
_CHANNELS = range(1, 2)


def _activation(matcher: Matcher, y: Tensor) -> Tensor | None:
    for pattern, kind, options in _ACTIVATIONS:
        if (found := matcher.first(y, pattern)) and found["x"].spec == y.spec:
            return foreign(kind, found["x"], **options)
    if (found := matcher.first(y, ("min", ("Relu", "x"), "top"))) and (top := matcher.number(found["top"]) or 0) > 0:
        return foreign("Clip", found["x"], y.builder.constant(0), y.builder.constant(top)).reshape(*y.shape)
    return None


def _softmax(matcher: Matcher, y: Tensor) -> Tensor | None:
    found = matcher.first(y, ("div", "terms", ("reduce add", "terms")))
    shifted = found and matcher.first(found["terms"], ("exp", ("sub", "x", ("reduce max", "x"))))
    if not (found and shifted):
        return None
    total, largest = y.operands[1].op, found["terms"].operands[0].operands[1].op
    assert isinstance(total, nn.ReduceOp) and isinstance(largest, nn.ReduceOp)
    return foreign("Softmax", shifted["x"], axis=total.axis) if total.axis == largest.axis else None


def _bare_norm(matcher: Matcher, y: Tensor) -> Tensor | None:
    """Over the last axes. Its scale is ones, until `_affine_norm` finds the real one."""
    deviation = ("sqrt", ("add", "variance", "epsilon"))
    for pattern in (("div", "x", deviation), ("mul", "x", ("div", 1, deviation))):
        for found in matcher.all(y, pattern):
            x, epsilon, variance = found["x"], matcher.number(found["epsilon"]), matcher.mean(found["variance"])
            if epsilon is None or not variance or x.spec != y.spec:
                continue
            square, axes = matcher.first(variance[0], ("mul", "x", "x"), ("pow", "x", 2)), variance[1]
            if not square or square["x"].value is not x.value or axes != set(range(min(axes), x.rank)):
                continue
            kind = "RMSNormalization"
            centered = matcher.first(x, ("sub", "x", "mean"))
            mean = matcher.mean(centered["mean"]) if centered else None
            if centered and mean and (mean[0].value, mean[1]) == (centered["x"].value, axes):
                kind, x = "LayerNormalization", centered["x"]
            ones = y.builder.constant(1).broadcast_to(x.shape[min(axes) :])
            return foreign(kind, x, ones, axis=min(axes), epsilon=epsilon)
    return None


def _is_bare(matcher: Matcher, norm: Tensor) -> bool:
    if kind_of(norm) not in ("LayerNormalization", "RMSNormalization") or len(norm.operands) > 2:
        return False
    return isinstance((scale := norm.operands[1]).op, nn.BroadcastOp) and matcher.number(scale.operands[0]) == 1


def _affine_norm(matcher: Matcher, y: Tensor) -> Tensor | None:
    for pattern in (("mul", "norm", "vector"), ("add", "norm", "vector")):
        for found in matcher.all(y, pattern):
            norm, vector = found["norm"], found["vector"]
            takes_bias = kind_of(norm) == "LayerNormalization" and len(norm.operands) == 2
            if _is_bare(matcher, norm) if pattern[0] == "mul" else takes_bias:
                axis = options_of(norm)["axis"]
                if varies_only_along(vector, norm, range(axis, norm.rank)):
                    kept = norm.operands[: 1 if pattern[0] == "mul" else 2]
                    return y.builder.like(norm.op, *kept, vector.reshape(*norm.shape[axis:]))
    return None


def _vectors(y: Tensor, *factors: Tensor) -> list[Tensor] | None:
    """These as vectors, if each has one number for each channel."""
    if y.rank < 2 or not all(varies_only_along(factor, y, _CHANNELS) for factor in factors):
        return None
    return [factor.reshape(y.shape[1]) for factor in factors]


def _group_norm(matcher: Matcher, y: Tensor) -> Tensor | None:
    for found in matcher.all(y, ("add", ("mul", "norm", "scale"), "bias")):
        norm = behind_reshape(found["norm"])
        if not (_is_bare(matcher, norm) and kind_of(norm) == "LayerNormalization" and found["norm"].spec == y.spec):
            continue
        options, groups = options_of(norm), norm.shape[1] if norm.rank > 2 else None
        is_grouped = isinstance(groups, int) and y.rank > 2 and norm.shape[0] == y.shape[0] and y.shape[1] % groups == 0
        if options["axis"] == 2 and is_grouped and (vectors := _vectors(y, found["scale"], found["bias"])):
            ungrouped = behind_reshape(norm.operands[0])
            x = ungrouped if ungrouped.spec == y.spec else norm.operands[0].reshape(*y.shape)
            if groups == y.shape[1]:
                return foreign("InstanceNormalization", x, *vectors, epsilon=options["epsilon"])
            return foreign("GroupNormalization", x, *vectors, epsilon=options["epsilon"], num_groups=groups)
    return None


def _batch_norm(matcher: Matcher, y: Tensor) -> Tensor | None:
    for found in matcher.all(y, ("add", ("mul", ("sub", "x", "mean"), "factor"), "bias")):
        factor = found["factor"]
        while isinstance(factor.op, nn.ReshapeOp):
            factor = factor.operands[0]
        for parts in matcher.all(factor, ("div", "scale", ("sqrt", ("add", "variance", "epsilon")))):
            epsilon, scale, variance = matcher.number(parts["epsilon"]), parts["scale"], parts["variance"]
            vectors = _vectors(y, found["factor"], found["bias"], found["mean"])
            shapes_fit = found["x"].spec == y.spec and scale.spec == variance.spec == factor.spec
            if vectors and shapes_fit and epsilon is not None:
                operands = scale.reshape(y.shape[1]), *vectors[1:], variance.reshape(y.shape[1])
                return foreign("BatchNormalization", found["x"], *operands, epsilon=epsilon)
    return None


def _conv_bias(matcher: Matcher, y: Tensor) -> Tensor | None:
    for found in matcher.all(y, ("add", "conv", "bias")):
        conv = found["conv"]
        is_alone = kind_of(conv) == "Conv" and len(conv.operands) == 2 and conv.value.has_one_use()
        if is_alone and (bias := _vectors(conv, found["bias"])):
            return y.builder.like(conv.op, *conv.operands, *bias)
    return None


def _float_product(y: Tensor) -> list[Tensor] | None:
    """The operands of a matmul of two batches of float32 matrices."""
    op = y.op
    if not isinstance(op, lowfp.ScaledMatmulOp) or len(op.operands) > 2 or op.accumulator.is_modelled:
        return None
    are_plain = all(spec.element is F32 and not isinstance(spec, QuantizedSpec) for spec in op.operand_specs)
    are_plain &= all(spec.size != 0 for spec in op.operand_specs)
    return y.operands if are_plain and {spec.shape[:-2] for spec in op.operand_specs} == {y.shape[:-2]} else None


def _attention(matcher: Matcher, y: Tensor) -> Tensor | None:
    if not (mixed := _float_product(y)) or y.rank not in (3, 4):
        return None
    weights, values = mixed
    if kind_of(weights) != "Softmax" or options_of(weights)["axis"] != y.rank - 1 or not weights.value.has_one_use():
        return None
    for scaled in ("product", ("mul", "product", "factor"), ("div", "product", "divisor")):
        for pattern in (scaled, ("add", scaled, "mask"), ("select", "mask", scaled, -math.inf)):
            for found in matcher.all(weights.operands[0], pattern):
                factor, divisor = (
                    matcher.number(found[name]) if name in found else 1 for name in ("factor", "divisor")
                )
                scores = _float_product(found["product"])
                if scores and factor and divisor and factor / divisor > 0 and found["product"].spec == weights.spec:
                    operands = [scores[0], _keys(scores[1]), values]
                    if (mask := found.get("mask")) is not None:
                        # onnxruntime broadcasts a mask only over batches and heads.
                        mask = mask.with_rank(y.rank)
                        operands.append(mask.broadcast_to((*mask.shape[:-2], *weights.shape[-2:])))
                    return _with_heads(operands, factor / divisor, y)
    return None


def _keys(transposed: Tensor) -> Tensor:
    if not isinstance(op := transposed.op, nn.TransposeOp):
        return transposed.move_axis(-1, -2)
    return transposed.operands[0].transpose(*op.order[:-2], op.order[-1], op.order[-2])


def _with_heads(operands: list[Tensor], scale: float, y: Tensor) -> Tensor:
    heads = [x if y.rank == 4 else x.unsqueeze(1) for x in operands]
    spec = y.spec if y.rank == 4 else y.spec.resized(0, y.shape[0], 1)
    return foreign("Attention", *heads, spec=spec, scale=float(scale)).reshape(*y.shape)


RULES: tuple[Rule, ...] = (
    _activation,
    _softmax,
    _bare_norm,
    _affine_norm,
    _group_norm,
    _batch_norm,
    _conv_bias,
    _attention,
)
