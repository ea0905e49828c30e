"""One request's result as it grows: its ids, their text and log-probabilities, and why it ended."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.text.streams import TextStream
from lowfp_compiler.locks import cached_property


class Logprobs(NamedTuple):
    """Of the model's own distribution, before penalties and temperature. `top` has the likeliest ids, best first."""

    id: int
    logprob: float
    top: dict[int, float]

    @classmethod
    def of(cls, token: int, logits: Array, count: int) -> "Logprobs":
        shifted = logits.astype(np.float64) - logits.max()
        found = shifted - np.log(np.exp(shifted).sum())
        best = np.flatnonzero(found >= np.partition(found, -count)[-count]).tolist() if count else []
        top = {id: float(found[id]) for id in sorted(best, key=lambda id: -found[id])[:count]}
        return cls(token, float(found[token]), top)


class Completion(Iterator[int]):
    """Iterating it generates, and yields the ids as they come. `stream` yields their text instead.

    `ids`, `text` and `logprobs` hold what has come so far, less what may turn out to begin a stop string. `text` ends
    exactly where that string begins, and `ids` with the last token that lies wholly before it.
    """

    def __init__(
        self, generation: Generation, stops: Sequence[str], logprobs: int | None, open_text: Callable[[], TextStream]
    ) -> None:
        self.generation, self._stops, self._top, self._open_text = generation, stops, logprobs, open_text
        # Weakly, so that dropping a completion frees its cache at once.
        listener = weakref.proxy(self)
        generation.listener = lambda token, logits: listener._take(token, logits)
        self._advance: Callable[[], object] | None = None
        self._lock: AbstractContextManager[Any] = nullcontext()
        self.error: Exception | None = None
        self._ids, self._logprobs, self._yielded, self._is_closed = list[int](), list[Logprobs](), 0, False
        # The text of the ids that have been decoded, where in it each ends, and where a stop string begins.
        self._text, self._ends = "", list[int]()
        self._cut: int | None = None

    @property
    def finish_reason(self) -> str | None:
        """None while it runs. Then `stop`, `length`, `closed`, or `error` with the exception in `error`."""
        if self.error or self._is_closed:
            return "error" if self.error else "closed"
        if not self.generation.is_done:
            return None
        return "stop" if self._cut is not None or self.generation.has_stopped else "length"

    @property
    def ids(self) -> list[int]:
        return self._ids[: self._settled()]

    @property
    def logprobs(self) -> list[Logprobs]:
        """One for each of `ids`, if the request asked for them."""
        return self._logprobs[: self._settled()]

    @property
    def text(self) -> str:
        with self._lock:
            self._decode()
            is_whole = self.generation.is_done and self._cut is None
            return self._text + self._stream.rest() if is_whole else self._text[: self._settled_text()]

    def __next__(self) -> int:
        while True:
            with self._lock:
                if self._yielded < self._settled() and not self._is_closed:
                    self._yielded += 1
                    return self._ids[self._yielded - 1]
                if self._has_ended():
                    raise StopIteration
            self._step()

    def stream(self) -> Iterator[str]:
        """Generates, and yields the text in whole characters."""
        shown = 0
        while True:
            with self._lock:
                if not (new := self.text[shown:]) and self._has_ended():
                    return
            if new:
                shown += len(new)
                yield new
            else:
                self._step()

    def close(self) -> None:
        """Ends it early. In a batch, that frees its place."""
        with self._lock:
            self._is_closed, self.generation.is_done = self._is_closed or not self.generation.is_done, True
            self._advance = None

    def run_by(self, advance: Callable[[], object], lock: AbstractContextManager[Any] | None = None) -> None:
        """`advance` takes its generation further. A `lock` keeps out the threads that do so too."""
        self._advance, self._lock = advance, lock or self._lock

    def fail(self, error: Exception) -> None:
        self.error, self.generation.is_done = error, True

    def _has_ended(self) -> bool:
        if self.error:
            raise self.error
        if self.generation.is_done:
            self._advance = None
        return self.generation.is_done

    def _step(self) -> None:
        try:
            if advance := self._advance:
                advance()
        except BaseException:
            self.close()
            raise

    def _take(self, token: int, logits: Array) -> None:
        if self._top is not None:
            self._logprobs.append(Logprobs.of(token, logits, self._top))
        self._ids.append(token)
        if self._stops:
            searched = max(len(self._text) + 1 - max(map(len, self._stops)), 0)
            self._decode()
            if found := [at for stop in self._stops if (at := self._text.find(stop, searched)) >= 0]:
                self._cut, self.generation.is_done = min(found), True

    @cached_property
    def _stream(self) -> TextStream:
        return self._open_text()

    def _decode(self) -> None:
        for token in self._ids[len(self._ends) :]:
            self._text += self._stream.push(token)
            # A token that ends inside a character reaches into text that is yet to come.
            self._ends.append(len(self._text) + self._stream.is_incomplete)

    def _settled_text(self) -> int:
        if self._cut is not None:
            return self._cut
        starts = range(max(len(self._text) - max(map(len, self._stops), default=0), 0), len(self._text))
        begun = (at for at in starts if any(stop.startswith(self._text[at:]) for stop in self._stops))
        return next(begun, len(self._text))

    def _settled(self) -> int:
        if not self._stops or (self.generation.is_done and self._cut is None):
            return len(self._ids)
        return bisect_right(self._ends, self._settled_text())
