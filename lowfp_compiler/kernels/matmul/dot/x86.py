"""The integer dot products of x86."""

from lowfp_compiler.codegen.code import Val, join
from lowfp_compiler.formats.catalog import INT8, UINT8
from lowfp_compiler.formats.wide import F32, I8, I16, I32, U8, Wide
from lowfp_compiler.kernels.arithmetic import multiply_bytes
from lowfp_compiler.kernels.matmul.dot.integer import IntegerDot
from lowfp_compiler.kernels.matmul.operand import MatmulOperand

# By the number of 32-bit lanes in a vector.
_WORD_MULTIPLIES = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def _multiply_words(left: Val, right: Val) -> Val:
    """`pmaddwd`: each 32-bit lane gets the sum of its two 16-bit products."""
    operands = left.bitcast(I16), right.bitcast(I16)
    return left.code.intrinsic(_WORD_MULTIPLIES[operands[0].width // 2], operands, I32, operands[0].width // 2)


def _add_halves(halves: Val) -> Val:
    return _multiply_words(halves, halves.code.constant(1, I16, halves.bitcast(I16).width))


class Vnni(IntegerDot):
    """`vpdpbusd`, of AVX-512 VNNI or AVX-VNNI: four products of bytes for each lane, with no saturation."""

    name = "vpdpbusd"

    def is_on_target(self) -> bool:
        return ("avx512vnni" if self.target.has_avx512 else "avxvnni") in self.target.features

    @property
    def unsigned_operand(self) -> MatmulOperand:
        """uint8 rows and int8 columns, as onnxruntime's quantizers make them, then need no offsets.

        Rows under one scale are often a convolution's windows, whose sums cost more than those of the columns.
        """
        suits_rows = self.left.spec.element == UINT8 or (self.left.spec.element == INT8 and self.left.is_scaled_alike)
        return self.left if suits_rows and self.right.spec.element == INT8 else self.right

    @property
    def variant(self) -> str:
        return super().variant + ("_u" if self.unsigned_operand is self.left else "")

    def instruction(self, left: Val, right: Val, partial: Val) -> Val:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * partial.width}"
        unsigned, signed = (left, right) if self.unsigned_operand is self.left else (right, left)
        return partial.code.intrinsic(name, [partial, unsigned.bitcast(U8), signed.bitcast(I8)], I32, partial.width)


class ByteMultiply(IntegerDot):
    """`pmaddubsw` and `pmaddwd`, for weights of up to 7 bits, with which the first cannot saturate."""

    name = "pmaddubsw"

    def is_on_target(self) -> bool:
        return "ssse3" in self.target.features and max(self.steps_of(self.right)) + self.offset(self.right) < 128

    def registers(self, rows: int, vectors: int) -> int:
        """One more holds the ones that pairs of sums are added with."""
        return super().registers(rows, vectors) + 1

    def instruction(self, left: Val, right: Val, partial: Val) -> Val:
        return partial + _add_halves(multiply_bytes(right, left))


class ShortByteMultiply(ByteMultiply):
    """`pmaddubsw` alone, for spans that are short enough to be summed as two 16-bit halves."""

    name = "pmaddubsw-16"
    wraps_in = I16

    def is_on_target(self) -> bool:
        is_halved = bool(self.op.periods) and all(period % self.group == 0 for period in self.op.periods)
        return super().is_on_target() and is_halved and self.op.largest_integer_sum / 2 <= I16.largest

    def registers(self, rows: int, vectors: int) -> int:
        return super().registers(rows, vectors) - 1

    def instruction(self, left: Val, right: Val, partial: Val) -> Val:
        return (partial.bitcast(I16) + multiply_bytes(right, left)).bitcast(I32)

    def finish(self, partial: Val, to: Wide = F32) -> Val:
        return super().finish(join(list(map(_add_halves, partial.split(self.columns_per_vector)))), to)


class WordMultiply(IntegerDot):
    """`pmaddwd`, for whole bytes on both sides. They are widened to 16 bits, where nothing saturates."""

    name = "pmaddwd"
    group = 2
    mixes_signs = False
    element = I16

    @property
    def packed_column_bytes(self) -> int:
        """The CPUs that need it have only 32 KiB of L1. With a few rows, a panel that fills it costs a tenth more."""
        return super().packed_column_bytes if self.op.convolves else 256

    def is_on_target(self) -> bool:
        return not self.target.is_arm

    def offset(self, operand: MatmulOperand) -> int:
        """A row's bytes are widened as they are, so that padding stays zero."""
        return 0 if operand is self.left else super().offset(operand)

    def instruction(self, left: Val, right: Val, partial: Val) -> Val:
        return partial + _multiply_words(left, right)
