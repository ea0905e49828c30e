"""Reductions, softmax and the norms."""

import math
from collections.abc import Callable

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.nn.compute import Reduction
from lowfp_compiler.formats.wide import F32, F64, I32, I64
from lowfp_compiler.frontends.onnx import computed_axes
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims


def _log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    top = x.max(axes)
    shift = (abs(top) < math.inf).select(top, 0)
    return (x - shift).exp().sum(axes).log() + shift


def _in_floats(x: Tensor) -> Tensor:
    return x if x.is_float else x.cast(F64)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceSum": Tensor.sum,
    "ReduceMean": Tensor.mean,
    "ReduceMax": Tensor.max,
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceL1": lambda x, axes: abs(x).sum(axes),
    "ReduceL2": lambda x, axes: _in_floats((x * x).sum(axes)).sqrt(),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceLogSum": lambda x, axes: _in_floats(x.sum(axes)).log(),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_in_floats(x), axes),
}


@decomposes(*_REDUCTIONS)
def reduction(node: Node) -> Tensor:
    x = node[0]
    if node.is_computed(1):
        node.attr("noop_with_empty_axes", 0)
        return computed_axes.reduced(node, x.widened(), node[1], _REDUCTIONS[node.op_type]).cast(x.element)
    is_empty = node.optional(1) is not None and node[1].spec.size == 0
    axes = [x.axis(axis) for axis in ([] if is_empty else node.ints("axes", 1, []))]
    if not node.attr("noop_with_empty_axes", 0):
        axes = axes or list(range(x.rank))
    result = _REDUCTIONS[node.op_type](x.widened(), axes).cast(x.element)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return result if node.attr("keepdims", 1) else result.reshape(*kept)


def _arg_extreme(x: Tensor, by: str, axis: int, last: bool) -> Tensor:
    is_best = x.eq(x.reduce(by, axis)) | x.is_nan()
    candidates = is_best.select(composites.positions(x, axis), -1 if last else I64.largest)
    return candidates.reduce("max" if last else "min", axis)


@decomposes("ArgMax", "ArgMin")
def arg_extreme(node: Node) -> Tensor:
    x = node[0].widened()
    axis = x.axis(node.attr("axis", 0))
    found = _arg_extreme(x, node.op_type[3:].lower(), axis, bool(node.attr("select_last_index", 0)))
    return found if node.attr("keepdims", 1) else found.reshape(*x.spec.resized(axis).shape)


def _as_ordered_integers(x: Tensor) -> Tensor:
    """NaN is above infinity, where negating the floats would leave it, and the two zeros are equal."""
    integer = I64 if x.element is F64 else I32
    magnitude = abs(x).bitcast(integer)
    return x.is_nan().select(integer.largest, (x < 0).select(-magnitude, magnitude))


def descending_keys(x: Tensor) -> Tensor:
    """Integers in the opposite order."""
    keys = _as_ordered_integers(x) if x.is_float else x
    return keys ^ (-1 if keys.element.lowest < 0 else keys.element.largest)


@decomposes("TopK")
def top_k(node: Node) -> tuple[Tensor, Tensor]:
    x, (count, *others) = node[0], node.sizes(1) or [-1]
    if others or dims.at_least(-1, count):
        raise node.error("takes one count, which cannot be negative")
    # Sorted results serve for unsorted ones too.
    node.attr("sorted", 1)
    axis, keys = x.axis(node.attr("axis", -1)), x.widened()
    if not node.attr("largest", 1):
        keys = descending_keys(keys)
    indices = keys.move_axis(axis, -1).top_k(count).move_axis(-1, axis)
    return x.gather(indices, axis, pointwise=True), indices


@decomposes("CumSum", "CumProd")
def cumulative(node: Node) -> Tensor:
    x, by = node[0], "add" if node.op_type == "CumSum" else "mul"
    exclusive, reverse = bool(node.choice("exclusive", 0, 1)), bool(node.attr("reverse", 0))
    return computed_axes.along_axis(node, 1, x.rank, x.rank, lambda axis: x.scan(by, axis, exclusive, reverse))


def _log_sum_exp_below_zero(shifted: Tensor, axis: int) -> Tensor:
    """Where the largest term is 1, log1p of the others keeps a log-probability near 0 from rounding to it."""
    x = shifted.widened()
    others = x.eq(0).select(0, x.exp()).sum(axis) + (x.eq(0).cast(x.element).sum(axis) - 1)
    return x.apply("log1p", others).cast(shifted.element)


def _behind_casts(x: Tensor) -> Tensor:
    return _behind_casts(x.operands[0]) if nn.is_function(x.op, "cast") and x.operands[0].is_float else x


