"""The table of dot kernels."""

from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.kernels.matmul.dot.adders import FixedPoint, TensorCore
from lowfp_compiler.kernels.matmul.dot.amx import AmxBfloat16, AmxBytes
from lowfp_compiler.kernels.matmul.dot.arm import MatrixMultiply, SignedDot
from lowfp_compiler.kernels.matmul.dot.base import DotKernel
from lowfp_compiler.kernels.matmul.dot.bfloat16 import Bfloat16Dot, FmaChains, FmaPairs
from lowfp_compiler.kernels.matmul.dot.plain import Fma, FmaIntegers, MultiplyAdd, NarrowSum
from lowfp_compiler.kernels.matmul.dot.x86 import ByteMultiply, ShortByteMultiply, Vnni, WordMultiply

# Fastest first: a matmul takes the first that is usable, and not slow on its target.
DOT_KERNELS: tuple[type[DotKernel], ...] = (
    AmxBytes,
    Vnni,
    ShortByteMultiply,
    ByteMultiply,
    WordMultiply,
    MatrixMultiply,
    SignedDot,
    Bfloat16Dot,
    FmaPairs,
    AmxBfloat16,
    FmaChains,
    Fma,
    FmaIntegers,
    MultiplyAdd,
    NarrowSum,
    TensorCore,
    FixedPoint,
)


def usable_dot_kernels(op: lowfp.ScaledMatmulOp, target: Target) -> dict[str, DotKernel]:
    return {dot.name: dot for kind in DOT_KERNELS if (dot := kind(op, target)).is_usable()}
