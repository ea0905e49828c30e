"""From a user's settings and calibration inputs to the options of the passes."""

from collections.abc import Mapping
from dataclasses import replace

from lowfp_compiler.calibration.measurements import Runs, with_recipe
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.ir.program import Program
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.generation.own_text import own_text
from lowfp_compiler.model.recipe_checks import check_smoothing
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.passes.pipeline import PassOptions, advance, has_reached, user_passes
from lowfp_compiler.ranks.agreement import model_terms
from lowfp_compiler.recipes.recipe import Recipe


def options_for(settings: CompileSettings, program: Program, threads: int, texts: Mapping[str, str]) -> PassOptions:
    """Any calibration runs here, so that its errors do not wait for a lazy model's first call."""
    options = PassOptions(
        target=settings.target, page_bytes=settings.page_bytes, passes=user_passes(settings.passes, program)
    )
    if (ranks := settings.ranks) and settings.group.peers:
        options = replace(
            options, rank=ranks.rank, ranks=ranks.size, wire=str(ranks.wire), expert_parallel=settings.expert_parallel
        )
        settings.group.agree(model_terms(program))
    if settings.data and has_reached(program, "calibrate"):
        raise LowfpError(f"this model is past calibrate (at {program.stage}), so it takes no calibration")
    if has_reached(program, "apply-recipe"):
        if settings.recipe != Recipe():
            raise LowfpError(f"this model is past apply-recipe (at {program.stage}), so it takes no other recipe")
        if settings.page_bytes and has_reached(program, "pack-weights"):
            raise LowfpError(f"this model is past pack-weights (at {program.stage}), so it takes no page_bytes")
        return options
    check_smoothing(settings.recipe, program, options)
    feeds = settings.data.feeds(main_signature(program), texts) if settings.data else []
    if settings.recipe.is_fitted and not feeds and texts and not has_reached(program, "fit"):
        warn("+fit has no calibration data, so it uses seeded text that the model wrote itself")
        feeds = [decoder_feeds(ids) for ids in own_text(program, dict(texts), threads)]
    options = with_recipe(options, settings.recipe, feeds, threads)
    if isinstance(runs := options.measurements, Runs):
        calibrated = advance(program.copy(), options, "calibrate")
        settings.group.agree(model_terms(calibrated, "calibrated graph") if settings.group.peers else {})
        if settings.data and not runs.has_used_feeds:
            warn("calibration is unused: the recipe has no activation with one scale to fix")
        runs.forget_feeds()
    return options
