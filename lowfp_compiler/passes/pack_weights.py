"""`pack-weights`: lays each constant right operand out in the order that the kernel reads it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from lowfp_compiler.dialects import dims, lowfp
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.dialects.program import main_graph
from lowfp_compiler.dialects.tensor import Tensor
from lowfp_compiler.dialects.types import QuantizedSpec
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import U8
from lowfp_compiler.passes.rewriting import constant_values, tidy

PANEL_WIDTHS = (16, 32, 64)


def panel_width(columns: Dim) -> int:
    """64 one-byte columns are a cache line for each k. A narrower matrix takes a narrower panel."""
    return next((width for width in PANEL_WIDTHS if dims.at_least(width, columns)), PANEL_WIDTHS[-1])


@dataclass(frozen=True)
class PackWeights(ModulePass):
    """Panels are K-major and keep their element type; formats of up to 4 bits go two to a byte."""

    name = "pack-weights"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = main_graph(op)
        builder, constant = Builder(graph), constant_values(graph)
        for matmul in graph.all(lowfp.ScaledMatmulOp):
            if matmul.operands[1] in constant and matmul.operand_specs[1].size != 0:
                builder.anchor, builder.layer_name = matmul, matmul.at
                matmul.operands[1] = _packed(builder.operands(matmul)[1]).value
        tidy(graph)


def _packed(weights: Tensor) -> Tensor:
    if not isinstance(weights.spec, QuantizedSpec):
        return _in_panels(weights)
    per_column = weights.shape[-1:]
    parts = {
        name: _in_panels(part) if part.shape[-1:] == per_column else part for name, part in weights.parts().items()
    }
    return weights.with_parts(parts)


def _in_panels(matrix: Tensor) -> Tensor:
    builder, element = matrix.builder, matrix.element
    columns = matrix.shape[-1]
    width = panel_width(columns)
    count = dims.ceil_div(columns, width)
    zero = builder.constant(0, U8).bitcast(element) if isinstance(element, Format) else 0
    panels = (
        matrix.pad(-1, 0, count * width - columns, zero).reshape(*matrix.shape[:-1], count, width).move_axis(-2, -3)
    )
    nibbles = isinstance(element, Format) and element.bits <= 4
    if nibbles:
        low, high = (panels.slice(-1, start, width // 2).bitcast(U8) for start in (0, width // 2))
        panels = low | (high << 4)
    return builder.emit(lowfp.UnpackOp, panels, spec=matrix.spec, nibbles=nibbles)
