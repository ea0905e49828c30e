"""One sequence of tokens, its KV cache, and the generation of further tokens."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.arrays import as_elements
from lowfp_compiler.formats.wide import I64, Array
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.generation.caches import Caches
from lowfp_compiler.lm.generation.penalties import Penalties
from lowfp_compiler.lm.generation.sampling import Sampler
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


class Session:
    """One sequence, with a KV cache of its own. `length` counts the tokens in it. A copy goes its own way."""

    def __init__(self, decoder: Executable, config: Config, threads: int, caches: Caches | None = None) -> None:
        self.decoder, self._config, self._threads = decoder, config, threads
        self._caches = caches or Caches({}, 0)
        self._ids: list[int] = []
        self.length = 0
        self._turn = StateLock()
        # Counts the changes, so that a generation can tell whether they were all its own.
        self._version = 0

    def __copy__(self) -> "Session":
        with self._turn.held:
            twin = Session(self.decoder, self._config, self._threads, self._caches.copy())
            twin._ids, twin.length = list(self._ids), self.length
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        """The compiled model never changes, so it is shared."""
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise LowfpError("a session cannot be pickled; keep its token ids, and feed them to a new one")

    def feed(self, token_ids: Any, last_only: bool = False) -> Array:
        """Appends tokens. Gives their logits, [tokens, vocabulary]; or only the last one's, for much less work."""
        with self._turn.held:
            return self._feed(token_ids, last_only)

    def rewind(self, token_ids: Any) -> None:
        """Forgets all but the tokens that `token_ids` begins with too."""
        with self._turn.held:
            self._rewind(token_ids)

    def _follow(self, tokens: list[int], version: int | None) -> tuple[Array, int]:
        """Feeds the rest of `tokens`. Gives the last one's logits, and the `version` to pass the next time."""
        with self._turn.held:
            if version is None:
                self._rewind(tokens[:-1])
            elif version != self._version:
                raise LowfpError("this generation's session was used meanwhile; give each its own, or a copy")
            return self._feed(tokens[self.length :], last_only=True)[0], self._version

    def _feed(self, token_ids: Any, last_only: bool) -> Array:
        ids = check_ids(self._config, token_ids, already_cached=self.length)
        self._caches = self._caches.with_room(self.decoder.signature, self.length + len(ids))
        self._ids[self.length :] = ids.tolist()
        self._version += len(ids)
        pieces = []
        for start in range(0, max(len(ids), 1), PROMPT_PIECE):
            piece, (state, capacity) = ids[start : start + PROMPT_PIECE], self._caches
            keep = min(len(piece), int(start + PROMPT_PIECE >= len(ids))) if last_only else len(piece)
            outputs = self.decoder.run(decoder_feeds(piece, self.length, capacity, keep) | state, self._threads)
            pieces.append(outputs.pop("logits"))
            # In one step, so that Ctrl-C cannot part the two. Whatever lies in the cache past `length` is never read.
            self._caches, self.length = Caches(state | outputs, capacity), self.length + len(piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _rewind(self, token_ids: Any) -> None:
        ids = check_ids(self._config, token_ids)[: self.length]
        differing = np.flatnonzero(ids != self._ids[: len(ids)])
        kept = int(differing[0]) if differing.size else len(ids)
        self._version, self.length = self._version + self.length - kept, kept

    @property
    def is_full(self) -> bool:
        """Whether the model's context has room for no more tokens."""
        return self.length >= self._config.context


class Generation:
    """Up to `count` tokens that follow a prompt. Ends before any of the stops, or once the context is full."""

    def __init__(self, prompt: Array, count: int, context: int, penalties: Penalties, sampler: Sampler) -> None:
        self.tokens: list[int] = prompt.tolist()
        self.is_done = count == 0
        # The last token is never fed, so it needs no room in the context.
        self._start, self._end = len(prompt), min(len(prompt) + count, context + 1)
        self._penalties, self._sampler = penalties, sampler

    def advance(self, logits: Array) -> int | None:
        """Picks the next token from the last one's logits. Gives None for a stop."""
        token = self._sampler.pick(self._penalties.applied(logits, self.tokens, len(self.tokens) - self._start))
        self.tokens.append(token)
        is_stop = token in self._penalties.stops
        self.is_done = is_stop or len(self.tokens) == self._end
        return None if is_stop else token

    def alone(self, session: Session) -> Iterator[int]:
        """Yields the tokens. What the session has of the prompt already is not fed again."""
        version = None
        while not self.is_done:
            logits, version = session._follow(self.tokens, version)
            if (token := self.advance(logits)) is not None:
                yield token
