"""Opens a model together with the inputs to study it on."""

from typing import Any

import numpy as np

from lowfp_compiler.analysis.probe import Arrays
from lowfp_compiler.analysis.subject import Subject
from lowfp_compiler.api.data import Data, DataLike
from lowfp_compiler.api.sources import SavedSource, open_source
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.program import Program
from lowfp_compiler.lm.config import Config
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.passes.pipeline import has_reached
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.runtime.pool import thread_count
from lowfp_compiler.shapes import dims
from lowfp_compiler.verify.inputs import seeded_inputs

SEEDED_FEEDS = 8
SEEDED_TOKENS = 32


def open_subject(source: Any, data: DataLike | None, threads: int | None, target: str | None) -> Subject:
    """Opens a model for `report` or `tune`. Without `data`, its inputs are seeded random ones."""
    count, target = thread_count(threads), find_target(target).name
    opened = open_source(source, Recipe())
    notes, program = opened.saved.notes if isinstance(opened, SavedSource) else {}, opened.program()
    if has_reached(program, "apply-recipe"):
        raise LowfpError("this model has its recipe built in; start from the ONNX file or the checkpoint")
    feeds = _seeded(program, notes) if data is None else Data(data, source).feeds(main_signature(program), notes)
    return Subject(program, feeds, count, target, "config.json" in notes, is_seeded=data is None)


def _seeded(program: Program, notes: dict[str, str]) -> list[Any]:
    if "config.json" not in notes:
        return [seeded_inputs(program, {}, seed) for seed in range(SEEDED_FEEDS)]
    config = Config.parse(notes["config.json"])
    shape = SEEDED_FEEDS, min(SEEDED_TOKENS, config.context)
    return list(map(decoder_feeds, np.random.default_rng(0).integers(0, config.vocabulary, shape)))


def halves(subject: Subject) -> tuple[Subject, Subject]:
    """Splits the feeds alternately into a search half and a held-out half. A single feed is split by rows."""
    feeds = list(subject.feeds)
    if len(feeds) == 1:
        feeds = _split_batch(subject, feeds[0])
    return subject.on(feeds[::2]), subject.on(feeds[1::2])


def _split_batch(subject: Subject, feed: Arrays) -> list[Arrays]:
    batches = {port.spec.shape[:1] for port in subject.wide.executable.signature.fed.values()}
    if len(batches) > 1 or not dims.symbols(*batches.pop()) or min(map(len, feed.values())) < 2:
        raise LowfpError("the search needs two feeds or more, so that some can be held out")
    return [{name: array[start::2].copy() for name, array in feed.items()} for start in (0, 1)]
