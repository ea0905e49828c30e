"""The accumulators that a scaled matmul can sum in."""

import math
import re
from typing import Any, ClassVar, Self

from lowfp_compiler.errors import LowfpError, choose, unknown, whole_number
from lowfp_compiler.formats import wide
from lowfp_compiler.formats.wide import Wide

ROUNDINGS = ("toward-zero", "down", "nearest-even", "nearest-away", "away-from-zero")
OVERFLOWS = ("wrap", "saturate", "nan")
# Kernels hold a fixed-point sum, and one more term, exactly in a float64.
MOST_FIXED_BITS = 52
# Kernels take K in blocks of a multiple of 32, and at most this long. A block must hold whole groups.
LONGEST_BLOCK = 4096

_NATIVE = {name: wide.WIDE[name] for name in ("f32", "f64", "i32", "i64", "f16", "bf16")}
_NATIVE |= {"bf16-dot": wide.F32, "bf16-amx": wide.F32}
_TENSOR_CORES = {"hopper": "group32-f13-toward-zero", "ada": "group16-f13-toward-zero"}
_ALIGNED = re.compile(r"group(\d{1,4})-f(\d{1,2})-([a-z-]+)")
_FIXED = re.compile(r"fixed(\d{1,2})-([a-z]+)(?:-f(n?\d{1,3})-([a-z-]+))?")


