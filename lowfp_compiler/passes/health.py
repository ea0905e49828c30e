"""What a quantization does to its values, as ops in the graph: for reports, and for a training step's figures."""

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.dialects.tensor import Tensor
from lowfp_compiler.formats.wide import F32, I64
from lowfp_compiler.passes.expand_quantize import scaled

CASUALTIES = ("saturated", "flushed", "denormal")


def casualties(q: Tensor) -> Tensor:
    """How many values overflow the format, how many turn to zero, and how many end as denormals."""
    op, format = q.op, q.quantized.element
    assert isinstance(op, lowfp.QuantizeOp)
    quotient, _ = scaled(q.builder, op)
    magnitude = abs(q.parts()["codes"].cast(F32))
    overflows = ~((quotient <= format.overflow_threshold) & (quotient >= format.lowest - _half_step(q)))
    flushes = (abs(q.operands[0]) > 0) & abs(q.dequantize()).eq(0)
    is_denormal = (magnitude > 0) & (magnitude < format.smallest_normal)
    return q.builder.concat([mask.cast(I64).sum().reshape(1) for mask in (overflows, flushes, is_denormal)], 0)


def _half_step(q: Tensor) -> float:
    format = q.quantized.element
    return format.overflow_threshold - format.largest
