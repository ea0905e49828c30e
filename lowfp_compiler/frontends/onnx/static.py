"""Works out, at import, the values that decide shapes. Sizes stay symbols wherever they can."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.nn.base import MOST_AXES
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import F64, I32, I64, Array, Wide
from lowfp_compiler.frontends.onnx.size_arithmetic import ELEMENTS, SizeArithmetic, Undecided
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.calls import graph_symbols
from lowfp_compiler.ir.source import NeedsFeeds
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.facts import SizeFacts
from lowfp_compiler.shapes.reals import Formula, Real

# No shape is worked out through a tensor that grows past this.
MOST_GROWN_ELEMENTS = 2**16


T = TypeVar("T")


@dataclass(frozen=True)
class Computed:
    """The element at a flat `position` of a value."""

    value: SSAValue
    position: int


class StaticValues:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.facts = builder, SizeFacts()
        self.arithmetic = SizeArithmetic(builder, self.facts, is_needed=True)
        self._simple_arithmetic = SizeArithmetic(builder, self.facts, is_needed=False)
        self._simple: dict[SSAValue, Any] = {}
        self._needed: dict[SSAValue, Any] = {}
        self._is_data: dict[nn.TensorOp, bool] = {}
        self._found: dict[Hashable, Any] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Around a region. What is found or checked inside does not hold after it."""
        needed, found = dict(self._needed), dict(self._found)
        try:
            with self.facts.scope():
                yield
        finally:
            self._needed, self._found = needed, found

    def once(self, key: Hashable, find: Callable[[], T]) -> T:
        """Sizes that are found from the same values get the same symbol."""
        if key not in self._found:
            self._found[key] = find()
        found: T = self._found[key]
        return found

    def is_data(self, tensor: Tensor) -> bool:
        """Whether it depends on the contents of an input, or on a loop's iteration."""
        pending = [tensor.op]
        while pending:
            op, sources = pending[-1], list(map(nn.producer, pending[-1].reads))
            if missing := [source for source in sources if source not in self._is_data]:
                pending += missing
            else:
                is_source = isinstance(op, nn.InputOp | nn.LoopValueOp)
                self._is_data[pending.pop()] = is_source or any(map(self._is_data.__getitem__, sources))
        return self._is_data[tensor.op]

    def find(self, tensor: Tensor) -> Array | None:
        """Numbers, or dims in an array of objects. None if the value is no simple function of the sizes."""
        return None if self.is_data(tensor) else self._work_out(tensor.value, self._simple, self._simple_arithmetic)

    def needed(self, tensor: Tensor) -> Array | None:
        """As `find`, for a value that a shape needs. It may also hold formulas, and add constraints to the graph."""
        known = self.find(tensor)
        if known is None and not self.is_data(tensor):
            return self._work_out(tensor.value, self._needed, self.arithmetic)
        return known

    def cannot_know(self, what: str, is_data: bool) -> LowfpError:
        """The error for something that must be a number at compile time. The inputs' shapes may make it one."""
        if is_data or not graph_symbols(self.builder.graph):
            return self.builder.error(f"it needs {what} at compile time, but data decides that; make it a constant")
        return NeedsFeeds(f"{self.builder.layer_name!r} needs {what} as a number")

    def entries(self, tensor: Tensor) -> Array:
        """As `needed`, with a `Computed` for each element that is known only at run time."""
        if (known := self.needed(tensor)) is not None:
            return known
        if not isinstance(size := tensor.spec.size, int) or dims.symbols(*tensor.shape):
            raise self.cannot_know(f"the shape {list(tensor.shape)} of a list of sizes", is_data=False)
        if size > MOST_GROWN_ELEMENTS:
            raise self.builder.error(f"{size} numbers are too many for a list of sizes")
        own = np.empty(size, object)
        own[:] = [Computed(tensor.value, position) for position in range(size)]
        own, op = own.reshape(dims.concrete(tensor.shape, {})), tensor.op
        # A shape often joins known sizes and computed ones.
        is_short = all(not dims.symbols(*x.shape) and dims.at_least(MOST_AXES, x.size) for x in op.operand_specs)
        if is_short and (isinstance(op, nn.ViewOp) or (isinstance(op, nn.FunctionOp) and size > 1)) and not op.symbols:
            with suppress(Undecided, OverflowError, RecursionError):
                found = self._on_symbols(op, list(map(self.entries, tensor.operands)), self.arithmetic)
                return np.where(np.asarray(found, object) == None, own, found)  # noqa: E711
        return own

    def tensor(self, entry: Any, element: Element = I64) -> Tensor:
        """One of `entries`, as a scalar."""
        if isinstance(entry, Computed):
            whole = self.builder.tensor(entry.value)
            return whole.reshape(whole.spec.size).slice(0, entry.position, 1).reshape().cast(element)
        return self.scalar(entry).cast(element) if isinstance(entry, Formula) else self.builder.constant(entry, element)

    def size(self, entry: Any) -> Dim:
        """One of `entries`, as a size. A computed one that is negative fails the call."""
        if isinstance(entry, Computed):
            return self.once(entry, lambda: self.builder.find_size(self.tensor(entry)))
        size = self.arithmetic.truncated(entry) if isinstance(entry, Formula) else entry
        return size if isinstance(size, dims.Expr) else int(size)

    def _work_out(self, value: SSAValue, known: dict[SSAValue, Any], arithmetic: SizeArithmetic) -> Array | None:
        pending = [value]
        while pending:
            op = nn.producer(pending[-1])
            if op.regions or isinstance(op, nn.LoopValueOp):
                known[pending.pop()] = None
            elif self._simple.get(op.result) is not None:
                known[pending.pop()] = self._simple[op.result]
            elif missing := [operand for operand in op.operands if operand not in known]:
                pending += missing
            elif pending.pop() not in known:
                known[op.result] = self._evaluate(op, [known[operand] for operand in op.operands], arithmetic)
        found: Array | None = known[value]
        return found

    def _evaluate(self, op: nn.TensorOp, operands: list[Any], arithmetic: SizeArithmetic) -> Any:
        if isinstance(op, nn.SizeOp):
            return np.array(op.value, object)
        settings = [value for value in op.settings.values() if isinstance(value, dims.Expr)]
        if any(operand is None for operand in operands) or dims.symbols(*op.spec.shape, *settings):
            return None
        is_grown = dims.evaluate(op.work, {}) > max([MOST_GROWN_ELEMENTS, *(math.prod(x.shape) for x in operands)])
        if is_grown and not isinstance(op, nn.WeightOp):
            return None
        if not any(isinstance(x, np.ndarray) and x.dtype == object for x in operands):
            return Interpreter({}, self.builder.weights, {}).evaluate(op, operands)
        try:
            return _plain(self._on_symbols(op, operands, arithmetic), op.spec.element)
        except (Undecided, OverflowError):
            return None

    def _on_symbols(self, op: nn.TensorOp, operands: list[Array], arithmetic: SizeArithmetic) -> Any:
        element = op.spec.element
        if element not in ELEMENTS or (isinstance(op, nn.GatherOp) and operands[1].dtype == object):
            raise Undecided
        if isinstance(op, nn.ViewOp):
            data = [x if isinstance(op, nn.GatherOp) and i else x.astype(object) for i, x in enumerate(operands)]
            return Interpreter({}, {}, {}).evaluate(op, data)
        if isinstance(op, nn.ReduceOp | nn.ScanOp) and element in (I32, I64):
            combine = np.frompyfunc(partial(arithmetic.apply, op.by, element, element), 2, 1)
            if isinstance(op, nn.ReduceOp):
                return combine.reduce(operands[0], op.axis, keepdims=True)
            terms = np.flip(operands[0], op.axis) if op.reverse else operands[0]
            running = combine.accumulate(np.insert(terms, 0, int(op.by == "mul"), op.axis), op.axis)
            running = np.delete(running, -1 if op.exclusive else 0, op.axis)
            return np.flip(running, op.axis) if op.reverse else running
        if isinstance(op, nn.FunctionOp):
            function = partial(_unless_computed, arithmetic, op.function, op.operand_specs[-1].element, element)
            return np.frompyfunc(function, len(operands), 1)(*(x.astype(object) for x in operands))
        raise Undecided

    def scalar(self, real: Real) -> Tensor:
        return reals.emit(real, lambda leaf: self.builder.constant(leaf, F64))

    def literal(self, values: Array, element: Element) -> Tensor:
        """The tensor that holds `values`, which may be dims."""
        builder = self.builder
        if values.size == 1 and isinstance(element, Wide):
            value = values.item()
            return builder.constant(float(value) if element.is_float else value, element).reshape(*values.shape)
        if values.dtype != object:
            return builder.literal(values, element)
        parts = [builder.constant(value, element).reshape(1) for value in values.reshape(-1)]
        return builder.concat(parts, 0).reshape(*values.shape)

    def shape_tensor(self, sizes: list[Dim]) -> Tensor:
        return self.literal(_plain(np.array(sizes, object), I64), I64)


def _unless_computed(
    arithmetic: SizeArithmetic, function: str, source: Element, result: Element, *operands: Any
) -> Any:
    """None stands for a result that is known only at run time."""
    if function == "select" and isinstance(operands[0], int):
        return operands[1] if operands[0] else operands[2]
    is_computed = any(isinstance(operand, Computed) for operand in operands)
    return None if is_computed else arithmetic.apply(function, source, result, *operands)


def _plain(values: Any, element: Element) -> Array:
    array = np.asarray(values, object)
    is_symbolic = any(isinstance(value, dims.Expr | Formula) for value in array.flat)
    return array if is_symbolic else array.astype(element.storage)
