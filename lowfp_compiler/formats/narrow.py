"""Formats of up to 8 bits. Each says what its codes mean; its limits are derived from that."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.locks import cached_property


class Tier(NamedTuple):
    """From `first_exponent` up to the next tier, each binade has `mantissa_bits` of precision."""

    first_exponent: int
    mantissa_bits: int


class Format(ABC):
    storage: ClassVar[np.dtype[np.uint8]] = np.dtype(np.uint8)
    default_rounding: ClassVar[str] = "nearest-even"

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def bits(self) -> int:
        """The width of a code."""

    @abstractmethod
    def value(self, code: int) -> float:
        """The number that `code` stands for."""

    @abstractmethod
    def fields(self, code: int) -> dict[str, int]:
        """The width of each bit field of `code`, from the top bit down."""

    @property
    def tiers(self) -> tuple[Tier, ...]:
        """Empty for an integer format or a codebook."""
        return ()

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of each code, in the order of the codes."""
        return tuple(self.value(code) for code in range(1 << self.bits))

    @cached_property
    def ladder(self) -> tuple[int, ...]:
        """The codes of the finite values that have no minus sign, in ascending order of value."""
        codes = [c for c, value in enumerate(self.values) if math.isfinite(value) and math.copysign(1, value) > 0]
        return tuple(sorted(codes, key=self.value))

    @property
    def largest(self) -> float:
        """The largest finite value."""
        return self.values[self.ladder[-1]]

    @cached_property
    def lowest(self) -> float:
        """The most negative finite value."""
        return min(value for value in self.values if math.isfinite(value))

    @cached_property
    def smallest(self) -> float:
        """The least positive value."""
        return min(value for value in self.values if value > 0)

    @cached_property
    def step(self) -> float:
        """The largest power of two that divides every value. With subnormals, that is the smallest value."""
        ratios = [value.as_integer_ratio() for value in self.values if math.isfinite(value) and value]
        return min((numerator & -numerator) / denominator for numerator, denominator in ratios)

    @property
    def has_gap(self) -> bool:
        """Whether zero lies further from the smallest value than that does from the next, as without subnormals."""
        return bool(self.tiers) and self.smallest > 2.0 ** (self.tiers[0].first_exponent - self.tiers[0].mantissa_bits)

    @cached_property
    def fits_bfloat16(self) -> bool:
        """Whether bfloat16 holds each of its values exactly."""
        return not (np.array(self.values, np.float32).view(np.uint32) & 0xFFFF).any()

    @property
    def definition(self) -> dict[str, Any] | None:
        """The table that stands for it in a recipe file, if its name is too long to read."""
        return None

    @property
    def smallest_normal(self) -> float:
        """The least positive value that is not subnormal."""
        return 2.0 ** self.tiers[0].first_exponent if self.tiers else self.smallest

    @property
    def overflow_threshold(self) -> float:
        """Half a step past the largest value, where rounding to nearest leaves the format."""
        step = 2.0 ** (self.max_exponent - self.tiers[-1].mantissa_bits) if self.tiers else 1
        return self.largest + step / 2

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest finite value."""
        return math.frexp(self.largest)[1] - 1

    @property
    def scale_target(self) -> float:
        """The value that a block's largest magnitude is scaled to."""
        return self.largest

    @cached_property
    def infinity_code(self) -> int | None:
        """The code of positive infinity, if it has one."""
        return self.values.index(math.inf) if math.inf in self.values else None

    @cached_property
    def nan_code(self) -> int | None:
        """The code that NaN is encoded to, if it has one."""
        infinity = self.infinity_code
        if infinity and infinity + 1 < self.sign_bit and math.isnan(self.values[infinity + 1]):
            return infinity | 1 << (self.tiers[-1].mantissa_bits - 1)
        return next((code for code, value in enumerate(self.values) if math.isnan(value)), None)

    @property
    def sign_bit(self) -> int:
        """A code's top bit, as a mask."""
        return 1 << (self.bits - 1)

    @property
    def has_negative_zero(self) -> bool:
        """Whether some code is -0.0."""
        return self.values[self.sign_bit] == 0

    def __str__(self) -> str:
        return self.name


