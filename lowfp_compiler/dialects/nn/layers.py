"""Convolution and attention.

A recipe may round what lies inside each: a convolution's windows, or attention's weights. So each holds its matmuls in
a region, where the passes treat them as any others. The op's settings define the one step that is its own.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, traits_def

from lowfp_compiler.dialects.nn.base import ValueOp
from lowfp_compiler.dialects.nn.compute import ElementwiseOp
from lowfp_compiler.dialects.nn.graph import DIM
from lowfp_compiler.dialects.nn.regions import CompositeOp
from lowfp_compiler.dialects.nn.traits import Repeats
from lowfp_compiler.dialects.nn.views import ViewOp
from lowfp_compiler.dialects.syntax import setting
from lowfp_compiler.dialects.types import PLAIN, tensor_of
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import F32, I64
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, broadcast_constraints
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec

CompositeT = TypeVar("CompositeT", bound=CompositeOp)


class Slide(NamedTuple):
    """A window along one axis, whose elements are first spread `spread` places apart, and then padded."""

    size: int
    step: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    spread: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def extent(self, places: Dim) -> Dim:
        """How many elements lie under that many windows."""
        return (places - 1) * self.step + self.reach

    def places(self, length: Dim) -> Dim:
        return dims.collapsed((self.before + length * self.spread + self.after - self.reach) // self.step + 1)

    @property
    def between_zeros(self) -> "Slide":
        """The window over the elements themselves. Each of its places serves `spread` of this one's, its phases."""
        if self.spread == 1:
            return self
        size, first = -(-self.size // self.spread), (self.size - 1 - self.before) // self.spread
        return Slide(size, before=size - 1 - first, after=(self.after - 1) // self.spread + 1)


class OwnStepOp(ValueOp):
    """The step that makes a composite op what it is. Its settings are those of that op."""

    def inside(self, kind: type[CompositeT]) -> CompositeT:
        if not isinstance(holder := self.parent_op(), kind):
            self.fail(f"stands only inside {kind.name}")
        # xDSL verifies a region before the op that holds it.
        holder.check_settings()
        return holder


@irdl_op_definition
class ConvOp(CompositeOp):
    """A convolution of [batch, positions..., channels]. Its bits are those of its region, on the `nn.patches` there.

    Each list has an entry for each axis of positions. If it is `transposed`, the input's elements are first spread that
    many places apart. Its region leaves the zeros out: each phase of the output is a convolution with some of the taps.
    """

    name = "nn.conv"
    taps = setting[tuple[int, ...]](tuple, each=int)
    strides = setting[tuple[int, ...]](tuple, each=int)
    dilations = setting[tuple[int, ...]](tuple, each=int)
    before = setting[tuple[Dim, ...]](tuple, each=DIM)
    after = setting[tuple[Dim, ...]](tuple, each=DIM)
    transposed = setting[tuple[int, ...]](tuple, (), each=int)
    groups = setting[int](int, 1)

    @property
    def slides(self) -> list[Slide]:
        spreads = self.transposed or (1,) * len(self.taps)
        lists = self.taps, self.strides, self.dilations, self.before, self.after, spreads
        if (
            len(set(map(len, lists))) > 1
            or min(self.groups, 1, *self.taps, *self.strides, *self.dilations, *spreads) < 1
        ):
            self.fail("needs positive groups, and for each axis positive taps, a stride and a dilation")
        slides = list(map(Slide, *lists))
        if any(slide.spread > 1 and (slide.step, slide.dilation) != (1, 1) for slide in slides):
            self.fail("has no stride or dilation along an axis that it spreads")
        return slides

    @property
    def window_slides(self) -> list[Slide]:
        """How its patches slide over its input."""
        return [slide.between_zeros for slide in self.slides]

    @property
    def input_channels(self) -> Dim | None:
        return next((step.source.shape[-1] for step in self.steps if isinstance(step, PatchesOp)), None)

    def patches_of(self, x: Spec) -> Spec:
        """[batch, places..., K], where K runs over the taps and then the channels; with groups, [groups, rows, K]."""
        if not (slides := self.window_slides) or x.rank != len(slides) + 2:
            self.fail(f"cannot slide along {len(slides)} axes of {x}")
        places = x.shape[0], *map(Slide.places, slides, x.shape[1:])
        depth = dims.product(slide.size for slide in slides) * (x.shape[-1] // self.groups)
        return Spec((*places, depth) if self.groups == 1 else (self.groups, dims.product(places), depth), x.element)


@irdl_op_definition
class PatchesOp(ViewOp, OwnStepOp):
    """The windows of a convolution's input, as the rows of its matmul. The scalar `fill` is the padding."""

    name = "nn.patches"
    input = operand_def(PLAIN)
    fill = operand_def(PLAIN)
    traits = traits_def(Repeats())

    def verify_(self) -> None:
        super().verify_()
        (x, fill), conv = self.operand_specs, self.inside(ConvOp)
        if (self.spec, fill) != (conv.patches_of(x), Spec((), x.element)) or x.shape[-1] % conv.groups != 0:
            self.fail(f"takes whole groups of channels and a scalar of their type, and gives {conv.patches_of(x)}")


@irdl_op_definition
class AttentionOp(CompositeOp):
    """A matmul that gives scores, ops along each row that turn those into weights, and a matmul of the weights.

    If it is `causal`, those ops are an `nn.softmax`, and a query sees the keys up to its own position: all of them, or
    the last `window`. Exporters spell their own masks. Keys and values may be views of a cache.

    With `finite_values`, a key that a query does not see adds exact zeros, so kernels may leave it out.
    """

    name = "nn.attention"
    causal = setting[bool](bool, False)
    window = setting[int | None](int, None)
    finite_values = setting[bool](bool, False)


@irdl_op_definition
class SoftmaxOp(OwnStepOp):
    """The softmax of each row of scores, over the keys that the query at the row's position sees.

    A sink is one more score for the row, whose own share is left out. Both sums are those of `nn.reduce`.
    """

    name = "nn.softmax"
    scores = operand_def(tensor_of(F32))
    positions = operand_def(tensor_of(I64))
    sinks = opt_operand_def(tensor_of(F32))

    def infer(self) -> Spec:
        if any(spec.rank != self.source.rank or spec.shape[-1:] != (1,) for spec in self.operand_specs[1:]):
            self.fail("takes a position, and any sink, for each row of scores")
        return self.source

    def constraints(self) -> Iterator[ShapeConstraint]:
        for spec in self.operand_specs[1:]:
            yield from broadcast_constraints(spec.shape, self.spec.shape)

    def verify_(self) -> None:
        super().verify_()
        attention = self.inside(AttentionOp)
        if not attention.causal or (attention.window is not None and attention.window < 1):
            self.fail("stands in causal attention, whose window is positive")


@irdl_op_definition
class MaskOp(ElementwiseOp):
    """A score, or -inf if the query at its position does not see the key. Its settings are those of `nn.attention`."""

    name = "nn.mask"
    scores = operand_def(tensor_of(F32))
    keys = operand_def(tensor_of(I64))
    positions = operand_def(tensor_of(I64))
    window = setting[int | None](int, None)
    finite_values = setting[bool](bool, False)

    def element(self) -> Element:
        if self.window is not None and self.window < 1:
            self.fail("takes a positive window")
        return F32
