"""`select-tiles`: gives each matmul its dot kernel, register tile and cache block, and records why."""

import math
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from lowfp_compiler.codegen.module_target import target_for
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program, set_module_attribute
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, MatrixDot
from lowfp_compiler.kernels.matmul.dot.table import usable_dot_kernels
from lowfp_compiler.kernels.matmul.narrow_groups import narrow_groups
from lowfp_compiler.kernels.matmul.panels import PANEL_WIDTHS
from lowfp_compiler.kernels.matmul.tiling import DEPTH_STEP, best_dot_kernel
from lowfp_compiler.shapes.dims import Dim

MOST_TILE_ROWS, MOST_GROUP_ROWS = 12, 8
# Matrix instructions sum so fast that decoding a panel needs more rows to pay for it. Their cores have 2 MB of L2.
MATRIX_BLOCK_ROWS = 256
# Attention holds whole rows of scores, so it takes just enough of them to pay for packing keys and values again.
ATTENTION_ROWS = 132


@dataclass(frozen=True)
class SelectTiles(CompilerPass):
    """None of these choices changes a result. A matmul that is tiled already keeps its tiles."""

    name = "select-tiles"
    illegal_before = (legality.FUNCTIONS, *legality.up_to(legality.UNPLACED_BUFFERS))
    illegal_after = (legality.UNTILED_MATMULS,)

    target: str = "host"

    def transform(self, program: Program) -> None:
        target = target_for(program.module, self.target)
        for kernel in nn.graphs(program.module).values():
            matmuls = kernel.all(lowfp.ScaledMatmulOp)
            for matmul in matmuls:
                if matmul.dot is None:
                    choice = _choice(matmul, target, is_attention=len(matmuls) > 1)
                    matmul.dot, matmul.tile, matmul.cache_block, matmul.tiled_because = choice
        set_module_attribute(program.module, "target", target.name)


def _choice(
    matmul: lowfp.ScaledMatmulOp, target: Target, is_attention: bool
) -> tuple[str, tuple[int, ...], tuple[int, ...], str]:
    """The dot kernel, the tile, the cache block and the reason."""
    dot = best_dot_kernel(matmul, target)
    if groups := narrow_groups(matmul):
        rows, vectors = _places_together(groups.sliders[-1].places, target), 1
    else:
        rows, vectors = _register_tile(dot, _widest_tile(dot))
    block_rows, block_columns = target.cache_block
    block_rows = MATRIX_BLOCK_ROWS if isinstance(dot, MatrixDot) else block_rows
    whole_groups = math.lcm(DEPTH_STEP, matmul.accumulator.group)
    depth = whole_groups * max(1, dot.packed_column_bytes // dot.element.storage.itemsize // whole_groups)
    fit = f"take {dot.registers(rows, vectors)} of {target.registers} registers"
    reason = (
        f"{dot.name} is the first dot kernel that can sum in {matmul.accumulator} on {target.name}; "
        f"{rows} rows by {vectors} vectors {'fit its matrix registers' if isinstance(dot, MatrixDot) else fit}; "
        "the block's sums fit L2 and a packed panel fits L1"
    )
    slow = [name for name, each in usable_dot_kernels(matmul, target).items() if each.is_slow_here]
    reason += f"; {slow[0]} could too, but is slower on {target.cpu}" if slow else ""
    block = ATTENTION_ROWS if is_attention else block_rows, block_columns, depth
    return dot.name, (rows, vectors * dot.columns_per_vector), block, reason


def drop_stale_tile_reasons(module: ModuleOp) -> None:
    """For IR text whose tiles may have been edited."""
    for kernel in nn.graphs(module).values():
        matmuls = kernel.all(lowfp.ScaledMatmulOp)
        for op in (op for op in matmuls if op.tiled_because and op.accumulate):
            if (op.dot, op.tile, op.cache_block) != _choice(op, target_for(module, "host"), len(matmuls) > 1)[:3]:
                op.tiled_because = ""


def _widest_tile(dot: DotKernel) -> int:
    """A whole panel, or half of one if that saves an eighth of the work, which would go to the last panel's padding."""
    width, columns = dot.panel_width, dot.op.spec.shape[-1]
    if not isinstance(columns, int):
        return width
    half = max(width // 2, dot.columns_per_vector)
    if columns <= half:
        return half
    whole, halved = (math.ceil(columns / size) * size for size in (width, half))
    # A tile that is narrower than any panel loads too much for each product.
    return half if halved <= whole * 7 / 8 and half >= PANEL_WIDTHS[0] else width


def _places_together(line: Dim, target: Target) -> int:
    """The rows of a tile across groups, each of which also holds its operand. The lowest that takes as few turns."""
    most = min(MOST_GROUP_ROWS, (target.registers - 2) // 2)
    return math.ceil(line / math.ceil(line / most)) if isinstance(line, int) else most


def _register_tile(dot: DotKernel, width: int) -> tuple[int, int]:
    """The rows and vectors that do the most arithmetic for each load, and fit the registers."""
    heights = [dot.tile_rows] if isinstance(dot, MatrixDot) else range(2, MOST_TILE_ROWS + 1)
    candidates = [
        (rows, vectors)
        for rows in heights
        for vectors in (1, 2, 4)
        if vectors * dot.columns_per_vector <= width and dot.registers(rows, vectors) <= dot.target.registers
    ]
    if dot.has_long_steps:
        candidates = [tile for tile in candidates if max(tile) <= 2]
    return max(candidates, key=lambda tile: tile[0] * tile[1] / (tile[0] + tile[1]))
