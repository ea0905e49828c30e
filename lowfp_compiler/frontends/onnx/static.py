"""Works out, at import, the values that decide shapes. Sizes stay symbols wherever they can."""

import math
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import F64, I32, I64, Array, Wide
from lowfp_compiler.frontends.onnx.size_arithmetic import ELEMENTS, SizeArithmetic, Undecided
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.source import NeedsFeeds
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.facts import SizeFacts
from lowfp_compiler.shapes.reals import Formula, Real

# No shape is worked out through a tensor that grows past this.
MOST_GROWN_ELEMENTS = 2**16


class StaticValues:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.facts = builder, SizeFacts()
        self.arithmetic = SizeArithmetic(builder, self.facts, is_needed=True)
        self._simple_arithmetic = SizeArithmetic(builder, self.facts, is_needed=False)
        self._simple: dict[SSAValue, Any] = {}
        self._needed: dict[SSAValue, Any] = {}
        self._inputs_of: dict[nn.TensorOp, frozenset[str]] = {}

    def inputs_of(self, tensor: Tensor) -> frozenset[str]:
        """The graph inputs whose contents `tensor` depends on."""
        pending = [tensor.op]
        while pending:
            op, sources = pending[-1], list(map(nn.producer, pending[-1].reads))
            if missing := [source for source in sources if source not in self._inputs_of]:
                pending += missing
            else:
                own = frozenset([op.named] if isinstance(op, nn.InputOp) else [])
                self._inputs_of[pending.pop()] = own.union(*map(self._inputs_of.__getitem__, sources))
        return self._inputs_of[tensor.op]

    def find(self, tensor: Tensor) -> Array | None:
        """Numbers, or dims in an array of objects. None if the value is no simple function of the sizes."""
        return None if self.inputs_of(tensor) else self._work_out(tensor.value, self._simple, self._simple_arithmetic)

    def value(self, tensor: Tensor) -> Array:
        """As `find`, for a value that a shape needs. It may also hold formulas, and add constraints to the graph."""
        inputs, known = self.inputs_of(tensor), self.find(tensor)
        if known is None and not inputs:
            known = self._work_out(tensor.value, self._needed, self.arithmetic)
        if known is None:
            cause = f"the values of {', '.join(map(repr, sorted(inputs)))}" if inputs else "the sizes of the inputs"
            raise NeedsFeeds(f"a shape at {self.builder.layer_name!r} depends on {cause}", inputs)
        return known

    def _work_out(self, value: SSAValue, known: dict[SSAValue, Any], arithmetic: SizeArithmetic) -> Array | None:
        pending = [value]
        while pending:
            op = nn.producer(pending[-1])
            if op.regions:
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
            function = partial(arithmetic.apply, op.function, op.operand_specs[-1].element, element)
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


def _plain(values: Any, element: Element) -> Array:
    array = np.asarray(values, object)
    is_symbolic = any(isinstance(value, dims.Expr | Formula) for value in array.flat)
    return array if is_symbolic else array.astype(element.storage)
