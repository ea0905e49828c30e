"""The gradient rule of each primitive: an operand's gradient, from the gradient `g` of the result `y`."""

import math
from collections.abc import Callable
from functools import reduce

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Shape
from lowfp_compiler.shapes.spec import Part, Spec

_STRAIGHT_THROUGH = (
    lowfp.QuantizeOp | lowfp.DequantizeOp | lowfp.AssembleOp | lowfp.PartOp | lowfp.EncodeOp | lowfp.DecodeOp
)

# One rule for each operand, which takes g, y and the operands. A tie of min or max goes to the second.
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], ...]] = {
    "copy": (lambda g, y, a: g,),
    "cast": (lambda g, y, a: g,),
    "neg": (lambda g, y, a: -g,),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y)),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
    "max": (lambda g, y, a, b: (a > b).select(g, 0), lambda g, y, a, b: (a > b).select(0, g)),
    "min": (lambda g, y, a, b: (a < b).select(g, 0), lambda g, y, a, b: (a < b).select(0, g)),
    "select": (lambda g, y, c, a, b: g, lambda g, y, c, a, b: c.select(g, 0), lambda g, y, c, a, b: c.select(0, g)),
    "abs": (lambda g, y, a: a.eq(0).select(0, (a < 0).select(-g, g)),),
    "sqrt": (lambda g, y, a: g / (2 * y),),
    # Avoid 0 * inf: inside a sigmoid, exp overflows exactly where the incoming gradient is 0.
    "exp": (lambda g, y, a: g.eq(0).select(g, g * y),),
    "expm1": (lambda g, y, a: g * (y + 1),),
    "log": (lambda g, y, a: g / a,),
    "log1p": (lambda g, y, a: g / (a + 1),),
    "erf": (lambda g, y, a: g * (2 / math.sqrt(math.pi) * (-(a * a)).exp()),),
    "tanh": (lambda g, y, a: g * (1 - y * y),),
    "sin": (lambda g, y, a: g * a.apply("cos", a),),
    "cos": (lambda g, y, a: -g * a.apply("sin", a),),
    "atan": (lambda g, y, a: g / (1 + a * a),),
    "pow": (
        lambda g, y, a, b: b.eq(0).select(0, g * b * a.apply("pow", a, b - 1)),
        lambda g, y, a, b: a.eq(0).select(0, g * y * a.log()),
    ),
}


def flows(op: nn.TensorOp) -> list[int]:
    """The indices of the operands that get a gradient. Integers, scales, floor, ceil and round pass none on."""

    def is_real(spec: Spec) -> bool:
        return isinstance(spec.element, Format) or spec.element.is_float

    is_scales = isinstance(op, lowfp.PartOp) and op.named != Part.CODES
    if not is_real(op.spec) or is_scales or nn.is_function(op, "floor", "ceil", "round"):
        return []
    return [0] if isinstance(op, _STRAIGHT_THROUGH) else [n for n, spec in enumerate(op.operand_specs) if is_real(spec)]


def operand_gradient(y: Tensor, index: int, g: Tensor) -> Tensor:
    operand = y.op.operand_specs[index]
    return _summed_to(_rule(y, index, g), operand.shape).cast(nn.gradient_element(operand.element))


def _summed_to(g: Tensor, shape: Shape) -> Tensor:
    """Sums `g` over the axes along which an operand of this shape was broadcast."""
    extra = g.rank - len(shape)
    return g.sum([axis for axis in range(g.rank) if axis < extra or shape[axis - extra] == 1]).reshape(*shape)


def _rule(y: Tensor, index: int, g: Tensor) -> Tensor:
    op, operands = y.op, y.operands
    match op:
        case nn.FunctionOp() if op.function in _FUNCTIONS:
            return _FUNCTIONS[op.function][index](g, y, *operands)
        case nn.MatmulOp(routed=True):
            return _routed_matmul(op, index, g, *operands)
        case nn.MatmulOp():
            return _matmul(op, index, g, *operands)
        case nn.ReduceOp(by="add"):
            return g.broadcast_to(op.source.shape)
        case nn.ReduceOp(by="max" | "min"):
            is_chosen = operands[0].eq(y)
            return is_chosen.select(g / is_chosen.cast(g.element).sum(op.axis), 0)
        case nn.ScanOp(by="add"):
            return g.scan("add", op.axis, op.exclusive, not op.reverse)
        case nn.ScatterOp() if op.by is not nn.Reduction.MUL:
            return _scatter(op, index, g, y)
        case nn.BroadcastOp():
            return g
        case nn.ReshapeOp():
            return g.reshape(*op.source.shape)
        case nn.TransposeOp():
            return g.transpose(*map(op.order.index, range(g.rank)))
        case nn.ConcatOp():
            return g.slice(op.axis, op.starts[index], operands[index].shape[op.axis])
        case nn.PadOp() if index == 0:
            return g.pad(op.axis, -op.before, -op.after)
        case nn.SliceOp() if op.step:
            return _slice(op, g)
        case nn.WindowOp():
            return _window(op, g)
        case nn.RepeatOp():
            whole = g.pad(op.axis, 0, op.old_size * op.times - op.new_size)
            return whole.reshape(*g.spec.resized(op.axis, op.old_size, op.times).shape).sum(op.axis + 1, keepdims=False)
        case nn.GatherOp():
            return _gather(op, g, operands[1])
        case _ if isinstance(op, _STRAIGHT_THROUGH):
            return g
    what = f"{op.name} by {op.by}" if isinstance(op, nn.ReduceOp | nn.ScanOp | nn.ScatterOp) else op.name
    raise y.builder.error(f"there is no gradient rule for {what}; freeze the weights that come before it")


