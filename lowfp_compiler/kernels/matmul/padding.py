"""Finds the part of K that is all padding for some rows of a convolution, so that tiles can skip it.

K begins with the taps of the first axis. Near that axis's ends, its first or last taps lie outside the input.
"""

import math
from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import unsigned
from lowfp_compiler.kernels.loops import SCALAR
from lowfp_compiler.kernels.matmul.dot.base import DotKernel
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.kernels.windows import Move, patches_of
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# A smaller share of the products does not pay for the tests.
LEAST_SHARE = 1 / 50


class Padding(NamedTuple):
    """Along the first axis, the input lies from `start` to `stop`, counted from the first window's first tap."""

    fill: SSAValue
    places: Move
    taps: Move
    start: int
    stop: int
    rows_per_place: int
    depth_per_tap: int

    def _taps_before(self, position: int, place: Dim) -> Dim:
        distance = dims.maximum(position - place * self.places.stride, 0)
        return dims.minimum(dims.ceil_div(distance, self.taps.stride), self.taps.size)

    @property
    def share(self) -> float:
        """How much of all the windows is padding."""
        places, taps = (dims.evaluate(move.size, {}) for move in (self.places, self.taps))

        def places_before(position: int) -> int:
            return len(range(0, min(position, places * self.places.stride), self.places.stride))

        offsets = range(0, taps * self.taps.stride, self.taps.stride)
        inside = sum(places_before(self.stop - at) - places_before(self.start - at) for at in offsets)
        return 1 - inside / (places * taps)

    def needed_depth(self, first_row: Dim, rows: Dim) -> tuple[Dim, Dim]:
        """The range of K outside which all these rows have only padding."""
        first = first_row // self.rows_per_place % self.places.size
        last = first + (first_row % self.rows_per_place + rows - 1) // self.rows_per_place
        # Rows that go on into the next image have all places.
        first *= dims.minimum(dims.maximum(self.places.size - last, 0), 1)
        last = dims.minimum(last, self.places.size - 1)
        start, stop = self._taps_before(self.start, last), self._taps_before(self.stop, first)
        return start * self.depth_per_tap, stop * self.depth_per_tap

    def adds_nothing(self, dot: DotKernel, emitter: ValueEmitter) -> Val:
        """Whether the fill is zero, both as a number and as the instruction takes it. A zero point may decide that."""
        emitter, index = emitter.fork(), (0,) * dot.left.spec.rank
        emitter.supply(dot.left.parts.codes, emitter.read(self.fill, ()))
        packed = dot.pack(dot.left, emitter, index, SCALAR)
        return dot.left.elements(emitter, index, SCALAR).eq(0) & packed.bitcast(unsigned(packed.element.bits)).eq(0)


def padding_of(dot: DotKernel) -> Padding | None:
    """None unless skipping it is worthwhile, and would change no bit."""
    op, left = dot.op, dot.left
    is_exact = op.finite_weights and op.accumulator.ignores_zeros and left.is_adjusted_alike
    if not is_exact or op.scale_periods or op.has_start or (patches := patches_of(left.parts.codes)) is None:
        return None
    if not patches.depth_moves:
        return None
    taps, moves, pads = patches.depth_moves[0], patches.row_moves, _pads(patches.windows.source)
    pad, origin = next((pad for pad in pads if pad.axis == taps.axis), None), patches.windows.origin[taps.axis]
    along = [number for number, move in enumerate(moves) if move.axis == taps.axis]
    if pad is None or len(along) > 1 or any(move.axis == taps.axis for move in patches.depth_moves[1:]):
        return None
    places, inner = (moves[along[0]], moves[along[0] + 1 :]) if along else (Move(1, taps.axis, 1), [])
    sizes = pad.before - origin, pad.old_size, dims.product(move.size for move in inner), op.depth // taps.size
    if dims.symbols(places.size, *sizes) or op.spec.size == 0 or op.depth == 0:
        return None
    start, length, rows_per_place, depth_per_tap = dims.concrete(sizes, {})
    padding = Padding(pad.operands[1], places, taps, start, start + length, rows_per_place, depth_per_tap)
    is_in_steps = math.gcd(depth_per_tap, *op.periods) % (dot.group * dot.steps_together) == 0
    return padding if is_in_steps and padding.share >= LEAST_SHARE else None


def _pads(value: SSAValue) -> list[nn.PadOp]:
    """The pads that lead to a value, the last first, as long as they have the same fill."""
    found: list[nn.PadOp] = []
    while isinstance(op := value.owner, nn.PadOp) and (not found or op.operands[1] is found[0].operands[1]):
        found.append(op)
        value = op.operands[0]
    return found
