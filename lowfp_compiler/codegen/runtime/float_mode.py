"""The program that calls a model may round another way, or flush subnormals to zero, as `-ffast-math` makes it do."""

from collections.abc import Iterator
from contextlib import contextmanager

from lowfp_compiler.codegen.code import Code, Val
from lowfp_compiler.dialects import simd
from lowfp_compiler.formats.wide import I32, I64

# Rounds to nearest, keeps subnormals and traps nothing. On Arm, 0 says that.
_DEFAULT_MXCSR = 0x1F80


@contextmanager
def default_float_mode(code: Code) -> Iterator[None]:
    """The code inside must not leave the function."""
    if code.target.is_arm:
        before = code.effect(simd.IntrinsicOp, [], I64, 1, named="llvm.aarch64.get.fpcr")
    else:
        saved = code.stack(I32, 1)
        code.statement(simd.IntrinsicOp, [saved.address], named="llvm.x86.sse.stmxcsr")
        before = saved.load()
    _set_mode(code, code.constant(0 if code.target.is_arm else _DEFAULT_MXCSR, before.element))
    yield
    _set_mode(code, before)


def _set_mode(code: Code, mode: Val) -> None:
    if code.target.is_arm:
        code.statement(simd.IntrinsicOp, [mode], named="llvm.aarch64.set.fpcr")
    else:
        (word := code.stack(I32, 1)).store(mode)
        code.statement(simd.IntrinsicOp, [word.address], named="llvm.x86.sse.ldmxcsr")
