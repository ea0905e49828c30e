"""The accumulator `bf16-dot`, which adds each odd k before the even one below it."""

from collections.abc import Sequence

from lowfp_compiler.codegen.code import Code, Pointer, Variable, join
from lowfp_compiler.dialects import simd
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.wide import BF16, F32, U16, U32
from lowfp_compiler.kernels.loops import WIDTH, strips
from lowfp_compiler.kernels.matmul.dot.base import Operands
from lowfp_compiler.kernels.matmul.dot.plain import Fma
from lowfp_compiler.shapes.dims import Dim, ceil_div


class FmaPairs(Fma):
    """For CPUs without the instruction."""

    name = "fma-pairs"
    takes_float16_weights = False

    def is_usable(self) -> bool:
        return self.op.accumulator is Accumulator.BF16_DOT

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        with code.loop(0, (stop - start) // 2) as pair:
            self.add_step(partials, operands(start + 2 * pair + 1))
            self.add_step(partials, operands(start + 2 * pair))
        with code.when(code.dim((stop - start) % 2).eq(1)):
            self.add_step(partials, operands(stop - 1))


class Bfloat16Dot(FmaPairs):
    """`vdpbf16ps`. The operands are exact in bfloat16, so two steps of K are packed into each 32-bit lane."""

    name = "vdpbf16ps"

    def is_usable(self) -> bool:
        return super().is_usable() and self.target.has_avx512 and "avx512bf16" in self.target.features

    def pack_row(self, row: Pointer, depth: Dim) -> None:
        # The masked load fills an odd depth with a zero.
        for k, strip in strips(row.address.code, 0, depth, 2 * WIDTH):
            halves = row.of(U32).at(k).load(strip.width, strip.mask) >> 16
            row.of(U16).at(k).store(halves.cast(U16))

    def pack_columns(self, columns: Pointer, width: int, depth: Dim) -> None:
        code, words = columns.address.code, columns.of(U32)
        with code.loop(0, ceil_div(depth, 2)) as pair:
            even, odd = (words.at((2 * pair + step) * width).load(width) for step in (0, 1))
            words.at(pair * width).store(even >> 16 | (code.dim(2 * pair + 1) < depth).select(odd, 0))

    def add_packed(self, code: Code, partials: Sequence[Variable], depth: Dim, operands: Operands) -> None:
        lanes, intrinsic = self.target.lanes, "llvm.x86.avx512bf16.dpbf16ps.512"
        with code.loop(0, ceil_div(depth, 2)) as pair:
            for partial, (left, right) in zip(partials, operands(pair), strict=True):
                vectors = zip(partial.get().split(lanes), right.split(lanes), strict=True)
                row = left.splat(lanes).bitcast(BF16)
                sums = [
                    code.pure(simd.IntrinsicOp, [before, row, columns.bitcast(BF16)], F32, lanes, named=intrinsic)
                    for before, columns in vectors
                ]
                partial.set(join(sums))
