"""`check-weights`: refuses constants that would turn a layer's results into NaN, or take for ever to compute."""

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.collectives import AllReduceOp
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.mapping import in_pieces
from lowfp_compiler.formats.finite import check_values
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values
from lowfp_compiler.shapes import dims

FREE_WORK = 2**31
WORK_PER_WEIGHT = 2**10


class CheckWeights(CompilerPass):
    """A matmul's weights hold no NaN. Nor do weights to be quantized, which also hold no infinity."""

    name = "check-weights"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.OPEN_SUMS))

    def transform(self, program: Program) -> None:
        graph = program.main
        constant = constant_values(graph)
        weights = sum(dims.evaluate(op.spec.size, {}) for op in graph.all(nn.WeightOp))
        most_work = FREE_WORK + WORK_PER_WEIGHT * weights
        for op in graph.ops:
            if op.results and op.result in constant and (work := dims.evaluate(op.work, {})) > most_work:
                raise LowfpError(
                    f"{op.at!r}: this constant takes {work:,} steps to compute; the limit here is {most_work:,}"
                )
            quantizes = isinstance(op, lowfp.QuantizeOp) and op.result in constant and _derives_scales(op)
            if quantizes or isinstance(op, lowfp.ScaledMatmulOp):
                for operand in filter(constant.__contains__, op.operands):
                    _check_sources(program, op.at, operand, finite=quantizes)


def _check_sources(program: Program, layer: str, value: SSAValue, finite: bool) -> None:
    for source in backward_slice(value, _passes_nan_on):
        if isinstance(source, nn.WeightOp) and source.named in program.weights:
            what = f"{layer!r}: the weight {source.named!r}"
            check_values(what, in_pieces(program.weights[source.named]), source.spec.element, finite)


def _derives_scales(op: lowfp.QuantizeOp) -> bool:
    """Whether the op's scales come from its input's amax, on one rank or all. NaN or infinity would ruin those."""
    is_pooled = any(
        isinstance(source, AllReduceOp) for part in op.given_parts.values() for source in backward_slice(part)
    )
    return not op.nan_to_zero and (is_pooled or not op.given)


def _passes_nan_on(op: nn.TensorOp) -> bool:
    converts = isinstance(op, lowfp.AssembleOp | lowfp.DecodeOp | lowfp.DequantizeOp) or nn.is_function(op, "cast")
    return converts or isinstance(op, nn.ViewOp)
