"""Builds the text of an MLIR function: types, named values, and `linalg.generic`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import count
from typing import NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec

# Any other narrow format is written as bytes.
FP8_TYPES = {"e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "e4m3fnuz": "f8E4M3FNUZ", "e5m2fnuz": "f8E5M2FNUZ"}
_ON_INDICES = {"div": "floordivsi", "min": "minsi", "max": "maxsi"}


class Value(NamedTuple):
    name: str
    type: str


def scalar_type(element: Element) -> str:
    if isinstance(element, Format):
        return FP8_TYPES.get(element.name, "i8")
    return element.name if element.is_float else f"i{element.bits}"


def tensor_type(spec: Spec) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in spec.shape)
    return f"tensor<{sizes}{scalar_type(spec.element)}>"


def names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def with_types(values: Sequence[Value]) -> str:
    return f"{names(values)} : {', '.join(value.type for value in values)}"


class FunctionText:
    """`sizes` has the value of each symbol, and of each dim that has been computed in the present scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sizes: dict[Dim, Value] = {}
        self._numbers, self._indent = count(), "  "

    def fresh(self, type: str) -> Value:
        return Value(f"%{next(self._numbers)}", type)

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def op(self, text: str, type: str) -> Value:
        self.line(f"{(result := self.fresh(type)).name} = {text}")
        return result

    def plain(self, name: str, *operands: Value) -> Value:
        """An op whose result has the type of its last operand."""
        return self.op(f"{name} {names(operands)} : {operands[-1].type}", operands[-1].type)

    def convert(self, name: str, x: Value, to: str) -> Value:
        return x if x.type == to else self.op(f"{name} {x.name} : {x.type} to {to}", to)

    def compare(self, name: str, predicate: str, left: Value, right: Value) -> Value:
        return self.op(f"{name} {predicate}, {left.name}, {right.name} : {left.type}", "i1")

    def constant(self, number: float, element: Element) -> Value:
        type, stored = scalar_type(element), np.array(number, element.storage)
        if type == "i1":
            return self.op(f"arith.constant {str(bool(number)).lower()}", type)
        # A float's bits are exact, and spell infinity and NaN.
        text = (
            f"0x{stored.view(f'u{stored.itemsize}'):0{2 * stored.itemsize}X}"
            if type[0] != "i"
            else stored.view(f"i{stored.itemsize}")
        )
        return self.op(f"arith.constant {text} : {type}", type)

    def size(self, dim: Dim) -> Value:
        if dim in self.sizes:
            return self.sizes[dim]
        if isinstance(dim, int):
            return self.sizes.setdefault(dim, self.op(f"arith.constant {dim} : index", "index"))
        return self.sizes.setdefault(dim, dims.fold(dim, self._atom, self.size, self._combine))

    def _combine(self, function: str, values: list[Value]) -> Value:
        return reduce(partial(self.plain, f"arith.{function}i"), values)

    def _atom(self, atom: dims.Atom) -> Value:
        if not atom.function:
            return self.sizes[dims.symbol(atom.text)]
        if atom.formula:
            raise LowfpError(f"linalg cannot express the size {atom.text}; fix the inputs' sizes with --size")
        left, right = atom.arguments
        right = dims.maximum(right, 1) if atom.function == "div" else right
        return self.plain(f"arith.{_ON_INDICES[atom.function]}", self.size(left), self.size(right))

    def listed(self, sizes: Sequence[Dim]) -> str:
        """Numbers as they are, and other sizes by their values."""
        return ", ".join(str(size) if isinstance(size, int) else self.size(size).name for size in sizes)

    def empty(self, spec: Spec) -> Value:
        symbolic = self.listed([size for size in spec.shape if not isinstance(size, int)])
        return self.op(f"tensor.empty({symbolic}) : {tensor_type(spec)}", tensor_type(spec))

    def filled(self, spec: Spec, number: float) -> Value:
        scalar, empty = self.constant(number, spec.element), self.empty(spec)
        return self.op(
            f"linalg.fill ins({with_types([scalar])}) outs({with_types([empty])}) -> {empty.type}", empty.type
        )

    def extract(self, x: Value, indices: Sequence[Value]) -> Value:
        return self.op(f"tensor.extract {x.name}[{names(indices)}] : {x.type}", _element_of(x))

    def index(self, axis: int) -> Dim:
        """Inside a `generic`, the index along one of its loops."""
        self.sizes[symbol := dims.symbol(f"_{axis}")] = self.op(f"linalg.index {axis} : index", "index")
        return symbol

    @contextmanager
    def region(self, arguments: Sequence[Value]) -> Iterator[None]:
        self.line(f"^bb0({', '.join(f'{name}: {type}' for name, type in arguments)}):")
        outer, self.sizes, self._indent = (self.sizes, self._indent), dict(self.sizes), self._indent + "  "
        yield
        self.sizes, self._indent = outer

    def generic(self, operands: Sequence[tuple[Value, Sequence[str]]], loops: str, body: Callable[..., Value]) -> Value:
        """Each operand comes with its indices, in terms of d0, d1 and so on; the last is the output.

        `loops` has a p for each parallel loop, and an r for each that reduces. `body` takes an element of each operand.
        """
        *inputs, output = values = [value for value, _ in operands]
        domain = ", ".join(f"d{loop}" for loop in range(len(loops)))
        maps = ", ".join(f"affine_map<({domain}) -> ({', '.join(indices)})>" for _, indices in operands)
        kinds = ", ".join('"parallel"' if loop == "p" else '"reduction"' for loop in loops)
        sides = (f"ins({with_types(inputs)}) " if inputs else "") + f"outs({with_types([output])})"
        result = self.op(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} {sides} {{", output.type
        )
        with self.region(elements := [self.fresh(_element_of(value)) for value in values]):
            self.line(f"linalg.yield {with_types([body(*elements)])}")
        self.line(f"}} -> {output.type}")
        return result


def _element_of(tensor: Value) -> str:
    return tensor.type.removeprefix("tensor<").removesuffix(">").rpartition("x")[2]
