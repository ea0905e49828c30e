"""Bounds the width of concats. LLVM's time grows faster than the size of a function, or the number of its arguments."""

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import replace

MOST_PIECES = 32


def nest_concats(graph: nn.GraphOp) -> None:
    """A concat of very many pieces becomes a tree of concats. Those that look alike later share one kernel."""
    for op in [op for op in graph.all(nn.ConcatOp) if len(op.operands) > MOST_PIECES]:
        builder = Builder.at(op)
        pieces = builder.operands(op)
        while len(pieces) > 1:
            starts = range(0, len(pieces), MOST_PIECES)
            pieces = [builder.concat(pieces[start : start + MOST_PIECES], op.axis) for start in starts]
        replace(op, pieces[0].value)
