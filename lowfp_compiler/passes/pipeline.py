"""The way through the compiler, as one ordered table."""

from collections.abc import Callable
from dataclasses import dataclass, fields

from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program, set_note
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.passes.distributed.expand_collectives import ExpandCollectives
from lowfp_compiler.passes.distributed.shard import Shard
from lowfp_compiler.passes.distributed.shard_experts import ShardExperts
from lowfp_compiler.passes.graph.expand_math import ExpandMath
from lowfp_compiler.passes.graph.hoist_constants import HoistConstants
from lowfp_compiler.passes.graph.raising import Raise
from lowfp_compiler.passes.graph.sink_transposes import SinkTransposes
from lowfp_compiler.passes.precision.apply_recipe import ApplyRecipe
from lowfp_compiler.passes.precision.check_weights import CheckWeights
from lowfp_compiler.passes.precision.expand_quantize import ExpandQuantize
from lowfp_compiler.passes.precision.fuse_scales import FuseScales
from lowfp_compiler.passes.precision.select_accumulator import SelectAccumulator
from lowfp_compiler.passes.precision.smooth import Smooth
from lowfp_compiler.passes.schedule.form_kernels import FormKernels
from lowfp_compiler.passes.schedule.lower import Lower
from lowfp_compiler.passes.schedule.pack_weights import PackWeights
from lowfp_compiler.passes.schedule.plan_memory import PlanMemory
from lowfp_compiler.passes.schedule.select_tiles import SelectTiles
from lowfp_compiler.passes.training.differentiate import Differentiate
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.wire import FULL

PASSES: tuple[type[CompilerPass], ...] = (
    Raise,
    Differentiate,
    SinkTransposes,
    Smooth,
    ApplyRecipe,
    FuseScales,
    SelectAccumulator,
    ShardExperts,
    Shard,
    CheckWeights,
    ExpandMath,
    ExpandCollectives,
    ExpandQuantize,
    PackWeights,
    HoistConstants,
    FormKernels,
    PlanMemory,
    SelectTiles,
    Lower,
)
STAGES = ("import", *(kind.name for kind in PASSES), "llvm", "asm")


@dataclass(frozen=True)
class PassOptions:
    """Each pass is given those of these fields that it has itself."""

    recipe: str | None = None
    amax: tuple[float, ...] = ()
    target: str = "host"
    page_bytes: int | None = None
    rank: int = 0
    ranks: int = 1
    wire: str = FULL
    expert_parallel: bool = False


def has_reached(program: Program, stage: str) -> bool:
    return STAGES.index(program.stage) >= STAGES.index(stage)


def advance(
    program: Program, options: PassOptions, to: str, after_each: Callable[[Program], None] | None = None
) -> Program:
    """Runs, in place, the passes from where the program stands up to the stage `to`."""
    for kind in progress(PASSES[STAGES.index(program.stage) : STAGES.index(to)], "compiling"):
        with COMPILING:
            kind(**{field.name: getattr(options, field.name) for field in fields(kind)}).run(program)
        set_note(program.module, "stage", kind.name)
        if after_each:
            after_each(program)
    return program
