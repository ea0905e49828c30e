"""The tokens that follow a prompt."""

from copy import copy, deepcopy

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.generation.penalties import Penalties
from lowfp_compiler.lm.generation.sampling import Sampler


class Generation:
    """Up to `count` tokens that follow a prompt. Ends before any of the stops, or once the context is full.

    The nth token depends on nothing but its logits, the tokens before it, and the sampler's nth random number.
    """

    def __init__(self, prompt: Array, count: int, context: int, penalties: Penalties, sampler: Sampler) -> None:
        self.tokens: list[int] = prompt.tolist()
        self.is_done = count == 0
        # The last token is never fed, so it needs no room in the context.
        self._start, self._end = len(prompt), min(len(prompt) + count, context + 1)
        self._penalties, self._sampler = penalties, sampler

    @property
    def remaining(self) -> int:
        """The most tokens that are yet to come."""
        return self._end - len(self.tokens)

    def fork(self) -> "Generation":
        """A twin that draws the same random numbers."""
        twin = copy(self)
        twin.tokens, twin._sampler = list(self.tokens), deepcopy(self._sampler)
        return twin

    def advance(self, logits: Array) -> int | None:
        """Picks the next token from the last one's logits. Gives None for a stop."""
        token = self._sampler.pick(self._penalties.applied(logits, self.tokens, len(self.tokens) - self._start))
        self.tokens.append(token)
        is_stop = token in self._penalties.stops
        self.is_done = is_stop or not self.remaining
        return None if is_stop else token
