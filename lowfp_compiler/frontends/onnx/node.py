"""An ONNX node with its inputs as tensors, and the table of the functions that decompose each op into IR ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.frontends.onnx.sequence import TensorSequence
from lowfp_compiler.frontends.onnx.static import StaticValues
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.reals import Formula, Real

# The domain of onnxruntime's own ops.
CONTRIB = "com.microsoft"
_REQUIRED: Any = object()
Value: TypeAlias = Tensor | TensorSequence


@dataclass
class Node:
    builder: Builder
    static: StaticValues
    op_type: str
    opset: int
    inputs: list[Value | None]
    attributes: dict[str, Any]
    outputs: int
    trains: bool
    read: set[str] = field(default_factory=set)

    def error(self, problem: str) -> LowfpError:
        return self.builder.error(f"{self.op_type} {problem}")

    def unsupported(self, what: str) -> LowfpError:
        return self.error(f"with {what} is not supported")

    def in_training(self, usual: Tensor, training: Tensor, updates: bool = False) -> Tensor:
        """What a node in training mode gives. In a graph for the trainer, it gives the `usual` afterwards."""
        return self.builder.emit(nn.InTrainingOp, usual, training, updates=updates) if self.trains else training

    def require(self, *needs: ShapeConstraint) -> None:
        for need in needs:
            self.builder.require(need)

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise self.error(f"is missing its input number {position + 1}")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(value, TensorSequence):
            raise self.unsupported(f"a sequence as its input number {position + 1}")
        return value

    def sequence(self, position: int) -> TensorSequence:
        if not isinstance(value := self.inputs[position], TensorSequence):
            raise self.error(f"takes a sequence as its input number {position + 1}")
        return value

    @property
    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        self.read.add(name)
        if name not in self.attributes and default is _REQUIRED:
            raise self.error(f"is missing its attribute {name!r}")
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """An attribute that must be one of `choices`, the first of which is its default."""
        value = self.attr(name, choices[0])
        if value not in choices:
            raise self.unsupported(f"{name} = {value!r}")
        return value

    def element(self, name: str, default: Element) -> Element:
        """An attribute that names a type, if it is set."""
        return types.element(number) if (number := self.attr(name, 0)) else default

    def entries(self, position: int) -> list[Any]:
        """An input's values: numbers, dims and formulas where they are known at compile time, and else `Computed`."""
        entries: list[Any] = self.static.entries(self[position].widened()).reshape(-1).tolist()
        return entries

    def is_computed(self, *positions: int) -> bool:
        """Whether any of these inputs is given, and is known only at run time."""
        given = [x for x in map(self.optional, positions) if x is not None and x.spec.size != 0]
        return any(self.static.needed(x.widened()) is None for x in given)

    def sizes(self, position: int) -> list[Dim]:
        """An input's values, as sizes. The graph finds those that data decides, which cannot be negative."""
        return list(map(self.static.size, self.entries(position)))

    def find_sizes(self, sizes: Tensor) -> list[Dim]:
        return list(map(self.static.size, self.static.entries(sizes).reshape(-1)))

    def reals(self, position: int) -> list[Real]:
        """A float input's values, which must be known at compile time, if only as formulas."""
        return [value if isinstance(value, Formula) else float(value) for value in self._known(position).tolist()]

    def numbers(self, position: int) -> Array:
        """An input's values, which must be plain numbers at compile time."""
        values = self._known(position)
        return np.array([self._plain(value) for value in values]) if values.dtype == object else values

    def _known(self, position: int) -> Array:
        if (values := self.static.needed(tensor := self[position].widened())) is None:
            raise self.static.cannot_know(f"{self.op_type}'s input number {position + 1}", self.static.is_data(tensor))
        return values.reshape(-1)

    def ints(self, name: str, position: int, default: Any = _REQUIRED) -> Any:
        """A list that is an attribute in old opsets and an input in new ones."""
        if self.optional(position) is not None:
            return [int(value) for value in self.numbers(position)]
        return self.attr(name, default)

    def fixed(self, size: Dim) -> int:
        return int(self._plain(size))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, dims.Expr | Formula):
            raise self.static.cannot_know(f"the size {value}", is_data=False)
        return value


Decomposition: TypeAlias = Callable[[Node], Value | Sequence[Value | None]]
DecompositionT = TypeVar("DecompositionT", bound=Decomposition)
DECOMPOSITIONS: dict[tuple[str, str], Decomposition] = {}


def decomposes(*op_types: str, domain: str = "") -> Callable[[DecompositionT], DecompositionT]:
    def register(decomposition: DecompositionT) -> DecompositionT:
        DECOMPOSITIONS.update({(domain, op_type): decomposition for op_type in op_types})
        return decomposition

    return register
