"""A model and the inputs to study it on, and the error of a recipe against the unquantized model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from lowfp_compiler.calibration.measurements import with_recipe
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.probe import run
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.mapping import spill
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import Arrays
from lowfp_compiler.ir.program import Program
from lowfp_compiler.locks import cached_property
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.verify.distance import Distance, Predictions, float_outputs


@dataclass(frozen=True)
class ModelUnderTest:
    """A model and its feeds.

    Its error is the mean KL divergence for a language model, and otherwise the worst output's relative error.
    A fit looks far better on its own data than on any other, so `fitting_feeds` are not among the `feeds`.
    """

    program: Program
    feeds: Sequence[Arrays]
    threads: int
    target: str
    is_language_model: bool
    is_seeded: bool
    fitting_feeds: Sequence[Arrays] = ()

    @property
    def metric(self) -> str:
        return "KL divergence" if self.is_language_model else "relative error"

    def cost(self, error: float) -> float:
        """Converts an error to a form that is additive over layers: KL as it is, and relative error squared."""
        return error if self.is_language_model else error * error

    def on(self, feeds: Sequence[Arrays]) -> Self:
        return replace(self, feeds=feeds)

    def compile(self, recipe: Recipe) -> Compilation:
        feeds = self.fitting_feeds if recipe.is_fitted else self.feeds if recipe.needs_data else ()
        options = with_recipe(PassOptions(target=self.target), recipe, feeds, self.threads)
        return Compilation(self.program, options, self.threads)

    @cached_property
    def wide(self) -> Compilation:
        return self.compile(Recipe())

    @cached_property
    def _compared(self) -> dict[str, Element]:
        if not (outputs := float_outputs(self.program.main)):
            raise LowfpError("the model has no float output to measure an error on; export it with its scores")
        return outputs

    @cached_property
    def _references(self) -> list[Arrays]:
        runs = (run(self.wide.executable, inputs, self.threads) for inputs in self.feeds)
        return [spill((name, outputs[name]) for name in self._compared) for outputs in runs]

    def compare(self, model: Executable | Callable[[Arrays], Arrays]) -> Distance | Predictions:
        """Runs all the feeds."""
        found = Predictions(self.threads) if self.is_language_model else Distance(self._compared, self.threads)
        for inputs, references in zip(self.feeds, self._references, strict=True):
            outputs = run(model, inputs, self.threads) if isinstance(model, Executable) else model(inputs)
            if isinstance(found, Predictions):
                found.add(outputs, references, following=inputs["ids"][1:])
            else:
                found.add(outputs, references)
        return found
