"""`fuse-scales`: dequantize + matmul becomes one scaled matmul, and each scale gets its place."""

from functools import partial

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import sweep, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.narrow_forms import codes_behind_views, narrowest
from lowfp_compiler.passes.precision._pooled_codes import pool_codes
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec


class FuseScales(CompilerPass):
    """Looks only through exact ops, so a scale never crosses a rounding or a nonlinearity.

    It always looks through transposes and reshapes. It looks through a convolution's padding and windows only for a
    matmul that asks for an integer sum or a custom adder, since
    summing the codes gives other bits than summing the dequantized values.
    """

    name = "fuse-scales"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)
    illegal_after = (legality.PLAIN_MATMULS,)

    def transform(self, program: Program) -> None:
        graph = program.main
        sweep(graph, nn.MatmulOp, _fuse_matmul)
        sweep(graph, nn.ReduceOp, partial(pool_codes, program.weights))
        tidy(graph)


def _fuse_matmul(builder: Builder, op: nn.MatmulOp) -> Tensor:
    """A matmul becomes a scaled matmul that reads its operands from before they were dequantized or widened."""
    operands = builder.operands(op)
    needs_codes = op.accumulate is not None and (op.accumulate is Accumulator.I32 or op.accumulate.is_custom)
    left, right = map(codes_behind_views if needs_codes else narrowest, operands[:2])
    scales = placement(left.spec, -1, op.accumulate), placement(right.spec, -2, op.accumulate)
    op.product = op.gradient_of = op.head = None
    return builder.emit(lowfp.ScaledMatmulOp, left, right, *operands[2:], spec=op.spec, scales=scales, **op.settings)


def placement(spec: Spec, summed_axis: int, accumulator: str | None) -> ScalePlacement:
    if not isinstance(spec := spec.as_summed, QuantizedSpec) or spec.scale is None:
        return ScalePlacement.NONE
    if spec.offset:
        can_wait = accumulator is Accumulator.I32 and summed_axis == -2 and lowfp.has_short_blocks(spec)
        return ScalePlacement.PER_BLOCK if can_wait else ScalePlacement.OPERAND
    if not spec.varies_along(summed_axis):
        return ScalePlacement.EPILOGUE
    # A narrow scale times a narrow element is exact in float32, but dot-product instructions take the bare elements.
    sums_codes = Accumulator(accumulator or "f32").sums_codes
    # A scale that changes at every k cannot be applied to a partial sum.
    is_on_operand = (isinstance(spec.scale, Format) and not sums_codes) or spec.block[summed_axis] == 1
    return ScalePlacement.OPERAND if is_on_operand else ScalePlacement.PER_BLOCK
