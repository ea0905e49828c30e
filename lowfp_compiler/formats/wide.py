"""The element types that a CPU stores natively."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Wide:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    storage: np.dtype[Any]

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_half(self) -> bool:
        """Half floats are stored and converted, never computed in."""
        return self.is_float and self.bits == 16

    @property
    def mantissa_bits(self) -> int:
        return int(ml_dtypes.finfo(self.storage).nmant)

    @property
    def min_exponent(self) -> int:
        return int(ml_dtypes.finfo(self.storage).minexp)

    @property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.storage).max) if self.is_float else np.iinfo(self.storage).max

    @property
    def largest_whole(self) -> int:
        """A float holds every integer up to this."""
        return 2 << self.mantissa_bits

    @property
    def lowest(self) -> float:
        return -self.largest if self.is_float else np.iinfo(self.storage).min

    @property
    def smallest(self) -> float:
        """The least positive value."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits) if self.is_float else 1

    # What every value is a whole multiple of.
    step = smallest

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        """Types are compared by identity, so a copy must be the original."""
        return _named, (self.name,)


BOOL = Wide("i1", "bool", 1, np.dtype(np.bool_))
I8, I16, I32, I64 = (Wide(f"i{bits}", "int", bits, np.dtype(f"int{bits}")) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Wide(f"u{bits}", "uint", bits, np.dtype(f"uint{bits}")) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Wide(f"f{bits}", "float", bits, np.dtype(f"float{bits}")) for bits in (16, 32, 64))
BF16 = Wide("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16))

WIDE = {wide.name: wide for wide in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)}


def _named(name: str) -> Wide:
    return WIDE[name]


def signed(bits: int) -> Wide:
    return WIDE[f"i{bits}"]


def unsigned(bits: int) -> Wide:
    return WIDE[f"u{bits}"]
