"""How a block's scale follows from its largest magnitude."""

import math
from dataclasses import dataclass
from enum import StrEnum

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.block_types import TYPES, BlockType, Factors
from lowfp_compiler.formats.catalog import E2M1, E2M3, E4M3, E6M2, E8M0, INT8, S1P2, Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BF16, F16, F32

SCALE_TYPES: tuple[Element, ...] = (F32, F16, BF16, E4M3, E8M0, E6M2)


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
    SIGNED = "signed"
    HIF4 = "hif4"


@dataclass(frozen=True)
class ScaleRule:
    """`amax` is amax / target; `pow2` raises that to a power of two; `mx` is OCP's 2^(floor(log2 amax) - emax).

    `signed` is `amax` with the sign that takes the largest magnitude to the format's longer side, such as int4's -8.
    `hif4` is HiFloat4's own. `floor` is the least amax that the rule sees.
    """

    name: RuleName
    target: float
    floor: float = 0.0

    def check(self, scale_type: Element) -> None:
        if not (2.0**-100 < self.target < 2.0**100 and 0 <= self.floor < 2.0**100):
            raise LowfpError("a scale rule needs a positive target and an amax floor of zero or more")
        if self.name == RuleName.AMAX and scale_type == E8M0:
            raise LowfpError("e8m0 scales are powers of two; use the scale rule 'mx' or 'pow2'")
        if self.name == RuleName.SIGNED and scale_type.lowest >= 0:
            raise LowfpError(f"the scale rule 'signed' needs scales with a sign, which {scale_type} lacks")

    @property
    def target_exponent(self) -> int:
        return math.frexp(self.target)[1] - 1


@dataclass(frozen=True)
class BlockFormat:
    """So many elements as `block` share a scale, and perhaps an offset.

    Within a block, each run of a length in `micro_exponents` has a bit that doubles it. With `sub_scales`, each
    block's scale and offset is a code of that format, and `super_block` of those share one of the `scale_type`.
    """

    element: Format
    block: int
    scale_type: Element
    rule: RuleName | None = None
    rounding: str | None = None
    has_global_scale: bool = False
    has_offsets: bool = False
    micro_exponents: tuple[int, ...] = ()
    sub_scales: Format | None = None
    super_block: int = 1

    @property
    def has_levels(self) -> bool:
        """Whether a block has more than a plain scale. Such a format fixes its block, and how scales are found."""
        return bool(self.has_offsets or self.micro_exponents or self.sub_scales)


def _of_gguf(kind: BlockType, scales: Factors) -> BlockFormat:
    count = scales.codes.fields if scales.codes else 1
    return BlockFormat(
        kind.codes.format,
        kind.weights // count,
        F16,
        RuleName.AMAX if kind.codes.format == INT8 else RuleName.SIGNED,
        has_offsets=kind.offsets is not None,
        sub_scales=scales.codes.format if scales.codes else None,
        super_block=count,
    )


BLOCK_FORMATS = {
    "mxfp8": BlockFormat(E4M3, 32, E8M0),
    "mxfp6": BlockFormat(E2M3, 32, E8M0),
    "mxfp4": BlockFormat(E2M1, 32, E8M0),
    "nvfp4": BlockFormat(E2M1, 16, E4M3, has_global_scale=True),
    "hif4": BlockFormat(S1P2, 64, E6M2, RuleName.HIF4, "nearest-away", micro_exponents=(4, 8)),
    **{name: _of_gguf(kind, kind.scales) for name, kind in TYPES.items() if isinstance(kind.scales, Factors)},
}
