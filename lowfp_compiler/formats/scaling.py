"""How a block's scale follows from its largest magnitude."""

import math
from dataclasses import dataclass
from enum import StrEnum

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E2M1, E2M3, E4M3, E8M0, Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BF16, F16, F32

SCALE_TYPES: tuple[Element, ...] = (F32, F16, BF16, E4M3, E8M0)


class ScalePlacement(StrEnum):
    """Where a matmul applies an operand's scale: to the finished sum, to each block's sum, or to each element."""

    NONE = "none"
    EPILOGUE = "epilogue"
    PER_BLOCK = "per-block"
    OPERAND = "operand"


class RuleName(StrEnum):
    AMAX = "amax"
    POW2 = "pow2"
    MX = "mx"


@dataclass(frozen=True)
class ScaleRule:
    """`amax` is amax / target; `pow2` raises that to a power of two; `mx` is OCP's 2^(floor(log2 amax) - emax).

    `floor` is the least amax that the rule sees.
    """

    name: RuleName
    target: float
    floor: float = 0.0

    def check(self, scale_type: Element) -> None:
        if not (2.0**-100 < self.target < 2.0**100 and 0 <= self.floor < 2.0**100):
            raise LowfpError("a scale rule needs a positive target and an amax floor of zero or more")
        if self.name == RuleName.AMAX and scale_type == E8M0:
            raise LowfpError("e8m0 scales are powers of two; use the scale rule 'mx' or 'pow2'")

    @property
    def target_exponent(self) -> int:
        return math.frexp(self.target)[1] - 1


@dataclass(frozen=True)
class BlockFormat:
    element: Format
    block: int
    scale_type: Element
    has_global_scale: bool = False


BLOCK_FORMATS = {
    "mxfp8": BlockFormat(E4M3, 32, E8M0),
    "mxfp6": BlockFormat(E2M3, 32, E8M0),
    "mxfp4": BlockFormat(E2M1, 32, E8M0),
    "nvfp4": BlockFormat(E2M1, 16, E4M3, has_global_scale=True),
}
