"""The trainer: a compiled step, the state that it carries, and its checkpoints."""

import json
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from lowfp_compiler.api.codes import converted
from lowfp_compiler.api.model import Feeds, Model
from lowfp_compiler.api.ranks import Ranks
from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, choose, file_errors, positive_number
from lowfp_compiler.formats.catalog import Element, element_of
from lowfp_compiler.formats.wide import F32, WIDE, Array
from lowfp_compiler.ir.modes import for_inference
from lowfp_compiler.ir.program import Program
from lowfp_compiler.locks import StateLock, cached_property
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.sources import open_saved, open_source
from lowfp_compiler.numerics.site_rounding import STEP_COUNT
from lowfp_compiler.passes.pipeline import has_reached
from lowfp_compiler.passes.precision.apply_recipe import HEALTH
from lowfp_compiler.ranks.agreement import fingerprint, model_terms
from lowfp_compiler.recipes.recipe_file import RecipeLike, find_training_recipe, from_table, to_json
from lowfp_compiler.runtime.signature import accept
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role
from lowfp_compiler.storage.metadata import Metadata
from lowfp_compiler.storage.saved import write_saved
from lowfp_compiler.storage.saved_file import read_saved_file
from lowfp_compiler.training.figures import Health, Step
from lowfp_compiler.training.loss_scale import LossScale
from lowfp_compiler.training.losses import LABELS, LOSSES
from lowfp_compiler.training.optimizers import OPTIMIZERS, AdamW, Optimizer
from lowfp_compiler.training.step import (
    GRADIENT,
    GRADIENT_NORM,
    LEARNING_RATE,
    LOSS,
    LOSS_SCALE,
    Objective,
    StepBuilder,
)
from lowfp_compiler.verify.report import Report

CHECKPOINT_VERSION = 1
STALLED_STEPS = 64


