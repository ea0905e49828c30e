"""Generates for several prompts at once, so that each step reads the weights once for all of them.

A sequence has a slot of the caches. Its prompt is fed alone, but for the tokens that it can copy from another slot.
Then one call takes a token of every sequence, each of which gets the bits that it gets alone.
"""

from collections import deque

import numpy as np

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.generation.caches import Caches
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.generation.session import feed_slot, shared_length
from lowfp_compiler.runtime.executable import Executable


class Slots:
    """The running generations fill the first slots of the caches with no gaps. The others wait for one, in order."""

    def __init__(self, decoder: Executable, config: Config, threads: int, width: int) -> None:
        self._decoder, self._threads = decoder, threads
        self._caches = Caches(decoder.signature, sequences=width, long_after=config.long_rope_after)
        self.running: list[Generation] = []
        self.waiting: deque[Generation] = deque()
        # Those that the last step was for, or that it failed on.
        self.serving: list[Generation] = []
        # The tokens that each slot was last fed. Their generation may have ended.
        self._tokens: list[list[int]] = [[] for _ in range(width)]

    def step(self) -> list[Array]:
        """Reads one prompt, or else a token of every running generation. Gives the logits of those it is `serving`."""
        self.serving = []
        for slot in reversed(range(len(self.running))):
            if self.running[slot].is_done:
                self._free(slot)
        while self.waiting and self.waiting[0].is_done:
            self.waiting.popleft()
        if self.waiting and len(self.running) < self._caches.sequences:
            self.running.append(self.waiting.popleft())
        for slot, generation in enumerate(self.running):
            # Beside a new one, this finds one whose rope switches, or whose last call was interrupted.
            earlier = len(generation.tokens) - 1
            if self._usable(slot, generation) < earlier or len(self._tokens[slot]) > earlier:
                self.serving = [generation]
                return [self._read_prompt(slot, generation)]
        self.serving = list(self.running)
        return list(self._decode()) if self.running else []

    def _usable(self, slot: int, generation: Generation) -> int:
        """How many of a generation's tokens a slot can hand on."""
        before, held = generation.tokens[:-1], self._tokens[slot]
        shared = len(held) if before == held else shared_length(before, held)
        length = self._caches.usable(slot, shared, len(generation.tokens))
        return length if self._caches.can_continue(slot, length) else 0

    def _read_prompt(self, slot: int, generation: Generation) -> Array:
        self._reserve(len(generation.tokens))
        shared, source = max((self._usable(each, generation), each) for each in range(self._caches.sequences))
        self._tokens[slot] = []
        self._caches.fork(source, shared, self._caches, slot)
        self._tokens[slot] = list(generation.tokens)
        ids = np.array(generation.tokens[shared:], np.int64)
        *_, (_, logits) = feed_slot(self._decoder, self._threads, self._caches, slot, shared, ids, keep=1)
        return np.asarray(logits[0])

    def _decode(self) -> Array:
        lengths, ids = [len(each.tokens) - 1 for each in self.running], [each.tokens[-1] for each in self.running]
        self._reserve(max(lengths) + 1)
        for tokens, token in zip(self._tokens, ids, strict=False):
            tokens.append(token)
        return self._caches.feed(self._decoder, self._threads, 0, lengths, np.array(ids, np.int64), keep=1)

    def _free(self, slot: int) -> None:
        """Moves the last running sequence into the slot."""
        if slot < (last := len(self.running) - 1):
            self._tokens[slot], self.serving = [], [self.running[last]]
            self._caches.fork(last, len(self._tokens[last]), self._caches, slot)
            self.running[slot], self._tokens[slot] = self.running[last], list(self._tokens[last])
        self.running.pop()

    def _reserve(self, length: int) -> None:
        if length > self._caches.capacity:
            self._caches = self._caches.forked(list(map(len, self._tokens)), length)
