"""What is known of a tensor at compile time: its shape, its element type and how it is quantized."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum

from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

BlockShape = tuple[int | None, ...]


@dataclass(frozen=True)
class Spec:
    """A shape and an element type. Narrow elements take a byte each."""

    shape: Shape
    element: Element

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.element.storage.itemsize

    def resized(self, axis: int, *sizes: Dim) -> Spec:
        return replace(self, shape=(*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def __str__(self) -> str:
        return "".join(f"{d}x" if isinstance(d, int) else f"[{d}]x" for d in self.shape) + str(self.element)


@dataclass(frozen=True)
class QuantizedSpec(Spec):
    """A quantized tensor: each value is (code - zero point) * scale, multiplied or divided by any global scale.

    The scales are tensors, not part of the type. `block` has one entry per axis: how many elements share a scale, or
    None for the whole axis.
    """

    element: Format
    block: BlockShape
    scale: Element | None = F32
    zero_point: bool = False
    global_scale: str = ""

    @property
    def grid(self) -> Shape:
        """The shape of the scales: the number of blocks along each axis."""
        return tuple(dims.ceil_div(size, b) if b else 1 for size, b in zip(self.shape, self.block, strict=True))

    @property
    def parts(self) -> dict[str, Spec]:
        parts = {
            "codes": Spec(self.shape, self.element),
            "scales": self.scale and Spec(self.grid, self.scale),
            "zero-points": self.zero_point and Spec(self.grid, self.element),
            "global-scale": self.global_scale and Spec((), F32),
        }
        return {name: part for name, part in parts.items() if isinstance(part, Spec)}

    def varies_along(self, axis: int) -> bool:
        return self.grid[axis] != 1

    def __str__(self) -> str:
        text = f"{super().__str__()}, block = [{', '.join(str(size or '*') for size in self.block)}]"
        text += f", scale = {self.scale or 'none'}" + (", zero-point" if self.zero_point else "")
        return text + (f", global = {self.global_scale}" if self.global_scale else "")


class Role(StrEnum):
    """What an input or output of a graph is for."""

    DATA = "data"  # passed by the caller, or returned
    SIZE = "size"  # a number from the caller, which gives the symbol of its name a value
    STATE = "state"  # starts as zeros; the output of the same name is what the next call sees
    OVERFLOWS = "overflows"  # an output that counts the sums of a layer that left their register


def axis_groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pairs each run of old axes with the run of new axes that holds the same elements."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        matches = [j for j in range(cuts[-1][1] + 1, len(new)) if dims.product(old[:i]) == dims.product(new[:j]) != 0]
        cuts += [(i, j) for j in matches[:1]]
    ends = [*cuts[1:], (len(old), len(new))]
    return [(range(i, i_end), range(j, j_end)) for (i, j), (i_end, j_end) in zip(cuts, ends, strict=True)]
