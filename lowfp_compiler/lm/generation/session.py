"""One sequence of tokens, and its KV cache."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.arrays import as_elements
from lowfp_compiler.formats.wide import I64, Array
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.generation.caches import Caches
from lowfp_compiler.lm.generation.recurrent_cache import LONGEST_STEP
from lowfp_compiler.locks import StateLock
from lowfp_compiler.runtime.executable import Executable

# A long prompt is fed in chunks of this many tokens. That bounds the arena, and changes no result.
PROMPT_PIECE = 512


def check_ids(config: Config, token_ids: Any, already_cached: int = 0) -> Array:
    """The ids as an array. Raises if one is outside the vocabulary, or if they overflow the context."""
    is_listed_text = isinstance(token_ids, list) and token_ids and isinstance(token_ids[0], str | dict)
    if isinstance(token_ids, str) or is_listed_text:
        raise LowfpError("the model takes token ids, not text; get them from lm.text.chat or lm.text.encode")
    ids = as_elements("token_ids", list(token_ids) if isinstance(token_ids, Iterator) else token_ids, I64)
    if ids.ndim != 1:
        raise LowfpError(f"token_ids is one sequence of integers, not an array of shape {list(ids.shape)}")
    if (outside := ids[(ids < 0) | (ids >= config.vocabulary)]).size:
        raise LowfpError(f"the token id {outside[0]} is outside the vocabulary of {config.vocabulary}")
    if already_cached + len(ids) > config.context:
        raise LowfpError(f"{already_cached + len(ids)} tokens exceed the model's context of {config.context}")
    return ids


def shared_length(tokens: Sequence[int] | Array, others: Sequence[int]) -> int:
    """How many tokens two sequences begin with alike."""
    length = min(len(tokens), len(others))
    differing = np.flatnonzero(np.not_equal(tokens[:length], others[:length]))
    return int(differing[0]) if differing.size else length


def feed_slot(
    decoder: Executable, threads: int, caches: Caches, slot: int, past: int, ids: Array, *, keep: int
) -> Iterator[tuple[int, Array]]:
    """Yields the new length after each piece, and the piece's share of the logits of the last `keep` tokens."""
    # A call takes the long rope if it ends past the switch, so the first piece must reach that far.
    least = caches.long_after + 1 - past if caches.long_after and caches.takes_long_rope(past + len(ids)) else 0
    cuts = [0, *range(max(PROMPT_PIECE, least), len(ids), PROMPT_PIECE), len(ids)]
    for start, stop in pairwise(cuts):
        kept = min(max(stop - (len(ids) - keep), 0), stop - start)
        yield past + stop, caches.feed(decoder, threads, slot, [past + start], ids[start:stop], kept)


class Session:
    """One sequence, with a KV cache of its own. `length` counts the tokens in it."""

    def __init__(self, decoder: Executable, config: Config, threads: int) -> None:
        self.decoder, self._config, self._threads = decoder, config, threads
        self._caches = Caches(decoder.signature, long_after=config.long_rope_after)
        self._ids: list[int] = []
        self.length = 0
        self._turn = StateLock()
        # Counts the changes, so that a generation can tell whether they were all its own.
        self._version = 0
        # The session of the last model that drafted for this one, which has read the conversation too.
        self.draft: Session | None = None

    def fork(self) -> "Session":
        """An independent session with the same tokens."""
        with self._turn.held:
            twin = Session(self.decoder, self._config, self._threads)
            twin._caches = self._caches.forked([self.length], self.length)
            twin._ids, twin.length = self._ids[: self.length], self.length
        return twin

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        """The compiled model never changes, so it is shared."""
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise LowfpError("a session cannot be pickled; keep its token ids, and feed them to a new one")

    def feed(self, token_ids: Any, last_only: bool = False) -> Array:
        """Appends tokens. Gives their logits, [tokens, vocabulary]; or only the last one's, for much less work."""
        with self._turn.held:
            return self._feed(token_ids, 1 if last_only else None)

    def rewind(self, token_ids: Any) -> None:
        """Forgets all but the tokens that `token_ids` begins with too."""
        with self._turn.held:
            self._rewind(token_ids)

    def follow(self, tokens: list[int], guesses: list[int], version: int | None) -> tuple[Array, int]:
        """Feeds the rest of `tokens`. Gives the last one's logits and the guesses', and the `version` to pass next.

        A guess is in the cache, but counts as a token of the session only after `accept_guess`.
        """
        with self._turn.held:
            if version is None:
                self._rewind(tokens[:-1])
            else:
                self._check_version(version)
            try:
                return self._feed(tokens[self.length :] + guesses, 1 + len(guesses)), self._version
            finally:
                self.length = min(self.length, len(tokens))

    def room_for_guesses(self, length: int) -> int:
        """How many may follow a sequence of `length` tokens, all but the last of which have been fed.

        After a wrong guess, a recurrent layer takes the right ones again. Nor may guesses switch the rope.
        """
        room = LONGEST_STEP - (length - self._caches.usable(0, length - 1, length))
        switch = self._caches.long_after
        return max(room if switch is None or length > switch else min(room, switch - length), 0)

    def accept_guess(self, version: int) -> int:
        with self._turn.held:
            self._check_version(version)
            self._version, self.length = version + 1, self.length + 1
            return self._version

    def _check_version(self, version: int) -> None:
        if version != self._version:
            raise LowfpError("this generation's session was used meanwhile; give each its own, or a fork")

    def _feed(self, token_ids: Any, keep: int | None) -> Array:
        ids = check_ids(self._config, token_ids, already_cached=self.length)
        total, keep = self.length + len(ids), len(ids) if keep is None else keep
        start = self._caches.usable(0, self.length, total)
        if not self._caches.can_continue(0, start):
            # A caller who rewinds to tokens that a window has forgotten may do so again, so all are kept from now on.
            keeps_all, long_after = self._caches.keeps_all or start > 0, self._caches.long_after
            self._caches, start = Caches(self.decoder.signature, total, 1, keeps_all, long_after), 0
        if total > self._caches.capacity:
            self._caches = self._caches.forked([start], total)
        self._ids[self.length :] = ids.tolist()
        self._version += len(ids)
        unread, pieces = np.array(self._ids[start:], np.int64), []
        for length, logits in feed_slot(self.decoder, self._threads, self._caches, 0, start, unread, keep=keep):
            pieces.append(logits)
            self.length = max(self.length, length)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _rewind(self, token_ids: Any) -> None:
        kept = shared_length(check_ids(self._config, token_ids)[: self.length], self._ids)
        self._version, self.length = self._version + self.length - kept, kept

    @property
    def is_full(self) -> bool:
        """Whether the model's context has room for no more tokens."""
        return self.length >= self._config.context
