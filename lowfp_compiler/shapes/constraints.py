"""Constraints on dimensions, such as that two must be equal, and NumPy's rules of broadcasting."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from lowfp_compiler.errors import LowfpError, ShapeError
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape


class ShapeConstraint(NamedTuple):
    """States that `left` equals, or is at least, `right`. Generated code stays in bounds only if it holds.

    A constraint that cannot be decided at compile time is checked before each call.
    """

    left: Dim
    relation: str
    right: Dim
    why: str

    @property
    def verdict(self) -> bool | None:
        """True if it always holds, False if it never does, and None if that depends on the symbols."""
        low, high = dims.gap(self.left, self.right)
        if high < 0 or (self.relation == "equals" and low > 0):
            return False
        return True if low == high or (self.relation == "at-least" and low >= 0) else None

    def __str__(self) -> str:
        return f"{self.why}: {self.left} must {'equal' if self.relation == 'equals' else 'be at least'} {self.right}"


# Constraints, each with the layer to name if it fails.
Checks = Sequence[tuple[ShapeConstraint, str]]


def equal(left: Dim, right: Dim, why: str) -> ShapeConstraint:
    return ShapeConstraint(left, "equals", right, why)


def at_least(left: Dim, right: Dim, why: str) -> ShapeConstraint:
    return ShapeConstraint(left, "at-least", right, why)


def broadcast_shape(*shapes: Shape) -> Shape:
    """NumPy's broadcast shape, where only a literal 1 broadcasts.

    Other sizes on one axis must be equal (see `broadcast_constraints`), so the simplest of them is taken.
    """
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        min((size for size in sizes if size != 1), key=lambda d: (not isinstance(d, int), len(str(d))), default=1)
        for sizes in columns
    )


def broadcast_constraints(shape: Shape, to: Shape) -> Iterator[ShapeConstraint]:
    for size, target in zip(reversed(shape), reversed(to), strict=False):
        if size != 1 and size != target:
            yield equal(size, target, f"shape {list(shape)} must broadcast to {list(to)}")


def same_shape_constraints(shape: Shape, other: Shape, why: str) -> Iterator[ShapeConstraint]:
    yield equal(len(shape), len(other), f"{why} (rank)")
    yield from (equal(left, right, why) for left, right in zip(shape, other, strict=False))


def check(constraints: Checks, sizes: Mapping[str, int], found: Collection[str] = ()) -> None:
    """A `ShapeError` means that a compile for these inputs' shapes may do. None can help with a `found` size."""
    for constraint, layer in constraints:
        left, right = dims.evaluate(constraint.left, sizes), dims.evaluate(constraint.right, sizes)
        if left != right if constraint.relation == "equals" else left < right:
            problem = f"{layer!r}: {constraint}{known_sizes(constraint[::2], sizes)}"
            is_from_shapes = dims.symbols(*constraint[::2]).isdisjoint(found)
            raise (ShapeError if is_from_shapes else LowfpError)(problem + ShapeError.REMEDY)


def checked_size(size: int, layer: str) -> int:
    if not 0 <= size < dims.SIZE_LIMIT:
        raise LowfpError(f"{layer!r}: a size must be from 0 to 2^40, and the data makes it {size}; check the inputs")
    return size


def known_sizes(involved: Sequence[Dim], sizes: Mapping[str, int]) -> str:
    known = [f"{name} = {sizes[name]}" for name in sorted(dims.symbols(*involved) & sizes.keys())]
    return f" (here {', '.join(known)})" if known else ""


def checks_to_json(constraints: Checks) -> list[list[str]]:
    return [[*map(str, constraint), layer] for constraint, layer in constraints]


def checks_from_json(data: list[list[str]]) -> Checks:
    return tuple((ShapeConstraint(dims.parse(a), how, dims.parse(b), why), at) for a, how, b, why, at in data)
