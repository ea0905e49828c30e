"""Intel's AMX, which multiplies whole matrices in eight registers of its own.

load the words of 16 rows, for 16 steps
for each 16 columns: load their words, and add the product of the two matrices to a register of sums
"""

import struct
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lowfp_compiler.codegen.code import Code, Val, Variable
from lowfp_compiler.dialects import simd
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.wide import F32, I8, I64, U8
from lowfp_compiler.kernels.arithmetic import fma
from lowfp_compiler.kernels.matmul.dot.base import MatrixDot, Operands, Strided
from lowfp_compiler.kernels.matmul.dot.bfloat16 import Bfloat16Pairs
from lowfp_compiler.kernels.matmul.dot.x86 import Vnni
from lowfp_compiler.shapes.dims import Dim

# A register holds this many rows, of this many 32-bit words.
SIDE = 16
WORD_BYTES = 4
# What each register holds. The columns take turns in theirs, so that one loads while another multiplies.
SUMS, ROWS, COLUMNS = range(4), 4, range(5, 8)


class AmxDot(MatrixDot):
    tile_rows = matrix_steps = SIDE

    @property
    @abstractmethod
    def mnemonic(self) -> str: ...

    @contextmanager
    def enabled(self, code: Code) -> Iterator[None]:
        """Sets the shapes of this thread's registers, and then puts back what it found.

        Libraries such as llama.cpp set theirs only once. A thread that had none gets cheap context switches again.
        """
        palette, row_bytes, heights = 1, [SIDE * WORD_BYTES] * 8, [SIDE] * 8
        shapes = struct.pack("<B15x8H16x8B8x", palette, *row_bytes, *heights)
        found = code.stack(U8, len(shapes))
        _call("sttilecfg", found.address)
        _call("ldtilecfg", code.table(shapes, U8).address)
        yield
        _call("ldtilecfg", found.address)

    def clear(self, code: Code, columns: int) -> None:
        for register in SUMS[: columns // SIDE]:
            _instruction(code, "tilezero", register)

    def load(self, columns: int, sums: Strided) -> None:
        for number, register in enumerate(SUMS[: columns // SIDE]):
            _move("tileloaddt164", register, sums, number * SIDE)

    def multiply(self, code: Code, columns: int, left: Strided, right: Strided) -> None:
        # The hint `t1` keeps the rows, which pass by once, from pushing the panel out of L1.
        _move("tileloaddt164", ROWS, left)
        for number, sums in enumerate(SUMS[: columns // SIDE]):
            register = COLUMNS[number % len(COLUMNS)]
            _move("tileloadd64", register, right, number * SIDE)
            _instruction(code, self.mnemonic, sums, ROWS, register)

    def store(self, columns: int, into: Strided) -> None:
        for number, register in enumerate(SUMS[: columns // SIDE]):
            _move("tilestored64", register, into, number * SIDE)


class AmxBytes(Vnni, AmxDot):
    """It reads the words of `vpdpbusd`, which is as fast for up to half a tile's rows, and sums those."""

    name = "amx-int8"
    least_rows = SIDE // 2 + 1

    def is_on_target(self) -> bool:
        return super().is_on_target() and self.target.has_avx512 and "amx-int8" in self.target.features

    @property
    def is_slow_here(self) -> bool:
        """The sums of each span go through memory to be scaled, which costs more than a short span saves."""
        return any(period < SIDE * self.group for period in self.op.periods)

    @property
    def mnemonic(self) -> str:
        return "tdpbusd" if self.unsigned_operand is self.left else "tdpbsud"


class AmxBfloat16(Bfloat16Pairs, AmxDot):
    """The accumulator `bf16-amx`. One row is summed with FMAs, in the same order."""

    name = "amx-bf16"
    mnemonic = "tdpbf16ps"
    least_rows = 1

    def is_usable(self) -> bool:
        has_it = self.target.has_avx512 and "amx-bf16" in self.target.features
        return has_it and self.op.accumulator is Accumulator.BF16_AMX

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        with code.chunks(start, stop, SIDE) as group:
            chains = [[Variable(code.constant(0, F32, partial.width)) for _ in range(2)] for partial in partials]
            with code.loop(*group) as step:
                for both, (left, right) in zip(chains, operands(step), strict=True):
                    for chain, a, w in zip(both, _even_and_odd(left), _even_and_odd(right), strict=True):
                        chain.set(fma(a, w, chain.get()))
            for partial, (even, odd) in zip(partials, chains, strict=True):
                partial.set(partial.get() + (even.get() + odd.get()))


def _even_and_odd(words: Val) -> tuple[Val, Val]:
    return (words << 16).bitcast(F32), (words & -0x10000).bitcast(F32)


def _call(name: str, *operands: Val) -> None:
    operands[0].code.statement(simd.IntrinsicOp, operands, named=f"llvm.x86.{name}")


def _instruction(code: Code, name: str, *registers: int) -> None:
    _call(name, *(code.constant(number, I8) for number in registers))


def _move(name: str, register: int, matrix: Strided, column: int = 0) -> None:
    code = matrix.start.address.code
    place = matrix.start.at(column).address, code.constant(matrix.stride * WORD_BYTES, I64)
    _call(name, code.constant(register, I8), *place)
