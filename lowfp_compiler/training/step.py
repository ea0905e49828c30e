"""Turns a graph into its training step: the weights become state, and loss, gradients and update are added."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, unknown
from lowfp_compiler.formats.wide import F32, F64, U64, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.composites import all_reduce
from lowfp_compiler.ir.modes import for_training
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import dissolve, erase, remove_dead, replace
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.site_rounding import STEP_COUNT
from lowfp_compiler.passes.training.differentiate import reached
from lowfp_compiler.recipes.wire import Wire
from lowfp_compiler.shapes.spec import Role, Spec
from lowfp_compiler.training.losses import LOSSES
from lowfp_compiler.training.optimizers import Optimizer, OptimizerState

LOSS, LOSS_SCALE, LEARNING_RATE, GRADIENT_NORM = "loss", "loss scale", "learning rate", "gradient norm"
GRADIENT = "gradient of "


@dataclass(frozen=True)
class Objective:
    """What is minimised, and over which weights. The loss is taken of the graph's first output.

    With several `ranks`, it is the mean over all their batches, and gradients are summed across the `wire`.
    """

    program: Program
    loss: str
    frozen: Sequence[str]
    master: Wide
    rank: int = 0
    ranks: int = 1
    wire: Wire = field(default_factory=Wire)


class StepBuilder:
    """Builds the forward and backward passes. Its `gradients` are still multiplied by the loss scale."""

    def __init__(self, objective: Objective) -> None:
        self._program = objective.program.copy()
        self.builder = builder = Builder(self._program.main)
        dissolve(builder.graph.all(nn.CompositeOp))
        updates = for_training(builder.graph)
        outputs = builder.graph.all(nn.OutputOp)
        if not outputs or any(op.role != Role.DATA for op in outputs):
            raise LowfpError("a graph to train needs an output, and no state such as a KV cache")
        scores = builder.operands(outputs[0])[0].widened()
        if not scores.is_float:
            raise LowfpError(f"the loss is taken of the first output, {outputs[0].named!r}, which must be a float")
        for output in outputs:
            erase(output)
        with builder.layer(LOSS):
            loss = LOSSES[objective.loss](scores)
        summed = partial(all_reduce, rank=objective.rank, ranks=objective.ranks)
        share = None
        if objective.ranks > 1:
            own = builder.constant(scores.spec.size, F64)
            share = (own / summed(own)).cast(F32)
        # A rank with an empty batch has a NaN mean loss, so it contributes 0.
        builder.output(LOSS, loss if share is None else summed((share > 0).select(loss * share.cast(loss.element), 0)))
        self.masters = {op.named: self._as_state(op, objective.master) for op in _trained(loss, objective.frozen)}
        # Each running statistic, as state, with its next value.
        self.statistics = {
            op.named: (self._as_state(op, F32), new if share is None else summed(new.cast(F32) * share))
            for op, new in updates.items()
        }
        self.scale = builder.input(LOSS_SCALE, ())
        builder.anchor = builder.graph.ops[0]
        self.count = builder.input(STEP_COUNT, (), U64, role=Role.STATE)
        # Each step and each rank draws its own numbers, and a run that resumes draws the same.
        if seeds := [op for op in builder.graph.all(nn.InputOp) if op.role == Role.SEED]:
            replace(seeds[0], (self.count * objective.ranks + objective.rank).value)
        builder.anchor = None
        seed = self.scale if share is None else self.scale * share
        self.gradients = {name: builder.emit(nn.GradientOp, loss, seed, w) for name, w in self.masters.items()}
        if share is not None:
            for name, own in self.gradients.items():
                with builder.layer(GRADIENT + name):
                    self.gradients[name] = summed(own.reshape(-1), wire=objective.wire).reshape(*own.shape)

    def _as_state(self, op: nn.WeightOp, master: Wide) -> Tensor:
        builder = Builder(self.builder.graph)
        builder.anchor = op
        spec = Spec(op.spec.shape, master)
        state = builder.emit(nn.InputOp, spec=spec, named=op.named, role=Role.STATE, trained=True)
        replace(op, state.cast(op.spec.element).value)
        return self.builder.tensor(state.value)

    def with_gradients(self) -> Program:
        for name, gradient in self.gradients.items():
            self.builder.output(GRADIENT + name, gradient / self.scale)
        return self._finished()

    def with_update(self, optimizer: Optimizer, clip_norm: float | None) -> Program:
        builder = self.builder
        builder.layer_name = "update"
        unscaled = {name: gradient * (1 / self.scale) for name, gradient in self.gradients.items()}
        norm = builder.concat([(g * g).sum().reshape(1) for g in unscaled.values()], 0).sum(keepdims=False).sqrt()
        factor = (1 if clip_norm is None else (clip_norm / norm).minimum(1)) / self.scale
        state, rate = OptimizerState(norm < math.inf), builder.input(LEARNING_RATE, ())
        weights = {name: master.cast(F32) for name, master in self.masters.items()}
        clipped = {name: gradient * factor for name, gradient in self.gradients.items()}
        for name, direction in optimizer.directions(state, weights, clipped).items():
            state.keep(self.masters[name], weights[name] - rate * direction)
        for old, new in self.statistics.values():
            state.keep(old, new)
        builder.output(GRADIENT_NORM, norm)
        builder.output(STEP_COUNT, self.count + 1, role=Role.STATE)
        return self._finished()

    def _finished(self) -> Program:
        remove_dead(self.builder.graph)
        names = [op.named for op in self.builder.graph.all(nn.InputOp)]
        if taken := [name for name in names if names.count(name) > 1]:
            raise LowfpError(f"training needs the name {taken[0]!r} for itself; rename that input or weight")
        return self._program


def _trained(loss: Tensor, frozen: Sequence[str]) -> list[nn.WeightOp]:
    """The float weights that a gradient reaches, except scalars and those that are frozen."""
    weights, moving = loss.builder.graph.all(nn.WeightOp), reached(loss)
    floats = [op for op in weights if op.spec.rank and isinstance(op.spec.element, Wide)]
    trained = [op for op in floats if op.result in moving and not op.frozen]
    for pattern in frozen:
        if not (fitting := {op.named for op in weights if op.named == pattern or fnmatchcase(op.named, pattern)}):
            raise unknown("weight pattern", pattern, [op.named for op in weights[:12]])
        trained = [op for op in trained if op.named not in fitting]
    if not trained:
        raise LowfpError("there is nothing to train: no gradient reaches a float weight that is not frozen")
    return trained
