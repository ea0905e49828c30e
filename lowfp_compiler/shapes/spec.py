"""What is known of a tensor at compile time: its shape, its element type and how it is quantized."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

T = TypeVar("T")
BlockShape = tuple[int | None, ...]


class Part(StrEnum):
    """The parts of a quantized tensor, in their order. A plain tensor has only codes."""

    CODES = "codes"
    SCALES = "scales"
    ZERO_POINTS = "zero-points"
    OFFSETS = "offsets"
    GLOBAL_SCALE = "global-scale"


# These have one element for each block.
GRIDS = (Part.SCALES, Part.ZERO_POINTS, Part.OFFSETS)


class Parts(dict[str, T]):
    """The parts that a tensor has, as specs, values of the IR or arrays."""

    @property
    def codes(self) -> T:
        return self[Part.CODES]

    @property
    def scales(self) -> T:
        return self[Part.SCALES]

    @property
    def zero_points(self) -> T:
        return self[Part.ZERO_POINTS]

    @property
    def global_scale(self) -> T:
        return self[Part.GLOBAL_SCALE]

    def mapped(self, codes: Callable[[T], T], grids: Callable[[T], T] | None = None) -> Parts[T]:
        """Changes the codes, and the grids likewise or in their own way."""
        changes = {Part.CODES: codes} | dict.fromkeys(GRIDS, grids or codes)
        return Parts({name: changes[Part(name)](x) if name in changes else x for name, x in self.items()})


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

    @property
    def parts(self) -> Parts[Spec]:
        return Parts({Part.CODES: self})

    def resized(self, axis: int, *sizes: Dim) -> Spec:
        return replace(self, shape=(*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def __str__(self) -> str:
        return "".join(f"{d}x" if isinstance(d, int) else f"[{d}]x" for d in self.shape) + str(self.element)


@dataclass(frozen=True)
class QuantizedSpec(Spec):
    """A quantized tensor: each value is (code - zero point) * scale + offset, times or over any global scale.

    The scales are tensors, not part of the type. `block` has one entry per axis: how many elements share a scale, or
    None for the whole axis. Scales may be quantized themselves: then `nested` is their type, with no shape, and they
    count as the float32 values that they dequantize to. `offset` is the type of the offsets, plain or quantized.
    """

    element: Format
    block: BlockShape
    scale: Element | None = F32
    zero_point: bool = False
    global_scale: str = ""
    nested: QuantizedSpec | None = None
    offset: Spec | None = None

    @property
    def grid(self) -> Shape:
        """The shape of the scales: the number of blocks along each axis."""
        return tuple(dims.ceil_div(size, b) if b else 1 for size, b in zip(self.shape, self.block, strict=True))

    @property
    def parts(self) -> Parts[Spec]:
        parts = {
            Part.CODES: Spec(self.shape, self.element),
            Part.SCALES: self.scale and replace(self.nested or Spec((), self.scale), shape=self.grid),
            Part.ZERO_POINTS: self.zero_point and Spec(self.grid, self.element),
            Part.OFFSETS: self.offset and replace(self.offset, shape=self.grid),
            Part.GLOBAL_SCALE: self.global_scale and Spec((), F32),
        }
        return Parts({name: part for name, part in parts.items() if isinstance(part, Spec)})

    @property
    def nested_parts(self) -> list[str]:
        """Those that are quantized themselves."""
        return [name for name, part in self.parts.items() if isinstance(part, QuantizedSpec)]

    @property
    def formula(self) -> dict[Part, str]:
        """What dequantizing does to the codes with each of the other parts, in order."""
        steps = {Part.ZERO_POINTS: "sub", Part.SCALES: "mul", Part.OFFSETS: "add"}
        steps[Part.GLOBAL_SCALE] = "div" if self.global_scale == "divide" else "mul"
        return {name: function for name, function in steps.items() if name in self.parts}

    def varies_along(self, axis: int) -> bool:
        return self.grid[axis] != 1

    def __str__(self) -> str:
        text = f"{super().__str__()}, block = [{', '.join(str(size or '*') for size in self.block)}]"
        text += f", scale = <{self.nested}>" if self.nested else f", scale = {self.scale or 'none'}"
        text += ", zero-point" if self.zero_point else ""
        if self.offset:
            text += (
                f", offset = <{self.offset}>" if isinstance(self.offset, QuantizedSpec) else f", offset = {self.offset}"
            )
        return text + (f", global = {self.global_scale}" if self.global_scale else "")


class Role(StrEnum):
    """What an input or output of a graph is for."""

    DATA = "data"  # passed by the caller, or returned
    SIZE = "size"  # a number from the caller, which gives the symbol of its name a value
    STATE = "state"  # starts as zeros; the output of the same name is what the next call sees
    SEED = "seed"  # a number that the runtime passes, from which a call's random numbers follow
    OVERFLOWS = "overflows"  # an output that counts the sums of a layer that left their register


def axis_groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pairs each run of old axes with the run of new axes that holds the same elements."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        matches = [j for j in range(cuts[-1][1] + 1, len(new)) if dims.product(old[:i]) == dims.product(new[:j]) != 0]
        cuts += [(i, j) for j in matches[:1]]
    ends = [*cuts[1:], (len(old), len(new))]
    return [(range(i, i_end), range(j, j_end)) for (i, j), (i_end, j_end) in zip(cuts, ends, strict=True)]
