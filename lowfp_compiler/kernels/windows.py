"""Where sliding windows lie in the tensor that they slide over, whichever views make them."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.kernels.indices import source_index
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

_SLIDING_VIEWS = nn.WindowOp | nn.ReshapeOp | nn.TransposeOp | nn.SliceOp


class Move(NamedTuple):
    """An axis of the windows, of `size` steps. Each goes `stride` elements along the source's `axis`."""

    size: Dim
    axis: int
    stride: int


class Windows(NamedTuple):
    """`moves` has an entry for each axis of the windows that is longer than 1. The first element is at `origin`."""

    source: SSAValue
    origin: Shape
    moves: dict[int, Move]


def windows_of(value: SSAValue) -> Windows | None:
    """None unless `value` is a view through `nn.window`, in which each axis moves forward along one of the source."""
    shape, op, found = spec_of(value).shape, nn.producer(value), None
    names = {f"_axis{axis}": axis for axis, size in enumerate(shape) if size != 1}
    index = tuple(
        dims.symbol(f"_axis{axis}", dims.bounds(size)[1]) if size != 1 else 0 for axis, size in enumerate(shape)
    )
    start: Shape = index
    while isinstance(op, _SLIDING_VIEWS) and spec_of(value).size != 0:
        start = source_index(op, start)
        found = (op.operands[0], start) if isinstance(op, nn.WindowOp) else found
        op = nn.producer(op.operands[0])
    if found is None:
        return None
    origin, moves = list(found[1]), list[tuple[int, Move]]()
    for along, position in enumerate(found[1]):
        for monomial, stride in dims.terms(position).items():
            if len(monomial) == 1 and (axis := names.get(monomial[0].text)) is not None and stride > 0:
                moves.append((axis, Move(shape[axis], along, stride)))
                origin[along] -= index[axis] * stride
    is_linear = sorted(axis for axis, _ in moves) == list(names.values()) and dims.symbols(*origin).isdisjoint(names)
    return Windows(found[0], tuple(origin), dict(sorted(moves))) if is_linear else None


class Slider(NamedTuple):
    """How windows slide along one `axis` of their source, to so many `places`."""

    axis: int
    places: Dim
    slide: nn.Slide


def sliders(places: Sequence[Move], taps: Sequence[Move]) -> list[Slider] | None:
    """None unless both go through the source's axes in order."""
    by_place, by_tap = ({move.axis: move for move in moves} for moves in (places, taps))
    if [move.axis for move in (*places, *taps)] != [*sorted(by_place), *sorted(by_tap)]:
        return None
    if dims.symbols(*(move.size for move in taps)):
        return None
    found = []
    for axis in sorted(by_place | by_tap):
        place, tap = (moves.get(axis, Move(1, axis, 1)) for moves in (by_place, by_tap))
        found.append(Slider(axis, place.size, nn.Slide(dims.evaluate(tap.size, {}), place.stride, tap.stride)))
    return found


class Patches(NamedTuple):
    """A matmul's left operand as windows of the shape [matrices..., places..., taps...]. K begins at `depth_axis`."""

    windows: Windows
    shape: Shape
    depth_axis: int

    @property
    def row_moves(self) -> list[Move]:
        return [move for axis, move in self.windows.moves.items() if axis < self.depth_axis]

    @property
    def depth_moves(self) -> list[Move]:
        return [move for axis, move in self.windows.moves.items() if axis >= self.depth_axis]

    def source_index(self, row: Dim, k: Dim) -> Shape:
        """`row` counts through all the matrices."""
        row_shape, depth_shape = self.shape[: self.depth_axis], self.shape[self.depth_axis :]
        index, found = (*dims.split_index(row, row_shape), *dims.split_index(k, depth_shape)), list(self.windows.origin)
        for axis, move in self.windows.moves.items():
            found[move.axis] += index[axis] * move.stride
        return tuple(found)


def patches_of(value: SSAValue) -> Patches | None:
    depth, view = spec_of(value).shape[-1], nn.producer(value, behind=lambda op: isinstance(op, nn.ReshapeOp))
    shape = view.spec.shape
    axis = next((axis for axis in range(len(shape) + 1) if dims.product(shape[axis:]) == depth), None)
    if axis is None or not isinstance(depth, int) or (windows := windows_of(view.result)) is None:
        return None
    return Patches(windows, shape, axis)
