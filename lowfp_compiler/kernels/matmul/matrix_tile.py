"""The tile of a dot kernel that multiplies whole matrices. It multiplies all its rows, and uses those asked for.

for each span of the packed operands:
    matrix registers = 0, or the sums so far
    for each run of steps that a matrix holds: matrix registers += the rows' words @ the columns' words
    for each row: partial = dot.begin(its sums), and then as in any tile
"""

from lowfp_compiler.codegen.code import Code, Val
from lowfp_compiler.kernels.loops import first_lanes
from lowfp_compiler.kernels.matmul.dot.base import MatrixDot, Strided
from lowfp_compiler.kernels.matmul.tile import Tile, TileArguments, promote
from lowfp_compiler.shapes.dims import Dim


class MatrixTile(Tile):
    dot: MatrixDot

    @property
    def least_rows(self) -> int:
        return self.dot.least_rows

    def _sum_span(self, code: Code, given: TileArguments, span: tuple[Dim, Dim], is_fresh: Val | None) -> None:
        dot, number = self.dot, span[0] // self.span_steps
        dot.clear(code, self.columns)
        if not self.promotes and is_fresh is not None:
            with code.when(~is_fresh):
                dot.load(self.columns, Strided(given.sums, self.sums_stride))
        self._multiply(code, given, *span)
        partials = Strided(code.stack(dot.lane, self.rows * self.columns), self.columns)
        dot.store(self.columns, partials)

        by_column = self.column_terms.load(given.column_terms, number, self.columns)
        with code.loop(0, given.rows) as row:
            own = self.row_terms.load(given.row_terms, row * self.spans + number)
            partial = dot.begin(partials.row(row).load(self.columns), own, by_column)
            sums = given.sums.at(row * self.sums_stride)
            if self.promotes:
                so_far = sums.load(self.columns) if is_fresh is None else is_fresh.select(0, sums.load(self.columns))
                sums.store(promote(dot.finish(partial), so_far, own, by_column))
            else:
                sums.store(partial)

    def _multiply(self, code: Code, given: TileArguments, start: Dim, stop: Dim) -> None:
        dot, steps = self.dot, self.dot.matrix_steps

        def operands(first: Dim) -> tuple[Strided, Strided]:
            columns = given.right.at(first * self.right_stride)
            return Strided(given.left.at(first), self.left_stride), Strided(columns, self.right_stride)

        runs = code.materialize((stop - start) // steps)
        with code.loop(0, runs) as run:
            for step in range(steps):
                self._prefetch(given, start + run * steps + step)
            dot.multiply(code, self.columns, *operands(start + run * steps))
        done = start + runs * steps
        with code.when(code.dim(done) < stop):
            dot.multiply(code, self.columns, *self._padded(code, *operands(done), stop - done))

    def _padded(self, code: Code, left: Strided, right: Strided, used: Dim) -> tuple[Strided, Strided]:
        """Copies of a span's last few steps, filled up with zeros to whole matrices."""
        word, steps = self.dot.word, self.dot.matrix_steps
        rows = Strided(code.stack(word, self.rows * steps), steps)
        columns = Strided(code.stack(word, steps * self.columns), self.columns)
        with code.loop(0, self.rows) as row:
            rows.row(row).store(left.row(row).load(steps, first_lanes(code, used, steps).mask))
        with code.loop(0, used) as step:
            columns.row(step).store(right.row(step).load(self.columns))
        with code.loop(used, steps) as step:
            columns.row(step).store(code.constant(0, word, self.columns))
        return rows, columns
