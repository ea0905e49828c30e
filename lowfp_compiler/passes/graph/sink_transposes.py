"""`sink-transposes`: moves transposes past elementwise ops and quantization, until they meet and cancel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import TensorRewrite, apply_pattern, constant_values, tidy, widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import QuantizedSpec


class SinkTransposes(CompilerPass):
    """A convolution works channels-last, between two transposes; this keeps a CNN channels-last."""

    name = "sink-transposes"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)

    def transform(self, program: Program) -> None:
        graph = program.main
        apply_pattern(graph, SinkTranspose(graph))
        tidy(graph)


def _feature_maps(graph: nn.GraphOp) -> set[SSAValue]:
    """The values that come from a convolution or a pool, with no other matmul in between.

    Only among these, and those that lead to one, do transposes move past quantization and ops along an axis.
    Elsewhere they have nothing to cancel, and moving them would keep `shard` from splitting quantized attention.
    """
    found: set[SSAValue] = set()
    for op in graph.ops:
        follows = not (isinstance(op, nn.MatmulBaseOp) or found.isdisjoint(op.operands))
        if follows or isinstance(op, nn.ConvOp | nn.WindowOp):
            found.update(op.results)
    return found


def _values_from_sizes(graph: nn.GraphOp) -> set[SSAValue]:
    """The constants, and the values that vary only with symbolic sizes."""
    found: set[SSAValue] = set()
    for op in graph.ops:
        if not isinstance(op, nn.InputOp) and found.issuperset(op.reads):
            found.update(op.results)
    return found


def _works_in_any_layout(op: nn.TensorOp) -> bool:
    if isinstance(op, nn.GatherOp):
        return not op.pointwise and op.operand_specs[1].rank == 1
    moves = isinstance(op, nn.ElementwiseOp | nn.AxisOp) and not isinstance(op, nn.WindowOp)
    quantizes = isinstance(op, lowfp.QuantizeOp | lowfp.DequantizeOp | lowfp.AssembleOp | lowfp.PartOp)
    # Random draws follow an element's index.
    return (moves or quantizes) and not getattr(op, "key", None)


def _wanted_orders(graph: nn.GraphOp, from_sizes: set[SSAValue]) -> dict[SSAValue, tuple[int, ...]]:
    """The values that lead to a convolution or a pool through ops that work in any layout, with the order it reads."""
    windows = [op.operands[0] for op in graph.ops if isinstance(op, nn.PatchesOp | nn.WindowOp)]
    inputs = [nn.producer(x, behind=lambda op: isinstance(op, nn.PadOp) or widens_exactly(op)) for x in windows]
    wanted = {op.operands[0]: op.order for op in inputs if isinstance(op, nn.TransposeOp)}
    for op in reversed(graph.ops if wanted else []):
        if _works_in_any_layout(op) and (order := wanted.get(op.result)):
            wanted |= {x: order for x in op.operands if x not in from_sizes and spec_of(x).rank == len(order)}
    return wanted


def _seed_transposes(graph: nn.GraphOp, wanted: dict[SSAValue, tuple[int, ...]]) -> set[nn.TensorOp]:
    """Where a feature map leaves an op that needs its own layout, such as a norm, it is transposed and back again.

    The second transpose then sinks to the convolution, and cancels there. Returns those.
    """
    builder, seeds = Builder(graph), set[nn.TensorOp]()
    for value, order in wanted.items():
        op, spec = nn.producer(value), spec_of(value)
        if isinstance(op, nn.SourceOp | nn.TransposeOp | nn.ConvOp) or _works_in_any_layout(op):
            continue
        if spec.size == 1 or isinstance(spec, QuantizedSpec) or not isinstance(op.next_op, nn.TensorOp):
            continue
        users = [(use, cast(nn.TensorOp, use.operation)) for use in value.uses]
        uses = [use for use, user in users if _works_in_any_layout(user) and user.result in wanted]
        builder.anchor, builder.layer_name = op.next_op, op.at
        seed = builder.tensor(value).transpose(*order).transpose(*_inverse(order))
        seeds.add(seed.op)
        for use in uses:
            use.operation.operands[use.index] = seed.value
    return seeds


class SinkTranspose(TensorRewrite[nn.TensorOp]):
    """Merges two transposes, or moves an op's transposes from its operands to its result."""

    root = nn.TensorOp

    def __init__(self, graph: nn.GraphOp, everywhere: bool = False) -> None:
        """With `everywhere`, all values count as feature maps."""
        self.constant, self.from_sizes = constant_values(graph), _values_from_sizes(graph)
        wanted = _wanted_orders(graph, self.from_sizes)
        self.feature_maps = (
            {x for op in graph.ops for x in op.results} if everywhere else _feature_maps(graph) | wanted.keys()
        )
        self.seeds = _seed_transposes(graph, {} if everywhere else wanted)

    def rewrite(self, builder: Builder, op: nn.TensorOp) -> Tensor | None:
        operands = builder.operands(op)
        if isinstance(op, nn.TransposeOp) and isinstance(inner := operands[0].op, nn.TransposeOp):
            if op in self.seeds:
                return None
            return operands[0].operands[0].transpose(*(inner.order[axis] for axis in op.order))
        if isinstance(op, nn.FunctionOp):
            return self._past_elementwise(builder, op)
        if self.feature_maps.isdisjoint(op.results):
            return None
        if isinstance(op, lowfp.DecodeOp) or (isinstance(op, lowfp.EncodeOp) and op.key is None):
            return self._past_elementwise(builder, op)
        if isinstance(op, lowfp.DequantizeOp | lowfp.PartOp):
            return _past_quantization(op, operands[0])
        if isinstance(op, nn.AxisOp) and _works_in_any_layout(op):
            if op.operands[0] in self.constant and not isinstance(op, nn.ConcatOp):
                return None  # A recipe finds an embedding table by its first axis.
            return _past_axis_op(builder, op)
        return None

    def _past_elementwise(self, builder: Builder, op: nn.TensorOp) -> Tensor | None:
        operands = builder.operands(op)
        varying = [x for x in operands if x.value not in self.constant and x.spec.size != 1]
        if op.result in self.feature_maps:
            # The weights of a resize are no constants if its sizes are symbolic, but fit any layout as well.
            varying = [x for x in varying if x.value not in self.from_sizes]
        order = _shared_order(varying, op.spec.rank)
        if order is None:
            return None
        undo = _inverse(order)
        sources = [x.operands[0] if x in varying else _transposed(x, undo) for x in operands]
        if nn.is_function(op, "bitcast"):
            # This cancels the two bitcasts between one ONNX op that gives codes and the next that takes them.
            return sources[0].bitcast(op.spec.element).transpose(*order)
        spec = replace(op.spec, shape=tuple(op.spec.shape[axis] for axis in undo))
        return builder.like(op, *sources, spec=spec).transpose(*order)