SPECIALS = ("ieee", "fn", "fnuz", "p3109", "finite")
_SHORT_NAMES = {
    "e4m3_fn": "e4m3",
    "e5m2_ieee": "e5m2",
    "e4m3_fnuz": "e4m3fnuz",
    "e5m2_fnuz": "e5m2fnuz",
    "e2m3_finite": "e2m3",
    "e3m2_finite": "e3m2",
    "e2m1_finite": "e2m1",
    "e1m2_finite_b1": "s1p2",
}


@dataclass(frozen=True, init=False)
class FloatFormat(Format):
    """A sign, an exponent and a mantissa.

    `specials` says which codes are not numbers: "ieee" (the top exponent holds infinity and NaN),
    "fn" (all ones is NaN), "fnuz" (negative zero's code is NaN), "p3109" (that, and all ones is infinity) or
    "finite" (none).
    Without `subnormals`, the lowest exponent is one more binade of normal numbers, whose first code is zero.
    """

    exponent_bits: int
    mantissa_bits: int
    specials: str
    bias: int
    subnormals: bool

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        specials: str = "ieee",
        bias: int | None = None,
        *,
        subnormals: bool = True,
    ) -> None:
        if not all(type(field) is int for field in (exponent_bits, mantissa_bits, 0 if bias is None else bias)):
            raise LowfpError("a format's exponent bits, mantissa bits and bias are whole numbers")
        if exponent_bits < 1 or mantissa_bits < 0 or not 2 <= exponent_bits + mantissa_bits <= 7:
            raise LowfpError(
                f"e{exponent_bits}m{mantissa_bits} is no format: with its sign, a format has "
                "3 to 8 bits, of which at least one is exponent"
            )
        object.__setattr__(self, "exponent_bits", exponent_bits)
        object.__setattr__(self, "mantissa_bits", mantissa_bits)
        object.__setattr__(self, "specials", choose("specials", specials, SPECIALS))
        object.__setattr__(self, "bias", self._usual_bias if bias is None else bias)
        # With no mantissa, there are none either way.
        object.__setattr__(self, "subnormals", bool(subnormals) or mantissa_bits == 0)
        if self.specials == "ieee" and (mantissa_bits == 0 or exponent_bits == 1):
            raise LowfpError("'ieee' specials need a mantissa bit and two exponent bits; use 'fn' or 'finite'")
        # Keeps the products of two elements within float32's range.
        least = max(1 - mantissa_bits, 2**exponent_bits - 65, 0)
        if not least <= self.bias <= 64:
            raise LowfpError(f"the bias of this format must lie between {least} and 64, not {self.bias}")

    @property
    def _usual_bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - (self.specials not in ("fnuz", "p3109"))

    @cached_property
    def name(self) -> str:
        """Spells out the whole format, so that IR and recipes need no registry."""
        bias = "" if self.bias == self._usual_bias else f"_b{self.bias}"
        spelled = f"e{self.exponent_bits}m{self.mantissa_bits}_{self.specials}{bias}"
        spelled += "" if self.subnormals else "_nosub"
        return _SHORT_NAMES.get(spelled, spelled)

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def tiers(self) -> tuple[Tier, ...]:
        return (Tier(self.subnormals - self.bias, self.mantissa_bits),)

    def fields(self, code: int) -> dict[str, int]:
        return {"sign": 1, "exponent": self.exponent_bits, "mantissa": self.mantissa_bits}

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code, self.sign_bit)
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        sign = -1.0 if negative else 1.0
        if self.specials == "ieee" and exponent == 2**self.exponent_bits - 1:
            return math.nan if mantissa else sign * math.inf
        if self.specials == "fn" and magnitude == self.sign_bit - 1:
            return math.nan
        if self.specials in ("fnuz", "p3109") and code == self.sign_bit:
            return math.nan
        if self.specials == "p3109" and magnitude == self.sign_bit - 1:
            return sign * math.inf
        is_normal = exponent or (mantissa and not self.subnormals)
        significand = mantissa + (1 << self.mantissa_bits if is_normal else 0)
        return sign * math.ldexp(significand, max(exponent, self.subnormals) - self.bias - self.mantissa_bits)


