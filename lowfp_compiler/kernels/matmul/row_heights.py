"""Decides for which numbers of rows a matmul has loops that keep the weights in registers."""

from typing import NamedTuple

from lowfp_compiler.kernels.matmul.dot.base import DotKernel, MatrixDot
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# With more rows, a packed copy of the weights pays for itself.
MOST_ROWS = 8
HEIGHTS = (1, 2, 4)


class RowHeights(NamedTuple):
    """Each of the `heights` has loops that sum so many rows at once. The tallest take turns for up to `most` rows."""

    heights: tuple[int, ...] = ()
    most: int = 0

    def served_by(self, height: int) -> range:
        lower = max((each for each in self.heights if each < height), default=0)
        return range(lower + 1, (self.most if height == self.heights[-1] else height) + 1)


def row_heights(dot: DotKernel, rows: Dim) -> RowHeights:
    """For a matmul of so many `rows`, or of groups of any size if it is routed."""
    op, vectors = dot.op, dot.panel_width // dot.columns_per_vector
    # The loops would be cut where a zero point changes, which may be inside one of an adder's groups.
    if (op.accumulator.group > 1 and dot.right.periods) or any(period % dot.group for period in op.periods):
        return RowHeights()
    has_room = (
        not (dot.has_long_steps or dot.pairs_rows) and dot.registers(HEIGHTS[-1], vectors) <= dot.target.registers
    )
    is_left_to_matrices = isinstance(dot, MatrixDot) and dot.least_rows <= MOST_ROWS
    heights, most = (HEIGHTS, MOST_ROWS) if has_room and not is_left_to_matrices else (HEIGHTS[:1], 1)
    if (least := 1 if op.routed else dims.multiple(rows)) > most:
        return RowHeights()
    useful = tuple(height for height in heights if height >= least) or heights[-1:]
    if isinstance(rows, int) and not op.routed:
        return RowHeights(useful[:1], -(-max(rows, 1) // useful[0]) * useful[0])
    return RowHeights(useful, most)
