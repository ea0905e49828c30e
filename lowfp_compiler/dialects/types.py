"""Tensor types. Their dimensions may be symbols: `!nn.tensor<[batch]x384xf32>`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import VerificationContext, base, irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.dialects.syntax import Scanner, TypeConstraint, scan
from lowfp_compiler.formats.catalog import Element, find_element
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.scaling import SCALE_TYPES
from lowfp_compiler.formats.wide import Wide
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec

SpecT = TypeVar("SpecT", bound=Spec)
_SIZE = re.compile(r"(\d+|\[[^\]\n]*\])x")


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
    nested = _read_nested(scanner)
    scale = "f32" if nested else scanner.need(r"\w+", "a scale type")
    return QuantizedSpec(
        spec.shape,
        spec.element,
        tuple(None if size == "*" else int(size) for size in block),
        None if scale == "none" else find_element(scale),
        zero_point=bool(scanner.take(r", *zero-point")),
        offset=(_read_nested(scanner) or _read_spec(scanner)) if scanner.take(", *offset *=") else None,
        global_scale=scanner.need("multiply|divide", "multiply or divide") if scanner.take(", *global *=") else "",
        nested=nested,
    )


def _read_nested(scanner: Scanner) -> QuantizedSpec | None:
    return _in_brackets(scanner, _read_quantized_spec) if scanner.take("(?=<)") is not None else None


def _in_brackets(scanner: Scanner, read: Callable[[Scanner], SpecT]) -> SpecT:
    scanner.need("<", "'<'")
    spec = read(scanner)
    scanner.need(">", "'>'")
    return spec


class _SpecType(Data[Spec], TypeAttribute):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Spec:
        return scan(parser, partial(_in_brackets, read=_read_spec if cls is TensorType else _read_quantized_spec))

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
        _check_blocks(spec, spec.rank)
        if spec.scale is not None and spec.scale not in SCALE_TYPES:
            raise VerifyException(f"scales are stored as {', '.join(map(str, SCALE_TYPES))}; not {spec.scale}")
        if (offset := spec.offset) and not (
            spec.scale and (isinstance(offset, QuantizedSpec) or offset.element in SCALE_TYPES)
        ):
            raise VerifyException(f"offsets go with scales, and are stored as those are; not as {offset}")
        if spec.zero_point and not isinstance(spec.element, IntFormat):
            raise VerifyException(f"zero points belong to integer formats, not to {spec.element}")


def _check_blocks(spec: Spec | None, rank: int) -> None:
    if isinstance(spec, QuantizedSpec):
        if len(spec.block) != rank or 0 in spec.block:
            raise VerifyException(f"a block needs one positive size, or *, for each of {rank} axes")
        _check_blocks(spec.nested, rank)
        _check_blocks(spec.offset, rank)


def type_of(spec: Spec) -> TensorType | QuantizedType:
    return QuantizedType(spec) if isinstance(spec, QuantizedSpec) else TensorType(spec)


def spec_of(value: SSAValue) -> Spec:
    kind: Any = value.type
    # Passes ask this more than anything else, and `isinstance` is slow on xDSL's abstract classes.
    if type(kind) is not TensorType and type(kind) is not QuantizedType:
        raise VerifyException(f"expected a tensor, not {kind}")
    return kind.data


@dataclass(frozen=True)
class TensorOf(TypeConstraint):
    """A plain tensor whose elements `accepts` allows."""

    accepts: Callable[[Element], bool] = lambda element: True

    def verify(self, attr: Attribute, constraint_context: VerificationContext) -> None:
        if isinstance(attr, QuantizedType):
            raise VerifyException("cannot take a quantized tensor; dequantize it first")
        if not isinstance(attr, TensorType):
            raise VerifyException(f"needs a tensor, not {attr}")
        if not self.accepts(attr.data.element):
            raise VerifyException(f"is not defined for {attr.data.element}")


@dataclass(frozen=True)
class _AnyQuantized(TypeConstraint):
    def verify(self, attr: Attribute, constraint_context: VerificationContext) -> None:
        if not isinstance(attr, QuantizedType):
            raise VerifyException(f"needs a quantized tensor, not {attr}")


def tensor_of(*elements: Element) -> TensorOf:
    return TensorOf(elements.__contains__)


def computable(kinds: Sequence[str]) -> TensorOf:
    """Wide elements of these kinds. Half floats are only stored and converted, so they are left out."""
    return TensorOf(lambda element: isinstance(element, Wide) and element.kind in kinds and not element.is_half)


PLAIN = TensorOf()
WIDE_TENSOR = TensorOf(lambda element: isinstance(element, Wide))
FLOAT_TENSOR = TensorOf(lambda element: isinstance(element, Wide) and element.is_float)
NARROW_TENSOR = TensorOf(lambda element: isinstance(element, Format))
QUANTIZED = _AnyQuantized()
PLAIN_OR_QUANTIZED = base(TensorType) | base(QuantizedType)
