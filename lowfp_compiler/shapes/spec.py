"""What is known of a tensor at compile time: its shape, its element type and how it is quantized."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from lowfp_compiler.formats.catalog import E1M0, E2M2, S1P2, Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.packing import packed_bytes
from lowfp_compiler.formats.scaling import BlockFormat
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

    def flattened(self, own_parts: Callable[[T], Parts[T] | None]) -> Parts[T]:
        """Puts the `own_parts` of each part that has any in its place."""
        found = Parts[T]()
        for name, part in self.items():
            own = own_parts(part)
            found |= {name: part} if own is None else {f"{name}.{inner}": x for inner, x in own.items()}
        return found

    def within(self, name: str) -> Parts[T]:
        """From flattened parts, those of one part."""
        return Parts({key.partition(".")[2]: x for key, x in self.items() if key.startswith(f"{name}.")})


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
    def packed_bytes(self) -> int:
        """Of all its parts, with each code as wide as its format. The shape must be fixed."""
        parts = self.plain_parts.values()
        widths = (x.element.bits if isinstance(x.element, Format) else 8 * x.element.storage.itemsize for x in parts)
        return sum(packed_bytes(dims.evaluate(x.size, {}), bits) for x, bits in zip(parts, widths, strict=True))

    @property
    def parts(self) -> Parts[Spec]:
        return Parts({Part.CODES: self})

    @property
    def plain_parts(self) -> Parts[Spec]:
        """As `parts`, but one that is quantized itself gives its own, under names such as `scales.codes`."""
        return self.parts.flattened(lambda part: part.plain_parts if isinstance(part, QuantizedSpec) else None)

    @property
    def as_summed(self) -> Spec:
        """The type as a matmul sees it."""
        return self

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
    def levels(self) -> list[QuantizedSpec]:
        """This type, then that of its scales if those are quantized, and so on."""
        scales = self.parts.scales if self.nested else None
        return [self, *(scales.levels if isinstance(scales, QuantizedSpec) else ())]

    @property
    def has_levels(self) -> bool:
        return bool(self.nested or self.offset)

    @property
    def has_micro_exponents(self) -> bool:
        """Whether it is HiFloat4, or a part of such a tensor."""
        return (
            self.element == S1P2
            and [level.element for level in self.levels[1:]] == [E1M0, E1M0]
            and all([*level.formula] == [Part.SCALES] for level in self.levels)
        )

    @property
    def as_summed(self) -> QuantizedSpec:
        """Micro-exponents count as part of the element, which leaves one scale for the whole block."""
        if not self.has_micro_exponents:
            return self
        by_axis = zip(*(level.block for level in self.levels), strict=True)
        block = tuple(math.prod(size or 0 for size in sizes) or None for sizes in by_axis)
        return QuantizedSpec(self.shape, E2M2, block, self.levels[-1].scale)

    def with_levels(self, format: BlockFormat | None) -> QuantizedSpec:
        """Adds what a format has beyond a plain scale, along the axis that has the blocks."""
        if format is None or not format.has_levels:
            return self

        def along(size: int) -> BlockShape:
            return tuple(1 if each == 1 else size for each in self.block)

        spec, outer = self, format.block
        for size in reversed(format.micro_exponents):
            nested = replace(spec, shape=(), element=E1M0, block=along(outer // size))
            spec, outer = replace(self, block=along(size), scale=F32, nested=nested), size
        if format.sub_scales:
            nested = QuantizedSpec((), format.sub_scales, along(format.super_block), self.scale)
            spec = replace(self, scale=F32, nested=nested)
        return replace(spec, offset=spec.nested or Spec((), format.scale_type)) if format.has_offsets else spec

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
