"""Generates the check that the running CPU has what a built model's code uses."""

from dataclasses import replace

from lowfp_compiler.codegen.code import Code, Pointer, Val, Variable
from lowfp_compiler.codegen.runtime.records import fail_if, text, when
from lowfp_compiler.codegen.targets import AMX_REQUEST, ARM_HWCAPS, Target
from lowfp_compiler.dialects import simd
from lowfp_compiler.formats.wide import I32, I64, U32
from lowfp_compiler.runtime.abi import Status

_EXTENDED = 0x80000001
# For each leaf, subleaf and register of `cpuid`, the bit of each feature that generated code may use.
_CPUID = {
    (1, 0, "c"): {
        "sse3": 0,
        "pclmul": 1,
        "ssse3": 9,
        "fma": 12,
        "cx16": 13,
        "sse4.1": 19,
        "sse4.2": 20,
        "crc32": 20,
        "movbe": 22,
        "popcnt": 23,
        "xsave": 26,
        "avx": 28,
        "f16c": 29,
    },
    (7, 0, "b"): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "adx": 19,
        "avx512ifma": 21,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, "c"): {
        "avx512vbmi": 1,
        "avx512vbmi2": 6,
        "gfni": 8,
        "avx512vnni": 11,
        "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, "d"): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, "a"): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (_EXTENDED, 0, "c"): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "prfchw": 8},
}
_ON_EVERY_X86_64 = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
_OSXSAVE_BIT = 27
# cpuid(leaf, subleaf, registers). LLVM has no intrinsic for it, and llvmlite assembles text only for its own machine.
_CPUID_FUNCTION = (
    "f30f1efa",  # endbr64
    "53",  # push rbx
    "89f889f14889d7",  # mov eax, edi; mov ecx, esi; mov rdi, rdx
    "0fa2",  # cpuid
    "8907895f04894f0889570c",  # store eax, ebx, ecx and edx at rdi
    "5bc3",  # pop rbx; ret
)
# The bits of XCR0 by which the system says that it saves a feature's registers.
_REGISTERS = {"avx": 0x6, "avx512f": 0xE6, "amx-tile": 0x60000}


def checkable(target: Target) -> Target:
    """The target without the features that the check does not know, so that LLVM cannot use them."""
    if target.is_arm:
        return replace(target, name="aarch64", cpu="generic", features=target.features & frozenset(ARM_HWCAPS))
    return replace(target, features=target.features & _ON_EVERY_X86_64.union(*_CPUID.values()))


def oldest(target: Target) -> Target:
    """What any CPU of the target's architecture runs."""
    return Target("oldest", target.triple, "generic" if target.is_arm else "x86-64", frozenset())


def check_cpu(code: Code, target: Target, message: Val) -> None:
    """Leaves with an error that names the first feature which is missing."""

    def require(feature: str, is_there: Val) -> None:
        problem = "this model was built for a CPU with %s, which this one lacks; build it with another --target"
        fail_if(~is_there, Status.WRONG_CPU, message, problem, text(code, feature))

    if target.is_arm:
        for feature, (entry, bit) in ARM_HWCAPS.items():
            if feature in target.features:
                require(feature, (code.libc("getauxval", entry, gives=I64) & 1 << bit).ne(0))
        return
    for (leaf, subleaf, register), bits in _CPUID.items():
        # A leaf past the highest gives another leaf's answer.
        exists = _cpuid(code, leaf & 0x80000000, 0, "a") >= leaf
        word = exists.select(_cpuid(code, leaf, subleaf, register), 0)
        for feature, bit in bits.items():
            if feature in target.features:
                require(feature, (word & 1 << bit).ne(0))
    saved = Variable(code.dim(0))
    with when((_cpuid(code, 1, 0, "c") & 1 << _OSXSAVE_BIT).ne(0)):
        saved.set(code.effect(simd.IntrinsicOp, [code.constant(0, I32)], I64, 1, named="llvm.x86.xgetbv"))
    for feature, mask in _REGISTERS.items():
        if feature in target.features:
            require(feature, (saved.get() & mask).eq(mask))
    if "amx-tile" in target.features:
        require("amx-tile", code.libc("syscall", *AMX_REQUEST, gives=I64, fixed=1).eq(0))


def _cpuid(code: Code, leaf: int, subleaf: int, register: str) -> Val:
    def ask() -> Pointer:
        function = code.pure(simd.TableOp, [], simd.POINTER, 1, hex="".join(_CPUID_FUNCTION), executable=True)
        code.call(function, leaf, subleaf, registers := code.stack(U32, 4))
        return registers

    return code.once(("cpuid", leaf, subleaf), ask).at("abcd".index(register)).load()
