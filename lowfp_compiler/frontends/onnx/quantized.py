"""What the ops on quantized tensors share: codes, zero points and requantization.

ONNX keeps 8-bit codes in plain int8 and uint8 tensors. The IR has formats of the same names, one bitcast away.
"""

from dataclasses import dataclass

from lowfp_compiler.formats.catalog import INT8, UINT8, Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.wide import F32, I8, U8
from lowfp_compiler.frontends.onnx.node import Node
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Dim

BYTE_FORMATS: dict[Element, Format] = {I8: INT8, U8: UINT8}


def as_codes(x: Tensor) -> Tensor:
    return x.bitcast(BYTE_FORMATS.get(x.element, x.element))


def unless_zero(node: Node, zero: Tensor | None) -> Tensor | None:
    """Drops zero points that are known to be 0, so that no kernel corrects for them."""
    known = None if zero is None else node.static.find(zero.widened())
    return None if known is not None and not known.any() else zero


def byte_input(node: Node, position: int) -> Tensor:
    if node[position].element not in BYTE_FORMATS:
        raise node.error(f"needs int8 or uint8 as its input number {position + 1}, not {node[position].element}")
    return node[position]


def _per_tensor_or_channel(node: Node, position: int, what: str, channels: Dim | None) -> Tensor:
    """A scalar, or a vector of `channels` values if that is given."""
    x = node[position]
    if x.spec.size == 1:
        return x.reshape()
    if channels is None or x.rank != 1 or equal(x.shape[0], channels, "").verdict is False:
        wanted = f"one {what}" + ("" if channels is None else f", or one for each of {channels} channels,")
        raise node.error(f"needs {wanted} as its input number {position + 1}, not a tensor of shape {list(x.shape)}")
    return x.reshape(channels)


def scale_input(node: Node, position: int, channels: Dim | None = None) -> Tensor:
    if not node[position].is_float:
        raise node.error(f"needs a float scale as its input number {position + 1}, not {node[position].element}")
    return _per_tensor_or_channel(node, position, "scale", channels).cast(F32)


def zero_input(node: Node, position: int, element: Element, channels: Dim | None = None) -> Tensor | None:
    """The zero points for codes of type `element`. None if they are absent or all 0."""
    zero = node.optional(position)
    if zero is None:
        return None
    if zero.element != element:
        raise node.error(f"needs a zero point of {element} as its input number {position + 1}, not {zero.element}")
    return unless_zero(node, _per_tensor_or_channel(node, position, "zero point", channels))


def centered(codes: Tensor, zero: Tensor | None, element: Element) -> Tensor:
    """codes - zero, as `element`."""
    return codes.cast(element) if zero is None else codes.cast(element) - zero.cast(element)


@dataclass(frozen=True)
class Output:
    """How an op quantizes its result, per tensor."""

    element: Element
    scale: Tensor
    zero: Tensor | None

    @staticmethod
    def of(node: Node, position: int, default: Element) -> "Output":
        """Reads the scale at `position` and the zero point after it, whose type is the result's."""
        element = default if node.optional(position + 1) is None else byte_input(node, position + 1).element
        return Output(element, scale_input(node, position), zero_input(node, position + 1, element))

    def codes(self, steps: Tensor) -> Tensor:
        """Rounds and saturates a result that is already divided by the scale."""
        shifted = steps if self.zero is None else steps.round() + self.zero.cast(F32)
        return shifted.encode(BYTE_FORMATS[self.element], Rounding(RoundingMode.NEAREST_EVEN)).bitcast(self.element)

    def quantize(self, values: Tensor) -> Tensor:
        return self.codes(values / self.scale)
