"""What the tokens so far do to the next one's logits, before any sampling."""

from collections.abc import Collection, Iterator

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.generation.config import GenerationConfig


class Penalties:
    """For one generation. `repetition_penalty` overrides the checkpoint's, and `stops` are the ids that end it."""

    def __init__(self, config: GenerationConfig, repetition_penalty: float | None, stops: Collection[int]) -> None:
        given = config.keys.get("repetition_penalty", 1) if repetition_penalty is None else repetition_penalty
        self.repetition = np.float32(positive_number("repetition_penalty", given))
        self.ngram, self.stops = config.count("no_repeat_ngram_size"), stops
        self.least_length, self.least_new = config.count("min_length"), config.count("min_new_tokens")
        if "min_new_tokens" in config.keys:
            self.least_length = 0
        self.suppressed, self.suppressed_first = config.ids("suppress_tokens"), config.ids("begin_suppress_tokens")
        self.bad_words = [ids for ids in config.sequences("bad_words_ids") if ids[1:] or (ids and ids[0] not in stops)]

    def applied(self, logits: Array, tokens: list[int], new: int) -> Array:
        """`tokens` is the whole sequence, of which the last `new` were generated."""
        logits = logits.copy()
        if self.repetition != 1:
            seen = logits[tokens]
            logits[tokens] = np.where(seen < 0, seen * self.repetition, seen / self.repetition)
        banned = {token for token in self._banned(tokens, new) if token < len(logits)}
        if len(banned) == len(logits):
            raise LowfpError("the checkpoint's generation settings forbid every token")
        logits[list(banned)] = -np.inf
        return logits

    def _banned(self, tokens: list[int], new: int) -> Iterator[int]:
        def ends_with(ids: list[int]) -> bool:
            return not ids or tokens[-len(ids) :] == ids

        yield from self.suppressed if new else self.suppressed + self.suppressed_first
        yield from self.stops if len(tokens) < self.least_length or new < self.least_new else ()
        starts = range(len(tokens) - self.ngram + 1) if self.ngram else ()
        for ids in (*self.bad_words, *(tokens[start : start + self.ngram] for start in starts)):
            if ends_with(ids[:-1]):
                yield ids[-1]
