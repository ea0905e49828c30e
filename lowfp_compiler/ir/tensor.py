"""Tensors with operators and methods, for writing graphs as one would write NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element, tensor_element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, rounding_mode
from lowfp_compiler.formats.wide import BOOL, F32, F64, I64, U8, Array, Wide
from lowfp_compiler.ir.operators import Operators, unary
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape
from lowfp_compiler.shapes.spec import Part, Parts, QuantizedSpec, Spec

if TYPE_CHECKING:
    from lowfp_compiler.ir.builder import Builder


@dataclass(frozen=True, eq=False)
class Tensor(Operators):
    """A value in a graph that is being built. Its operators and methods add ops, and broadcast as NumPy does."""

    builder: Builder
    value: SSAValue

    # Makes NumPy defer `array * tensor` to this class, rather than multiply each element by the tensor.
    __array_ufunc__ = None

    @property
    def spec(self) -> Spec:
        return spec_of(self.value)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def rank(self) -> int:
        return self.spec.rank

    @property
    def element(self) -> Element:
        return self.spec.element

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, Wide) and self.element.is_float

    @property
    def is_half(self) -> bool:
        return isinstance(self.element, Wide) and self.element.is_half

    @property
    def op(self) -> nn.TensorOp:
        return nn.producer(self.value)

    @property
    def operands(self) -> list[Tensor]:
        return self.builder.operands(self.op)

    def __repr__(self) -> str:
        return f"Tensor<{self.spec}>"

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank or axis != int(axis):
            raise self.builder.error(f"there is no axis {axis} in a tensor of shape {list(self.shape)}")
        return int(axis) % self.rank

    def _axes(self, axes: int | Sequence[int] | None) -> set[int]:
        listed = range(self.rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
        return set(map(self.axis, listed))

    # Elementwise

    def apply(self, function: str, *operands: Any) -> Tensor:
        """Any elementwise function by name, such as sin or pow."""
        return self.builder.apply(function, *operands)

    exp = unary("exp")
    log = unary("log")
    tanh = unary("tanh")
    erf = unary("erf")

    def cast(self, to: Element | str) -> Tensor:
        """Converts to a type or a narrow format, such as "bf16" or "e4m3", with no scale."""
        element = tensor_element(to)
        if element == self.element:
            return self
        if isinstance(self.element, Format):
            return self.builder.emit(lowfp.DecodeOp, self).cast(element)
        if isinstance(element, Format):
            return (self if self.is_float else self.cast(F64)).encode(element, Rounding(rounding_mode(None, element)))
        return self.builder.emit(nn.FUNCTION_OPS["cast"], self, spec=Spec(self.shape, element))

    def widened(self) -> Tensor:
        """Casts half floats and narrow formats to float32, which is exact. Other types are unchanged."""
        return self.cast(F32) if self.is_half or isinstance(self.element, Format) else self

    def bitcast(self, element: Element) -> Tensor:
        """The same bits, read as another type."""
        if element == self.element:
            return self
        if nn.is_function(self.op, "bitcast") and self.op.source.element == element and self.element.bits >= 8:
            return self.operands[0]
        return self.builder.emit(nn.FUNCTION_OPS["bitcast"], self, spec=Spec(self.shape, element))

    def encode(self, format: Format, rounding: Rounding, key: Tensor | None = None) -> Tensor:
        operands = [self, key] if key is not None else [self]
        return self.builder.emit(
            lowfp.EncodeOp, *operands, spec=Spec(self.shape, format), **rounding_settings(rounding)
        )

    # Views

    def reshape(self, *shape: Dim) -> Tensor:
        """One size may be -1."""
        sizes = tuple(map(self.builder.as_dim, shape))
        if sizes.count(-1) == 1:
            rest = self.spec.size // dims.product(size for size in sizes if size != -1) if 0 not in sizes else 0
            sizes = tuple(rest if size == -1 else size for size in sizes)
        if sizes == self.shape:
            return self
        return self.builder.emit(nn.ReshapeOp, self, spec=Spec(sizes, self.element))

    def unsqueeze(self, axis: int) -> Tensor:
        position = axis if axis >= 0 else axis + self.rank + 1
        if not 0 <= position <= self.rank:
            raise self.builder.error(f"a tensor of shape {list(self.shape)} cannot get a new axis {axis}")
        return self.reshape(*self.shape[:position], 1, *self.shape[position:])

    def with_rank(self, rank: int) -> Tensor:
        return self.reshape(*(1,) * (rank - self.rank), *self.shape)

    def transpose(self, *order: int) -> Tensor:
        """Puts the axes in this order, or by default reverses them."""
        axes = tuple(map(self.axis, order)) or tuple(reversed(range(self.rank)))
        if isinstance(self.spec, QuantizedSpec):
            block = tuple(self.spec.block[axis] for axis in axes)
            return self.with_parts(self.parts().mapped(lambda part: part.transpose(*axes)), block=block)
        return self if axes == tuple(range(self.rank)) else self.builder.emit(nn.TransposeOp, self, order=axes)

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        spec = Spec(tuple(map(self.builder.as_dim, shape)), self.element)
        return self if spec == self.spec else self.builder.emit(nn.BroadcastOp, self, spec=spec)

    def _resize(self, kind: type[nn.TensorOp], axis: int, size: Dim, *operands: Tensor, **settings: Any) -> Tensor:
        axis = self.axis(axis)
        return self.builder.emit(kind, self, *operands, spec=self.spec.resized(axis, size), axis=axis, **settings)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
        """`count` elements along `axis`, from `start` and `step` apart."""
        if (start, count, step) == (0, self.shape[self.axis(axis)], 1):
            return self
        return self._resize(nn.SliceOp, axis, self.builder.as_dim(count), start=self.builder.as_dim(start), step=step)

    def split(self, *sizes: Dim, axis: int = -1) -> list[Tensor]:
        """Pieces of these sizes, one after another along `axis`."""
        return [self.slice(axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]

    def pad(self, axis: int, before: Dim, after: Dim, fill: Tensor | float = 0) -> Tensor:
        """Adds `fill` before and after the elements of `axis`."""
        if (before, after) == (0, 0):
            return self
        scalar = fill.reshape() if isinstance(fill, Tensor) else self.builder.constant(fill, self.element)
        size = self.builder.as_dim(before + self.shape[self.axis(axis)] + after)
        return self._resize(nn.PadOp, axis, size, scalar, before=before)

    def repeat(self, axis: int, times: int, size: Dim | None = None) -> Tensor:
        """Repeats each element `times` along the axis, and truncates the axis to `size`."""
        if times == 1:
            return self
        whole = self.shape[self.axis(axis)] * times
        return self._resize(nn.RepeatOp, axis, whole if size is None else size, times=times)

    def spread(self, axis: int, step: int, fill: Tensor | float = 0) -> Tensor:
        """Puts the elements of `axis` `step` places apart, with `fill` after each."""
        if step == 1:
            return self
        padded = self.unsqueeze(axis + 1).pad(axis + 1, 0, step - 1, fill)
        return padded.reshape(*self.spec.resized(axis, self.shape[axis] * step).shape)

    def window(self, axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor:
        """Sliding windows of `size` elements along `axis`, as a convolution reads them."""
        return self.builder.emit(nn.WindowOp, self, axis=self.axis(axis), size=size, step=step, dilation=dilation)

    def gather(self, indices: Tensor, axis: int = 0, pointwise: bool = False) -> Tensor:
        """The entries along `axis` that `indices` name, as `numpy.take`; if `pointwise`, as `numpy.take_along_axis`."""
        return self.builder.emit(nn.GatherOp, self, indices._as_indices(), axis=self.axis(axis), pointwise=pointwise)

    def scatter(self, indices: Tensor, updates: Tensor, axis: int = 0, by: str | None = None) -> Tensor:
        """A copy with each update at the place along `axis` that its index names; the indices broadcast.

        Updates land in ascending order. Each replaces what is there, or is combined with it `by` add, mul, min or max.
        """
        if updates.element != self.element:
            raise self.builder.error(f"cannot write {updates.element} into {self.element}")
        data = self
        if by and self.element is BOOL:
            data, updates, by = self.cast(U8), updates.cast(U8), {"add": "max", "mul": "min"}.get(by, by)
        elif by:
            data, updates = self.widened(), updates.widened()
        result = self.builder.emit(nn.ScatterOp, data, indices._as_indices(), updates, axis=self.axis(axis), by=by)
        return result.cast(self.element)

    def _as_indices(self) -> Tensor:
        if not (isinstance(self.element, Wide) and self.element.is_integer):
            raise self.builder.error(f"indices must be integers, not {self.element}")
        return self.cast(I64)

    def checked_below(self, count: Dim) -> Tensor:
        """These indices as int64. One that is not from 0 to `count` - 1 is an error of the call."""
        op = nn.producer(self.value, behind=lambda op: isinstance(op, nn.ReshapeOp))
        picks_a_number = isinstance(op, nn.GatherOp) and isinstance(op.operands[0].owner, nn.IotaOp)
        if (picks_a_number or isinstance(op, nn.TopKOp)) and op.operand_specs[0].shape[-1] == count:
            return self
        return self.builder.emit(nn.GatherOp, self.builder.iota(count), self._as_indices(), axis=0, wraps=False)

    def update(self, values: Tensor, axis: int, start: Dim, offsets: Tensor | None = None) -> Tensor:
        """A copy with `values` written along `axis`, from `start`."""
        operands = [values] if offsets is None else [values, offsets]
        return self.builder.emit(nn.UpdateOp, self, *operands, axis=self.axis(axis), start=start)

    # Reductions and products

    def reduce(self, by: str, axes: int | Sequence[int] | None = None, keepdims: bool = True) -> Tensor:
        """Reduces one axis at a time, the last of `axes` first. None means all axes."""
        folded = sorted(self._axes(axes), reverse=True)
        result = self.cast(U8) if self.element is BOOL else self.widened()
        for axis in folded:
            if self.shape[axis] != 1:
                result = self.builder.emit(nn.ReduceOp, result, by=by, axis=axis)
        result = result.cast(self.element)
        return result if keepdims else result.reshape(*(d for axis, d in enumerate(self.shape) if axis not in folded))

    def sum(self, axes: int | Sequence[int] | None = None, keepdims: bool = True) -> Tensor:
        """Sums over `axes`, or over all. Unlike NumPy's, it keeps them by default, as do `max` and `mean`."""
        return self.reduce("add", axes, keepdims)

    def max(self, axes: int | Sequence[int] | None = None, keepdims: bool = True) -> Tensor:
        return self.reduce("max", axes, keepdims)

    def mean(self, axes: int | Sequence[int] | None = None, keepdims: bool = True) -> Tensor:
        count = dims.product(self.shape[axis] for axis in self._axes(axes))
        return (self.widened().sum(axes, keepdims) / count).cast(self.element)

    def scan(self, by: str, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
        """Running sums or products, `by` add or mul. If `exclusive`, each leaves out the element at its own place."""
        settings = {"by": by, "axis": self.axis(axis), "exclusive": exclusive, "reverse": reverse}
        return self.builder.emit(nn.ScanOp, self.widened(), spec=None, **settings).cast(self.element)

    def __matmul__(self, other: Tensor | Array) -> Tensor:
        """Follows NumPy's rules, including those for vectors and batches."""
        other = self.builder.as_tensor(other, self.element)
        if 0 in (self.rank, other.rank) or self.element != other.element:
            raise self.builder.error(f"cannot multiply {self.spec} by {other.spec} as matrices")
        if other.rank == 1:
            product = self @ other.unsqueeze(1)
            return product.reshape(*product.shape[:-1])
        if self.rank == 1:
            product = self.unsqueeze(0) @ other
            return product.reshape(*product.shape[:-2], product.shape[-1])
        rank = max(self.rank, other.rank)
        left, right = self.with_rank(rank), other if other.rank == 2 else other.with_rank(rank)
        if isinstance(self.element, Wide) and self.element.is_integer and self.element.name != "i32":
            left, right = left.cast(I64), right.cast(I64)
        return self.builder.emit(nn.MatmulOp, left.widened(), right.widened()).cast(self.element)

    def top_k(self, count: Dim) -> Tensor:
        """The indices of the `count` largest elements along the last axis, largest first. Ties go to the earlier."""
        spec = Spec(self.spec.resized(self.axis(-1), self.builder.as_dim(count)).shape, I64)
        return self.builder.emit(nn.TopKOp, self.widened(), spec=spec)

    def routed_matmul(self, stack: Tensor, experts: Tensor) -> Tensor:
        """Multiplies each row of [..., K] by the matrix of the stack [E, K, N] that its index in `experts` names.

        The rows broadcast with the indices. An index outside the stack, or a negative one, is an error of the call.
        """
        if stack.rank != 3:
            raise self.builder.error(f"a stack of experts has the shape [E, K, N], not {stack.spec}")
        if self.element != stack.element or not (isinstance(experts.element, Wide) and experts.element.is_integer):
            raise self.builder.error(f"cannot multiply {self.spec} by {stack.spec} as {experts.spec} chooses")
        rank, experts = max(self.rank, experts.rank + 1, 2), experts.checked_below(stack.shape[0])
        operands = self.with_rank(rank).widened(), stack.widened(), experts.with_rank(rank - 1)
        return self.builder.emit(nn.MatmulOp, *operands, routed=True).cast(self.element)

    # Quantized tensors

    @property
    def quantized(self) -> QuantizedSpec:
        if not isinstance(self.spec, QuantizedSpec):
            raise LowfpError(f"{self} is not quantized")
        return self.spec

    def parts(self) -> Parts[Tensor]:
        """A quantized tensor's codes, scales and other parts. A plain one is its own codes."""
        if not isinstance(self.spec, QuantizedSpec):
            return Parts({Part.CODES: self})
        if isinstance(self.op, lowfp.AssembleOp):
            # A stored part has a fixed shape, which may equal its symbolic one only at run time.
            pairs = zip(self.spec.parts.items(), self.operands, strict=True)
            return Parts({name: part.reshape(*spec.shape) for (name, spec), part in pairs})
        return Parts({name: self.builder.emit(lowfp.PartOp, self, named=name) for name in self.spec.parts})

    def plain_parts(self) -> Parts[Tensor]:
        """As `parts`, with the parts of those that are quantized themselves in their place."""
        return self.parts().flattened(lambda x: x.plain_parts() if isinstance(x.spec, QuantizedSpec) else None)

    def with_parts(self, parts: Mapping[str, Tensor], **changes: Any) -> Tensor:
        """Assembles a tensor with this one's quantization from other codes and scales."""
        if not isinstance(self.spec, QuantizedSpec):
            return parts[Part.CODES]
        spec = replace(self.spec, shape=parts[Part.CODES].shape, **changes)
        return self.builder.emit(lowfp.AssembleOp, *(parts[name] for name in spec.parts), spec=spec)

    def flattened(self) -> Tensor:
        """The same values, with any parts that are quantized themselves as float32, or multiplied into the codes."""
        if not (isinstance(self.spec, QuantizedSpec) and (nested := self.spec.nested_parts)):
            return self
        if self.spec.has_micro_exponents:
            *small, scales = self.plain_parts().values()
            ones = self.builder.constant(1, F32).broadcast_to(scales.shape).cast(scales.element)
            unscaled = self.builder.from_plain_parts(
                self.spec, dict(zip(self.spec.plain_parts, [*small, ones], strict=True))
            )
            summed = self.spec.as_summed
            return self.builder.assemble(unscaled.dequantize().cast(summed.element), scales, summed.block)
        return self.with_parts((parts := self.parts()) | {name: parts[name].dequantize() for name in nested})

    def dequantize(self) -> Tensor:
        return self.builder.emit(lowfp.DequantizeOp, self)


def rounding_settings(rounding: Rounding) -> dict[str, Any]:
    return {
        "rounding": rounding.mode,
        "saturate": rounding.saturate,
        "nan_to_zero": rounding.nan_to_zero,
        "refuses_nan": rounding.refuses_nan,
    }
