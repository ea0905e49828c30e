"""From a user's settings and calibration inputs to the options of the passes."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from lowfp_compiler.calibration.measurements import calibrate
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.ir.program import Program
from lowfp_compiler.lm.checkpoint.config import is_language_model
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.generation.own_text import own_text
from lowfp_compiler.model.recipe_checks import check_smoothing
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.passes.pipeline import PassOptions, has_reached, user_passes
from lowfp_compiler.ranks.agreement import model_terms
from lowfp_compiler.recipes.recipe import Recipe


def options_for(
    settings: CompileSettings, program: Program, threads: int, notes: Mapping[str, str]
) -> tuple[Program, PassOptions]:
    """The program with any weights that calibration adds, and the options to compile it with."""
    options = PassOptions(
        target=settings.target, page_bytes=settings.page_bytes, passes=user_passes(settings.passes, program)
    )
    if settings.ranks and settings.group.peers:
        options = replace(
            options,
            rank=settings.ranks.rank,
            ranks=settings.ranks.size,
            wire=str(settings.ranks.wire),
            expert_parallel=settings.expert_parallel,
        )
        settings.group.agree(model_terms(program))
    if has_reached(program, "apply-recipe"):
        if settings.recipe != Recipe():
            raise LowfpError(f"this model is past apply-recipe (at {program.stage}), so it takes no other recipe")
        if settings.data:
            raise LowfpError(f"this model is past apply-recipe (at {program.stage}), so it takes no calibration")
        if settings.page_bytes and has_reached(program, "pack-weights"):
            raise LowfpError(f"this model is past pack-weights (at {program.stage}), so it takes no page_bytes")
        return program, options
    check_smoothing(settings.recipe, program, options)
    feeds = settings.data.feeds(main_signature(program), notes) if settings.data else []
    if settings.recipe.is_fitted and not feeds and is_language_model(notes):
        warn("+fit has no calibration data, so it uses seeded text that the model wrote itself")
        feeds = [decoder_feeds(ids) for ids in own_text(program, dict(notes), threads)]
    calibrated, options = calibrate(program, settings.recipe, feeds, threads, options)
    terms = {"the calibrated scales": (options.amax, options.zero_points), "the tapers": options.tapers}
    settings.group.agree(terms | (model_terms(calibrated) if settings.group.peers else {}))
    if settings.data and not options.amax and calibrated is program:
        warnings.warn("calibration is unused: the recipe has no activation with one scale to fix", stacklevel=2)
    return calibrated, options
