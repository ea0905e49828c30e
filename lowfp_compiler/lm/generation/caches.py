"""A decoder's states: the KV caches of one sequence or of several, and their growth."""

from typing import NamedTuple

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.feeds import SEQUENCES
from lowfp_compiler.runtime.buffers import zeros
from lowfp_compiler.runtime.signature import Signature
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role

LEAST_CAPACITY = 256
# Added to a power-of-two capacity, so that the rows of the transposed keys map to different CPU cache sets.
CAPACITY_SKEW = 16


class Caches(NamedTuple):
    """The states by name, with room for `capacity` tokens of each sequence."""

    arrays: dict[str, Array]
    capacity: int

    def with_room(self, signature: Signature, length: int, sequences: int = 1) -> "Caches":
        """These caches if they hold `length` tokens. Otherwise larger ones, with a copy of the first `sequences`."""
        if self.arrays and length <= self.capacity:
            return self
        capacity, grown = max(LEAST_CAPACITY, 1 << (length - 1).bit_length()) + CAPACITY_SKEW, {}
        for port in signature.inputs:
            if port.role == Role.STATE:
                shape = dims.concrete(port.spec.shape, {"capacity": capacity, SEQUENCES: sequences})
                grown[port.name] = zeros(shape, port.spec.element.storage)
                if (old := self.arrays.get(port.name)) is not None:
                    shared = tuple(map(slice, map(min, old.shape, shape)))
                    grown[port.name][shared] = old[shared]
        return Caches(grown, capacity)

    def copy(self) -> "Caches":
        arrays = {name: zeros(array.shape, array.dtype) for name, array in self.arrays.items()}
        for name, array in arrays.items():
            array[...] = self.arrays[name]
        return Caches(arrays, self.capacity)

    def slots(self, first: int, stop: int) -> "Caches":
        """A view of some of the sequences."""
        return Caches({name: array[first:stop] for name, array in self.arrays.items()}, self.capacity)
