"""Generates for one sequence, with guesses of the next tokens that one call checks together.

A row's logits do not depend on the other rows of its call. Each token is picked from its own logits as without a
draft, and a guess that equals it only means that the next logits are there already. So no guess changes a token.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.generation.session import Session

MOST_GUESSES = 7
# What a guess adds to a step of one token, and what more than three add, for which the kernels take a second turn.
# These are not measured, since all ranks must guess alike.
ROW_COST, SECOND_TURN_COST = 0.1, 0.35
# The lengths of the matches that a lookup tries, each with the share of its guesses that is expected to hold.
MATCHES = {8: 0.9, 4: 0.6, 3: 0.35, 2: 0.15}
MODEL_HIT_RATE = 0.8


class HitRate:
    """How often recent guesses held. While none are made, it drifts back to what was `expected`."""

    MEMORY, PRIOR_GUESSES = 0.93, 2

    def __init__(self, expected: float) -> None:
        self._expected, self._hits, self._tries = expected, 0.0, 0.0

    def record(self, guessed: int, held: int) -> None:
        """The guesses after a wrong one were never tried."""
        self._hits = self._hits * self.MEMORY + held
        self._tries = self._tries * self.MEMORY + min(held + 1, guessed)

    def best_count(self, cost: float) -> int:
        """The number of guesses that gives the most tokens for their time, if making one takes `cost` of a step."""
        rate = (self._hits + self.PRIOR_GUESSES * self._expected) / (self._tries + self.PRIOR_GUESSES)

        def speed(count: int) -> float:
            time = 1 + count * (cost + ROW_COST) + (SECOND_TURN_COST if count > 3 else 0)
            return sum(rate**held for held in range(count + 1)) / time

        return max(range(MOST_GUESSES + 1), key=speed)


class Draft(ABC):
    """Serves one generation. `hit_rate` is the one that the last call of `guess` went by, if any."""

    hit_rate: HitRate | None = None

    @abstractmethod
    def guess(self, generation: Generation, most: int) -> list[int]: ...


class Lookup(Draft):
    """Guesses that the text goes on as it did the last time that it had the same last tokens."""

    def __init__(self) -> None:
        self._rates = {size: HitRate(expected) for size, expected in MATCHES.items()}
        # Where the text went on after each run of tokens, for the runs that end up to `_indexed`.
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def guess(self, generation: Generation, most: int) -> list[int]:
        tokens = generation.tokens
        for size in MATCHES:
            ends = range(max(self._indexed, size), len(tokens))
            self._after.update((tuple(tokens[end - size : end]), end) for end in ends)
        self._indexed, self.hit_rate = len(tokens), None
        for size, rate in self._rates.items():
            if size < len(tokens) and (start := self._after.get(tuple(tokens[-size:]))):
                count, self.hit_rate = min(rate.best_count(cost=0), most), rate
                # Text that reaches its own end repeats.
                return [tokens[start + ahead % (len(tokens) - start)] for ahead in range(count)]
        return []


class ModelDraft(Draft):
    """Guesses what a smaller model generates with the same random numbers. Its step takes `cost` of the other's."""

    hit_rate: HitRate

    def __init__(self, session: Session, cost: float) -> None:
        self._session, self._cost, self.hit_rate = session, cost, HitRate(MODEL_HIT_RATE)

    def guess(self, generation: Generation, most: int) -> list[int]:
        if not (count := min(self.hit_rate.best_count(self._cost), most)):
            return []
        twin = generation.fork()
        # A draft that overflows, or whose context is shorter, only has nothing more to guess.
        with suppress(LowfpError):
            list(islice(generate_alone(twin, self._session), count))
        return twin.tokens[len(generation.tokens) :]


def generate_alone(generation: Generation, session: Session, draft: Draft | None = None) -> Iterator[int]:
    """Yields the tokens. What the session has of the prompt already is not fed again."""
    version = None
    while not generation.is_done:
        # The first token is not kept waiting for a draft to read the prompt.
        guesses: list[int] = []
        if draft and version is not None:
            guesses = draft.guess(
                generation, min(generation.remaining - 1, session.room_for_guesses(len(generation.tokens)))
            )
        rows, version = session.follow(generation.tokens, guesses, version)
        for held, logits in enumerate(rows):
            if held:
                version = session.accept_guess(version)
            if (token := generation.advance(logits)) is not None:
                yield token
            if generation.is_done or guesses[held : held + 1] != [token]:
                break
        if draft and draft.hit_rate:
            draft.hit_rate.record(len(guesses), held)
