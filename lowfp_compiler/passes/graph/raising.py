"""`raise`: joins the ops that an exporter had to split up, such as a Q/DQ pair."""

from functools import partial

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.attention import raise_attention
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, sweep, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.graph._batched_loops import batch_matmuls
from lowfp_compiler.passes.graph._concats import nest_concats
from lowfp_compiler.passes.graph._routing import route_matmul


class Raise(CompilerPass):
    """Finds attention, and makes a Q/DQ pair one quantized value and a gather of weights a routed matmul.

    It also joins chains of reshapes, makes a concat of very many pieces a tree, and drops shape arithmetic. A matmul
    in a loop becomes one for all iterations, if it does not depend on what the loop carries.
    LayerNorm, GELU and softmax stay spelled out: `form-kernels` fuses them however they are written.
    """

    name = "raise"
    illegal_before = (legality.KERNEL_CALLS,)
    illegal_after = (legality.QUANTIZE_PAIRS,)

    def transform(self, program: Program) -> None:
        graph = program.main
        sweep(graph, nn.ReshapeOp, _join_reshapes)
        if not graph.all(nn.GradientOp) and any(op.source.rank == 3 for op in graph.all(nn.GatherOp)):
            sweep(graph, nn.MatmulOp, partial(route_matmul, constant_values(graph)))
        tidy(graph)
        if loops := graph.all(nn.LoopOp):
            for loop in loops:
                batch_matmuls(loop)
            tidy(graph)
        # Joining one pair can show two scales to be the same value, and so reveal another.
        while any(op.quantize for op in graph.all(lowfp.AssembleOp)):
            sweep(graph, lowfp.AssembleOp, _join_quantize_pair)
            tidy(graph)
        nest_concats(graph)
        # Gradients need attention's scores, so `differentiate` raises what is left after it.
        if not graph.all(nn.GradientOp):
            raise_attention(graph)


def _join_reshapes(builder: Builder, op: nn.ReshapeOp) -> Tensor | None:
    """A reshape of a reshape is one reshape."""
    (source,) = builder.operands(op)
    if isinstance(source.op, nn.ReshapeOp) and not any(op.open_constraints()):
        return source.operands[0].reshape(*op.spec.shape)
    return None


def _join_quantize_pair(builder: Builder, op: lowfp.AssembleOp) -> Tensor | None:
    """An assemble of a quantize's codes, with the scales that the quantize was given, becomes the quantize itself."""
    return None if op.quantize is None else builder.tensor(op.quantize.result)
