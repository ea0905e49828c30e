"""What a rounding does to its values, as ops in the graph: for reports, and for a training step's figures."""

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.wide import F32, I32, I64, Wide
from lowfp_compiler.ir.rewriting import widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.quantization import scaled

RANGE_EVENTS = ("saturated", "flushed", "denormal")


def range_counts(q: Tensor) -> Tensor:
    """How many values overflow the format, how many turn to zero, and how many end as denormals."""
    op, format = q.op, q.quantized.element
    assert isinstance(op, lowfp.QuantizeOp)
    quotient, _ = scaled(q.builder, op)
    lowest = format.lowest - (format.overflow_threshold - format.largest)
    overflows = ~((quotient <= format.overflow_threshold) & (quotient >= lowest))
    return _counts(overflows, q.operands[0], q.parts().codes.cast(F32), format.smallest_normal)


def operand_range_counts(x: Tensor) -> Tensor:
    """As `range_counts`, for whichever rounding a matmul's operand went through last, and then the number of values."""
    while x.op.has_trait(nn.Rearranges):
        x = x.operands[0]
    if isinstance(x.op, lowfp.DequantizeOp):
        counts = range_counts(x.operands[0])
    else:
        stored = x.operands[0] if widens_exactly(x.op) else x
        assert isinstance(stored.element, Wide)
        before = stored.operands[0] if stored.is_half else x
        counts = _counts(~(abs(x) <= F32.largest), before, x, 2.0**stored.element.min_exponent)
    return x.builder.concat([counts, x.builder.constant(x.spec.size, I64).reshape(1)], 0)


def _counts(overflows: Tensor, before: Tensor, after: Tensor, smallest_normal: float) -> Tensor:
    flushes = (abs(before) > 0) & after.eq(0)
    is_denormal = (abs(after) > 0) & (abs(after) < smallest_normal)
    totals = [mask.cast(I32).sum(-1).cast(I64).sum().reshape(1) for mask in (overflows, flushes, is_denormal)]
    return before.builder.concat(totals, 0)
