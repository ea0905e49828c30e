"""The integer dot products of Arm."""

from collections.abc import Sequence

from lowfp_compiler.codegen.code import Code, Val, Variable, join
from lowfp_compiler.formats.wide import I8, I32
from lowfp_compiler.kernels.matmul.dot.base import Operands
from lowfp_compiler.kernels.matmul.dot.integer import IntegerDot
from lowfp_compiler.shapes.dims import Dim


class SignedDot(IntegerDot):
    """`sdot`: four products of signed bytes for each lane."""

    name = "sdot"
    mixes_signs = False

    def is_on_target(self) -> bool:
        return "dotprod" in self.target.features

    def instruction(self, left: Val, right: Val, partial: Val) -> Val:
        operands = partial, left.bitcast(I8), right.bitcast(I8)
        return partial.code.intrinsic(f"llvm.aarch64.neon.{self.name}.v4i32.v16i8", operands, I32, 4)


class MatrixMultiply(SignedDot):
    """`smmla`: eight products for each sum of a square of two rows and two columns."""

    name = "smmla"
    group = 8
    pairs_rows = True

    def is_on_target(self) -> bool:
        return "i8mm" in self.target.features

    def registers(self, rows: int, vectors: int) -> int:
        """Rows come in pairs, and a vector of sums takes two of words."""
        return super().registers(rows + rows % 2, vectors) + vectors

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        """Neighbouring rows pair up. A last row that has no partner pairs with itself."""
        width, last = partials[0].width, len(partials) - 1
        pairs = [(row, min(row + 1, last)) for row in range(0, len(partials), 2)]
        as_squares = [first + place for first in range(0, width, 2) for place in (0, 1, width, width + 1)]
        squares = [Variable(partials[upper].get().shuffle(as_squares, partials[lower].get())) for upper, lower in pairs]
        with code.loop(start, stop) as step:
            words = operands(step)
            for (upper, lower), square in zip(pairs, squares, strict=True):
                rows = join([words[upper][0].bitcast(I32), words[lower][0].bitcast(I32)])
                registers = zip(words[upper][1].split(2), square.get().split(4), strict=True)
                square.set(join([self.instruction(rows, two_columns, sums) for two_columns, sums in registers]))
        for pair, square in zip(pairs, squares, strict=True):
            for half, row in enumerate(pair):
                partials[row].set(square.get().shuffle([at // 2 * 4 + 2 * half + at % 2 for at in range(width)]))
