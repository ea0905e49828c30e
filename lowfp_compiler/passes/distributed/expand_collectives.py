"""`expand-collectives`: each collective becomes quantization, an exchange, and a reduction or concatenation."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import or_

from lowfp_compiler.dialects import collectives
from lowfp_compiler.dialects.collectives import CollectiveOp, ReductionOp
from lowfp_compiler.formats.wide import unsigned
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import sweep, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.block_scales import block_amax, scales_for
from lowfp_compiler.recipes.wire import Wire
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Shape
from lowfp_compiler.shapes.spec import Part


class ExpandCollectives(CompilerPass):
    """MPI only moves bytes. Kernels do the arithmetic, so its order is the same on every rank."""

    name = "expand-collectives"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.MATH_FUNCTIONS))
    illegal_after = (legality.COLLECTIVES,)

    def transform(self, program: Program) -> None:
        graph = program.main
        if graph.all(CollectiveOp):
            sweep(graph, CollectiveOp, _expand)
            tidy(graph)


def _expand(builder: Builder, op: CollectiveOp) -> Tensor:
    """Rounds for the wire, exchanges, and combines what arrives."""
    (x, *routes), wire = builder.operands(op), op.wire
    parts = x.split(*op.cuts, axis=0) or [x]
    shapes = [x.spec.resized(0, count).shape for count in op.arrivals] or [op.spec.shape] * (1 if routes else op.ranks)
    if not wire.is_scaled:
        received = _send(op, [part.cast(wire.half or x.element) for part in parts], shapes)
        return _combined(op, [part.cast(x.element) for part in received])
    if wire.scales == "shared":
        return _under_shared_scales(op, x, parts, shapes)
    messages = [builder.emit(collectives.ToWireOp, part, **wire.terms) for part in parts]
    received = _send(op, messages, [(*shape[:-1], collectives.message_width(shape[-1], wire)) for shape in shapes])
    return _combined(op, [_from_wire(message, shape, wire) for message, shape in zip(received, shapes, strict=True)])


def _unflattened(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    pieces = flat.split(*map(dims.product, shapes))
    return [piece.reshape(*shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _send(op: CollectiveOp, outgoing: list[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
    """Sends the collective's own values. Rows with routes arrive as one tensor."""
    if not isinstance(op, collectives.AllToAllRowsOp):
        return _exchange(op, outgoing, shapes)
    builder = outgoing[0].builder
    routes = builder.operands(op)[1:]
    return [builder.emit(collectives.ExchangeRowsOp, *outgoing, *routes, rank=op.rank, ranks=op.ranks)]


def _exchange(op: CollectiveOp, outgoing: list[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
    """Returns the message from each rank, this one included. `outgoing` has one for each rank, or one for all."""
    messages, expected = list(outgoing * op.ranks)[: op.ranks], list(shapes)
    own, received = messages.pop(op.rank), []
    del expected[op.rank]
    if messages:
        counts = tuple(map(dims.product, expected))
        flat = own.builder.emit(collectives.ExchangeOp, *messages, rank=op.rank, ranks=op.ranks, counts=counts)
        received = _unflattened(flat, expected)
    received.insert(op.rank, own)
    return received


def _combined(op: CollectiveOp, parts: list[Tensor]) -> Tensor:
    builder = parts[0].builder
    return reduce(partial(builder.apply, op.by), parts) if isinstance(op, ReductionOp) else builder.concat(parts, 0)


def _from_wire(message: Tensor, shape: Shape, wire: Wire) -> Tensor:
    how, columns, size = wire.quantizer, shape[-1], wire.scale_bytes
    blocks = dims.ceil_div(columns, wire.block)
    bytes_ = [message.slice(-1, columns + n, blocks, size).cast(unsigned(8 * size)) << 8 * n for n in range(size)]
    codes = message.slice(-1, 0, columns).bitcast(how.element)
    scales = reduce(or_, bytes_).bitcast(how.scale_element)
    return message.builder.assemble(codes, scales, (*(1,) * (len(shape) - 1), wire.block)).dequantize()


def _under_shared_scales(op: CollectiveOp, x: Tensor, parts: list[Tensor], shapes: Sequence[Shape]) -> Tensor:
    """Expands a collective whose ranks first agree on their scales, and then send only codes.

    A reduction has a scale for each block. In other collectives blocks do not line up, so there is one scale in all.
    """
    builder, wire, how, reduces = x.builder, op.wire, op.wire.quantizer, isinstance(op, ReductionOp)
    block = (*(1,) * (x.rank - 1), wire.block) if reduces else (None,) * x.rank
    local = [block_amax(part, block) for part in (parts if reduces else [x])]
    flat = builder.concat([amax.reshape(amax.spec.size) for amax in local], 0)
    agreed = reduce(Tensor.maximum, _exchange(op, [flat], [flat.shape] * op.ranks))
    scales = _unflattened(scales_for(agreed, how.rule, how.scale_element), [amax.shape for amax in local]) * op.ranks
    codes = [
        builder.quantize(p, how, block, {Part.SCALES: s}).parts().codes for p, s in zip(parts, scales, strict=False)
    ]
    total = _combined(op, [part.widened() for part in _send(op, codes, shapes)])
    return total * scales[op.rank].widened().repeat(-1, wire.block if reduces else 1, total.shape[-1])
