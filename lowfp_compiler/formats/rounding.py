"""How a value becomes a code."""

from dataclasses import dataclass
from enum import StrEnum

from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.formats.narrow import Format, HiFloat8
from lowfp_compiler.formats.wide import F64, Wide


class RoundingMode(StrEnum):
    NEAREST_EVEN = "nearest-even"
    NEAREST_AWAY = "nearest-away"
    TOWARD_ZERO = "toward-zero"
    AWAY_FROM_ZERO = "away-from-zero"
    STOCHASTIC = "stochastic"
    HYBRID = "hybrid"


# Stochastic rounding is SplitMix64 of (key + index * GOLDEN); its top bits are the threshold.
GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
RANDOM_BITS = 24

# Hybrid rounding is nearest-away for magnitudes in this half-open range.
HYBRID_NEAREST_RANGE = (0.125, 16.0)


@dataclass(frozen=True)
class Rounding:
    """With `refuses_nan`, a NaN is an error of the call. A format that has no code for it would store it as 0."""

    mode: RoundingMode
    saturate: bool = True
    nan_to_zero: bool = False
    refuses_nan: bool = False

    def check(self, format: Format, source: Wide) -> None:
        if self.mode == RoundingMode.HYBRID and not isinstance(format, HiFloat8):
            raise LowfpError(f"hybrid rounding is defined for hif8 only, not for {format}")
        if self.mode == RoundingMode.HYBRID and source is F64:
            raise LowfpError("hybrid rounding has no rule for float64; convert to float32, float16 or bfloat16")


def rounding_mode(name: str | None, format: Format) -> RoundingMode:
    """The mode that a user named, or else the format's own."""
    return RoundingMode(format.default_rounding if name is None else choose("rounding", name, RoundingMode))


def random_key(seed: int, op: int = 0, step: int = 0) -> int:
    """Folds the counter's slow parts into one word, so that near seeds give unrelated streams."""
    key = 0
    for part in (seed, op, step):
        key = (key + part + GOLDEN) % 2**64
        for shift, multiplier in MIX_ROUNDS:
            key = (key ^ key >> shift) * multiplier % 2**64
    return key