def _past_quantization(reader: lowfp.DequantizeOp | lowfp.PartOp, q: Tensor) -> Tensor | None:
    """A quantized tensor cannot be transposed whole, so the transpose moves past the op that reads it as well.

    Each reader gets its own copy of the quantize or assemble, and `tidy` merges the copies.
    """
    builder, op = q.builder, q.op
    if not isinstance(op, lowfp.AssembleOp | lowfp.QuantizeOp) or getattr(op, "key", None) or q.quantized.nested_parts:
        return None
    first, *parts = q.operands
    order = _shared_order([first], q.rank)
    if order is None:
        return None
    undo, spec = _inverse(order), q.quantized
    spec = replace(spec, shape=first.operands[0].shape, block=tuple(spec.block[axis] for axis in undo))
    moved = builder.like(op, first.operands[0], *(_transposed(part, undo) for part in parts), spec=spec)
    result = moved.parts()[reader.named] if isinstance(reader, lowfp.PartOp) else moved.dequantize()
    return result.transpose(*order) if result.rank else result


def _past_axis_op(builder: Builder, op: nn.AxisOp) -> Tensor | None:
    operands = builder.operands(op)
    pieces, others = (operands, []) if isinstance(op, nn.ConcatOp) else (operands[:1], operands[1:])
    order = _shared_order(pieces, op.spec.rank)
    if order is None:
        return None
    spec = replace(op.spec, shape=tuple(op.spec.shape[axis] for axis in _inverse(order)))
    settings = op.settings | {"axis": order[op.axis]}
    return builder.emit(type(op), *(x.operands[0] for x in pieces), *others, spec=spec, **settings).transpose(*order)


def _shared_order(tensors: Sequence[Tensor], rank: int) -> tuple[int, ...] | None:
    """The order of axes, if all these tensors are transposes of this rank and have the same one."""
    orders = {x.op.order if isinstance(x.op, nn.TransposeOp) and x.rank == rank else None for x in tensors}
    return orders.pop() if len(orders) == 1 else None


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """Transposes an operand that broadcasts. A scalar stays as it is, and a vector needs only a reshape."""
    if not x.rank:
        return x
    full = x.with_rank(len(order))
    if sum(size != 1 for size in x.shape) <= 1:
        return x.reshape(*(full.shape[axis] for axis in order))
    if isinstance(x.op, lowfp.DequantizeOp) and not x.operands[0].quantized.nested_parts and x.rank == len(order):
        # Codes are transposed once and stored, whereas the floats would be gathered in every call.
        return x.operands[0].transpose(*order).dequantize()
    return full.transpose(*order)
