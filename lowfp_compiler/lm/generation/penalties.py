"""What the tokens so far do to the next one's logits, before any sampling."""

from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any, cast

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number, whole_number
from lowfp_compiler.formats.wide import F32, Array
from lowfp_compiler.lm.generation.config import GenerationConfig
from lowfp_compiler.lm.generation.options import Options


def _finite(what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not -F32.largest < cast(float, value) < F32.largest:
        raise LowfpError(f"{what} must be a finite number, not {value!r}")
    return float(value)


class Penalties:
    """For one generation. `stops` are the ids that end it."""

    def __init__(self, config: GenerationConfig, options: Options, stops: Collection[int], vocabulary: int) -> None:
        self.presence = _finite("presence_penalty", options.presence_penalty)
        self.frequency = _finite("frequency_penalty", options.frequency_penalty)
        if not isinstance(bias := options.logit_bias or {}, Mapping):
            raise LowfpError(f"logit_bias maps token ids to numbers, and is no {type(bias).__name__}")
        self.biased = [whole_number("each id of logit_bias", id, 0, vocabulary - 1) for id in bias]
        self.biases = np.array(
            [-np.inf if n == -np.inf else _finite("each bias", n) for n in bias.values()], np.float32
        )
        given = options.repetition_penalty
        given = config.keys.get("repetition_penalty", 1) if given is None else given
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
        if new and (self.presence or self.frequency):
            ids, counts = np.unique(tokens[-new:], return_counts=True)
            logits[ids] -= self.presence + self.frequency * counts
        if self.biased:
            logits[self.biased] += self.biases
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
