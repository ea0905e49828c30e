"""`raise`: turns what an exporter spelled out back into the values that it meant."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.program import main_graph
from lowfp_compiler.dialects.tensor import Tensor
from lowfp_compiler.passes.rewriting import sweep, tidy


@dataclass(frozen=True)
class Raise(ModulePass):
    """Makes a Q/DQ pair one quantized value, joins chains of reshapes, and drops shape arithmetic.

    LayerNorm, GELU and softmax stay spelled out: `form-kernels` fuses them however they are written.
    """

    name = "raise"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = main_graph(op)
        sweep(graph, nn.ReshapeOp, _join_reshapes)
        tidy(graph)
        sweep(graph, lowfp.AssembleOp, _join_pair)
        tidy(graph)


def _join_reshapes(builder: Builder, op: nn.ReshapeOp) -> Tensor | None:
    (source,) = builder.operands(op)
    if isinstance(source.op, nn.ReshapeOp) and not any(op.open_needs()):
        return source.operands[0].reshape(*op.spec.shape)
    return None


def _join_pair(builder: Builder, op: lowfp.AssembleOp) -> Tensor | None:
    parts = dict(op.parts)
    codes = parts.pop("codes").owner
    if not (isinstance(codes, lowfp.PartOp) and codes.named == "codes"):
        return None
    quantize = codes.operands[0].owner
    if isinstance(quantize, lowfp.QuantizeOp) and (quantize.spec, quantize.given_parts) == (op.spec, parts):
        return builder.tensor(quantize.result)
    return None
