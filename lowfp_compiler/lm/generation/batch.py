"""Generates for several prompts at once, so that each step reads the weights once for all of them.

A sequence has a slot of the caches. Its prompt is fed alone, but for the tokens that it can copy from another slot.
Then one call takes a token of every sequence, each of which gets the bits that it gets alone.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from lowfp_compiler.lm.feeds import LAGS, decoder_feeds
from lowfp_compiler.lm.generation.caches import Caches
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.generation.session import feed_slot, shared_length
from lowfp_compiler.runtime.executable import Executable


class Batch:
    """The running generations, with their prompts' indices, fill the first slots of the caches with no gaps."""

    def __init__(self, decoder: Executable, threads: int, width: int) -> None:
        self._decoder, self._threads, self._width = decoder, threads, width
        self._running: list[tuple[int, Generation]] = []
        self._waiting: deque[tuple[int, Generation]] = deque()
        # The generation whose tokens each slot holds, all but the last. It may have ended.
        self._holders: dict[int, Generation] = {}

    def generate(self, generations: Sequence[Generation]) -> Iterator[tuple[int, int]]:
        self._waiting.extend((index, each) for index, each in enumerate(generations) if not each.is_done)
        self._caches = Caches(self._decoder.signature, sequences=max(min(self._width, len(self._waiting)), 1))
        while self._waiting or self._running:
            while self._waiting and len(self._running) < self._width:
                yield from self._start()
            if self._running:
                yield from self._step()

    def _start(self) -> Iterator[tuple[int, int]]:
        """Feeds the next prompt into the first free slot."""
        (index, generation), slot = self._waiting.popleft(), len(self._running)
        self._reserve(len(generation.tokens))
        shared, source = self._longest_prefix(generation.tokens[:-1])
        self._caches.copy_slot(source, shared, slot)
        self._holders[slot] = generation
        ids = np.array(generation.tokens[shared:], np.int64)
        *_, (_, outputs) = feed_slot(self._decoder, self._threads, self._caches, slot, shared, ids, keep=1)
        if (token := generation.advance(outputs["logits"][0])) is not None:
            yield index, token
        if not generation.is_done:
            self._running.append((index, generation))

    def _longest_prefix(self, tokens: list[int]) -> tuple[int, int]:
        """How many of these tokens a slot can hand on, and that slot."""
        found = [(shared_length(tokens, each.tokens[:-1]), slot) for slot, each in self._holders.items()]
        return max([(0, 0), *((length, slot) for length, slot in found if self._caches.can_continue(slot, length))])

    def _step(self) -> Iterator[tuple[int, int]]:
        cached = np.array([len(generation.tokens) - 1 for _, generation in self._running], np.int64)
        ids = np.array([generation.tokens[-1] for _, generation in self._running], np.int64)
        past = int(cached.max())
        self._reserve(past + 1)
        for slot, length in enumerate(cached.tolist()):
            self._caches.append(slot, length, 1)
        inputs = decoder_feeds(ids, past, self._caches.capacity, keep=1) | self._caches.states(0, len(ids))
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
            self._running[slot], self._holders[slot] = last, last[1]
            self._caches.copy_slot(len(self._running), len(last[1].tokens) - 1, slot)
            del self._holders[len(self._running)]

    def _reserve(self, length: int) -> None:
        if length > self._caches.capacity:
            held = [self._holders.get(slot) for slot in range(self._caches.sequences)]
            lengths = [len(each.tokens) - 1 if each else 0 for each in held]
            self._caches = self._caches.forked(lengths, length)
