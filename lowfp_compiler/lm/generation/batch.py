"""Generates for several prompts at once, so that each step reads the weights once for all of them.

A sequence has a slot of the caches. Its prompt is fed alone, and then one call takes a token of every sequence.
Attention reads each slot as far as the longest sequence reaches. The masked tokens there add exact zeros, so a sequence
gets the bits that it gets alone.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.feeds import LAGS, decoder_feeds
from lowfp_compiler.lm.generation.caches import Caches
from lowfp_compiler.lm.generation.session import Generation, Session
from lowfp_compiler.runtime.executable import Executable


class Batch:
    """The running generations, with their prompts' indices, fill the first slots of the caches with no gaps."""

    def __init__(self, decoder: Executable, config: Config, threads: int, width: int) -> None:
        self._decoder, self._config, self._threads, self._width = decoder, config, threads, width
        self._caches, self._slots_used = Caches({}, 0), 0
        self._running: list[tuple[int, Generation]] = []
        self._waiting: deque[tuple[int, Generation]] = deque()

    def generate(self, generations: Sequence[Generation]) -> Iterator[tuple[int, int]]:
        self._waiting.extend((index, each) for index, each in enumerate(generations) if not each.is_done)
        while self._waiting or self._running:
            while self._waiting and len(self._running) < self._width:
                yield from self._start()
            if self._running:
                yield from self._step()

    def _start(self) -> Iterator[tuple[int, int]]:
        """Feeds the next prompt into the first free slot."""
        self._reserve(len(self._waiting[0][1].tokens))
        index, generation = self._waiting.popleft()
        slot = self._caches.slots(len(self._running), len(self._running) + 1)
        # An earlier sequence may have left infinity here, and zero times that is NaN.
        if len(self._running) < self._slots_used:
            for array in slot.arrays.values():
                array.fill(0)
        self._slots_used = max(self._slots_used, len(self._running) + 1)
        session = Session(self._decoder, self._config, self._threads, slot)
        if (token := generation.advance(session.feed(generation.tokens, last_only=True)[0])) is not None:
            yield index, token
        if not generation.is_done:
            self._running.append((index, generation))

    def _step(self) -> Iterator[tuple[int, int]]:
        cached = np.array([len(generation.tokens) - 1 for _, generation in self._running], np.int64)
        ids = np.array([generation.tokens[-1] for _, generation in self._running], np.int64)
        past = int(cached.max())
        self._reserve(past + 1)
        inputs = decoder_feeds(ids, past, self._caches.capacity, keep=1) | self._caches.slots(0, len(ids)).arrays
        logits = self._decoder.run(inputs | {LAGS: past - cached}, self._threads)["logits"]
        for (index, generation), row in zip(self._running, logits, strict=True):
            if (token := generation.advance(row)) is not None:
                yield index, token
        for slot in reversed(range(len(ids))):
            if self._running[slot][1].is_done:
                self._free(slot)

    def _free(self, slot: int) -> None:
        """Moves the last running sequence into the slot."""
        last = self._running.pop()
        if slot < len(self._running):
            self._running[slot] = last
            for array in self._caches.arrays.values():
                array[slot] = array[len(self._running)]

    def _reserve(self, length: int) -> None:
        slots = min(self._width, len(self._running) + len(self._waiting))
        self._caches = self._caches.with_room(self._decoder.signature, length, slots)