class Accumulator(str):
    """How the products of a span are summed. It is a string, its name, which spells the whole of it out.

    `Accumulator(group=32, fraction_bits=13, rounding="toward-zero")` is an adder like a tensor core's; this one is
    `hopper`. It takes `group` exact products at a time, aligns them and the sum so far at the largest exponent, rounds
    each to `fraction_bits`, adds exactly, and rounds the result to as many bits.

    `Accumulator(bits=24, overflow="saturate")` is a two's complement register, which takes one product at a time.
    `overflow` is wrap, saturate or nan. Its last bit is that of an exact product, or else 2^-fraction_bits, to which
    each product is rounded.

    `Accumulator("f32")` is one of the named ones: f32, f64, i32, i64, f16, bf16, bf16-dot, bf16-amx, hopper and ada.
    """

    element: Wide = wide.F32
    group: int = 1
    bits: int | None = None
    fraction_bits: int | None = None
    rounding: str = ""
    overflow: str = ""

    F32: ClassVar["Accumulator"]
    F64: ClassVar["Accumulator"]
    I32: ClassVar["Accumulator"]
    I64: ClassVar["Accumulator"]
    HOPPER: ClassVar["Accumulator"]
    # As float32, but each odd k is added before the even one below it, as x86's bfloat16 dot product does.
    BF16_DOT: ClassVar["Accumulator"]
    # As AMX: of each 32 k, the even and the odd ones are summed apart in float32, and their sum joins the rest.
    BF16_AMX: ClassVar["Accumulator"]
    # There is one instance for each name, so that `is` compares them.
    _made: ClassVar[dict[str, Any]] = {}

    def __new__(
        cls,
        name: str | None = None,
        *,
        group: int | None = None,
        fraction_bits: int | None = None,
        rounding: str = "toward-zero",
        bits: int | None = None,
        overflow: str | None = None,
    ) -> Self:
        if name is not None:
            if (group, fraction_bits, rounding, bits, overflow) != (None, None, "toward-zero", None, None):
                raise LowfpError("an accumulator has a name or else settings, not both")
            return cls._named(name)
        rounding = choose("rounding", rounding, ROUNDINGS)
        if bits is not None and group in (None, 1):
            bits = whole_number("bits", bits, 2, MOST_FIXED_BITS)
            overflow = choose("overflow", overflow or "wrap", OVERFLOWS)
            name = f"fixed{bits}-{overflow}"
            if fraction_bits is None:
                rounding = ROUNDINGS[0]
            else:
                fraction_bits = whole_number("fraction_bits", fraction_bits, -64, 126)
                name += f"-f{str(fraction_bits).replace('-', 'n')}-{rounding}"
            return cls._once(name, bits=bits, overflow=overflow, fraction_bits=fraction_bits, rounding=rounding)
        if group is None or fraction_bits is None or (bits, overflow) != (None, None):
            raise LowfpError(
                "an accumulator takes `group` and `fraction_bits`, or else the `bits` of a fixed-point sum"
            )
        group = whole_number("group", group, 1, LONGEST_BLOCK)
        fraction_bits = whole_number("fraction_bits", fraction_bits, 0, 23)
        if math.lcm(group, 32) > LONGEST_BLOCK:
            raise LowfpError(f"a group of {group} is not supported; use at most 128, or a multiple of 32")
        name = f"group{group}-f{fraction_bits}-{rounding}"
        name = next((short for short, spelled in _TENSOR_CORES.items() if spelled == name), name)
        return cls._once(name, group=group, fraction_bits=fraction_bits, rounding=rounding)

    @classmethod
    def _named(cls, given: object) -> Self:
        name = str(given).strip().lower().replace("_", "-")
        if name in _NATIVE:
            return cls._once(name, element=_NATIVE[name], group=32 if name == "bf16-amx" else 1)
        if match := _ALIGNED.fullmatch(_TENSOR_CORES.get(name, name)):
            return cls(group=int(match[1]), fraction_bits=int(match[2]), rounding=match[3])
        if match := _FIXED.fullmatch(name):
            fraction_bits = int(match[3].replace("n", "-")) if match[3] else None
            rounding = match[4] or ROUNDINGS[0]
            return cls(bits=int(match[1]), overflow=match[2], fraction_bits=fraction_bits, rounding=rounding)
        raise unknown("accumulator", given, [*_NATIVE, *_TENSOR_CORES, "fixed24-wrap", "group8-f10-nearest-even"])

    @classmethod
    def _once(cls, name: str, **settings: Any) -> Self:
        made = str.__new__(cls, name)
        vars(made).update(settings)
        found: Self = cls._made.setdefault(name, made)
        return found

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an accumulator cannot be changed; make another")

    def __reduce__(self) -> tuple[Any, ...]:
        return Accumulator, (str(self),)

    @property
    def ignores_zeros(self) -> bool:
        """Whether products of zero may be left out. They turn a partial sum of -0 into 0, but so does promotion."""
        return self in (Accumulator.F32, Accumulator.BF16_DOT, Accumulator.BF16_AMX, Accumulator.I32)

    @property
    def takes_bfloat16(self) -> bool:
        """Whether the sum is a bfloat16 instruction's."""
        return self in (Accumulator.BF16_DOT, Accumulator.BF16_AMX)

    @property
    def takes_bare_elements(self) -> bool:
        """Whether the sum is a dot-product instruction's, whose operands carry no scales."""
        return self is Accumulator.I32 or self.takes_bfloat16

    @property
    def sums_codes(self) -> bool:
        """Whether it multiplies the elements as they are stored, so that a block's scale must wait for its sum."""
        return self.takes_bare_elements or self.is_custom

    @property
    def is_fixed_point(self) -> bool:
        """Whether it is a two's complement register of `bits` bits."""
        return self.bits is not None

    @property
    def is_aligned(self) -> bool:
        """Whether it aligns groups of products, as a tensor core does."""
        return self.fraction_bits is not None and not self.is_fixed_point

    @property
    def is_custom(self) -> bool:
        """Whether it models an adder of narrow formats, bit by bit."""
        return self.is_aligned or self.is_fixed_point

    @property
    def is_modelled(self) -> bool:
        """Whether a CPU has no arithmetic for it."""
        return self.is_custom or self.element.is_half

    @property
    def outlives_span(self) -> bool:
        """Whether a sum of one span stays in this type until the last scale is applied."""
        return self.element in (wide.F64, wide.I32, wide.I64)

    def with_overflow(self, overflow: str) -> "Accumulator":
        """The same fixed-point register, with another rule for overflow."""
        return Accumulator(bits=self.bits, overflow=overflow, fraction_bits=self.fraction_bits, rounding=self.rounding)


for _name in ("f32", "f64", "i32", "i64", "hopper", "bf16-dot", "bf16-amx"):
    setattr(Accumulator, _name.upper().replace("-", "_"), Accumulator(_name))


def find_accumulator(given: object) -> Accumulator:
    """From a name, or from a recipe file's table of settings."""
    if not isinstance(given, dict):
        return Accumulator(str(given))
    keys = "group", "fraction_bits", "rounding", "bits", "overflow"
    for key in given.keys() - keys:
        raise unknown("key of an accumulator:", key, keys)
    return Accumulator(**given)
