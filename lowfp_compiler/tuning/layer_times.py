"""Measures how long one layer takes at each precision. Layers of the same shapes are measured once."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial

from lowfp_compiler.calibration.trial import Trial
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.probe import run
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import Array, Arrays
from lowfp_compiler.numerics.sites import find_sites
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.performance.profile import time_in_turns
from lowfp_compiler.recipes.recipe import Override, Precision, Recipe
from lowfp_compiler.recipes.recipe_file import to_json
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.tuning.subject import ModelUnderTest

ROUNDS = 9


def median_seconds(executables: Mapping[str, Executable], inputs: Arrays, threads: int) -> dict[str, float]:
    calls = {name: partial(run, executable, inputs, threads) for name, executable in executables.items()}
    return {name: statistics.median(times) for name, times in time_in_turns(calls, range(ROUNDS)).items()}


def layer_seconds(
    subject: ModelUnderTest,
    trial: Trial,
    operands: Sequence[Array],
    weights: tuple[int, Element],
    precisions: Mapping[str, Precision],
) -> dict[str, float]:
    """`weights` says which operand is constant, and its type in the source. A table's lookups count as free."""
    if trial.is_table:
        return dict.fromkeys(precisions, 0.0)
    side, stored = weights
    program = trial.with_weights(side, operands[side].astype(stored.storage), stored)
    executables = {}
    for name, precision in precisions.items():
        # Neither fitting nor calibration changes a kernel.
        weights_only = precision.weights and precision.weights.fitted(False)
        override = Override(weights_only, precision.activations, precision.summation, match="*")
        layer, recipe = program.copy(), Recipe(layers=(override,))
        for site in find_sites(layer.main, recipe):
            site.op.note_findings(site.operand, amax=1.0 if site.needs_calibration else None)
        options = PassOptions(to_json(recipe), target=subject.target)
        executables[name] = Compilation(layer, options, subject.threads).executable
    return median_seconds(executables, {str(n): x for n, x in enumerate(operands) if n != side}, subject.threads)
