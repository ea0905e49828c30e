"""From a user's recipe and calibration inputs to the options of the passes."""

import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.program import Program
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.recipe import Precision, Quantizer, Recipe
from lowfp_compiler.formats.recipe_file import RecipeLike, find_recipe, to_json
from lowfp_compiler.passes import layers
from lowfp_compiler.passes.pipeline import Options, advance, has_reached
from lowfp_compiler.passes.rewriting import erase
from lowfp_compiler.runtime.compilation import Compilation

PrecisionT = TypeVar("PrecisionT", bound=Precision)


class Settings:
    """What a user asked for, checked before any model is read."""

    def __init__(
        self, recipe: RecipeLike, target: str | None = None, calibration: Iterable[Mapping[str, Any]] | None = None
    ) -> None:
        if isinstance(calibration, Mapping) or not isinstance(calibration, Iterable | None):
            raise LowfpError("calibration is an iterable of feeds, such as [{'x': x1}, {'x': x2}]")
        self.target = find_target(target).name
        self.calibration = None if calibration is None else list(calibration)
        if self.calibration == []:
            raise LowfpError("calibration holds no feeds")
        self.recipe = _each_quantizer(find_recipe(recipe), _with_seed, "weights", "activations")
        if self.calibration:
            self.recipe = _each_quantizer(self.recipe, _as_static, "activations")

    def options(self, program: Program, threads: int) -> Options:
        if has_reached(program, "apply-recipe"):
            if self.recipe != Recipe():
                raise LowfpError(f"this model is past apply-recipe (at {program.stage}), so it takes no other recipe")
            return Options(target=self.target)
        amax = self._calibrate(program, threads) if self.calibration else ()
        return Options(to_json(self.recipe), amax, self.target)

    def _calibrate(self, program: Program, threads: int) -> tuple[float, ...]:
        """The largest magnitude of each static activation, from compiled runs of the unquantized graph."""
        probe = advance(program.copy(), Options(), "sink-transposes")
        sites = [site for site in layers.sites(probe.main, self.recipe) if site.needs_calibration]
        if not sites:
            warnings.warn("calibration is unused: the recipe has no activation with one scale to fix", stacklevel=2)
            return ()
        builder = Builder(probe.main)
        for output in probe.main.all(nn.OutputOp):
            if output.role == "data":
                erase(output)
        for number, site in enumerate(sites):
            builder.output(f"amax {number}", abs(builder.operands(site.op)[site.operand]).max(keepdims=False))
        executable = Compilation(probe, Options(), threads).executable
        amax = np.zeros(len(sites))
        for feeds in self.calibration or ():
            outputs = executable.run(executable.signature.with_state(executable.signature.accept(feeds)), threads)
            amax = np.maximum(amax, [outputs[f"amax {number}"] for number in range(len(sites))])
        for site, value in zip(sites, amax, strict=True):
            if not np.isfinite(value):
                raise LowfpError(
                    f"{site.op.at!r}: its input was {value} during calibration; check the calibration feeds"
                )
        return tuple(map(float, amax))


def _each_quantizer(recipe: Recipe, change: Callable[[Quantizer], Quantizer], *roles: str) -> Recipe:
    def changed(precision: PrecisionT) -> PrecisionT:
        changes: dict[str, Any] = {role: change(q) for role in roles if (q := getattr(precision, role))}
        return replace(precision, **changes)

    return replace(changed(recipe), layers=tuple(map(changed, recipe.layers)))


def _with_seed(quantizer: Quantizer) -> Quantizer:
    is_unseeded = quantizer.round.mode == "stochastic" and quantizer.seed is None
    return replace(quantizer, seed=secrets.randbits(63)) if is_unseeded else quantizer


def _as_static(quantizer: Quantizer) -> Quantizer:
    """Calibration fixes the scale of an activation that has no blocks of its own."""
    has_blocks = quantizer.block not in (None, (None, None)) or quantizer.block_format
    return quantizer if has_blocks or quantizer.scaling != "dynamic" else replace(quantizer, scaling="static")
