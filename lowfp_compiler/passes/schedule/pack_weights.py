"""`pack-weights`: lays each constant right operand out in the order that the kernel reads it."""

from dataclasses import dataclass

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import U8, unsigned
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.kernels.matmul.panels import panel_width
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec


@dataclass(frozen=True)
class PackWeights(CompilerPass):
    """Panels are K-major and keep their element type; formats of up to 4 bits go two to a byte.

    With `page_bytes`, a panel that has scales is cut along K into pages, each with the scales that its values need.
    """

    name = "pack-weights"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.QUANTIZED_OPS))
    page_bytes: int | None = None

    def transform(self, program: Program) -> None:
        graph = program.main
        builder, constant = Builder(graph), constant_values(graph)
        for matmul in graph.all(lowfp.ScaledMatmulOp):
            if matmul.operands[1] in constant and matmul.operand_specs[1].size != 0:
                builder.anchor, builder.layer_name = matmul, matmul.at
                weights, placement = builder.operands(matmul)[1], matmul.scales[1]
                is_paged = self.page_bytes and placement != ScalePlacement.NONE
                packed = _in_pages(weights, self.page_bytes or 0, placement) if is_paged else _packed(weights)
                matmul.operands[1] = packed.value
        tidy(graph)


def _packed(weights: Tensor) -> Tensor:
    if not isinstance(weights.spec, QuantizedSpec):
        return _in_panels(weights)
    per_column = weights.shape[-1:]
    parts = {
        name: _in_panels(part) if part.shape[-1:] == per_column else part for name, part in weights.parts().items()
    }
    return weights.with_parts(parts)


def _in_panels(matrix: Tensor, width: int | None = None) -> Tensor:
    builder, element = matrix.builder, matrix.element
    columns = matrix.shape[-1]
    width = width or panel_width(columns)
    count = dims.ceil_div(columns, width)
    zero = builder.constant(0, U8).bitcast(element) if isinstance(element, Format) else 0
    panels = (
        matrix.pad(-1, 0, count * width - columns, zero).reshape(*matrix.shape[:-1], count, width).move_axis(-2, -3)
    )
    nibbles = isinstance(element, Format) and element.bits <= 4 and width > 1
    if nibbles:
        low, high = (panels.slice(-1, start, width // 2).bitcast(U8) for start in (0, width // 2))
        panels = low | (high << 4)
    return builder.emit(lowfp.UnpackOp, panels, spec=matrix.spec, nibbles=nibbles)


def _in_pages(weights: Tensor, page_bytes: int, placement: ScalePlacement) -> Tensor:
    builder, spec, parts = weights.builder, weights.quantized, weights.parts()
    depth, columns = dims.concrete(spec.shape[-2:], {})
    width, along_k, across = panel_width(columns), spec.block[-2] or depth, spec.block[-1] or columns
    # A panel has one scale for all its columns, or else one for each.
    shared = width if across >= columns or across % width == 0 else 1
    views, blocks = {"codes": _in_panels(parts["codes"])}, {"codes": 1}
    for name in [name for name in parts if name in ("scales", "zero-points")]:
        grid = parts[name].repeat(-1, dims.evaluate(dims.ceil_div(across, shared), {}), dims.ceil_div(columns, shared))
        grid = grid.broadcast_to((*spec.shape[:-2], *grid.shape[-2:]))
        views[name], blocks[name] = _in_panels(grid, width // shared), along_k
    panels = {name: view.operands[0] for name, view in views.items()}

    def rows_held(name: str, tile: int) -> int:
        return lowfp.rows_in_a_page(tile, blocks[name], dims.evaluate(panels[name].shape[-2], {}))

    def bytes_held(name: str, tile: int) -> int:
        return rows_held(name, tile) * dims.evaluate(panels[name].shape[-1], {}) * panels[name].element.storage.itemsize

    tiles = range(1, min(depth, page_bytes) + 1)
    tile = max((tile for tile in tiles if sum(bytes_held(name, tile) for name in panels) <= page_bytes), default=0)
    if not tile:
        raise builder.error(f"a page of {page_bytes} bytes cannot hold one row of a panel with its scales")
    firsts = (builder.iota(dims.ceil_div(depth, tile)) * tile).unsqueeze(1)
    held = []
    for name, panel in panels.items():
        rows = (firsts / blocks[name] + builder.iota(rows_held(name, tile))).minimum(panel.shape[-2] - 1)
        held.append(_bytes_of(panel.gather(rows, -2)).reshape(*panel.shape[:-2], firsts.shape[0], -1))
    pages = builder.concat(held, -1)
    pages, start = pages.pad(-1, 0, page_bytes - pages.shape[-1]), 0
    for name, panel in panels.items():
        # A scale that is not on the operand is needed only once its block has been summed.
        late = name == "scales" and placement != ScalePlacement.OPERAND
        settings = {"tile": tile, "block": blocks[name], "start": start, "late": late}
        parts[name] = builder.like(views[name].op, builder.emit(lowfp.UnpageOp, pages, spec=panel.spec, **settings))
        start += bytes_held(name, tile)
    return weights.with_parts(parts, block=(*(1,) * (spec.rank - 2), spec.block[-2], shared))


def _bytes_of(x: Tensor) -> Tensor:
    """Each element as its bytes, the lowest first, along a new last axis."""
    bits = unsigned(8 * x.element.storage.itemsize)
    return (x.bitcast(bits).unsqueeze(-1) >> (x.builder.iota(bits.bits // 8) * 8).cast(bits)).cast(U8)
