"""How one matmul is cut up for a target's registers and caches. No choice here changes a result."""

from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.kernels.loops import WIDTH, Scratch, share
from lowfp_compiler.kernels.matmul.operand import MatmulOperand
from lowfp_compiler.kernels.matmul.panels import panel_width
from lowfp_compiler.kernels.matmul.tile import Tile
from lowfp_compiler.kernels.matmul.tiling import checked_dot_kernel
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim


class MatmulPlan:
    """The shapes, tiles and scratch areas of one matmul's loops."""

    def __init__(self, op: lowfp.ScaledMatmulOp, target: Target, scratch: Scratch) -> None:
        self.op, self.dot = op, checked_dot_kernel(op, target)
        lane = self.dot.lane
        self.left, self.right = MatmulOperand(op, 0, lane), MatmulOperand(op, 1, lane)

        # One right operand for the whole batch makes the batch just more rows.
        shape = op.spec.shape
        split = 0 if self.right.spec.rank == 2 else len(shape) - 2
        self.batch_shape, self.row_shape, self.columns = shape[:split], shape[split:-1], shape[-1]
        self.rows = dims.product(self.row_shape)
        self.width = panel_width(self.columns)
        self.panels = dims.ceil_div(self.columns, self.width)
        self.tile_rows, self.tile_columns = op.tile
        self.block_rows, block_columns, self.block_depth = op.cache_block
        self.block_panels = block_columns // self.width

        # A sum of one span in a wide accumulator is never promoted; a short float32 span is promoted by the tile.
        self.is_promoted = bool(op.periods) or not op.accumulator.outlives_span
        is_short = any(dims.at_least(self.block_depth, span) for span in (op.depth, *op.periods))
        self.tile_promotes = lane is F32 and is_short and len(op.operands) == 2

        held_rows = min(self.block_rows, self.rows) if isinstance(self.rows, int) else self.block_rows
        held_panels = min(self.block_panels, self.panels) if isinstance(self.panels, int) else self.block_panels
        # The extra vector keeps a tile's rows out of each other's cache sets.
        self.stride = held_panels * self.width + WIDTH
        self.areas = {
            "totals": scratch.reserve(F32, held_rows * self.stride * self.is_promoted),
            "partials": scratch.reserve(lane, held_rows * self.stride * (not self.tile_promotes)),
            "left": scratch.reserve(lane, dims.maximum(held_rows * self.block_depth, op.depth) + WIDTH),
            "right": scratch.reserve(lane, self.block_depth * self.width),
            "row scales": scratch.reserve(F32, held_rows),
            "column scales": scratch.reserve(F32, self.width),
        }

    @property
    def tiles(self) -> list[Tile]:
        """The tallest tile, and lower ones for the rows that it leaves."""
        scaled = [self.tile_promotes and side.placement == ScalePlacement.PER_BLOCK for side in (self.left, self.right)]
        heights = sorted({min(rows, self.tile_rows) for rows in (self.tile_rows, 4, 2, 1)}, reverse=True)
        return [
            Tile(self.dot, rows, self.tile_columns, self.block_depth, self.stride, self.tile_promotes, *scaled)
            for rows in heights
        ]

    @property
    def row_tiles(self) -> Dim:
        return dims.ceil_div(self.rows, self.tile_rows)

    @property
    def least_row_parts(self) -> Dim:
        return dims.ceil_div(self.row_tiles, self.block_rows // self.tile_rows)

    def rows_of(self, part: Dim, parts: Dim) -> tuple[Dim, Dim]:
        """The first row of one of `parts`, and how many it has: whole tiles, but for the last."""
        first, stop = share(part, parts, self.row_tiles)
        return first * self.tile_rows, dims.minimum(stop * self.tile_rows, self.rows) - first * self.tile_rows

    def __str__(self) -> str:
        block = f"{self.block_rows}x{self.block_panels * self.width}x{self.block_depth}"
        return f"tile {self.tile_rows}x{self.tile_columns} in blocks of {block}"
