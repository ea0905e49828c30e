"""Tensor types. Their dimensions may be symbols: `!nn.tensor<[batch]x384xf32>`."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.dialects import dims
from lowfp_compiler.dialects.dims import Dim, Shape
from lowfp_compiler.dialects.syntax import Scanner, scan
from lowfp_compiler.formats.catalog import Element, find_element
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.scaling import SCALE_TYPES
from lowfp_compiler.formats.wide import F32

Block = tuple[int | None, ...]
_SIZE = re.compile(r"(\d+|\[[^\]\n]*\])x")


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
    """Stands for (code - zero point) * scale, then times or over one global scale. Scales are data.

    `block` has one entry per axis: how many elements share a scale, or None for the whole axis.
    """

    element: Format
    block: Block
    scale: Element | None = F32
    zero_point: bool = False
    global_scale: str = ""

    @property
    def grid(self) -> Shape:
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
        text += f", scale = {self.scale or 'none'}" + ", zero-point" * self.zero_point
        return text + (f", global = {self.global_scale}" if self.global_scale else "")


def _read_spec(scanner: Scanner) -> Spec:
    shape = []
    while size := scanner.take(_SIZE):
        shape.append(dims.parse(size[:-1].strip("[]")))
    return Spec(tuple(shape), find_element(scanner.need(r"\w+", "an element type")))


def _read_quantized_spec(scanner: Scanner) -> QuantizedSpec:
    spec = _read_spec(scanner)
    if not isinstance(spec.element, Format):
        raise ValueError(f"a quantized tensor holds a narrow format, not {spec.element}")
    scanner.need(r", *block *= *\[", "', block = ['")
    block = re.findall(r"\d+|\*", scanner.need(r"[\d*, ]*\]", "block sizes"))
    scanner.need(r", *scale *=", "', scale ='")
    scale = scanner.need(r"\w+", "a scale type")
    return QuantizedSpec(
        spec.shape,
        spec.element,
        tuple(None if size == "*" else int(size) for size in block),
        None if scale == "none" else find_element(scale),
        zero_point=bool(scanner.take(r", *zero-point")),
        global_scale=scanner.need("multiply|divide", "multiply or divide") if scanner.take(", *global *=") else "",
    )


class _SpecType(Data[Spec], TypeAttribute):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Spec:
        return _in_brackets(parser, quantized=cls.name == QuantizedType.name)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class TensorType(_SpecType):
    name = "nn.tensor"


@irdl_attr_definition
class QuantizedType(_SpecType):
    name = "lowfp.tensor"

    def verify(self) -> None:
        spec = self.data
        assert isinstance(spec, QuantizedSpec)
        if len(spec.block) != spec.rank or 0 in spec.block:
            raise VerifyException(f"a block needs one positive size, or *, for each of {spec.rank} axes")
        if spec.scale is not None and spec.scale not in SCALE_TYPES:
            raise VerifyException(f"scales are stored as {', '.join(map(str, SCALE_TYPES))}; not {spec.scale}")
        if spec.zero_point and not isinstance(spec.element, IntFormat):
            raise VerifyException(f"zero points belong to integer formats, not to {spec.element}")


def _in_brackets(parser: AttrParser, quantized: bool) -> Spec:
    def read(scanner: Scanner) -> Spec:
        scanner.need("<", "'<'")
        spec = _read_quantized_spec(scanner) if quantized else _read_spec(scanner)
        scanner.need(">", "'>'")
        return spec

    return scan(parser, read)


def type_of(spec: Spec) -> TensorType | QuantizedType:
    return QuantizedType(spec) if isinstance(spec, QuantizedSpec) else TensorType(spec)


def spec_of(value: SSAValue) -> Spec:
    if not isinstance(value.type, TensorType | QuantizedType):
        raise VerifyException(f"expected a tensor, not {value.type}")
    return value.type.data