class Trainer:
    """Trains the float weights of a graph, except those whose names match a pattern in `frozen`.

    `model` is the compiled step, with its `stages` and `ir`. It is compiled when it first runs. With `ranks`, each of
    them takes its own part of a batch, and all make the same update.
    """

    def __init__(
        self,
        source: Any,
        loss: str = "cross-entropy",
        recipe: RecipeLike = None,
        optimizer: Optimizer | None = None,
        *,
        clip_norm: float | None = None,
        frozen: Sequence[str] = (),
        threads: int | None = None,
        target: str | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self._settings = CompileSettings(find_training_recipe(recipe), target, ranks=ranks)
        self._group = self._settings.group
        self.recipe, self.optimizer = self._settings.recipe, optimizer or AdamW()
        if not isinstance(self.optimizer, Optimizer):
            raise LowfpError(f"the optimizer is lowfp.SGD(...) or lowfp.AdamW(...), not {optimizer!r}")
        if self.recipe.is_fitted or any(precision.smoothing for precision in self.recipe.precisions):
            raise LowfpError("+fit or smoothing is for weights that stay fixed; drop it from a training recipe")
        self.clip_norm = None if clip_norm is None else positive_number("clip_norm", clip_norm)
        program = open_source(source, self.recipe, trains=True).source.program()
        if has_reached(program, "differentiate"):
            raise LowfpError(f"this model is compiled up to {program.stage}; train the graph that it came from")
        patterns = [frozen] if isinstance(frozen, str) else list(map(str, frozen))
        self._objective = Objective(program, choose("loss", loss, LOSSES), patterns, WIDE[self.recipe.training.master])
        if ranks and ranks.size > 1:
            self._objective = replace(self._objective, rank=ranks.rank, ranks=ranks.size, wire=ranks.wire)
            how = {"the loss": loss, "the optimizer": self.optimizer, "clip_norm": clip_norm, "frozen": patterns}
            self._group.agree(how | model_terms(program))
        step = StepBuilder(self._objective)
        self._names, self._statistics = list(step.masters), list(step.statistics)
        self.model = Model(step.with_update(self.optimizer, self.clip_norm), self._settings, threads, lazy=True)
        self.model.state = {name: _cast(program.weights[name], self._objective.master) for name in self._names}
        self.model.state |= {name: _cast(program.weights[name], F32) for name in self._statistics}
        self.loss_scale = LossScale.start(self.recipe.training)
        self._fed = {port.name: port for port in self.model.inputs if port.name not in (LOSS_SCALE, LEARNING_RATE)}
        self._spare: dict[str, Array] = {}
        self._skipped_in_a_row, self._lock = 0, StateLock()
        self._agree_on_weights()

    def _agree_on_weights(self) -> None:
        names = self._names if self._group.peers else []
        self._group.agree({f"the weight {name!r}": fingerprint(self.model.state[name]) for name in names})

    @property
    def steps(self) -> int:
        """The number of steps that have run, skipped ones included."""
        return int(self.model.state.get(STEP_COUNT, 0))

    @property
    def weights(self) -> dict[str, Array]:
        """Copies of the master weights."""
        with self._lock.held:
            return {name: self.model.state[name].copy() for name in self._names}

    def _inputs(self, model: Model, feeds: Feeds, learning_rate: float | None = None) -> dict[str, Array]:
        arrays = accept(self._fed, feeds)
        if self._objective.loss == "cross-entropy" and arrays[LABELS].min(initial=0) < 0:
            raise LowfpError(f"the label {arrays[LABELS].min()} is negative; leave such examples out")
        rate = self.optimizer.learning_rate if learning_rate is None else learning_rate
        arrays[LEARNING_RATE] = np.array(0 if rate == 0 else positive_number("learning_rate", rate), np.float32)
        arrays[LOSS_SCALE] = np.array(self.loss_scale.value, np.float32)
        self._group.agree({"the step": self.steps, "the learning rate": rate, "the loss scale": self.loss_scale.value})
        return model.executable.signature.with_state(arrays, self.model.state)

    def step(self, feeds: Feeds, learning_rate: float | None = None) -> Step:
        """Trains on one batch: the graph's inputs, and `labels` for cross-entropy or `targets` for mse."""
        with self._lock.held, self._group.together():
            inputs, number = self._inputs(self.model, feeds, learning_rate), self.steps
            executable = self.model.executable
            # The state is double-buffered, so a step that fails or is interrupted changes nothing.
            outputs = executable.run(inputs, self.model.threads, into=self._spare)
            names = [port.name for port in executable.signature.outputs if port.role == Role.STATE]
            state = {name: outputs.pop(name) for name in names}
            layers = {name.removeprefix(HEALTH): _health(x) for name, x in outputs.items() if name.startswith(HEALTH)}
            step = Step(number, float(outputs[LOSS]), float(outputs[GRADIENT_NORM]), self.loss_scale.value, layers)
            overflow = statistics.fmean(self._group.gather(step.total.overflow))
            self.model.state, self._spare = state, self.model.state
            self.loss_scale.update(step.skipped, overflow)
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if step.skipped else 0
        if self._skipped_in_a_row == STALLED_STEPS:
            warnings.warn(f"the last {STALLED_STEPS} steps changed nothing; {step.warnings[0]}", stacklevel=2)
        return step

    @cached_property
    def _differentiated(self) -> Model:
        return Model(StepBuilder(self._objective).with_gradients(), self._settings, self.model.threads, lazy=True)

    def gradients(self, feeds: Feeds) -> dict[str, Array]:
        """The gradients of this batch, before clipping. The trainer's state does not change."""
        with self._lock.held, self._group.together():
            model = self._differentiated
            outputs = model.executable.run(self._inputs(model, feeds), model.threads)
        return {name: outputs[GRADIENT + name] for name in self._names}

    def verify(self, feeds: Feeds, full: bool = False) -> Report:
        """Checks the step that this batch would take."""
        with self._lock.held, self._group.together():
            inputs = self._inputs(self.model, feeds)
            return self.model.verify({port.name: inputs[port.name] for port in self.model.inputs}, full)

    def graph(self) -> Program:
        """The graph with its weights as they are now, for `compile` or `interpret`. It is in evaluation mode."""
        return for_inference(self._trained())

    def _trained(self) -> Program:
        source = self._objective.program
        elements = {op.named: op.spec.element for op in source.main.all(nn.WeightOp)}
        with self._lock.held:
            trained = {
                name: _cast(self.model.state[name], elements[name]) for name in (*self._names, *self._statistics)
            }
        return Program(source.module, source.weights | trained)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a checkpoint from which `resume` continues bit for bit. `compile` opens it as the trained graph."""
        kind = next(name for name, kind in OPTIMIZERS.items() if isinstance(self.optimizer, kind))
        settings = {"loss": self._objective.loss, "clip_norm": self.clip_norm, "frozen": self._objective.frozen}
        note = {"version": CHECKPOINT_VERSION, "settings": settings, "recipe": json.loads(to_json(self.recipe))}
        graph = self._trained()
        with self._lock.held:
            note |= {"optimizer": [kind, asdict(self.optimizer)], "loss_scale": asdict(self.loss_scale)}
            write_saved(graph, Metadata(state=self.model.state, training=json.dumps(note)), Path(path).expanduser())

    @classmethod
    def resume(
        cls,
        path: str | PathLike[str],
        threads: int | None = None,
        target: str | None = None,
        *,
        ranks: Ranks | None = None,
    ) -> Self:
        """Goes on from a checkpoint that `save` wrote, with its weights, optimizer and loss scale."""
        program, saved = open_saved(read_saved_file(path))
        if saved.training is None:
            raise LowfpError(f"{path} holds a model, not a training checkpoint")
        with file_errors("resume from", path, ValueError, KeyError, TypeError):
            note = json.loads(saved.training)
            if note["version"] != CHECKPOINT_VERSION:
                raise ValueError(
                    f"its version is {note['version']}, and this lowfp reads {CHECKPOINT_VERSION}; upgrade lowfp"
                )
            kind, settings = note["optimizer"]
            how = {"recipe": from_table(note["recipe"]), "optimizer": OPTIMIZERS[kind](**settings), **note["settings"]}
            trainer = cls(program, **how, threads=threads, target=target, ranks=ranks)
            trainer.loss_scale = LossScale(**note["loss_scale"])
            ports = [port for port in trainer.model.executable.signature.inputs if port.role == Role.STATE]
            wanted = {port.name: (dims.concrete(port.spec.shape, {}), port.spec.element.storage) for port in ports}
            found = {name: (array.shape, array.dtype) for name, array in saved.state.items()}
            if found not in (wanted, {name: wanted[name] for name in (*trainer._names, *trainer._statistics)}):
                raise ValueError("its state does not fit its graph")
        trainer.model.state = saved.state
        trainer._agree_on_weights()
        return trainer


def _health(counts: Array) -> Health:
    overflow, underflow, denormal, size = counts.tolist()
    return Health(overflow / max(size, 1), underflow / max(size, 1), denormal / max(size, 1), size)


def _cast(array: Array, to: Element) -> Array:
    return converted(array, element_of(array.dtype), to, threads=1)
