"""`sink-transposes`: moves transposes past elementwise ops and quantization, until they meet and cancel."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import TensorRewrite, apply_pattern, constant_values, tidy
from lowfp_compiler.ir.tensor import Tensor


class SinkTransposes(CompilerPass):
    """A convolution works channels-last, between two transposes; this keeps a CNN channels-last."""

    name = "sink-transposes"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)

    def transform(self, program: Program) -> None:
        graph = program.main
        apply_pattern(graph, SinkTranspose(constant_values(graph), _feature_maps(graph)))
        tidy(graph)


def _feature_maps(graph: nn.GraphOp) -> set[SSAValue]:
    """The values that come from a convolution or a pool, with no other matmul in between.

    Only among these do transposes move past quantization, concats and pads. Elsewhere they have nothing to cancel,
    and moving them would keep `shard` from splitting quantized attention.
    """
    found: set[SSAValue] = set()
    for op in graph.ops:
        follows = not (isinstance(op, nn.MatmulBaseOp) or found.isdisjoint(op.operands))
        if follows or isinstance(op, nn.ConvOp | nn.WindowOp):
            found.update(op.results)
    return found


class SinkTranspose(TensorRewrite[nn.TensorOp]):
    """Merges two transposes, or moves an op's transposes from its operands to its result."""

    root = nn.TensorOp

    def __init__(self, constant: set[SSAValue], feature_maps: set[SSAValue]) -> None:
        self.constant, self.feature_maps = constant, feature_maps

    def rewrite(self, builder: Builder, op: nn.TensorOp) -> Tensor | None:
        operands = builder.operands(op)
        if isinstance(op, nn.TransposeOp) and isinstance(inner := operands[0].op, nn.TransposeOp):
            return operands[0].operands[0].transpose(*(inner.order[axis] for axis in op.order))
        if isinstance(op, nn.FunctionOp):
            return self._past_elementwise(builder, op)
        if self.feature_maps.isdisjoint(op.results):
            return None
        if isinstance(op, lowfp.DecodeOp) or (isinstance(op, lowfp.EncodeOp) and op.key is None):
            return self._past_elementwise(builder, op)
        if isinstance(op, lowfp.DequantizeOp | lowfp.PartOp):
            return _past_quantization(op, operands[0])
        if isinstance(op, nn.ConcatOp | nn.PadOp):
            return _past_concat_or_pad(builder, op)
        return None

    def _past_elementwise(self, builder: Builder, op: nn.TensorOp) -> Tensor | None:
        operands = builder.operands(op)
        varying = [x for x in operands if x.value not in self.constant and x.spec.size != 1]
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
    if not isinstance(op, lowfp.AssembleOp | lowfp.QuantizeOp) or getattr(op, "key", None) or q.quantized.nested:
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


def _past_concat_or_pad(builder: Builder, op: nn.ConcatOp | nn.PadOp) -> Tensor | None:
    operands = builder.operands(op)
    pieces, fill = (operands[:1], operands[1:]) if isinstance(op, nn.PadOp) else (operands, [])
    order = _shared_order(pieces, op.spec.rank)
    if order is None:
        return None
    spec = replace(op.spec, shape=tuple(op.spec.shape[axis] for axis in _inverse(order)))
    settings = op.settings | {"axis": order[op.axis]}
    return builder.emit(type(op), *(x.operands[0] for x in pieces), *fill, spec=spec, **settings).transpose(*order)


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
    return full.transpose(*order)