def _matmul(op: nn.MatmulOp, index: int, g: Tensor, left: Tensor, right: Tensor) -> Tensor:
    def rows(x: Tensor) -> Tensor:
        return x.reshape(dims.product(x.shape[:-1]), x.shape[-1]) if right.rank == 2 else x

    operands = (g, right.move_axis(-1, -2)) if index == 0 else (rows(left).move_axis(-1, -2), rows(g))
    return g.builder.emit(nn.MatmulOp, *operands, product=op.product, gradient_of=index)


def _routed_matmul(op: nn.MatmulOp, index: int, g: Tensor, left: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
    """An expert's gradient takes all rows, with zeros for those that went to another."""
    builder, settings = g.builder, {"product": op.product, "gradient_of": index}
    if index == 0:
        return builder.emit(nn.MatmulOp, g, stack.move_axis(1, 2), experts, spec=None, routed=True, **settings)
    outer, (count, depth, columns) = g.shape[:-1], stack.shape
    rows = dims.product(outer)
    is_own = experts.broadcast_to(outer).reshape(rows, 1).eq(builder.iota(count).reshape(count, 1, 1))
    inputs = left.broadcast_to((*outer, depth)).reshape(1, rows, depth).move_axis(1, 2)
    return builder.emit(nn.MatmulOp, inputs, is_own.select(g.reshape(rows, columns), 0), spec=None, **settings)


def _window(op: nn.WindowOp, g: Tensor) -> Tensor:
    """Adds up what each element got in the windows that hold it. Taps that no two windows share are moved together."""
    axis, together = op.axis, op.step if op.dilation == 1 else 1
    terms = []
    for first in range(0, op.size, together):
        taps = g.slice(axis + 1, first, count := min(together, op.size - first)).pad(axis + 1, 0, op.step - count)
        line, start = taps.reshape(*op.source.resized(axis, op.new_size * op.step).shape), first * op.dilation
        terms.append(line.pad(axis, start, op.old_size - start - line.shape[axis]))
    return reduce(Tensor.__add__, terms)


def _slice(op: nn.SliceOp, g: Tensor) -> Tensor:
    axis, count, step, start = op.axis, op.new_size, abs(op.step), op.start
    if op.step < 0:
        g, start = g.slice(axis, count - 1, count, -1), start - (count - 1) * step
    return g.spread(axis, step).pad(axis, start, op.old_size - start - count * step)


def _scatter(op: nn.ScatterOp, index: int, g: Tensor, y: Tensor) -> Tensor:
    builder, axis, (data, indices, updates) = g.builder, op.axis, y.operands

    def at_updates(x: Tensor) -> Tensor:
        return x.gather(indices.broadcast_to(updates.shape), axis, pointwise=True)

    if op.by is nn.Reduction.ADD:
        return g if index == 0 else at_updates(g)
    if op.by is None:
        # Of the updates to one place only the last counts.
        numbers = composites.positions(updates, axis).broadcast_to(updates.shape)
        last = builder.constant(-1, I64).broadcast_to(y.shape).scatter(indices, numbers, axis)
        return (last < 0).select(g, 0) if index == 0 else at_updates(last).eq(numbers).select(at_updates(g), 0)
    # The values that tie for a minimum or maximum share its gradient.
    is_kept, is_chosen = data.eq(y), updates.eq(at_updates(y))
    each = g / is_kept.cast(g.element).scatter(indices, is_chosen.cast(g.element), axis, "add")
    return is_kept.select(each, 0) if index == 0 else is_chosen.select(at_updates(each), 0)


def _gather(op: nn.GatherOp, g: Tensor, indices: Tensor) -> Tensor:
    """A gather's gradient is a scatter-add. It is built from one-hot rows, so repeated indices add in a fixed order."""
    builder, axis, size, source = g.builder, op.axis, op.old_size, op.source
    indices = (indices < 0).select(indices + size, indices)
    if op.pointwise:
        places = builder.iota(size).reshape(size, *(1,) * (g.rank - axis - 1))
        summed = indices.unsqueeze(axis + 1).eq(places).select(g.unsqueeze(axis + 1), 0).sum(axis, keepdims=False)
        for other, length in enumerate(source.shape):
            summed = summed.pad(other, 0, length - summed.shape[other])
        return summed
    count, others = indices.spec.size, source.resized(axis)
    one_hot = builder.iota(size).unsqueeze(1).eq(indices.reshape(1, count)).cast(g.element)
    rows = g.reshape(*source.resized(axis, count).shape).move_axis(axis, 0).reshape(count, others.size)
    return builder.emit(nn.MatmulOp, one_hot, rows, gradient_of=1).reshape(size, *others.shape).move_axis(0, axis)
