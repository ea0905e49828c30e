"""A decoder's states: a KV cache for each layer, of one sequence or of several.

They lie in memory that costs nothing until it is written, so each sequence pays only for the tokens that it holds.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.feeds import CAPACITY, SEQUENCES
from lowfp_compiler.runtime.buffers import LazyMemory, check_room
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
    """Room for `length` tokens of each of some `sequences`. If it `keeps_all`, windowed layers forget nothing."""

    def __init__(self, signature: Signature, length: int = 0, sequences: int = 1, keeps_all: bool = False) -> None:
        self.signature, self.sequences, self.keeps_all = signature, sequences, keeps_all
        # Growing copies all tokens, so there is room for a quarter more.
        self.capacity = max(LEAST_CAPACITY, 1 << (length + length // 4).bit_length())
        ports = [port for port in signature.inputs if port.role == Role.STATE]
        sizes = {CAPACITY: self.capacity, SEQUENCES: sequences}
        self._kept_bytes = sum(port.spec.nbytes for port in ports if keeps_all or not port.window)
        self._lengths = [0] * sequences
        self._check_room(length)
        memory = LazyMemory([(dims.concrete(port.spec.shape, sizes), port.spec.element.storage) for port in ports])
        self.arrays = {port.name: array for port, array in zip(ports, memory.arrays, strict=True)}
        by_layer: dict[tuple[str, int | None], list[TokenArray]] = defaultdict(list)
        # The other states are such as the history of a delayed scale.
        self._others = [port.name for port in ports if CAPACITY not in dims.symbols(*port.spec.shape)]
        for port in [port for port in ports if port.name not in self._others]:
            part = TokenArray.of(port, self.arrays[port.name], self.capacity, sequences)
            by_layer[port.name.rpartition(".")[0], None if keeps_all else port.window].append(part)
        self._layers = [LayerCache(parts, memory, window) for (_, window), parts in by_layer.items()]

    def _check_room(self, tokens: int) -> None:
        needed = dims.evaluate(self._kept_bytes, {CAPACITY: tokens, SEQUENCES: 1})
        check_room(needed, "use fewer tokens, or fewer sequences at once")

    def forked(self, lengths: Sequence[int], room: int) -> "Caches":
        """New caches with `room` for so many tokens, whose slots have the first `lengths` of these."""
        twin = Caches(self.signature, room, self.sequences, self.keeps_all)
        for slot, length in enumerate(lengths):
            for own, other in zip(self._layers, twin._layers, strict=True):
                own.fork(slot, length, other, slot)
        twin._lengths = list(lengths)
        twin.arrays |= {name: self.arrays[name].copy() for name in self._others}
        return twin

    def can_continue(self, slot: int, length: int) -> bool:
        """Whether no window has forgotten a token that those after the first `length` would see."""
        return all(layer.can_continue(slot, length) for layer in self._layers)

    def append(self, slot: int, length: int, count: int) -> None:
        self._note_length(slot, length + count)
        for layer in self._layers:
            layer.append(slot, length, count)

    def _note_length(self, slot: int, length: int) -> None:
        """A slot keeps the memory that its longest sequence took."""
        if length > self._lengths[slot]:
            self._check_room(sum(self._lengths) - self._lengths[slot] + length)
            self._lengths[slot] = length

    def copy_slot(self, slot: int, length: int, to_slot: int) -> None:
        """Leaves `to_slot` with the first `length` tokens of `slot`, which may be the same."""
        self._note_length(to_slot, length)
        for layer in self._layers:
            if slot == to_slot or not length:
                layer.trim(to_slot, length)
            else:
                layer.fork(slot, length, layer, to_slot)

    def states(self, first: int, stop: int) -> dict[str, Array]:
        """The graph's states, for the sequences in these slots."""
        if stop - first == self.sequences:
            return self.arrays
        return {name: array[first:stop] for name, array in self.arrays.items()}

    def with_outputs(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """What `arrays` becomes after a call. Only the other states are not written in place."""
        return self.arrays | {name: outputs[name] for name in self._others if name in outputs}
