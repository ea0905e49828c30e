"""A decoder's states: a KV cache or a recurrent state for each layer, of one sequence or of several.

They lie in memory that costs nothing until it is written, so each sequence pays only for the tokens that it holds.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.feeds import CAPACITY, LAGS, SEQUENCES, decoder_feeds
from lowfp_compiler.lm.generation.recurrent_cache import RecurrentCache
from lowfp_compiler.runtime.buffers import LazyMemory, check_room
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.signature import Port, Signature
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role

LEAST_CAPACITY = 256
# A windowed layer keeps at least this many tokens before its window, for short rewinds, and forgets as many at a time.
SPARE_TOKENS = 256


class TokenArray(NamedTuple):
    """Keys, values or their scales, as [sequences, heads, groups, the rest]. A group has `together` tokens."""

    array: Array
    together: int

    @classmethod
    def of(cls, port: Port, array: Array, capacity: int, sequences: int) -> "TokenArray":
        axis = next(axis for axis, size in enumerate(port.spec.shape) if CAPACITY in dims.symbols(size))
        groups, rest = array.shape[axis], math.prod(array.shape[axis + 1 :])
        return cls(array.reshape(sequences, -1, groups, rest), capacity // groups)

    def tokens(self, slot: int, start: int, stop: int) -> Array:
        """The groups that hold any of these tokens."""
        return self.array[slot, :, start // self.together : -(-stop // self.together)]


class LayerCache:
    """The graph appends to it in place. Each sequence has a slot, which holds the tokens from its start to its end."""

    def __init__(self, parts: Sequence[TokenArray], memory: LazyMemory, window: int | None) -> None:
        self._parts, self._memory, self._window = parts, memory, window
        self._starts, self._ends = ([0] * len(parts[0].array) for _ in range(2))

    def _first_seen(self, length: int) -> int:
        """The first token that the one after `length` sees."""
        return max(length + 1 - self._window, 0) if self._window else 0

    def can_continue(self, slot: int, length: int) -> bool:
        return self._starts[slot] <= self._first_seen(length)

    def append(self, slot: int, length: int, count: int) -> None:
        """Notes that a call will write `count` tokens after the first `length`, and forgets what none of them sees."""
        self._ends[slot] = max(self._ends[slot], length + count)
        if (start := (self._first_seen(length) // SPARE_TOKENS - 1) * SPARE_TOKENS) > self._starts[slot]:
            self._starts[slot] = start
            for part in self._parts:
                for head in part.tokens(slot, 0, start):
                    self._memory.forget(head)

    def trim(self, slot: int, length: int) -> None:
        """Clears all but the first `length` tokens."""
        for part in self._parts:
            first = -(-length // part.together) * part.together
            part.tokens(slot, max(first, self._starts[slot]), self._ends[slot]).fill(0)
        self._starts[slot], self._ends[slot] = min(self._starts[slot], length), length

    def fork(self, slot: int, length: int, into: "LayerCache", to_slot: int) -> None:
        """Makes another slot hold the first `length` tokens of this one."""
        into.trim(to_slot, 0)
        into._starts[to_slot], into._ends[to_slot] = (start := self._starts[slot]), length
        for own, other in zip(self._parts, into._parts, strict=True):
            other.tokens(to_slot, start, length)[...] = own.tokens(slot, start, length)


class Caches:
    """Room for `length` tokens of each of some `sequences`. If it `keeps_all`, windowed layers forget nothing.

    With a long rope, what a sequence of up to `long_after` tokens has cached does not hold for a longer one.
    """

    def __init__(
        self,
        signature: Signature,
        length: int = 0,
        sequences: int = 1,
        keeps_all: bool = False,
        long_after: int | None = None,
    ) -> None:
        self.signature, self.sequences, self.keeps_all, self.long_after = signature, sequences, keeps_all, long_after
        # Growing copies all tokens, so there is room for a quarter more.
        self.capacity = max(LEAST_CAPACITY, 1 << (length + length // 4).bit_length())
        by_token, recurrent, others = list[Port](), list[Port](), list[Port]()
        for port in (port for port in signature.inputs if port.role == Role.STATE):
            symbols = dims.symbols(*port.spec.shape)
            if CAPACITY in symbols:
                by_token.append(port)
            else:
                (recurrent if SEQUENCES in symbols and port.name != LAGS else others).append(port)
        self._kept_bytes = sum(port.spec.nbytes for port in by_token if keeps_all or not port.window)
        self._kept_bytes += 2 * sequences * sum(port.spec.nbytes for port in recurrent)
        # For each slot: the most tokens that it has had, how many it holds now, and whether those had the long rope.
        self._longest, self._held, self._is_long = [0] * sequences, [0] * sequences, [False] * sequences
        self._check_room(length)
        memory, self.arrays = self._allocate(by_token + others)
        # Such as the history of a delayed scale.
        self._others = [port.name for port in others]
        by_layer: dict[tuple[str, int | None], list[TokenArray]] = defaultdict(list)
        for port in by_token:
            part = TokenArray.of(port, self.arrays[port.name], self.capacity, sequences)
            by_layer[port.name.rpartition(".")[0], None if keeps_all else port.window].append(part)
        self._layers = [LayerCache(parts, memory, window) for (_, window), parts in by_layer.items()]
        self._recurrent = None
        if recurrent:
            self._recurrent = RecurrentCache(self._allocate(recurrent)[1], self._allocate(recurrent)[1], sequences)

    def _allocate(self, ports: Sequence[Port]) -> tuple[LazyMemory, dict[str, Array]]:
        sizes = {CAPACITY: self.capacity, SEQUENCES: self.sequences}
        memory = LazyMemory([(dims.concrete(port.spec.shape, sizes), port.spec.element.storage) for port in ports])
        return memory, {port.name: array for port, array in zip(ports, memory.arrays, strict=True)}

    def _check_room(self, tokens: int) -> None:
        needed = dims.evaluate(self._kept_bytes, {CAPACITY: tokens, SEQUENCES: 1})
        check_room(needed, "use fewer tokens, or fewer sequences at once")

    def forked(self, lengths: Sequence[int], room: int) -> "Caches":
        """New caches with `room` for so many tokens, whose slots have the first `lengths` of these."""
        twin = Caches(self.signature, room, self.sequences, self.keeps_all, self.long_after)
        for slot, length in enumerate(lengths):
            self.fork(slot, length, twin, slot)
        twin.arrays |= {name: self.arrays[name].copy() for name in self._others}
        return twin

    def fork(self, slot: int, length: int, into: "Caches", to_slot: int) -> None:
        """Makes `to_slot` of `into` hold the first `length` tokens of `slot`. They may be the same slot."""
        length = min(length, self._held[slot])
        into._held[to_slot] = 0
        into._note_length(to_slot, length)
        for own, other in zip(self._layers, into._layers, strict=True):
            if (into, to_slot) == (self, slot) or not length:
                other.trim(to_slot, length)
            else:
                own.fork(slot, length, other, to_slot)
        if self._recurrent and into._recurrent:
            self._recurrent.fork(slot, length, into._recurrent, to_slot)
        into._held[to_slot], into._is_long[to_slot] = length, self._is_long[slot]

    def takes_long_rope(self, length: int) -> bool:
        return self.long_after is not None and length > self.long_after

    def usable(self, slot: int, length: int, total: int) -> int:
        """How many of a slot's first `length` tokens need not be fed again, for a sequence that grows to `total`."""
        length = min(length, self._held[slot]) if self._is_long[slot] == self.takes_long_rope(total) else 0
        return self._recurrent.last_kept(slot, length) if self._recurrent else length

    def can_continue(self, slot: int, length: int) -> bool:
        """Whether no window has forgotten a token that those after the first `length` would see."""
        return all(layer.can_continue(slot, length) for layer in self._layers)

    def _note_length(self, slot: int, length: int) -> None:
        """A slot keeps the memory that its longest sequence took."""
        if length > self._longest[slot]:
            self._check_room(sum(self._longest) - self._longest[slot] + length)
            self._longest[slot] = length

    def append(self, slot: int, length: int, count: int) -> None:
        """Prepares a call that writes `count` tokens after the first `length`, which must be `usable`."""
        self._note_length(slot, length + count)
        self._held[slot], self._is_long[slot] = length, self.takes_long_rope(length + count)
        for layer in self._layers:
            layer.append(slot, length, count)
        if self._recurrent:
            self._recurrent.fork(slot, length, self._recurrent, slot)

    def _of_slots(self, arrays: dict[str, Array], first: int, stop: int) -> dict[str, Array]:
        return arrays if stop - first == self.sequences else {name: x[first:stop] for name, x in arrays.items()}

    def feed(
        self, decoder: Executable, threads: int, first: int, lengths: Sequence[int], ids: Array, keep: int
    ) -> Array:
        """One call, for the slots from `first` on. Each takes equally many of the `ids`, after its length.

        Gives the logits of each one's last `keep` tokens.
        """
        stop, count, past = first + len(lengths), len(ids) // len(lengths), max(lengths)
        for slot, length in enumerate(lengths, first):
            self.append(slot, length, count)
        states = self.arrays | dict(self._recurrent.current if self._recurrent else {})
        inputs = decoder_feeds(ids, past, self.capacity, keep) | self._of_slots(states, first, stop)
        if len(lengths) > 1:
            inputs[LAGS] = past - np.array(lengths, np.int64)
        into = self._of_slots(dict(self._recurrent.spare), first, stop) if self._recurrent else None
        outputs, ends = decoder.run(inputs, threads, into), [length + count for length in lengths]
        if self._recurrent:
            self._recurrent.commit(first, ends)
        # In one statement, so that Ctrl-C cannot part the two. Whatever lies in a KV cache past its length is masked.
        others = {name: outputs[name] for name in self._others if name in outputs}
        self.arrays, self._held[first:stop] = self.arrays | others, ends
        return outputs["logits"]
