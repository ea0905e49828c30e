"""The host's part in a call whose data decides sizes: at each checkpoint it checks them, and lets buffers grow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime.abi import Frame
from lowfp_compiler.runtime.buffers import address, aligned_bytes, check_room
from lowfp_compiler.runtime.signature import Port
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import Checks, check, checked_size, checks_from_json, checks_to_json
from lowfp_compiler.shapes.dims import Dim


class FoundSizes(NamedTuple):
    """The layer that finds each size, the constraints of each checkpoint, and the bytes of each slot that grows."""

    layers: dict[str, str]
    checkpoints: list[Checks]
    slots: list[Dim]

    @property
    def words(self) -> int:
        """How many it adds to a frame."""
        return 1 + len(self.layers) + len(self.slots)

    def decide(self, port: Port) -> bool:
        return not self.layers.keys().isdisjoint(dims.symbols(*port.spec.shape))

    def to_json(self) -> list[Any]:
        return [list(self.layers.items()), list(map(checks_to_json, self.checkpoints)), list(map(str, self.slots))]

    @classmethod
    def from_json(cls, data: list[Any]) -> "FoundSizes":
        return cls(dict(data[0]), list(map(checks_from_json, data[1])), list(map(dims.parse, data[2])))


class GrowingCall:
    """One running call. A size counts as 0 in `sizes` until it is found.

    `buffers` has those that earlier calls left, by the word of the frame that points to each. A buffer keeps its
    contents when it grows, since it may hold a loop's results so far, or another tenant of its slot.
    """

    def __init__(self, found: FoundSizes, frame: Any, sizes: dict[str, int], buffers: dict[int, Array]) -> None:
        self._found, self._frame, self.sizes, self._buffers = found, frame, sizes, buffers
        self.callback_word = len(frame) - found.words
        self._needs: dict[int, Dim] = dict(enumerate(found.slots, len(frame) - len(found.slots)))
        self._outputs: dict[int, Port] = {}

    def start(self, outputs: Mapping[int, Port], scratch: Dim, threads: int, fixed_bytes: int) -> None:
        """`outputs` are all of the graph's, by their words. `fixed_bytes` is the memory that the call takes anyway."""
        self._outputs = {word: port for word, port in outputs.items() if self._found.decide(port)}
        self._needs |= {word: port.spec.nbytes for word, port in self._outputs.items()}
        self._needs[Frame.SCRATCH], self._scratch, self._fixed_bytes = scratch * threads, scratch, fixed_bytes
        for word in self._outputs:
            self._buffers.pop(word, None)
        self._bytes: dict[int, int] = {}
        self._provide(self._needs)

    def reached(self, checkpoint: int, _: object) -> None:
        layers, first = self._found.layers, self.callback_word + 1
        now = zip(layers, self._frame[first : first + len(layers)], strict=True)
        changed = {name: checked_size(size, layers[name]) for name, size in now if size != self.sizes[name]}
        self.sizes |= changed
        check(self._found.checkpoints[checkpoint], self.sizes, layers)
        self._provide({word: need for word, need in self._needs.items() if changed.keys() & dims.symbols(need)})

    def _provide(self, needs: Mapping[int, Dim]) -> None:
        self._bytes |= {word: max(dims.evaluate(need, self.sizes), 0) for word, need in needs.items()}
        short = [word for word in needs if word not in self._buffers or self._buffers[word].size < self._bytes[word]]
        # While a buffer grows, the old one is there too.
        outgrown = max((self._buffers[word].size for word in short if word in self._buffers), default=0)
        check_room(self._fixed_bytes + sum(self._bytes.values()) + outgrown, "check the inputs that decide its sizes")
        for word in short:
            old = self._buffers.get(word, np.empty(0, np.uint8))
            # A loop's stack grows with every iteration, and should not be copied each time.
            self._buffers[word] = aligned_bytes(max(self._bytes[word], old.size * 5 // 4))
            self._buffers[word][: old.size] = old
        for word in needs:
            self._frame[word] = address(self._buffers[word])
        if Frame.SCRATCH in needs:
            self._frame[Frame.SCRATCH_STRIDE] = dims.evaluate(self._scratch, self.sizes)

    def outputs(self) -> dict[str, Array]:
        """Those whose sizes were found. They belong to the caller."""
        arrays = {}
        for word, port in self._outputs.items():
            content = self._buffers.pop(word)[: self._bytes[word]]
            arrays[port.name] = content.view(port.spec.element.storage).reshape(
                dims.concrete(port.spec.shape, self.sizes)
            )
        return arrays
