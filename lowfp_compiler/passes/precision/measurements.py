"""What the stages that depend on data ask of runs of the model. `calibration/` answers, since it can compile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.taper_search import FittedFormat
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.numerics.sites import Site


class SmoothingGroup(NamedTuple):
    """Layers with one input share their factors, so that the input is still quantized only once."""

    alpha: float
    matmuls: list[nn.MatmulOp]


class FittedWeights(NamedTuple):
    """By name: the parts of the fitted sites, and new values for the weights that smoothing was folded into."""

    parts: dict[str, Array]
    folded: dict[str, Array]


class Range(NamedTuple):
    """For an unsigned format, `amax` is the width of the values' range, and `zero_point` the code of 0 in it."""

    amax: float
    zero_point: int = 0


class Measurements(Protocol):
    """A list has an entry for each group or site that was asked about."""

    def smoothing_factors(self, program: Program, groups: Sequence[SmoothingGroup]) -> list[Array]: ...

    def tapers(self, program: Program, sites: Sequence[Site]) -> list[FittedFormat]: ...

    def fitted(self, program: Program, sites: Sequence[Site]) -> FittedWeights: ...

    def ranges_between_layers(self, program: Program, sites: Sequence[Site]) -> list[Range]: ...

    def ranges(self, program: Program, sites: Sequence[Site]) -> list[Range]: ...


@dataclass(frozen=True)
class MeasuringPass(CompilerPass):
    """`recipe` is a preset, a file or a recipe's JSON. IR that comes without weights has no `measurements`."""

    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)
    recipe: str | None = None
    measurements: Measurements | None = None
