"""The inner tile of a matmul: a few rows by a few vectors of sums that stay in registers."""

from dataclasses import dataclass

from lowfp_compiler.codegen.code import Library, Pointer, Val, Variable
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import F32, I64, U8
from lowfp_compiler.kernels.arithmetic import fma
from lowfp_compiler.kernels.matmul.dot.base import DotKernel
from lowfp_compiler.shapes.dims import Dim

CACHE_LINE = 64
RUN_LINES = 8


def promote(partial: Val, total: Val, row_scale: Val | None, column_scales: Val | None) -> Val:
    scales = [scale for scale in (row_scale, column_scales) if scale is not None]
    if not scales:
        return total + partial
    return fma(partial, scales[0] * scales[1] if len(scales) == 2 else scales[0], total)


@dataclass(frozen=True)
class Tile:
    """A function that all kernels share: it reads staged operands, so it knows no format.

    If it `promotes`, a span starts and ends within one call and `sums` are float32 totals, which the first
    span sets. Otherwise `sums` are
    the partial sums, which it carries on.
    """

    dot: DotKernel
    rows: int
    columns: int
    left_stride: int
    sums_stride: int
    promotes: bool
    scales_rows: bool
    scales_columns: bool

    def define(self, library: Library) -> str:
        """tile(left, right, sums, row_scales, column_scales, ahead, ahead_stride, start, stop).

        Each step also fetches a line for later: runs of eight from `ahead` on, `ahead_stride` bytes apart.
        """
        flags = "".join(
            flag * on for flag, on in zip("prc", (self.promotes, self.scales_rows, self.scales_columns), strict=True)
        )
        name = f"tile_{self.dot.variant}_{self.rows}x{self.columns}_{self.left_stride}_{self.sums_stride}_{flags}"
        if name in library.functions:
            return name
        with library.function(name, [*[POINTER] * 6, I64, I64, I64]) as code:
            lane = self.dot.lane
            elements = (lane, lane, F32 if self.promotes else lane, F32, F32, U8)
            left, right, sums, row_scales, column_scales, ahead = map(Pointer, code.parameters, elements)
            rows = [sums.at(row * self.sums_stride) for row in range(self.rows)]
            ahead_stride, start, stop = map(code.name, code.parameters[-3:])
            depth = code.materialize(stop - start)
            zero = code.constant(0, lane, self.columns)
            partials = [Variable(zero if self.promotes else row.load(self.columns)) for row in rows]

            def operands(k: Dim) -> list[tuple[Val, Val]]:
                ahead.at(k // RUN_LINES * ahead_stride + k % RUN_LINES * CACHE_LINE).prefetch(level=2)
                columns = right.at(k * self.columns).load(self.columns)
                return [(left.at(k).at(row * self.left_stride).load(), columns) for row in range(self.rows)]

            self.dot.add_packed(code, partials, depth, operands)
            by_column = column_scales.load(self.columns) if self.scales_columns else None
            for number, (row, partial) in enumerate(zip(rows, partials, strict=True)):
                value = partial.get()
                if self.promotes:
                    total = code.dim(start).eq(0).select(0, row.load(self.columns))
                    value = promote(value, total, row_scales.at(number).load() if self.scales_rows else None, by_column)
                row.store(value)
        return name
