"""The tokens that follow a prompt."""

from collections.abc import Callable
from copy import copy, deepcopy

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.arrays import as_elements
from lowfp_compiler.formats.wide import F32, Array
from lowfp_compiler.lm.generation.options import LogitsHook
from lowfp_compiler.lm.generation.penalties import Penalties
from lowfp_compiler.lm.generation.sampling import Sampler


class Generation:
    """Up to `count` tokens that follow a prompt. Ends before any of the stops, or once the context is full.

    The nth token depends on nothing but its logits, the tokens before it, and the sampler's nth random number.
    """

    def __init__(
        self,
        prompt: Array,
        count: int,
        context: int,
        penalties: Penalties,
        sampler: Sampler,
        hook: LogitsHook | None = None,
    ) -> None:
        self.tokens: list[int] = prompt.tolist()
        self.is_done = count == 0
        # The last token is never fed, so it needs no room in the context.
        self._start, self._end = len(prompt), min(len(prompt) + count, context + 1)
        self._penalties, self._sampler, self._hook = penalties, sampler, hook
        # Hears of each token but a stop, with the model's own logits.
        self.listener: Callable[[int, Array], None] | None = None

    @property
    def has_stopped(self) -> bool:
        return len(self.tokens) > self._start and self.tokens[-1] in self._penalties.stops

    @property
    def remaining(self) -> int:
        """The most tokens that are yet to come."""
        return self._end - len(self.tokens)

    def fork(self) -> "Generation":
        """A twin that draws the same random numbers. Hooks and listeners may keep state, so it has none."""
        twin = copy(self)
        twin._hook = twin.listener = None
        twin.tokens, twin._sampler = list(self.tokens), deepcopy(self._sampler)
        return twin

    def advance(self, logits: Array) -> int | None:
        """Picks the next token from the last one's logits. Gives None for a stop."""
        scores = self._penalties.applied(logits, self.tokens, len(self.tokens) - self._start)
        token = self._sampler.pick(scores if self._hook is None else self._hooked(self._hook, scores))
        self.tokens.append(token)
        self.is_done = self.is_done or self.has_stopped or not self.remaining
        if self.has_stopped:
            return None
        if self.listener:
            self.listener(token, logits)
        return token

    def _hooked(self, hook: LogitsHook, logits: Array) -> Array:
        given = hook(self.tokens[self._start :], logits)
        found = logits if given is None else as_elements("what logits_hook returns", given, F32)
        if found.shape != logits.shape:
            raise LowfpError(f"logits_hook must return {len(logits)} logits or None, not the shape {list(found.shape)}")
        if np.isneginf(found).all():
            raise LowfpError("logits_hook forbids every token")
        return found
