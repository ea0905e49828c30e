"""What a layout reads, a layer's stored tensors, and what it gives back, the parts of a quantized matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.stacked import stacked
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.graph import Graph
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.settings import Settings
from lowfp_compiler.shapes.spec import BlockShape


class Matrix(NamedTuple):
    """Weights [..., N, K]. `block` is that of the last two axes, and `global_scale` has only the leading ones.

    Without scales, `codes` are plain floats. `groups`, [..., K], is set if a group's k are not adjacent.
    """

    codes: Tensor
    scales: Tensor | None = None
    block: BlockShape = (None, None)
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None
    global_use: str = "multiply"
    groups: Array | None = None
    offsets: Tensor | None = None


class Store:
    """A checkpoint's tensors. Adds each to the graph once, and records the names of those that were used."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Array]) -> None:
        self.graph, self.tensors = graph, tensors
        self.taken: set[str] = set()
        self._added: dict[object, Tensor] = {}

    def array(self, name: str) -> Array:
        if name not in self.tensors:
            raise self.missing(name)
        return self.tensors[name]

    def missing(self, name: str, note: str = "") -> LowfpError:
        return LowfpError(
            f"the checkpoint has no tensor {name!r}; is a shard missing, or its config another model's?{note}"
        )

    def add(self, name: str, array: Array, members: Sequence[str]) -> Tensor:
        """`members` names the tensors that `array` holds."""
        key = (array.shape, tuple(members))
        if key not in self._added:
            self._added[key] = self.graph.weight(name, array)
            self.taken.update(members)
        return self._added[key]


@dataclass(frozen=True)
class StoredLayer:
    """One layer's tensors by part, such as "weight_scale". A stack of experts is one layer with a leading axis.

    `members` has a prefix for each layer that is stacked, or a single one. `stem` is the name of the part "weight".
    """

    members: Sequence[str]
    lead: tuple[int, ...]
    rows: int
    columns: int
    store: Store
    settings: Settings
    is_stacked: bool = False
    stem: str = "weight"

    @property
    def name(self) -> str:
        """The members' name, with a star where they differ."""
        pieces = zip(*(member.split(".") for member in self.members), strict=False)
        return ".".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)

    def names(self, part: str) -> list[str]:
        return [f"{member}.{self._suffix(part)}" for member in self.members]

    def label(self, part: str) -> str:
        return f"{self.name}.{self._suffix(part)}"

    def _suffix(self, part: str) -> str:
        return self.stem + part.removeprefix("weight") if part.startswith("weight") else part

    def __contains__(self, part: str) -> bool:
        found = {name in self.store.tensors: name for name in self.names(part)}
        if len(found) > 1:
            raise LowfpError(
                f"the experts of {self.name} differ in layout: there is a {found[True]!r}, but no {found[False]!r}"
            )
        return True in found

    def array(self, part: str, *shape: int) -> Array:
        """Checks its shape after the leading axes, if one is given."""
        names = self.names(part)
        arrays = [self.store.array(name) for name in names]
        for name, array in zip(names, arrays, strict=True):
            if (array.dtype, array.shape) != (arrays[0].dtype, arrays[0].shape):
                raise LowfpError(
                    f"the experts of {self.name} differ: {name!r} is {array.dtype} {list(array.shape)}, but "
                    f"{names[0]!r} is {arrays[0].dtype} {list(arrays[0].shape)}"
                )
        whole = stacked(arrays) if self.is_stacked else arrays[0]
        if shape:
            check_shape(self.label(part), whole, (*self.lead, *shape))
        return whole

    def shape(self, part: str) -> tuple[int, ...]:
        """The shape of a part, without the leading axes."""
        shape: tuple[int, ...] = self.array(part).shape
        if shape[: len(self.lead)] != self.lead:
            raise LowfpError(f"{self.label(part)!r} has shape {list(shape)}, but there are {self.lead[0]} experts")
        return shape[len(self.lead) :]

    def take(self, part: str, *shape: int) -> Tensor:
        """The `array` of a part, as a weight of the graph."""
        return self.store.add(self.label(part), self.array(part, *shape), self.names(part))

    def take_bytes(self, part: str, *shape: int) -> Tensor:
        """As `take`, but sees each element as its bytes, the lowest first, which lengthens the last axis."""
        return self.store.add(self.label(part), self.array(part, *shape).view(np.uint8), self.names(part))

    def read(self, part: str, *shape: int) -> Array:
        """As `take`, but gives the values. It is for the small parts on which the form of the graph depends."""
        self.store.taken.update(self.names(part))
        return np.asarray(self.array(part, *shape))

    def unsupported(self, part: str) -> LowfpError:
        array = self.array(part)
        return LowfpError(
            f"{self.label(part)} is {array.dtype} {list(array.shape)}, in no quantized layout that is supported for "
            f"weights of {[self.rows, self.columns]}{self.settings.summary}"
        )


def check_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise LowfpError(f"the tensor {name!r} has shape {list(array.shape)}, but its config implies {list(shape)}")
