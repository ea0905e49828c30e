"""`shard-experts`: keeps one rank's share of each stack of experts, and sends rows to their experts and back."""

from dataclasses import dataclass
from fractions import Fraction

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import collectives, lowfp, nn
from lowfp_compiler.dialects.nn.views import AxisOp
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir import legality, rewriting
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.distributed._shares import Share, constraints_of, cut, finish_share, narrowed
from lowfp_compiler.passes.distributed._splits import Split, operand_splits
from lowfp_compiler.recipes.wire import FULL, Wire, find_wire
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, QuantizedSpec


@dataclass(frozen=True)
class ShardExperts(CompilerPass):
    """Expert parallelism. Every rank runs the other layers, routers included, so all know where each row goes.

    Dispatch sends a row from its token's home rank to those with its experts. Combine sends each result to every rank.
    No sum is split, so on a full wire the bits are those of one process.
    """

    name = "shard-experts"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.OPEN_SUMS))
    expert_parallel: bool = False
    rank: int = 0
    ranks: int = 1
    wire: str = FULL

    def transform(self, program: Program) -> None:
        graph = program.main
        if not self.expert_parallel or self.ranks == 1 or graph.all(collectives.RankedOp):
            return
        constant, constraints = rewriting.constant_values(graph), constraints_of(graph)
        matmuls = [op for op in graph.all(lowfp.ScaledMatmulOp) if op.routed and op.operands[1] in constant]
        if not matmuls:
            raise LowfpError("this model has no experts to divide; split it with tensor parallelism instead")
        done: set[nn.TensorOp] = set()
        for last in reversed(matmuls):
            if last not in done:
                done.update(block := _expert_block(last, set(matmuls) - done))
                _ExpertRewrite(self, last).run(block)
        finish_share(program, constraints, self.rank, self.ranks)


def _is_row_local(op: nn.TensorOp, rows: dims.Shape) -> bool:
    """Whether each row of the result depends only on the same row of the operands. `rows` are the leading axes."""
    if not op.results or op.spec.shape[: len(rows)] != rows:
        return False
    if isinstance(op, lowfp.QuantizeOp):
        spec = lowfp.quantized(op, op.spec)
        return not spec.global_scale and (Part.SCALES in op.given or spec.grid[: len(rows)] == rows)
    if isinstance(op, AxisOp | nn.ReduceOp | nn.ScanOp):
        return op.axis >= len(rows) and not isinstance(op, nn.GatherOp)
    return isinstance(op, nn.ElementwiseOp | lowfp.DequantizeOp) or (
        isinstance(op, nn.ReshapeOp) and op.source.shape[: len(rows)] == rows
    )


def _expert_block(last: lowfp.ScaledMatmulOp, candidates: set[lowfp.ScaledMatmulOp]) -> list[nn.TensorOp]:
    """In order, the ops up to `last` that stay on the expert's rank: earlier matmuls, and the activation between."""
    rows, count = last.spec.shape[:-1], last.operand_specs[1].shape[0]
    before = set(rewriting.backward_slice(last.operands[0], lambda op: _is_row_local(op, rows)))
    inside: dict[object, nn.TensorOp] = {}
    for op in [op for op in nn.graph_of(last).ops if op in before and op.parent is last.parent]:
        is_first = op in candidates and op.operands[2] is last.operands[2] and op.operand_specs[1].shape[0] == count
        follows = _is_row_local(op, rows) and any(x.owner in inside for x in op.operands)
        if (is_first or follows) and op.spec.shape[: len(rows)] == rows:
            inside[op] = op
    users = {use.operation for op in inside.values() for use in op.result.uses}
    return [*inside.values(), last] if users <= {*inside, last} else [last]


class _ExpertRewrite:
    def __init__(self, how: ShardExperts, last: lowfp.ScaledMatmulOp) -> None:
        self.how, self.builder, self.last = how, Builder.at(last), last
        self.count = dims.evaluate(last.operand_specs[1].shape[0], {})
        if self.count < how.ranks:
            raise self.builder.error(f"{self.count} experts cannot be divided among {how.ranks} ranks")
        self.first, stop = (self.count * end // how.ranks for end in (how.rank, how.rank + 1))
        self.share: Share = Fraction(self.first, self.count), Fraction(stop, self.count)
        self.experts = self.builder.operands(last)[2]
        self.owners = (((self.experts + 1) * how.ranks - 1) / self.count).broadcast_to(last.spec.shape[:-1])

    def run(self, block: list[nn.TensorOp]) -> None:
        builder, copies = self.builder, dict[SSAValue, Tensor]()
        for op in block:
            builder.layer_name = op.at
            operands = [copies.get(x, builder.tensor(x)) for x in op.operands]
            if isinstance(op, lowfp.ScaledMatmulOp):
                rows = operands[0] if op.operands[0] in copies else self._dispatched(operands[0])
                stack = self._share_of(operands[1], Split(0, Fraction(self.count)))
                operands = [rows, stack, self.experts - self.first]
            copies[op.result] = builder.like(op, *operands)
        everyone = builder.iota(self.how.ranks).broadcast_to((self.owners.spec.size, self.how.ranks))
        rewriting.replace(self.last, self._sent(copies[self.last.result], self.owners, everyone).value)
        for op in reversed(block[:-1]):
            rewriting.erase(op)

    def _dispatched(self, x: Tensor) -> Tensor:
        """Where rows share a scale, a rank needs them all, and uses its own copy."""
        rows, routed = x.shape[:-1], self.owners.shape
        if isinstance(x.spec, QuantizedSpec):
            is_by_row = isinstance(x.op, lowfp.QuantizeOp) and _is_row_local(x.op, rows)
            return self.builder.like(x.op, self._dispatched(x.operands[0]), *x.operands[1:]) if is_by_row else x
        if rows not in (routed, (*routed[:-1], 1)):
            return x
        count = dims.product(rows)
        homes = self.builder.iota(count) * self.how.ranks / count
        return self._sent(x.widened(), homes, self.owners.reshape(count, 1 if rows == routed else routed[-1])).cast(
            x.element
        )

    def _sent(self, x: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
        how, count = self.how, sources.spec.size
        wire = find_wire(how.wire) if x.element is F32 else Wire()
        operands = x.reshape(count, x.shape[-1]), sources.reshape(count), destinations
        arrived = self.builder.emit(collectives.AllToAllRowsOp, *operands, rank=how.rank, ranks=how.ranks, **wire.terms)
        return arrived.reshape(*x.shape)

    def _share_of(self, whole: Tensor, split: Split) -> Tensor:
        """Cuts as early as it can, so that the other ranks' experts are never read."""
        op, splits = whole.op, operand_splits(whole.op, split)
        if isinstance(op, lowfp.QuantizeOp):
            spec = whole.quantized
            splits = splits if all(name in op.given or split.of_part(spec, name) for name in spec.parts) else None
        if not splits or op.regions:
            return cut(whole, split, self.share)
        operands = [self._share_of(x, own) if own else x for x, own in zip(whole.operands, splits, strict=True)]
        return self.builder.like(op, *operands, spec=narrowed(op.spec, split, self.share))
