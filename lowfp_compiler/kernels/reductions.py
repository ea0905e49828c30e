"""Reductions along a row, in the order that `nn.reduce` defines: 16 running values, which are then folded in halves."""

import math
from collections.abc import Sequence

from lowfp_compiler.codegen.code import Code, Val, Variable
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.nn.compute import Reduction
from lowfp_compiler.formats.wide import BOOL, Wide, signed
from lowfp_compiler.kernels.loops import WIDTH, Strip


class RunningLanes:
    """The 16 running values of one row."""

    def __init__(self, code: Code, op: nn.ReduceOp) -> None:
        element = op.spec.element
        assert isinstance(element, Wide)
        self.op, self.element = op, element
        self.lanes = Variable(code.constant(op.identity, element, WIDTH))
        # A float minimum or maximum that passes NaN on is a chain of four instructions, so NaN is noted on the side.
        notes_nan = element.is_float and op.by in (Reduction.MIN, Reduction.MAX) and not _is_amax(op)
        self.is_nan = Variable(code.constant(0, BOOL, WIDTH)) if notes_nan else None

    def add(self, values: Val, strip: Strip) -> None:
        before, values = self.lanes.get(), values.splat(WIDTH)
        if self.is_nan is None:
            after = combine(self.op, before, values)
        else:
            after = (before > values if self.op.by is Reduction.MAX else before < values).select(before, values)
            self.is_nan.set(self.is_nan.get() | strip.only(values.is_nan()))
        self.lanes.set(strip.select(after, before))

    def get(self) -> Val:
        return self.lanes.get() if self.is_nan is None else self.is_nan.get().select(math.nan, self.lanes.get())

    def total(self) -> Val:
        if self.is_nan is None:
            return self.get().fold(lambda low, high: combine(self.op, low, high))
        is_max = self.op.by is Reduction.MAX
        extreme = self.lanes.get().fold(lambda low, high: (low > high if is_max else low < high).select(low, high))
        return self.is_nan.get().any().select(math.nan, extreme)


def _is_amax(op: nn.ReduceOp) -> bool:
    return op.by is Reduction.MAX and nn.is_function(nn.producer(op.operands[0]), "abs")


def combine(op: nn.ReduceOp, left: Val, right: Val) -> Val:
    if not (left.element.is_float and _is_amax(op)):
        return left.apply(op.by, left, right)
    # Magnitudes are ordered as their bits are, with NaN above infinity, and integers compare in one instruction.
    integer = signed(left.element.bits)
    return left.bitcast(integer).maximum(right.bitcast(integer)).bitcast(left.element)


def totals_of(op: nn.ReduceOp, rows: Sequence[Val]) -> Val:
    """Folds the running values of 16 rows at once. Each step packs two vectors into one, so no lane is idle."""
    size = WIDTH
    while len(rows) > 1:
        size //= 2
        low = [at // size * 2 * size + at % size for at in range(WIDTH)]
        halves = low, [at + size for at in low]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [combine(op, *(first.shuffle(lanes, second) for lanes in halves)) for first, second in pairs]
    return rows[0]
