"""Opens a model together with the inputs to study it on."""

from dataclasses import replace
from typing import Any

import numpy as np

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Arrays
from lowfp_compiler.ir.program import Program
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.generation.own_text import own_text
from lowfp_compiler.model.data import Data, DataLike
from lowfp_compiler.model.sources import open_source
from lowfp_compiler.passes.pipeline import has_reached
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.runtime.limits import thread_count
from lowfp_compiler.shapes import dims
from lowfp_compiler.tuning.subject import ModelUnderTest
from lowfp_compiler.verify.inputs import seeded_inputs

SEEDED_FEEDS = 8
SEEDED_TOKENS = 32


def open_subject(
    source: Any, calibration: DataLike | None, threads: int | None, target: str | None, fits: bool = False
) -> ModelUnderTest:
    """Opens a model for `report` or `tune`. Without `calibration`, its inputs are seeded random ones.

    If it `fits` weights, a third of the inputs are set aside for that, and seeded text is the model's own.
    """
    count, target = thread_count(threads), find_target(target).name
    opened, metadata = open_source(source, Recipe())
    texts, program = metadata.texts, opened.program()
    if has_reached(program, "apply-recipe"):
        raise LowfpError("this model has its recipe built in; start from the ONNX file or the checkpoint")
    if calibration is not None:
        feeds = Data(calibration, source).feeds(main_signature(program), texts)
    elif fits and texts:
        feeds = list(map(decoder_feeds, own_text(program, texts, count)))
    else:
        feeds = _seeded(program, texts)
    subject = ModelUnderTest(program, feeds, count, target, bool(texts), is_seeded=calibration is None)
    if not fits:
        return subject
    pieces = _at_least(3, subject)
    return replace(subject, feeds=[feed for n, feed in enumerate(pieces) if n % 3], fitting_feeds=pieces[::3])


def _seeded(program: Program, texts: dict[str, str]) -> list[Any]:
    if not texts:
        return [seeded_inputs(program, {}, seed) for seed in range(SEEDED_FEEDS)]
    config = Config.parse(texts["config.json"])
    shape = SEEDED_FEEDS, min(SEEDED_TOKENS, config.context)
    return list(map(decoder_feeds, np.random.default_rng(0).integers(0, config.vocabulary, shape)))


def halves(subject: ModelUnderTest) -> tuple[ModelUnderTest, ModelUnderTest]:
    """Splits the feeds alternately into a search half and a held-out half. A single feed is split by rows."""
    feeds = _at_least(2, subject)
    return subject.on(feeds[::2]), subject.on(feeds[1::2])


def _at_least(count: int, subject: ModelUnderTest) -> list[Arrays]:
    """The feeds, split by rows if they are too few."""
    if len(subject.feeds) >= count:
        return list(subject.feeds)
    batches = {port.spec.shape[:1] for port in main_signature(subject.program).fed.values()}
    has_rows = len(batches) == 1 and dims.symbols(*batches.pop())
    if not has_rows or min(len(array) for feed in subject.feeds for array in feed.values()) < count:
        raise LowfpError(f"this needs {('two', 'three')[count - 2]} feeds or more, so that some can be held out")
    return [{name: x[n::count].copy() for name, x in feed.items()} for feed in subject.feeds for n in range(count)]
