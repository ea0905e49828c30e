"""What the runtime knows of a compiled graph: how to call it, and how its weights are laid out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lowfp_compiler.runtime.buffers import check_room
from lowfp_compiler.runtime.signature import Port, Signature
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import Checks, checks_from_json, checks_to_json
from lowfp_compiler.shapes.dims import Dim


class ExpertStack(NamedTuple):
    """The records of one routed matmul's experts, from `offset` in the block of weights.

    `steps` are the calls that read them. Stacks that are chosen by the same indices have the same `routing`.
    """

    offset: int
    experts: int
    record_bytes: int
    steps: list[int]
    routing: int


class FoundSizes(NamedTuple):
    """The layer that finds each size, the constraints of each checkpoint, and the bytes of each slot that grows."""

    layers: dict[str, str]
    checkpoints: list[Checks]
    slots: list[Dim]

    def decide(self, port: Port) -> bool:
        return not self.layers.keys().isdisjoint(dims.symbols(*port.spec.shape))

    def to_json(self) -> list[Any]:
        return [list(self.layers.items()), list(map(checks_to_json, self.checkpoints)), list(map(str, self.slots))]

    @classmethod
    def from_json(cls, data: list[Any]) -> "FoundSizes":
        return cls(dict(data[0]), list(map(checks_from_json, data[1])), list(map(dims.parse, data[2])))


@dataclass(frozen=True)
class CallInterface:
    """What the entry function of a graph expects of its caller."""

    entry: str
    signature: Signature
    arena: Dim
    scratch: Dim
    work: Dim
    in_place: tuple[str, ...]
    checks: dict[str, list[str]]
    weight_bytes: int
    stacks: tuple[ExpertStack, ...]
    found: FoundSizes | None

    @property
    def dense_bytes(self) -> int:
        """The size of the start of the block of weights, which holds all but the experts."""
        return min((stack.offset for stack in self.stacks), default=self.weight_bytes)

    def resident_bytes(self, with_experts: bool) -> int:
        """The size of the block of weights, or of its dense part. Refuses more than the machine's memory."""
        count = self.weight_bytes if with_experts else self.dense_bytes
        remedy = "use a recipe with fewer bits"
        if count > self.dense_bytes:
            remedy += ", or leave the experts on disk with expert_memory (--expert-memory)"
        check_room(count, remedy)
        return count

    def to_json(self) -> list[Any]:
        sizes = map(str, (self.arena, self.scratch, self.work))
        ports = self.signature.to_json()
        found = self.found and self.found.to_json()
        return [self.entry, ports, *sizes, self.in_place, self.checks, self.weight_bytes, self.stacks, found]

    @classmethod
    def from_json(cls, data: list[Any]) -> "CallInterface":
        entry, signature, *sizes, in_place, checks, weight_bytes, listed, found = data
        (arena, scratch, work), stacks = map(dims.parse, sizes), tuple(ExpertStack(*stack) for stack in listed)
        ports, found = Signature.from_json(signature), found and FoundSizes.from_json(found)
        return cls(entry, ports, arena, scratch, work, tuple(in_place), checks, weight_bytes, stacks, found)
