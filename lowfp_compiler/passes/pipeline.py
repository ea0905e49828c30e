"""The way through the compiler, as one ordered table."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields

from xdsl.passes import ModulePass

from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.files.mapping import check_unchanged, files_of
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program, set_module_attribute
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.passes.distributed.expand_collectives import ExpandCollectives
from lowfp_compiler.passes.distributed.shard import Shard
from lowfp_compiler.passes.distributed.shard_experts import ShardExperts
from lowfp_compiler.passes.graph.expand_math import ExpandMath
from lowfp_compiler.passes.graph.expand_softmax import ExpandSoftmax
from lowfp_compiler.passes.graph.hoist_constants import HoistConstants
from lowfp_compiler.passes.graph.raising import Raise
from lowfp_compiler.passes.graph.sink_transposes import SinkTransposes
from lowfp_compiler.passes.precision.apply_recipe import ApplyRecipe
from lowfp_compiler.passes.precision.calibrate import Calibrate
from lowfp_compiler.passes.precision.check_weights import CheckWeights
from lowfp_compiler.passes.precision.count_overflows import CountOverflows
from lowfp_compiler.passes.precision.expand_quantize import ExpandQuantize
from lowfp_compiler.passes.precision.fit import Fit
from lowfp_compiler.passes.precision.fuse_scales import FuseScales
from lowfp_compiler.passes.precision.measurements import Measurements, MeasuringPass
from lowfp_compiler.passes.precision.round_results import RoundResults
from lowfp_compiler.passes.precision.select_accumulator import SelectAccumulator
from lowfp_compiler.passes.precision.smooth import Smooth
from lowfp_compiler.passes.schedule.expand_convolutions import ExpandConvolutions
from lowfp_compiler.passes.schedule.form_kernels import FormKernels
from lowfp_compiler.passes.schedule.lower import Lower
from lowfp_compiler.passes.schedule.pack_weights import PackWeights
from lowfp_compiler.passes.schedule.plan_memory import PlanMemory
from lowfp_compiler.passes.schedule.select_tiles import SelectTiles
from lowfp_compiler.passes.schedule.tabulate import Tabulate
from lowfp_compiler.passes.training.differentiate import Differentiate
from lowfp_compiler.passes.user_passes import UserPass
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.wire import FULL

PASSES: tuple[type[CompilerPass], ...] = (
    Raise,
    Differentiate,
    SinkTransposes,
    Smooth,
    Fit,
    RoundResults,
    Calibrate,
    ApplyRecipe,
    FuseScales,
    SelectAccumulator,
    ShardExperts,
    Shard,
    CountOverflows,
    CheckWeights,
    ExpandSoftmax,
    ExpandMath,
    ExpandCollectives,
    ExpandQuantize,
    ExpandConvolutions,
    PackWeights,
    Tabulate,
    HoistConstants,
    FormKernels,
    PlanMemory,
    SelectTiles,
    Lower,
)
STAGES = ("import", *(kind.name for kind in PASSES), "llvm", "asm")


@dataclass(frozen=True)
class PassOptions:
    """Each pass is given those of these fields that it has itself. `passes` are the user's own."""

    recipe: str | None = None
    measurements: Measurements | None = None
    target: str = "host"
    page_bytes: int | None = None
    rank: int = 0
    ranks: int = 1
    wire: str = FULL
    expert_parallel: bool = False
    passes: tuple[UserPass, ...] = ()


def has_reached(program: Program, stage: str) -> bool:
    return STAGES.index(program.stage) >= STAGES.index(stage)


def user_passes(given: Mapping[str, object], program: Program) -> tuple[UserPass, ...]:
    """From {"after-STAGE": a pass, or a list of them}, in the order that they run."""
    found: list[UserPass] = []
    places = [f"after-{stage}" for stage in STAGES[: STAGES.index(Lower.name)]]
    for place, listed in given.items():
        after = choose("place for a pass", place, places).removeprefix("after-")
        if STAGES.index(after) < STAGES.index(program.stage):
            raise LowfpError(f"this model is past {after} (at {program.stage}), so no pass can run there")
        for action in listed if isinstance(listed, list | tuple) else [listed]:
            if not isinstance(action, ModulePass):
                raise LowfpError(f"a pass is an instance of a CompilerPass, such as MyPass(); not {action!r}")
            name = str(getattr(action, "name", type(action).__name__))
            is_taken = name in STAGES or any(each.name == name for each in found)
            found.append(UserPass(f"{name}-{len(found) + 1}" if is_taken else name, after, action))
    return tuple(sorted(found, key=lambda each: STAGES.index(each.after)))


def stages_with(options: PassOptions) -> list[str]:
    """All the stages, the user's among them."""
    return [name for stage in STAGES for name in (stage, *(p.name for p in options.passes if p.after == stage))]


def stage_before(stage: str, options: PassOptions) -> str:
    stages = stages_with(options)
    return stages[stages.index(stage) - 1]


def advance(
    program: Program, options: PassOptions, to: str, after_each: Callable[[Program], None] | None = None
) -> Program:
    """Runs, in place, the passes from where the program stands up to the stage `to`."""
    stages, theirs = stages_with(options), {each.name: each for each in options.passes}
    start = stages.index(program.user_pass if program.user_pass in theirs else program.stage)
    files = files_of(program.weights.values())
    for stage in progress(stages[:-2][start + 1 : stages.index(to) + 1], "compiling"):
        check_unchanged(files)
        kind = PASSES[STAGES.index(program.stage)]
        # Measuring can take minutes, and must not hold up other threads.
        with nullcontext() if options.measurements and issubclass(kind, MeasuringPass) else COMPILING:
            if stage in theirs:
                theirs[stage].run(program, kind.illegal_before)
            else:
                kind(**{field.name: getattr(options, field.name) for field in fields(kind)}).run(program)
                set_module_attribute(program.module, "stage", stage)
                program.user_pass = ""
        if after_each:
            after_each(program)
    return program
