"""Works out, at import, the values that decide shapes. Sizes stay symbols wherever they can."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import BOOL, I32, I64, Array, Wide
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.ir.builder import LITERAL, Builder
from lowfp_compiler.ir.source import NeedsFeeds
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint
from lowfp_compiler.shapes.dims import Dim

# No shape is worked out through a tensor that grows past this.
MOST_GROWN_ELEMENTS = 2**16


class _Undecided(Exception):
    """The answer depends on the value of a symbol."""


def _decide(need: ShapeConstraint) -> bool:
    if need.verdict is None:
        raise _Undecided
    return need.verdict


def _truncating(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    """ONNX divides toward zero and dims divide downward, which agree on non-negative operands."""

    def divide(left: Dim, right: Dim) -> Dim:
        if not (dims.at_least(left, 0) and dims.at_least(right, 0)):
            raise _Undecided
        return function(left, right)

    return divide


_ON_DIMS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "min": dims.minimum,
    "max": dims.maximum,
    "abs": lambda a: dims.maximum(a, -a),
    "div": _truncating(operator.floordiv),
    "rem": _truncating(operator.mod),
    "eq": lambda a, b: _decide(ShapeConstraint(a, "equals", b, "")),
    "ne": lambda a, b: not _decide(ShapeConstraint(a, "equals", b, "")),
    "le": lambda a, b: _decide(ShapeConstraint(b, "at-least", a, "")),
    "lt": lambda a, b: _decide(ShapeConstraint(b, "at-least", a + 1, "")),
    "select": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
}


class StaticValues:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._known: dict[SSAValue, Any] = {}
        self._inputs_of: dict[SSAValue, frozenset[str]] = {}
        self._seen: nn.TensorOp | None = None

    def inputs_of(self, tensor: Tensor) -> frozenset[str]:
        """The graph inputs whose contents `tensor` depends on."""
        op = self._seen.next_op if self._seen else self.builder.graph.block.first_op
        while isinstance(op, nn.TensorOp):
            own = frozenset([op.named] if isinstance(op, nn.InputOp) else [])
            self._inputs_of |= dict.fromkeys(op.results, own.union(*map(self._inputs_of.__getitem__, op.operands)))
            self._seen, op = op, op.next_op
        return self._inputs_of[tensor.value]

    def find(self, tensor: Tensor) -> Array | None:
        """Numbers, or dims in an array of objects. None if the value is known only at run time."""
        if self.inputs_of(tensor):
            return None
        pending = [tensor.value]
        while pending:
            op = nn.producer(pending[-1])
            missing = [operand for operand in op.operands if operand not in self._known]
            if missing:
                pending += missing
            elif pending.pop() not in self._known:
                self._known[op.result] = self._evaluate(op, [self._known[operand] for operand in op.operands])
        known: Array | None = self._known[tensor.value]
        return known

    def value(self, tensor: Tensor) -> Array:
        known = self.find(tensor)
        if known is None:
            inputs = self.inputs_of(tensor)
            cause = f"the values of {', '.join(map(repr, sorted(inputs)))}" if inputs else "the sizes of the inputs"
            raise NeedsFeeds(f"a shape at {self.builder.layer_name!r} depends on {cause}", inputs)
        return known

    def _evaluate(self, op: nn.TensorOp, operands: list[Any]) -> Any:
        if isinstance(op, nn.SizeOp):
            return np.array(op.value, object)
        settings = [value for value in op.settings.values() if isinstance(value, dims.Expr)]
        if any(operand is None for operand in operands) or dims.symbols(*op.spec.shape, *settings):
            return None
        is_grown = dims.evaluate(op.work, {}) > max([MOST_GROWN_ELEMENTS, *(math.prod(x.shape) for x in operands)])
        if is_grown and not isinstance(op, nn.WeightOp):
            return None
        symbolic = [isinstance(x, np.ndarray) and x.dtype == object for x in operands]
        if not any(symbolic):
            return Interpreter({}, self.builder.weights, {}).evaluate(op, operands)
        try:
            return _plain(self._on_symbols(op, operands, symbolic), op.spec.element)
        except (_Undecided, OverflowError):
            return None

    def _on_symbols(self, op: nn.TensorOp, operands: list[Array], symbolic: list[bool]) -> Any:
        if op.spec.element not in (I32, I64, BOOL) or (isinstance(op, nn.GatherOp) and symbolic[1]):
            raise _Undecided
        if isinstance(op, nn.ViewOp | nn.ScanOp):
            data = [x if isinstance(op, nn.GatherOp) and i else x.astype(object) for i, x in enumerate(operands)]
            return Interpreter({}, {}, {}).evaluate(op, data)
        if isinstance(op, nn.ReduceOp):
            return np.frompyfunc(_ON_DIMS[op.by], 2, 1).reduce(operands[0], op.axis, keepdims=True)
        if (
            isinstance(op, nn.FunctionOp)
            and op.function in _ON_DIMS
            and (op.function, op.spec.element) != ("cast", BOOL)
        ):
            return np.frompyfunc(_ON_DIMS[op.function], len(operands), 1)(*(x.astype(object) for x in operands))
        raise _Undecided

    def literal(self, values: Array, element: Element) -> Tensor:
        """The tensor that holds `values`, which may be dims."""
        builder = self.builder
        if values.size == 1 and isinstance(element, Wide):
            value = values.item()
            return builder.constant(float(value) if element.is_float else value, element).reshape(*values.shape)
        if values.dtype != object:
            return builder.weight(builder.layer_name + LITERAL, values, element)
        parts = [builder.constant(value, element).reshape(1) for value in values.reshape(-1)]
        return builder.concat(parts, 0).reshape(*values.shape)

    def shape_tensor(self, sizes: list[Dim]) -> Tensor:
        return self.literal(_plain(np.array(sizes, object), I64), I64)


def _plain(values: Any, element: Element) -> Array:
    array = np.asarray(values, object)
    return array if any(isinstance(value, dims.Expr) for value in array.flat) else array.astype(element.storage)
