"""The CPUs that code is generated for. A target changes speed, never a result."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from lowfp_compiler.errors import LowfpError, choose


@dataclass(frozen=True)
class TableInstruction:
    """Looks `lanes` indices up in a table of `entries` held in registers.

    `operands` spells its arguments: `t` is the next register of the table, `i` the indices.
    Unless it `needs_mask`, it ignores the bits of an index below 128 that it has no use for.
    """

    intrinsic: str
    bits: int
    lanes: int
    entries: int
    operands: str
    needs_mask: bool = False


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def has_avx512(self) -> bool:
        return self.features >= _V4

    @property
    def lanes(self) -> int:
        """How many float32 values a register holds."""
        return 16 if self.has_avx512 else 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    @property
    def cache_block(self) -> tuple[int, int]:
        """The rows and columns of sums that a task keeps in L2: a megabyte comes with AVX-512, often less without."""
        return (192, 512) if self.has_avx512 else (144, 256)

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.features

    @property
    def converts_half(self) -> bool:
        return self.is_arm or "f16c" in self.features

    def masks_loads_of(self, bits: int) -> bool:
        """Whether one instruction loads some lanes of a vector of such elements."""
        return self.has_avx512 or ("avx" in self.features and bits >= 32)

    @property
    def has_slow_bfloat16_dot(self) -> bool:
        """Intel's server cores since Sapphire Rapids sum half as many products with `vdpbf16ps` as with FMAs."""
        return "rapids" in self.cpu

    @property
    def decode_bytes(self) -> int:
        """How many codes to turn into float16 at once. Zen 3 extracts half a register on the unit that converts."""
        return 16 if self.cpu == "znver3" else 4 * self.lanes

    @property
    def spin_hint(self) -> tuple[str, tuple[int, ...]]:
        """The intrinsic, and its arguments, that tells the core that it is only waiting."""
        return ("llvm.aarch64.hint", (1,)) if self.is_arm else ("llvm.x86.sse2.pause", ())

    def table_instruction(self, bits: int, entries: int = 0) -> TableInstruction | None:
        """The cheapest one that holds `entries` at once, or else the best."""
        features = self.features | {"neon"} if self.is_arm else self.features
        usable = [each for feature, each in _TABLE_INSTRUCTIONS if feature in features and each.bits == bits]
        holding = [each for each in usable if 0 < entries <= each.entries and each.lanes == usable[0].lanes]
        return min(holding, key=lambda each: each.entries, default=next(iter(usable), None))

    @property
    def runs_here(self) -> bool:
        host = find_target("host")
        return self.is_arm == host.is_arm and self.features <= host.features

    @property
    def llvm_features(self) -> str:
        """A virtual machine may hide features that its CPU's name implies, so the host names the absent ones too."""
        absent = set(llvm.get_host_cpu_features()) - self.features if self.name == "host" else ()
        return ",".join([*(f"-{name}" for name in sorted(absent)), *(f"+{name}" for name in sorted(self.features))])

    @property
    def identity(self) -> str:
        return f"{self.triple} {self.cpu} {' '.join(sorted(self.features))}"


# Best first.
_TABLE_INSTRUCTIONS = (
    ("avx512vbmi", TableInstruction("llvm.x86.avx512.vpermi2var.qi.512", 8, 64, 128, "tit")),
    ("avx512vbmi", TableInstruction("llvm.x86.avx512.permvar.qi.512", 8, 64, 64, "ti")),
    ("avx512bw", TableInstruction("llvm.x86.avx512.pshuf.b.512", 8, 64, 16, "ti")),
    ("avx512bw", TableInstruction("llvm.x86.avx512.vpermi2var.hi.512", 16, 32, 64, "tit")),
    ("avx512bw", TableInstruction("llvm.x86.avx512.permvar.si.512", 32, 16, 16, "ti")),
    ("avx512bw", TableInstruction("llvm.x86.avx512.vpermi2var.d.512", 32, 16, 32, "tit")),
    ("avx2", TableInstruction("llvm.x86.avx2.pshuf.b", 8, 32, 16, "ti")),
    ("ssse3", TableInstruction("llvm.x86.ssse3.pshuf.b.128", 8, 16, 16, "ti")),
    ("neon", TableInstruction("llvm.aarch64.neon.tbl4.v16i8", 8, 16, 64, "tttti", needs_mask=True)),
    ("neon", TableInstruction("llvm.aarch64.neon.tbl1.v16i8", 8, 16, 16, "ti", needs_mask=True)),
)

_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# LLVM's name for each CPU, and its features.
_NAMED = {
    "x86-64-v2": ("x86-64-v2", _V2),
    "x86-64-v3": ("x86-64-v3", _V3),
    "x86-64-v3-vnni": ("x86-64-v3", _V3 | {"avxvnni"}),
    "x86-64-v4": ("x86-64-v4", _V4),
    "x86-64-v4-vnni": ("x86-64-v4", _V4 | {"avx512vnni"}),
    "x86-64-v4-bf16": ("x86-64-v4", _V4 | {"avx512vnni", "avx512vbmi", "avx512bf16"}),
    "x86-64-v4-amx": ("x86-64-v4", _V4 | {"avx512vnni", "avx512vbmi", "amx-tile", "amx-int8", "amx-bf16"}),
    "aarch64": ("generic", frozenset[str]()),
    "aarch64-dotprod": ("generic", frozenset({"dotprod"})),
    "aarch64-i8mm": ("generic", frozenset({"dotprod", "i8mm"})),
}
TARGETS = ("host", *_NAMED)
# Linux's system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
AMX_REQUEST = (158, 0x1023, 18)
# Where Linux reports each: HWCAP_ASIMDDP of AT_HWCAP, and HWCAP2_I8MM of AT_HWCAP2.
ARM_HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13)}


def find_target(name: str | None) -> Target:
    return _described(choose("target", "host" if name is None else name, TARGETS))


@cache
def _described(name: str) -> Target:
    triple = llvm.get_process_triple()
    if name == "host":
        if not triple.startswith(("x86_64", "aarch64", "arm64")):
            raise LowfpError(f"this machine is {triple}; lowfp runs on x86-64 and aarch64")
        features = frozenset(feature for feature, present in llvm.get_host_cpu_features().items() if present)
        if not triple.startswith("x86_64"):
            features |= _arm_dot_features()
        elif "amx-tile" in features and not _ask_for_amx():
            features = frozenset(feature for feature in features if not feature.startswith("amx"))
        return Target(name, triple, llvm.get_host_cpu_name(), features)
    machine = "aarch64" if name.startswith("aarch64") else "x86_64"
    return Target(name, f"{machine}-{triple.partition('-')[2]}", *_NAMED[name])


def _ask_for_amx() -> bool:
    """Linux kills a process that uses AMX without having asked. Its answer holds for all threads, and after `fork`."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST))


def _arm_dot_features() -> frozenset[str]:
    """LLVM does not report these two on every system, so the kernel is asked."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        found = {}
        for feature, key in (("dotprod", b"hw.optional.arm.FEAT_DotProd"), ("i8mm", b"hw.optional.arm.FEAT_I8MM")):
            answer, size = ctypes.c_int(0), ctypes.c_size_t(4)
            libc.sysctlbyname(key, ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
            found[feature] = answer.value
    else:
        found = {feature: libc.getauxval(entry) & 1 << bit for feature, (entry, bit) in ARM_HWCAPS.items()}
    return frozenset(feature for feature, present in found.items() if present)
