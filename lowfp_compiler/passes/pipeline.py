"""The way through the compiler, as one ordered table."""

from collections.abc import Callable
from dataclasses import dataclass, fields

from xdsl.passes import ModulePass

from lowfp_compiler.dialects.program import Program, context, set_note
from lowfp_compiler.formats.wire import FULL
from lowfp_compiler.passes.apply_recipe import ApplyRecipe
from lowfp_compiler.passes.check_weights import check_weights
from lowfp_compiler.passes.differentiate import Differentiate
from lowfp_compiler.passes.expand_collectives import ExpandCollectives
from lowfp_compiler.passes.expand_math import ExpandMath
from lowfp_compiler.passes.expand_quantize import ExpandQuantize
from lowfp_compiler.passes.form_kernels import FormKernels
from lowfp_compiler.passes.fuse_scales import FuseScales
from lowfp_compiler.passes.hoist_constants import HoistConstants
from lowfp_compiler.passes.lower import Lower
from lowfp_compiler.passes.pack_weights import PackWeights
from lowfp_compiler.passes.plan_memory import PlanMemory
from lowfp_compiler.passes.raising import Raise
from lowfp_compiler.passes.select_accumulator import SelectAccumulator
from lowfp_compiler.passes.shard import Shard, bind_shares
from lowfp_compiler.passes.sink_transposes import SinkTransposes
from lowfp_compiler.passes.smooth import Smooth
from lowfp_compiler.progress import progress

PASSES: tuple[type[ModulePass], ...] = (
    Raise,
    Differentiate,
    SinkTransposes,
    Smooth,
    ApplyRecipe,
    FuseScales,
    SelectAccumulator,
    Shard,
    ExpandMath,
    ExpandCollectives,
    ExpandQuantize,
    PackWeights,
    HoistConstants,
    FormKernels,
    PlanMemory,
    Lower,
)
STAGES = ("import", *(kind.name for kind in PASSES), "llvm", "asm")


@dataclass(frozen=True)
class Options:
    """A pass takes those of these that it has a field for."""

    recipe: str | None = None
    amax: tuple[float, ...] = ()
    target: str = "host"
    page_bytes: int | None = None
    rank: int = 0
    ranks: int = 1
    wire: str = FULL


def has_reached(program: Program, stage: str) -> bool:
    return STAGES.index(program.stage) >= STAGES.index(stage)


def advance(
    program: Program, options: Options, to: str, after_each: Callable[[Program], None] | None = None
) -> Program:
    """Runs, in place, the passes from where the program stands up to the stage `to`."""
    ctx = context()
    for kind in progress(PASSES[STAGES.index(program.stage) : STAGES.index(to)], "compiling"):
        if kind is ExpandMath:
            check_weights(program)
        kind(**{field.name: getattr(options, field.name) for field in fields(kind)}).apply(ctx, program.module)
        if kind is Shard and options.ranks > 1:
            bind_shares(program)
        set_note(program.module, "stage", kind.name)
        if after_each:
            after_each(program)
    return program