@dataclass(frozen=True)
class HiFloat8(Format):
    """Tapered precision (arXiv 2409.16626): a prefix, the dot field, says how the other bits divide."""

    default_rounding: ClassVar[str] = "nearest-away"
    name: ClassVar[str] = "hif8"
    bits: ClassVar[int] = 8
    # The top of the binades that have three mantissa bits.
    scale_target: ClassVar[float] = 15.0
    smallest_normal: ClassVar[float] = 2.0**-15
    tiers: ClassVar[tuple[Tier, ...]] = (Tier(-22, 0), Tier(-15, 1), Tier(-7, 2), Tier(-3, 3), Tier(4, 2), Tier(8, 1))
    _EXPONENT_BITS: ClassVar[dict[str, int]] = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0, "0000": 0}

    def fields(self, code: int) -> dict[str, int]:
        dot = next(dot for dot in self._EXPONENT_BITS if f"{code:08b}".startswith(dot, 1))
        exponent = self._EXPONENT_BITS[dot]
        return {"sign": 1, "dot": len(dot), "exponent": exponent, "mantissa": 7 - len(dot) - exponent}

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code, 0x80)
        sign = -1.0 if negative else 1.0
        if magnitude == 0:
            return math.nan if negative else 0.0
        if magnitude == 0x6F:
            return sign * math.inf
        if magnitude < 8:
            return sign * 2.0 ** (magnitude - 23)
        widths = self.fields(code)
        upper, mantissa = divmod(magnitude, 1 << widths["mantissa"])
        exponent = 0
        if widths["exponent"]:
            leading_one = 1 << (widths["exponent"] - 1)
            exponent = (leading_one + upper % leading_one) * (-1 if upper & leading_one else 1)
        return sign * math.ldexp(1 + mantissa / (1 << widths["mantissa"]), exponent)


@dataclass(frozen=True)
class UnsignedFloat(Format):
    """An exponent and a mantissa. The last codes stand for the `specials`.

    The scales of the MX formats and of HiFloat4 have no `subnormals`, and so no zero.
    """

    label: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: tuple[str, ...] = ("nan",)
    subnormals: bool = False

    @property
    def name(self) -> str:
        return self.label

    @property
    def bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def tiers(self) -> tuple[Tier, ...]:
        return (Tier(self.subnormals - self.bias, self.mantissa_bits),)

    @property
    def has_gap(self) -> bool:
        return False

    def code_below(self, saturate: bool) -> int:
        """The code for a negative number. Only a format with a zero can saturate there."""
        return 0 if self.nan_code is None or (self.subnormals and saturate) else self.nan_code

    def fields(self, code: int) -> dict[str, int]:
        return {"exponent": self.exponent_bits, "mantissa": self.mantissa_bits}

    def value(self, code: int) -> float:
        if code - 2**self.bits >= -len(self.specials):
            return float(self.specials[code - 2**self.bits])
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        significand = mantissa + (1 << self.mantissa_bits if exponent or not self.subnormals else 0)
        return math.ldexp(significand, max(exponent, self.subnormals) - self.bias - self.mantissa_bits)


class PowerOfTwo(UnsignedFloat):
    default_rounding: ClassVar[str] = "nearest-away"


@dataclass(frozen=True)
class IntFormat(Format):
    width: int
    is_signed: bool

    @property
    def name(self) -> str:
        return f"{'int' if self.is_signed else 'uint'}{self.width}"

    @property
    def bits(self) -> int:
        return self.width

    def fields(self, code: int) -> dict[str, int]:
        return {"two's complement" if self.is_signed else "integer": self.width}

    def value(self, code: int) -> float:
        return float(code - 2 * (code & self.sign_bit) if self.is_signed else code)
