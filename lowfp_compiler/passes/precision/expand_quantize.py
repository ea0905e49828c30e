"""`expand-quantize`: spells quantization out in reductions, views, encode and decode."""

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F64, I64
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import sweep, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.block_scales import dequantized
from lowfp_compiler.numerics.quantization import scaled
from lowfp_compiler.shapes.spec import Part


class ExpandQuantize(CompilerPass):
    """Afterwards the only quantized values are the `lowfp.assemble` operands of scaled matmuls."""

    name = "expand-quantize"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.COLLECTIVES))
    illegal_after = (legality.QUANTIZED_OPS,)

    def transform(self, program: Program) -> None:
        expand_quantization(program.main)


def expand_quantization(graph: nn.GraphOp) -> None:
    sweep(graph, nn.TensorOp, _expand)
    tidy(graph)


def _expand(builder: Builder, op: nn.TensorOp) -> Tensor | None:
    """An op on quantized tensors becomes ops on their parts."""
    match op:
        case lowfp.QuantizeOp():
            return _quantize(builder, op)
        case lowfp.DequantizeOp():
            return dequantized(builder.operands(op)[0])
        case lowfp.PartOp():
            return builder.operands(op)[0].parts()[op.named]
        case lowfp.ArithmeticOp():
            return _arithmetic(builder, op)
    return None


def _quantize(builder: Builder, op: lowfp.QuantizeOp) -> Tensor:
    quotient, parts = scaled(builder, op)
    parts[Part.CODES] = quotient.encode(
        lowfp.quantized(op, op.spec).element, op.round, builder.tensor(op.key) if op.key else None
    )
    return builder.tensor(op.result).with_parts(parts)


def _arithmetic(builder: Builder, op: lowfp.ArithmeticOp) -> Tensor:
    format, operands = op.spec.element, builder.operands(op)
    assert isinstance(format, Format)
    left, right = (x.cast(F64) for x in operands[:2])
    if op.function in ("add", "sub"):
        result = _sticky_sum(left, right if op.function == "add" else -right)
    else:
        result = left.apply(op.function, left, right)
    return result.encode(format, op.round, operands[2] if op.key else None)


def _sticky_sum(left: Tensor, right: Tensor) -> Tensor:
    """Rounds to odd, so that a term too small for float64 still decides a directed rounding."""
    total = left + right
    from_right = total - left
    error = (left - (total - from_right)) + (right - from_right)
    toward_zero = total.bitcast(I64) - ((error < 0) ^ (total < 0)).cast(I64)
    return (abs(error) > 0).select((toward_zero | 1).bitcast(F64), total)
