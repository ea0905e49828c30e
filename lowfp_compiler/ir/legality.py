"""The ops that are illegal at each point of the pipeline, and `CompilerPass`, which checks for them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, ClassVar, cast

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from lowfp_compiler.dialects import collectives, lowfp, nn
from lowfp_compiler.dialects.functions import MATH
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.calls import needs_slot
from lowfp_compiler.ir.program import MAIN, PREPARE, Program


@dataclass(frozen=True, eq=False)
class Illegal:
    """A rule that forbids the ops of `kind` for which `when` holds. `remedy` tells the user what to do."""

    kind: type[Operation] | UnionType
    remedy: str
    when: Callable[[Any], bool] = lambda op: True


def _is_outside_kernels(op: nn.TensorOp) -> bool:
    """Whether the op computes in `main` or `prepare`, the graphs that the runtime calls."""
    return nn.graph_of(op).named in (MAIN, PREPARE) and not op.has_trait(nn.Schedules)


def _is_unplaced(op: nn.WeightOp | nn.CallOp | nn.LoopOp) -> bool:
    if isinstance(op, nn.LoopOp):
        return len(op.slots) != len(op.results)
    return op.offset is None if isinstance(op, nn.WeightOp) else op.slot is None and needs_slot(op)


QUANTIZE_PAIRS = Illegal(lowfp.AssembleOp, "run raise first", lambda op: op.quantize is not None)
GRADIENTS = Illegal(nn.GradientOp, "run differentiate first")
PLAIN_MATMULS = Illegal(nn.MatmulOp, "run fuse-scales first")
OPEN_SUMS = Illegal(lowfp.ScaledMatmulOp, "run select-accumulator first", lambda op: op.accumulate is None)
SOFTMAXES = Illegal(nn.SoftmaxOp, "run expand-softmax first")
MATH_FUNCTIONS = Illegal(nn.FunctionOp, "run expand-math first", lambda op: op.function in MATH)
COLLECTIVES = Illegal(collectives.CollectiveOp, "run expand-collectives first")
QUANTIZED_OPS = Illegal(
    lowfp.QuantizeOp | lowfp.DequantizeOp | lowfp.PartOp | lowfp.ArithmeticOp, "run expand-quantize first"
)
CONVOLUTIONS = Illegal(nn.ConvOp, "run expand-convolutions first")
OPS_OUTSIDE_KERNELS = Illegal(nn.TensorOp, "run form-kernels first", _is_outside_kernels)
UNPLACED_BUFFERS = Illegal(nn.WeightOp | nn.CallOp | nn.LoopOp, "run plan-memory first", _is_unplaced)
UNTILED_MATMULS = Illegal(lowfp.ScaledMatmulOp, "run select-tiles first", lambda op: op.dot is None)
UNLOWERED_KERNELS = Illegal(nn.GraphOp, "run lower first", lambda op: op.named == MAIN and not _has_functions(op))

# These ops mean that a pass was run too late, rather than too early.
KERNEL_CALLS = Illegal(nn.CallOp, "it works on IR from before form-kernels")
FUNCTIONS = Illegal(func.FuncOp, "it works on IR from before lower")

_IN_PIPELINE_ORDER = (
    GRADIENTS,
    PLAIN_MATMULS,
    OPEN_SUMS,
    SOFTMAXES,
    MATH_FUNCTIONS,
    COLLECTIVES,
    QUANTIZED_OPS,
    CONVOLUTIONS,
    OPS_OUTSIDE_KERNELS,
    UNPLACED_BUFFERS,
    UNTILED_MATMULS,
)


def _has_functions(graph: nn.GraphOp) -> bool:
    module = graph.parent_op()
    return isinstance(module, ModuleOp) and any(isinstance(op, func.FuncOp) for op in reversed(module.ops))


def up_to(last: Illegal) -> tuple[Illegal, ...]:
    """The rules that hold once the pipeline has removed `last`: that rule, and those of the earlier passes."""
    return _IN_PIPELINE_ORDER[: _IN_PIPELINE_ORDER.index(last) + 1]


def _illegal_ops(module: ModuleOp, rules: tuple[Illegal, ...]) -> Iterator[tuple[Operation, Illegal]]:
    @cache
    def rules_for(kind: type) -> list[Illegal]:
        return [rule for rule in rules if issubclass(kind, rule.kind)]

    if not rules:
        return
    for top in module.ops:
        for op in (top, *top.ops) if isinstance(top, nn.GraphOp) else (top,):
            for rule in rules_for(cast(type, type(op))):
                if rule.when(op):
                    yield op, rule


def check_legal(stage: str, module: ModuleOp, rules: tuple[Illegal, ...]) -> None:
    """Raises if any op is illegal. It reports the earliest rule, so the error names the first missing pass."""
    if found := min(_illegal_ops(module, rules), key=lambda pair: rules.index(pair[1]), default=None):
        op, rule = found
        layer = f" at {op.at!r}" if isinstance(op, nn.TensorOp) and op.at else ""
        raise LowfpError(f"{stage} cannot take {op.name}{layer}: {rule.remedy}")


@dataclass(frozen=True)
class CompilerPass(ModulePass):
    """A pass that declares the ops that are illegal before it and after it. `run` checks both."""

    illegal_before: ClassVar[tuple[Illegal, ...]] = ()
    illegal_after: ClassVar[tuple[Illegal, ...]] = ()

    @abstractmethod
    def transform(self, program: Program) -> None: ...

    def run(self, program: Program) -> None:
        check_legal(self.name, program.module, self.illegal_before)
        self.transform(program)
        for op, _ in _illegal_ops(program.module, self.illegal_after):
            raise AssertionError(f"{self.name} left {op.name} behind")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        """xDSL's entry point, used by `lowfp-opt`. It runs on the IR alone, without the values of the weights."""
        if MAIN not in nn.graphs(op):
            raise LowfpError(f"{self.name} needs an `nn.graph named {MAIN}`")
        self.run(Program(op))
