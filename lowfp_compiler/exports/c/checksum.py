"""The checksum that ties a file of weights to its code. It catches damage and mix-ups, and is not cryptographic.

for each stripe of 256 bytes, in each of 64 lanes:
    sum = rotate(sum + word, 13) * an odd number

Each step is one to one, so a change to one word always shows. It runs at the speed of memory.
"""

import ctypes
from functools import cache
from typing import Any

from lowfp_compiler.codegen.code import Library, Pointer, Variable
from lowfp_compiler.codegen.native import emit_library
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import I64, U32, U64, Array
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.runtime import jit
from lowfp_compiler.runtime.buffers import address

CHECKSUM = "lowfp_checksum"
STRIPE_BYTES = 256
_LANES = STRIPE_BYTES // 4
# 2^32 and 2^64 over the golden ratio, rounded to odd numbers.
_MIX_32, _MIX_64 = 0x9E3779B9, 0x9E3779B97F4A7C15


def define_checksum(library: Library) -> None:
    """checksum(bytes, count) takes whole stripes."""
    with library.function(CHECKSUM, [POINTER, I64], export=True, gives=U64) as code:
        words, sums = Pointer(code.parameters[0], U32), Variable(code.constant(range(_LANES), U32))
        with code.loop(0, code.name(code.parameters[1]) // STRIPE_BYTES) as stripe:
            added = sums.get() + words.at(stripe * _LANES).load(_LANES)
            sums.set((added << 13 | added >> 19) * _MIX_32)
        code.leave(sums.get().cast(U64).fold(lambda low, high: (low ^ low >> 29) * _MIX_64 + high))


@cache
def _on_this_cpu() -> Any:
    with COMPILING:
        define_checksum(library := Library(find_target("host")))
        return jit.function(jit.link([emit_library(library)], [CHECKSUM]), CHECKSUM, 2, ctypes.c_uint64)


def checksum(content: Array) -> int:
    return int(_on_this_cpu()(address(content), content.nbytes))
