"""Builds `nn.attention`, or finds it among ops that spell it out."""

from typing import Any

from xdsl.rewriter import InsertPoint, Rewriter

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor


def causal_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
    finite_values: bool = False,
) -> Tensor:
    """`keys` are transposed. `positions` and `sinks` have an entry for each query. `cap` bounds the scores."""

    def mixed(_: nn.AttentionOp) -> Tensor:
        by_row = [positions] if sinks is None else [positions, sinks]
        scores = queries @ keys * scale if cap is None else (queries @ keys * (scale / cap)).tanh() * cap
        return queries.builder.emit(nn.SoftmaxOp, scores, *by_row) @ values

    return queries.builder.composite(nn.AttentionOp, mixed, causal=True, window=window, finite_values=finite_values)


def softmax_as_primitives(op: nn.SoftmaxOp, scores: Tensor, positions: Tensor, sinks: Tensor | None = None) -> Tensor:
    keys, attention = scores.builder.iota(scores.shape[-1]), op.inside(nn.AttentionOp)
    settings: dict[str, Any] = {"window": attention.window, "finite_values": attention.finite_values}
    scores = scores.builder.emit(nn.MaskOp, scores, keys, positions, **settings)
    if sinks is None:
        return composites.softmax(scores)
    largest = scores.max(-1).maximum(sinks)
    weights = (scores - largest).exp()
    return weights / (weights.sum(-1) + (sinks - largest).exp())


def raise_attention(graph: nn.GraphOp) -> None:
    """Puts into an `nn.attention` each matmul of scores that only the weights of a second matmul come from.

    The ops between stay as the exporter wrote them, so the bits do too.
    """
    position = {op: number for number, op in enumerate(graph.ops)}
    for scores in filter(_is_batched_matmul, position):
        steps = sorted(_steps_from(scores), key=position.__getitem__)
        if any(isinstance(op, nn.ReduceOp) for op in steps):
            _wrap(steps)


def _wrap(steps: list[nn.TensorOp]) -> None:
    mix, attention = steps[-1], nn.AttentionOp.empty().configure({"at": steps[-1].at})
    Rewriter.insert_op(attention, InsertPoint.before(mix))
    for op in steps:
        op.detach()
    Rewriter.insert_op(steps, InsertPoint.before(end := attention.yields[0]))
    mix.result.replace_uses_with_if(attention.add_result([mix.result]), lambda use: use.operation is not end)


def _is_batched_matmul(op: nn.TensorOp) -> bool:
    is_batched = isinstance(op, nn.MatmulBaseOp) and not op.routed and op.operand_specs[1].rank > 2
    return is_batched and not isinstance(op.parent_op(), nn.CompositeOp)


def _steps_from(scores: nn.TensorOp) -> set[nn.TensorOp]:
    """`scores`, one more matmul, and the ops between. Empty if anything else reads those."""
    between, mixes, pending = {scores}, set[nn.TensorOp](), [scores]
    while pending:
        for use in pending.pop().result.uses:
            if not isinstance(user := use.operation, nn.TensorOp) or user.parent is not scores.parent:
                return set()
            if use.index == 0 and _is_batched_matmul(user):
                mixes.add(user)
            elif not _keeps_rows(user):
                return set()
            elif user not in between:
                between.add(user)
                pending.append(user)
    is_all_used = all(op.result.first_use for op in between)
    return between | mixes if len(mixes) == 1 and is_all_used else set()


def _keeps_rows(op: nn.TensorOp) -> bool:
    if isinstance(op, nn.ReshapeOp):
        return op.spec.shape[-1:] == op.source.shape[-1:]
    if isinstance(op, nn.ReduceOp):
        return op.is_along_rows
    return isinstance(op, nn.ElementwiseOp | lowfp.QuantizeOp | lowfp.DequantizeOp | lowfp.AssembleOp | lowfp.PartOp)
