"""Writes each op of a lowered graph as `linalg` and `tensor` ops."""

from collections.abc import Callable, Sequence

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.exports.foreign import ForeignOp
from lowfp_compiler.exports.linalg import scalars
from lowfp_compiler.exports.linalg.lowering import refusal
from lowfp_compiler.exports.linalg.text import FunctionText, Value, names, tensor_type, with_types
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec, axis_groups


def translate(f: FunctionText, op: nn.TensorOp, operands: list[Value]) -> Value:
    spec, x = op.spec, operands[0] if operands else Value("", "")
    if spec.size == 0:
        return f.empty(spec)
    match op:
        case nn.ConstantOp():
            return _computed(f, spec, lambda: f.constant(op.value, spec.element))
        case nn.SizeOp():
            return _computed(f, spec, lambda: _as_i64(f, op.value))
        case nn.IotaOp():
            return _computed(f, spec, lambda index: _as_i64(f, index))
        case nn.FunctionOp():
            element = op.operand_specs[-1].element
            return _elementwise(f, op, operands, lambda *xs: scalars.apply(f, op.function, element, spec.element, *xs))
        case lowfp.DecodeOp():
            return _elementwise(f, op, operands, lambda code: f.convert("arith.extf", code, "f32"))
        case ForeignOp() if any(each.size == 0 for each in op.operand_specs):
            return f.filled(spec, 0)
        case ForeignOp():
            return (
                _batched_matmul(f, op, *operands) if op.named == "matmul" and spec.rank > 2 else _named(f, op, operands)
            )
        case nn.ReduceOp():
            return _reduce(f, op, x)
        case nn.BroadcastOp():
            return _elementwise(f, op, operands, lambda each: each)
        case nn.TransposeOp():
            empty = with_types([f.empty(spec)])
            text = f"linalg.transpose ins({with_types([x])}) outs({empty}) permutation = {list(op.order)}"
            return f.op(text, tensor_type(spec))
        case nn.ReshapeOp():
            return _reshape(f, x, op.source, spec)
        case nn.ConcatOp():
            types = ", ".join(piece.type for piece in operands)
            return f.op(
                f"tensor.concat dim({op.axis}) {names(operands)} : ({types}) -> {tensor_type(spec)}", tensor_type(spec)
            )
        case nn.PadOp():
            return _pad(f, op, *operands)
        case nn.SliceOp() if op.step > 0:
            return _slice(f, x, spec, op.axis, op.start, op.step)
        case nn.SliceOp():
            return _moved(f, op, x, lambda index: op.start + index * op.step)
        case nn.RepeatOp():
            return _moved(f, op, x, lambda index: index // op.times)
        case nn.WindowOp():
            return _moved(f, op, x, lambda place, tap: place * op.step + tap * op.dilation)
        case nn.GatherOp():
            return _gather(f, op, *operands)
    raise refusal(op, op.name)


def _loops(count: int, first: int = 0) -> list[str]:
    return [f"d{loop}" for loop in range(first, first + count)]


def _broadcast(shape: Sequence[Dim], to: Sequence[Dim]) -> list[str]:
    """The indices of an operand, in the loops of a result with the shape `to`."""
    first = len(to) - len(shape)
    return ["0" if size == 1 and to[loop] != 1 else f"d{loop}" for loop, size in enumerate(shape, first)]


def _without_broadcast_axes(f: FunctionText, x: Value, spec: Spec, indices: list[str]) -> tuple[Value, list[str]]:
    """Compilers fuse and vectorize an op best if it has no constant indices."""
    kept = [axis for axis, index in enumerate(indices) if index != "0"]
    smaller = Spec(tuple(spec.shape[axis] for axis in kept), spec.element)
    return _reshape(f, x, spec, smaller), [indices[axis] for axis in kept]


def _elementwise(f: FunctionText, op: nn.TensorOp, operands: list[Value], body: Callable[..., Value]) -> Value:
    shape, pairs = op.spec.shape, zip(operands, op.operand_specs, strict=True)
    inputs = [_without_broadcast_axes(f, x, spec, _broadcast(spec.shape, shape)) for x, spec in pairs]
    return f.generic([*inputs, (f.empty(op.spec), _loops(len(shape)))], "p" * len(shape), lambda *xs: body(*xs[:-1]))


def _computed(f: FunctionText, spec: Spec, element: Callable[..., Value]) -> Value:
    """`element` takes the index along each axis."""
    output = f.empty(spec), _loops(spec.rank)
    return f.generic([output], "p" * spec.rank, lambda _: element(*map(f.index, range(spec.rank))))


def _as_i64(f: FunctionText, dim: Dim) -> Value:
    return f.convert("arith.index_cast", f.size(dim), "i64")


def _moved(f: FunctionText, op: nn.AxisOp, x: Value, source_index: Callable[..., Dim]) -> Value:
    """A view whose new axes give an index along the old one."""
    stop = op.axis + 1 + op.spec.rank - op.source.rank

    def element(*index: Dim) -> Value:
        return f.extract(x, list(map(f.size, [*index[: op.axis], source_index(*index[op.axis : stop]), *index[stop:]])))

    return _computed(f, op.spec, element)


def _gather(f: FunctionText, op: nn.GatherOp, x: Value, indices: Value) -> Value:
    """An index that is out of range reads the nearest element, since a read outside a tensor is undefined."""
    rank, count = op.spec.rank, op.operand_specs[1].rank
    first, stop = (op.axis, op.axis + 1) if op.pointwise else (op.axis, op.axis + count)

    def element(index: Value, _: Value) -> Value:
        zero, size = f.constant(0, I64), _as_i64(f, op.old_size)
        if op.wraps:
            is_negative = f.compare("arith.cmpi", "slt", index, zero)
            index = f.plain("arith.select", is_negative, f.plain("arith.addi", index, size), index)
        index = f.plain("arith.maxsi", f.plain("arith.minsi", index, _as_i64(f, op.old_size - 1)), zero)
        before, after = ([f.size(f.index(axis)) for axis in axes] for axes in (range(first), range(stop, rank)))
        return f.extract(x, [*before, f.convert("arith.index_cast", index, "index"), *after])

    operands = (indices, _loops(count, 0 if op.pointwise else first)), (f.empty(op.spec), _loops(rank))
    return f.generic(operands, "p" * rank, element)


def _slice(f: FunctionText, x: Value, spec: Spec, axis: int, start: Dim, step: int = 1) -> Value:
    starts, steps = (
        [value if each == axis else other for each in range(spec.rank)] for value, other in ((start, 0), (step, 1))
    )
    lists = " ".join(f"[{f.listed(sizes)}]" for sizes in (starts, spec.shape, steps))
    return f.op(f"tensor.extract_slice {x.name}{lists} : {x.type} to {tensor_type(spec)}", tensor_type(spec))


def _pad(f: FunctionText, op: nn.PadOp, x: Value, fill: Value) -> Value:
    """Negative padding is a slice afterwards."""
    before, after = (dims.maximum(amount, 0) for amount in (op.before, op.after))
    padded, scalar = op.source.resized(op.axis, before + op.old_size + after), f.extract(fill, [])
    low, high = (f.listed([amount * (axis == op.axis) for axis in range(padded.rank)]) for amount in (before, after))
    result = f.op(f"tensor.pad {x.name} low[{low}] high[{high}] {{", tensor_type(padded))
    with f.region([f.fresh("index") for _ in padded.shape]):
        f.line(f"tensor.yield {with_types([scalar])}")
    f.line(f"}} : {x.type} to {result.type}")
    return result if padded == op.spec else _slice(f, result, op.spec, op.axis, before - op.before)


def _reshape(f: FunctionText, x: Value, old: Spec, new: Spec) -> Value:
    """Merges each run of axes, and splits it again."""
    groups = axis_groups(old.shape, new.shape) if old.rank and new.rank else []
    sides = [[pair[side] for pair in groups] for side in (0, 1)]
    merged, unsplit = (
        Spec(tuple(dims.product(spec.shape[axis] for axis in run) for run in runs), old.element)
        for spec, runs in zip((old, new), sides, strict=True)
    )
    if merged.rank < old.rank:
        x = f.convert("tensor.cast", x, tensor_type(old if groups else Spec((1,) * old.rank, old.element)))
        result = _collapsed_type(old, sides[0])
        x = f.op(f"tensor.collapse_shape {x.name} {list(map(list, sides[0]))} : {x.type} into {result}", result)
    if unsplit.rank == new.rank:
        return f.convert("tensor.cast", x, tensor_type(new))
    whole = new if groups else Spec((1,) * new.rank, new.element)
    x = f.convert("tensor.cast", x, _collapsed_type(new, sides[1]))
    lists = f"{list(map(list, sides[1]))} output_shape [{f.listed(whole.shape)}]"
    x = f.op(f"tensor.expand_shape {x.name} {lists} : {x.type} into {tensor_type(whole)}", tensor_type(whole))
    return f.convert("tensor.cast", x, tensor_type(new))


def _collapsed_type(spec: Spec, runs: Sequence[range]) -> str:
    """MLIR wants a run's size unknown if that of any of its axes is, even beside a 0."""
    sizes = [[spec.shape[axis] for axis in run] for run in runs]
    shape = (next((size for size in run if not isinstance(size, int)), dims.product(run)) for run in sizes)
    return tensor_type(Spec(tuple(shape), spec.element))


def _reduce(f: FunctionText, op: nn.ReduceOp, x: Value) -> Value:
    rank, kept, element = op.source.rank, op.source.resized(op.axis), op.spec.element
    output = f.filled(kept, op.identity), [loop for axis, loop in enumerate(_loops(rank)) if axis != op.axis]
    loops = "".join("r" if axis == op.axis else "p" for axis in range(rank))
    total = f.generic([(x, _loops(rank)), output], loops, lambda *xs: scalars.apply(f, op.by, element, element, *xs))
    return _reshape(f, total, kept, op.spec)


def _named(f: FunctionText, op: ForeignOp, operands: list[Value]) -> Value:
    settings = ", ".join(f"{key} = dense<{list(sizes)}> : tensor<2xi64>" for key, sizes in op.options)
    name, zeros = f"{op.named} {{{settings}}}" if settings else op.named, f.filled(op.spec, 0)
    return f.op(f"linalg.{name} ins({with_types(operands)}) outs({with_types([zeros])}) -> {zeros.type}", zeros.type)


def _batched_matmul(f: FunctionText, op: ForeignOp, left: Value, right: Value) -> Value:
    (a, b), batch, element = op.operand_specs, op.spec.shape[:-2], op.spec.element
    row, column, k = _loops(3, len(batch))
    inputs = [
        _without_broadcast_axes(f, x, spec, [*_broadcast(spec.shape[:-2], batch), *matrix])
        for x, spec, matrix in ((left, a, (row, k)), (right, b, (k, column)))
    ]

    def add_product(a: Value, b: Value, total: Value) -> Value:
        product = scalars.apply(f, "mul", element, element, *(f.convert("arith.extsi", x, total.type) for x in (a, b)))
        return scalars.apply(f, "add", element, element, total, product)

    return f.generic([*inputs, (f.filled(op.spec, 0), _loops(op.spec.rank))], "p" * op.spec.rank + "r", add_product)
