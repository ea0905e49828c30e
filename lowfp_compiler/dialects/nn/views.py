"""The ops that only move values. Most cost nothing: a kernel folds them into its addresses."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from xdsl.irdl import AtLeast, RangeOf, irdl_op_definition, operand_def, opt_operand_def, traits_def, var_operand_def
from xdsl.traits import MemoryWriteEffect

from lowfp_compiler.dialects.nn.base import LayerOp, ValueOp
from lowfp_compiler.dialects.nn.graph import DIM, InputOp
from lowfp_compiler.dialects.nn.traits import KernelRoot, LinearView, Rearranges, Repeats, Schedules
from lowfp_compiler.dialects.syntax import setting
from lowfp_compiler.dialects.types import PLAIN, tensor_of
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import (
    ShapeConstraint,
    at_least,
    broadcast_constraints,
    equal,
    same_shape_constraints,
)
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Role, Spec

# Each element of a fused concat tests every piece, so one with more pieces than this is a kernel of its own.
MOST_FUSED_PIECES = 16


class ViewOp(ValueOp):
    def infer(self) -> Spec:
        return Spec(self.spec.shape, self.source.element)


@irdl_op_definition
class ReshapeOp(ViewOp):
    name = "nn.reshape"
    input = operand_def(PLAIN)
    traits = traits_def(Rearranges(), LinearView(), Schedules())

    def constraints(self) -> Iterator[ShapeConstraint]:
        why = f"reshaping {list(self.source.shape)} to {list(self.spec.shape)} must keep the size"
        yield equal(self.source.size, self.spec.size, why)


@irdl_op_definition
class BroadcastOp(ViewOp):
    name = "nn.broadcast"
    input = operand_def(PLAIN)
    traits = traits_def(LinearView(), Repeats())

    def constraints(self) -> Iterator[ShapeConstraint]:
        yield at_least(self.spec.rank, self.source.rank, "broadcasting cannot drop axes")
        yield from broadcast_constraints(self.source.shape, self.spec.shape)


@irdl_op_definition
class TransposeOp(ViewOp):
    name = "nn.transpose"
    input = operand_def(PLAIN)
    traits = traits_def(Rearranges(), LinearView())
    order = setting[tuple[int, ...]](tuple, each=int)

    def infer(self) -> Spec:
        if sorted(self.order) != list(range(self.source.rank)):
            self.fail(f"needs an order of {self.source.rank} axes, not {list(self.order)}")
        return replace(self.source, shape=tuple(self.source.shape[axis] for axis in self.order))


class AxisOp(ViewOp):
    """Changes one axis, to the size that the result type gives."""

    axis = setting[int](int)

    @property
    def old_size(self) -> Dim:
        return self.source.shape[self.axis]

    @property
    def new_size(self) -> Dim:
        return self.spec.shape[self.axis]

    def infer(self) -> Spec:
        self.check_axis(self.axis, min(self.source.rank, self.spec.rank))
        return self.source.resized(self.axis, self.new_size)


@irdl_op_definition
class SliceOp(AxisOp):
    """result[i] = source[start + i * step]"""

    name = "nn.slice"
    input = operand_def(PLAIN)
    traits = traits_def(LinearView())
    start = setting[Dim](DIM)
    step = setting[int](int, 1)

    def constraints(self) -> Iterator[ShapeConstraint]:
        # An empty slice reads nothing, so `taken` is 0 for it, which makes each constraint hold.
        taken = dims.minimum(self.new_size, 1)
        for position in (self.start, self.start + (self.new_size - 1) * self.step):
            for room in (position, self.old_size - 1 - position):
                if not dims.at_least(room, 0):
                    yield at_least(room * taken, 0, f"a slice must stay within an axis of size {self.old_size}")


@irdl_op_definition
class PadOp(AxisOp):
    """result[i] = source[i - before], or the scalar second operand where that is outside."""

    name = "nn.pad"
    input = operand_def(PLAIN)
    fill = operand_def(PLAIN)
    before = setting[Dim](DIM, 0)

    @property
    def after(self) -> Dim:
        return self.new_size - self.old_size - self.before

    def infer(self) -> Spec:
        if self.operand_specs[1] != Spec((), self.source.element):
            self.fail(f"fills with a scalar of {self.source.element}")
        return super().infer()


@irdl_op_definition
class RepeatOp(AxisOp):
    """result[i] = source[i // times]"""

    name = "nn.repeat"
    input = operand_def(PLAIN)
    traits = traits_def(Repeats())
    times = setting[int](int)

    def constraints(self) -> Iterator[ShapeConstraint]:
        yield at_least(self.times, 1, "an element repeats at least once")
        yield equal(self.old_size, dims.ceil_div(self.new_size, self.times), "each block needs one element")


@irdl_op_definition
class WindowOp(AxisOp):
    """Turns an axis into two: result[i, j] = source[i * step + j * dilation]"""

    name = "nn.window"
    input = operand_def(PLAIN)
    traits = traits_def(Repeats())
    size = setting[int](int)
    step = setting[int](int, 1)
    dilation = setting[int](int, 1)

    def infer(self) -> Spec:
        self.check_axis(self.axis, self.source.rank)
        if min(self.size, self.step, self.dilation) < 1:
            self.fail("needs a positive size, step and dilation")
        count = dims.collapsed((self.old_size - (self.size - 1) * self.dilation - 1) // self.step + 1)
        return self.source.resized(self.axis, count, self.size)


@irdl_op_definition
class ConcatOp(AxisOp):
    name = "nn.concat"
    inputs = var_operand_def(RangeOf(PLAIN).of_length(AtLeast(1)))

    @property
    def is_wide(self) -> bool:
        return len(self.operands) > MOST_FUSED_PIECES

    @property
    def starts(self) -> list[Dim]:
        """Where each piece begins along the axis."""
        return list(accumulate((spec.shape[self.axis] for spec in self.operand_specs[:-1]), initial=0))

    def infer(self) -> Spec:
        self.check_axis(self.axis, self.source.rank)
        for spec in self.operand_specs:
            if (spec.element, spec.rank) != (self.source.element, self.source.rank):
                self.fail(f"cannot join {self.source} and {spec}")
        return self.source.resized(self.axis, sum(spec.shape[self.axis] for spec in self.operand_specs))

    def constraints(self) -> Iterator[ShapeConstraint]:
        for spec in self.operand_specs:
            shapes = spec.resized(self.axis).shape, self.source.resized(self.axis).shape
            yield from same_shape_constraints(*shapes, "joined tensors must agree on their other axes")


@irdl_op_definition
class GatherOp(AxisOp, LayerOp):
    """NumPy's `take`, or `take_along_axis` if `pointwise`. If it `wraps`, a negative index counts from the end.

    An index out of range is an error of the call.
    """

    name = "nn.gather"
    input = operand_def(PLAIN)
    indices = operand_def(tensor_of(I64))
    pointwise = setting[bool](bool, False)
    wraps = setting[bool](bool, True)

    @property
    def can_fail(self) -> bool:
        return True

    def infer(self) -> Spec:
        self.check_axis(self.axis, self.source.rank)
        indices = self.operand_specs[1]
        if self.pointwise and indices.rank != self.source.rank:
            self.fail(f"cannot index {self.source} with {indices}")
        if self.pointwise:
            return replace(self.source, shape=indices.shape)
        return self.source.resized(self.axis, *indices.shape)

    def constraints(self) -> Iterator[ShapeConstraint]:
        if self.pointwise:
            data, indices = (spec.resized(self.axis).shape for spec in (self.source, self.spec))
            for have, want in zip(data, indices, strict=True):
                yield at_least(have, want, "indices cannot be larger than the data on other axes")


@irdl_op_definition
class UpdateOp(ValueOp):
    """Overwrites part of a state in place, from `start` along `axis`. The result is the updated state.

    `offsets` has a number to add to `start` for each index of the first axis. One that leaves the state is an error of
    the call.

    A state with two more axes than the values is stored in tiles: [..., M / m, N / n, m, n] stands for [..., M, N].
    """

    name = "nn.update"
    state = operand_def(PLAIN)
    values = operand_def(PLAIN)
    offsets = opt_operand_def(tensor_of(I64))
    traits = traits_def(KernelRoot(), MemoryWriteEffect())
    axis = setting[int](int)
    start = setting[Dim](DIM)

    @property
    def can_fail(self) -> bool:
        return self.offsets is not None

    @property
    def tile(self) -> dims.Shape:
        """Empty if the state is not stored in tiles."""
        state, values = self.operand_specs[:2]
        return state.shape[-2:] if state.rank == values.rank + 2 >= 4 else ()

    @property
    def untiled(self) -> Spec:
        """What the state stands for."""
        shape = self.source.shape
        last = (shape[-4] * shape[-2], shape[-3] * shape[-1]) if self.tile else ()
        return Spec((*shape[: len(shape) - 2 * len(last)], *last), self.source.element)

    def infer(self) -> Spec:
        state, values, *offsets = self.operand_specs
        self.check_axis(self.axis, min(state.rank, values.rank))
        if offsets and (offsets[0].rank != 1 or self.axis == 0):
            self.fail("takes a vector of offsets for the first axis, and must then write along another")
        if values.element != state.element:
            self.fail(f"cannot write {values.element} into {state.element}")
        return state

    def constraints(self) -> Iterator[ShapeConstraint]:
        state, (values, *offsets) = self.untiled, self.operand_specs[1:]
        if offsets:
            yield equal(offsets[0].size, state.shape[0], "an update needs an offset for each index of its first axis")
        yield at_least(self.start, 0, "an update cannot start before its state")
        yield at_least(state.shape[self.axis], self.start + values.shape[self.axis], "an update must fit its state")
        shapes = state.resized(self.axis).shape, values.resized(self.axis).shape
        yield from same_shape_constraints(*shapes, "an update must agree with its state on the other axes")

    def verify_(self) -> None:
        super().verify_()
        state = self.operands[0]
        if not (isinstance(state.owner, InputOp) and state.owner.role == Role.STATE and state.has_one_use()):
            self.fail("must be the only use of a state input")