@decomposes("Log")
def log(node: Node) -> Tensor:
    """Gives the log in a spelled-out LogSoftmax the accuracy of the op itself."""
    total = _behind_casts(node[0])
    if isinstance(total.op, nn.ReduceOp) and total.op.by == Reduction.ADD:
        terms = _behind_casts(total.operands[0])
        shifted = _behind_casts(terms.operands[0]) if nn.is_function(terms.op, "exp") else terms
        if shifted is not terms and nn.is_function(shifted.op, "sub"):
            x, top = map(_behind_casts, shifted.operands)
            is_max = isinstance(top.op, nn.ReduceOp) and (top.op.by, top.op.axis) == ("max", total.op.axis)
            if is_max and _behind_casts(top.operands[0]).value is x.value:
                return _log_sum_exp_below_zero(terms.operands[0], total.op.axis).cast(node[0].element)
    return node[0].log()


@decomposes("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node) -> Tensor:
    x = node[0]
    axis = x.axis(node.attr("axis", -1 if node.opset >= 13 else 1))
    if node.opset < 13:
        x = x.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))
    if node.op_type == "Softmax":
        result = composites.softmax(x, axis)
    elif node.op_type == "LogSoftmax":
        shifted = x - x.max(axis)
        result = shifted - _log_sum_exp_below_zero(shifted, axis)
    else:
        result = composites.positions(x, axis).eq(_arg_extreme(x, "max", axis, last=False))
    return result.cast(node[0].element).reshape(*node[0].shape)


@decomposes("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(node: Node) -> list[Tensor]:
    x, scale, bias = node[0].widened(), node[1], node.optional(2)
    node.choice("stash_type", 1)
    axes, epsilon = range(x.axis(node.attr("axis", -1)), x.rank), node.attr("epsilon", 1e-5)
    if node.op_type != "LayerNormalization":
        return [(x / composites.root_mean_square(x, axes, epsilon)).cast(scale.element) * scale]
    normal, mean, deviation = composites.standardize(x, axes, epsilon)
    scaled = normal.cast(scale.element) * scale
    return [scaled if bias is None else scaled + bias, mean.cast(F32), (1 / deviation).cast(F32)]


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(vector.spec.size, *(1,) * (x.rank - 2)).cast(x.element)


@decomposes("BatchNormalization")
def batch_norm(node: Node, unbiased: bool = False) -> list[Tensor]:
    """In training mode, ONNX's running variance is the batch's own, and PyTorch's is `unbiased`."""
    x, momentum = node[0].widened(), node.attr("momentum", 0.9)
    scale, bias, mean, variance = (_per_channel(node[position], x) for position in range(1, 5))
    for statistic in (mean, variance):
        # Stored statistics are no parameters. Computed ones may come from some.
        for op in backward_slice(statistic.value, lambda op: isinstance(op, nn.ViewOp) or nn.is_function(op, "cast")):
            if isinstance(op, nn.WeightOp):
                op.frozen = True
    running = []
    if node.attr("training_mode", 0):
        axes = [0, *range(2, x.rank)]
        own_mean, count = x.mean(axes), node.builder.constant(dims.product(x.shape[a] for a in axes), x.element)
        own_variance = ((x - own_mean) * (x - own_mean)).mean(axes)
        for old, new in (
            (node[3], own_mean),
            (node[4], own_variance * (count / (count - 1)) if unbiased else own_variance),
        ):
            moved = old * momentum + new.reshape(*old.shape).cast(old.element) * (1 - momentum)
            running.append(node.in_training(old, moved, updates=True))
        mean, variance = (
            node.in_training(a.reshape(*b.shape), b) for a, b in ((mean, own_mean), (variance, own_variance))
        )
    factor = scale / (variance + node.attr("epsilon", 1e-5)).sqrt()
    return [((x - mean) * factor + bias).cast(node[0].element), *running]


@decomposes("InstanceNormalization", "GroupNormalization")
def group_norm(node: Node) -> Tensor:
    x = node[0].widened()
    node.choice("stash_type", 1)
    groups = x.shape[1] if node.op_type == "InstanceNormalization" else node.attr("num_groups")
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * dims.product(x.shape[2:]))
    normal = composites.standardize(grouped, [2], node.attr("epsilon", 1e-5))[0]
    # Before opset 21 a group, not a channel, had the scale and bias.
    normal = normal.reshape(*x.shape) if node[1].shape == x.shape[1:2] else normal
    result = normal * _per_channel(node[1], normal) + _per_channel(node[2], normal)
    return result.reshape(*x.shape).cast(node[0].element)


@decomposes("LpNormalization")
def lp_norm(node: Node) -> Tensor:
    x, axis = node[0].widened(), node.attr("axis", -1)
    norm = (x * x).sum(axis).sqrt() if node.choice("p", 2, 1) == 2 else abs(x).sum(axis)
    return norm.eq(0).select(0, x / norm).cast(node[0].element)


@decomposes("LRN")
def local_response_norm(node: Node) -> Tensor:
    x, size = node[0].widened(), node.attr("size")
    squares = (x * x).pad(1, (size - 1) // 2, size // 2).window(1, size).sum(2, keepdims=False)
    base = node.attr("bias", 1.0) + node.attr("alpha", 1e-4) / size * squares
    return (x / x.apply("pow", base, node.attr("beta", 0.75))).cast(node[0].element)
