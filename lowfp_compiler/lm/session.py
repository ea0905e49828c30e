"""One sequence of tokens, its KV cache, and the generation of further tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.arrays import as_elements
from lowfp_compiler.formats.wide import I64, Array
from lowfp_compiler.lm.config import Config
from lowfp_compiler.lm.decoder import decoder_feeds
from lowfp_compiler.lm.penalties import Penalties
from lowfp_compiler.lm.sampling import Sampler
from lowfp_compiler.runtime.buffers import zeros
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role

# A long prompt is fed in chunks of this many tokens. That bounds the arena, and changes no result.
PROMPT_PIECE = 512
LEAST_CAPACITY = 256
# Added to a power-of-two capacity, so that the rows of the transposed keys map to different CPU cache sets.
CAPACITY_SKEW = 16


def check_ids(config: Config, token_ids: Any, room_after: int = 0) -> Array:
    """The ids as an array. Raises if one is outside the vocabulary, or if they overflow the context.

    `room_after` is the number of tokens that come before them.
    """
    ids = as_elements("token_ids", list(token_ids) if isinstance(token_ids, Iterator) else token_ids, I64)
    if ids.ndim != 1:
        raise LowfpError(f"token_ids is one sequence of integers, not an array of shape {list(ids.shape)}")
    if (outside := ids[(ids < 0) | (ids >= config.vocabulary)]).size:
        raise LowfpError(f"the token id {outside[0]} is outside the vocabulary of {config.vocabulary}")
    if room_after + len(ids) > config.context:
        raise LowfpError(f"{room_after + len(ids)} tokens exceed the model's context of {config.context}")
    return ids


class Session:
    """One sequence, with a KV cache of its own."""

    def __init__(self, decoder: Executable, config: Config, threads: int) -> None:
        self._decoder, self._config, self._threads = decoder, config, threads
        self._state: dict[str, Array] = {}
        self._capacity = 0
        self.length = 0

    def feed(self, token_ids: Any, last_only: bool = False) -> Array:
        """Appends tokens. Gives their logits, [tokens, vocabulary]; or only the last one's, for much less work."""
        ids = check_ids(self._config, token_ids, room_after=self.length)
        self._reserve(self.length + len(ids))
        pieces = []
        for start in range(0, max(len(ids), 1), PROMPT_PIECE):
            piece = ids[start : start + PROMPT_PIECE]
            keep = min(len(piece), int(start + PROMPT_PIECE >= len(ids))) if last_only else len(piece)
            inputs = decoder_feeds(piece, self.length, self._capacity, keep) | self._state
            outputs = self._decoder.run(inputs, self._threads)
            pieces.append(outputs.pop("logits"))
            # In one step, so that Ctrl-C cannot part the two. Whatever lies in the cache past `length` is never read.
            self._state, self.length = outputs, self.length + len(piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    @property
    def is_full(self) -> bool:
        return self.length >= self._config.context

    def _reserve(self, length: int) -> None:
        if self._state and length <= self._capacity:
            return
        capacity, grown = max(LEAST_CAPACITY, 1 << (length - 1).bit_length()) + CAPACITY_SKEW, {}
        for port in self._decoder.signature.inputs:
            if port.role == Role.STATE:
                name, spec = port.name, port.spec
                grown[name] = zeros(dims.concrete(spec.shape, {"capacity": capacity}), spec.element.storage)
                if name in self._state:
                    grown[name][tuple(map(slice, self._state[name].shape))] = self._state[name]
        self._state, self._capacity = grown, capacity


def generate(session: Session, prompt: Array, count: int, penalties: Penalties, sampler: Sampler) -> Iterator[int]:
    """Up to `count` tokens that follow `prompt`. Ends before any of the stops, or once the context is full."""
    tokens = prompt.tolist()
    for new in range(count):
        if session.is_full:
            return
        logits = session.feed(tokens[session.length :], last_only=True)[0]
        tokens.append(sampler.pick(penalties.applied(logits, tokens, new)))
        if tokens[-1] in penalties.stops:
            return
        yield tokens[-1]
