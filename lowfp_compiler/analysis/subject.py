"""A model and the inputs to study it on, and the error of a recipe against the unquantized model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from lowfp_compiler.analysis.calibration import calibrate
from lowfp_compiler.analysis.probe import Arrays, run
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import spill
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F64
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.locks import cached_property
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import to_json
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.shapes.spec import Role


@dataclass(frozen=True)
class Subject:
    """A model and its feeds.

    Its error is the mean KL divergence for a language model, and otherwise the worst output's relative error.
    """

    program: Program
    feeds: Sequence[Arrays]
    threads: int
    target: str
    is_language_model: bool
    is_seeded: bool

    @property
    def metric(self) -> str:
        return "KL divergence" if self.is_language_model else "relative error"

    def cost(self, error: float) -> float:
        """Converts an error to a form that is additive over layers: KL as it is, and relative error squared."""
        return error if self.is_language_model else error * error

    def on(self, feeds: Sequence[Arrays]) -> Self:
        return replace(self, feeds=feeds)

    def compile(self, recipe: Recipe, program: Program | None = None) -> Compilation:
        program, amax = calibrate(
            program or self.program, recipe, self.feeds if _needs_data(recipe) else (), self.threads
        )
        return Compilation(program, PassOptions(to_json(recipe), amax, self.target), self.threads)

    @cached_property
    def wide(self) -> Compilation:
        return self.compile(Recipe())

    @cached_property
    def _compared(self) -> dict[str, Element]:
        outputs = {op.named: op.source.element for op in self.program.main.all(nn.OutputOp) if op.role == Role.DATA}
        compared = {name: e for name, e in outputs.items() if isinstance(e, Format) or e.is_float}
        if not compared:
            raise LowfpError("the model has no float output to measure an error on; export it with its scores")
        return compared

    @cached_property
    def _references(self) -> list[Arrays]:
        runs = (run(self.wide.executable, inputs, self.threads) for inputs in self.feeds)
        return [spill((name, outputs[name]) for name in self._compared) for outputs in runs]

    def error(self, executable: Executable, extra: Arrays | None = None) -> float:
        """The executable's error over all the feeds. `extra` holds any inputs that the model itself does not have."""
        sums = {name: [0.0, 0.0] for name in self._compared}
        for inputs, references in zip(self.feeds, self._references, strict=True):
            outputs = run(executable, {**inputs, **(extra or {})}, self.threads)
            for name, element in self._compared.items():
                pair = {"found": outputs[name], "wanted": references[name]}
                if not self.is_language_model:
                    pair = {side: array.reshape(-1) for side, array in pair.items()}
                measure = compiled(_divergence if self.is_language_model else _distance, element)
                for index, part in enumerate(measure.run(pair, self.threads).values()):
                    sums[name][index] += float(part)
        ratios = [max(part, 0) / whole if whole else math.inf if part else 0.0 for part, whole in sums.values()]
        worst = math.inf if any(map(math.isnan, ratios)) else max(ratios)
        return worst if self.is_language_model else math.sqrt(worst)


def _needs_data(recipe: Recipe) -> bool:
    precisions = (recipe, *recipe.layers)
    quantizers = [how for precision in precisions for how in (precision.weights, precision.activations) if how]
    return any(precision.smoothing for precision in precisions) or any(how.scaling == "static" for how in quantizers)


def _distance(builder: Builder, element: Element) -> dict[str, Tensor]:
    """The squared norms of the error and of the reference. Matching infinities and NaNs, as in masks, add nothing."""
    found, wanted = (builder.input(name, symbolic(1), element).cast(F64) for name in ("found", "wanted"))
    difference = (found.eq(wanted) | (found.is_nan() & wanted.is_nan())).select(0.0, found - wanted)
    finite = (abs(wanted) < math.inf).select(wanted, 0.0)
    return {"part": (difference * difference).sum(keepdims=False), "whole": (finite * finite).sum(keepdims=False)}


def _divergence(builder: Builder, element: Element) -> dict[str, Tensor]:
    def log_softmax(name: str) -> Tensor:
        logits = builder.input(name, symbolic(2), element)
        shifted = logits - logits.max(-1)
        return shifted - shifted.exp().cast(F64).sum(-1).log().cast(element)

    found, wanted = log_softmax("found"), log_softmax("wanted")
    total = (wanted.exp() * (wanted - found)).cast(F64).sum(keepdims=False)
    return {"part": total, "whole": builder.constant(found.shape[0], F64)}
