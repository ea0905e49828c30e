"""Finds where smoothing can be folded into a graph's weights, so that it needs no op of its own.

Dividing a channel where it is made, in a norm's scale or a matmul's column, and multiplying the rows that read it,
leaves the model as it was. That holds if all ops between are linear in that channel. To find out, each element is
labelled with the channel that it came from, and the labels are followed forward.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.fitting.stream import Pieces
from lowfp_compiler.formats.wide import Array, Wide
from lowfp_compiler.ir.subgraph import Use
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role, axis_groups


@dataclass
class Fold:
    """`makers` hold the channels along their last axis, and `readers` along K. Each has the label of every place there.

    A channel `is_fixed` if it also reaches something that is not linear.
    """

    is_fixed: Array
    makers: dict[Use, Array]
    readers: dict[Use, Array] = field(default_factory=dict)

    @property
    def experts(self) -> int | None:
        """If the channels are made and read by the same expert, each expert has factors of its own."""
        ops = [op for op, _ in (*self.makers, *self.readers)]
        is_routed = all(
            isinstance(op, nn.MatmulOp) and op.routed and op.operands[2] is ops[0].operands[2] for op in ops
        )
        counts = {op.operand_specs[1].shape[0] for op in ops} if is_routed else set()
        return dims.evaluate(counts.pop(), {}) if len(counts) == 1 else None


def stored_behind(use: Use) -> list[nn.TensorOp] | None:
    """The ops from an operand back to its float weight, if nothing else uses them and they can be undone."""
    op, chain = nn.producer(use[0].operands[use[1]]), []
    while op.result.has_one_use() and isinstance(op.spec.element, Wide) and op.spec.element.is_float:
        chain.append(op)
        if isinstance(op, nn.WeightOp):
            return chain
        is_offset = nn.is_function(op, "add") and isinstance(nn.producer(op.operands[1]), nn.ConstantOp)
        if not (is_offset or nn.is_function(op, "cast") or op.has_trait(nn.Rearranges)):
            break
        op = nn.producer(op.operands[0])
    return None


def find_folds(pieces: Pieces) -> Iterator[Fold]:
    """No two have a reader in common."""
    taken: set[Use] = set()
    for op in pieces.position:
        if op.results and op.result not in pieces.constant and (maker := _maker(op)):
            fold = _followed(pieces, maker)
            if fold.readers and taken.isdisjoint(fold.readers):
                taken.update(fold.readers)
                yield fold


def _maker(op: nn.TensorOp) -> Use | None:
    if isinstance(op, nn.MatmulOp):
        return (op, 1) if op.is_linear_layer and stored_behind((op, 1)) else None
    return _stored_vector(op) if nn.is_function(op, "mul") else None


def _stored_vector(op: nn.TensorOp) -> Use | None:
    """An operand that has one weight for each channel of the result."""
    fitting = [
        n for n, spec in enumerate(op.operand_specs) if spec.rank and spec.size == spec.shape[-1] == op.spec.shape[-1]
    ]
    return next(((op, index) for index in fitting if stored_behind((op, index))), None)


def _followed(pieces: Pieces, maker: Use) -> Fold:
    start = maker[0]
    channels = np.arange(dims.evaluate(start.spec.shape[-1], {}))
    fold = Fold(np.zeros(len(channels), bool), {maker: channels})
    # A value's labels have length 1 along the axes on which they do not vary.
    labels: dict[SSAValue, Array] = {}
    pending: list[tuple[int, nn.TensorOp]] = []

    def label(op: nn.TensorOp, found: Array) -> None:
        labels[op.result] = found.reshape((1,) * (op.spec.rank - found.ndim) + found.shape)
        users = {user for use in op.result.uses if isinstance(user := use.operation, nn.TensorOp)}
        for user in users - {queued for _, queued in pending}:
            heapq.heappush(pending, (pieces.position[user], user))

    label(start, channels)
    while pending:
        _, op = heapq.heappop(pending)
        given = {n: labels[x] for n, x in enumerate(op.operands) if x in labels and not fold.is_fixed[labels[x]].all()}
        found = _through(fold, op, *next(iter(given.items()))) if len(given) == 1 else False
        if found is False:
            for each in given.values():
                fold.is_fixed[each] = True
        elif found is not True:
            label(op.holder if isinstance(op, nn.YieldOp) else op, found)
    return fold


def _through(fold: Fold, op: nn.TensorOp, index: int, labels: Array) -> Array | bool:
    """The labels of the op's result. True if the op takes the factors up, and False if it is not linear."""
    is_along_rows = set(labels.shape[:-1]) <= {1}
    match op:
        case nn.MatmulOp() if index == 0:
            if is_reader := bool(op.is_linear_layer and is_along_rows and stored_behind((op, 1))):
                fold.readers[op, 1] = np.broadcast_to(labels.reshape(-1), dims.evaluate(op.source.shape[-1], {}))
            return is_reader
        case nn.MatmulOp():
            return labels if labels.shape[-2] == 1 and not op.routed else False
        case nn.YieldOp():
            return labels if isinstance(op.holder, nn.CompositeOp) and index == 0 else False
        case nn.OutputOp():
            return op.role == Role.STATE and isinstance(op.operands[0].owner, nn.UpdateOp)
        case nn.UpdateOp():
            is_plain = index == 1 and not op.tile and op.operands[0].has_one_use()
            return labels if is_plain and labels.shape[op.axis] == 1 else False
        case nn.TransposeOp():
            return labels.transpose(op.order)
        case nn.ReshapeOp():
            return _reshaped(labels, op.source.shape, op.spec.shape)
        case nn.SliceOp() if labels.shape[op.axis] > 1:
            if not (isinstance(op.start, int) and isinstance(op.new_size, int)):
                return False
            return labels.take(op.start + op.step * np.arange(op.new_size), op.axis)
        case nn.SliceOp() | nn.BroadcastOp():
            return labels
    if nn.is_function(op, "add") and is_along_rows and (bias := _stored_vector(op)) and bias[1] != index:
        fold.makers[bias] = np.broadcast_to(labels.reshape(-1), dims.evaluate(op.spec.shape[-1], {}))
        return labels
    last = nn.producer(op.operands[-1])
    with_zero = isinstance(last, nn.ConstantOp) and last.value == 0
    if with_zero and nn.is_function(op, "mul"):
        return True
    is_relu = with_zero and nn.is_function(op, "max", "select")
    is_float_cast = nn.is_function(op, "cast") and isinstance(op.spec.element, Wide) and op.spec.element.is_float
    is_linear = nn.is_function(op, "mul", "neg", "copy") or (nn.is_function(op, "div") and index == 0)
    return labels if is_relu or is_float_cast or is_linear else False


def _reshaped(labels: Array, old: dims.Shape, new: dims.Shape) -> Array | bool:
    before: list[dims.Dim] = []
    after: list[dims.Dim] = []
    for old_axes, new_axes in axis_groups(old, new):
        varies = any(labels.shape[axis] > 1 for axis in old_axes)
        before += [old[axis] if varies else 1 for axis in old_axes]
        after += [new[axis] if varies else 1 for axis in new_axes]
    if dims.symbols(*before, *after):
        return False
    labels = np.broadcast_to(labels, dims.concrete(before, {})).reshape(dims.concrete(after, {}))
    for axis in range(labels.ndim if labels.size else 0):
        first = labels.take([0], axis)
        labels = first if (labels == first).all() else labels
    return labels
