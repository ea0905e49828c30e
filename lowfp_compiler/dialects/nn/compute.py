"""The ops that compute: elementwise functions, reductions and matmuls."""

from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from typing import Any

from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, result_def, traits_def

from lowfp_compiler.dialects.functions import FUNCTIONS, NUMBERS
from lowfp_compiler.dialects.nn.base import LayerOp, ValueOp
from lowfp_compiler.dialects.nn.traits import KernelRoot, Repeats
from lowfp_compiler.dialects.syntax import op_family, setting
from lowfp_compiler.dialects.types import FLOAT_TENSOR, PLAIN, WIDE_TENSOR, computable, tensor_of
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import BOOL, F32, F64, I32, I64, U8, Wide
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least, broadcast_constraints, broadcast_shape, equal
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec

# A reduction along the last axis keeps this many partial results on every target, so its bits never vary.
REDUCTION_LANES = 16


class ElementwiseOp(ValueOp):
    """Operands broadcast as in NumPy."""

    def element(self) -> Element:
        raise NotImplementedError

    def infer(self) -> Spec:
        return Spec(broadcast_shape(*(spec.shape for spec in self.operand_specs)), self.element())

    def constraints(self) -> Iterator[ShapeConstraint]:
        for spec in self.operand_specs:
            yield from broadcast_constraints(spec.shape, self.spec.shape)


class FunctionOp(ElementwiseOp):
    def element(self) -> Element:
        elements = [spec.element for spec in self.operand_specs[self.function == "select" :]]
        element, declared = elements[0], self.spec.element
        if any(other != element for other in elements):
            self.fail(f"cannot mix {' and '.join(map(str, elements))}")
        if self.function == "bitcast" and (
            BOOL in (element, declared) or element.storage.itemsize != declared.storage.itemsize
        ):
            self.fail(f"cannot see {element} as {declared}")
        if self.function in ("cast", "bitcast"):
            return declared
        return BOOL if FUNCTIONS[self.function].compares else element


def _function_fields(name: str) -> dict[str, Any]:
    function = FUNCTIONS[name]
    # Narrow formats are converted by `lowfp.encode` and `lowfp.decode`, which say how to round.
    special = {"cast": WIDE_TENSOR, "fma": tensor_of(F32)}
    values = special.get(name) or (computable(function.kinds) if function.kinds else PLAIN)
    operands = {operand: operand_def(values) for operand in function.operand_names}
    if name == "select":
        operands["first"] = operand_def(tensor_of(BOOL))
    return operands | {"output": result_def(tensor_of(BOOL) if function.compares else values)}


FUNCTION_OPS = op_family(FunctionOp, "nn", FUNCTIONS, _function_fields)


def is_function(op: object, *functions: str) -> bool:
    return isinstance(op, FunctionOp) and op.function in functions


class Reduction(StrEnum):
    """The kinds of reduction. Each is named after the elementwise function that combines two values."""

    ADD = "add"
    MUL = "mul"
    MIN = "min"
    MAX = "max"


@irdl_op_definition
class ReduceOp(ValueOp):
    """Folds one axis down to size 1 `by` add, mul, min or max.

    Along the last axis, element i goes to running value i % 16, and then the upper half of those is
    folded into the lower, repeatedly. Any other axis is folded in ascending order.
    """

    name = "nn.reduce"
    input = operand_def(computable(NUMBERS))
    by = setting[Reduction](Reduction)
    axis = setting[int](int)

    @property
    def is_along_rows(self) -> bool:
        return self.axis == self.source.rank - 1

    @property
    def work(self) -> Dim:
        return self.source.size

    @property
    def identity(self) -> float:
        element = self.spec.element
        assert isinstance(element, Wide)
        low, high = (-float("inf"), float("inf")) if element.is_float else (element.lowest, element.largest)
        return {Reduction.ADD: 0, Reduction.MUL: 1, Reduction.MIN: high, Reduction.MAX: low}[self.by]

    def infer(self) -> Spec:
        self.check_axis(self.axis, self.source.rank)
        return self.source.resized(self.axis, 1)


@irdl_op_definition
class LookupOp(ValueOp):
    """A function of one byte, as a table of its 256 results."""

    name = "nn.lookup"
    table = operand_def(tensor_of(U8))
    indices = operand_def(tensor_of(U8))

    def infer(self) -> Spec:
        if self.source.shape != (256,):
            self.fail(f"takes a table of 256 bytes, not {self.source}")
        return self.operand_specs[1]


@irdl_op_definition
class TopKOp(ValueOp):
    """The indices of the largest elements along the last axis, largest first. The result's type says how many.

    Of equal elements the earlier comes first. NaN counts as larger than any number.
    """

    name = "nn.top_k"
    input = operand_def(computable(NUMBERS))
    output = result_def(tensor_of(I64))
    traits = traits_def(KernelRoot())

    @property
    def work(self) -> Dim:
        return self.source.size * self.spec.shape[-1]

    def infer(self) -> Spec:
        self.check_axis(0, min(self.source.rank, self.spec.rank))
        return Spec((*self.source.shape[:-1], self.spec.shape[-1]), I64)

    def constraints(self) -> Iterator[ShapeConstraint]:
        yield at_least(self.source.shape[-1], self.spec.shape[-1], "top-k cannot take more elements than a row has")


class MatmulBaseOp(ValueOp):
    """[..., M, K] times [K, N], or times [..., K, N] of the same rank with broadcast batches.

    A `routed` matmul takes rows [..., K], a stack of experts [E, K, N], and indices [...] that broadcast with the rows.
    Each row is multiplied by the expert that its index names. An index that names none gives a row of zeros, which
    expert parallelism relies on; front ends check the indices first.

    Until `select-accumulator` has run, the settings are what the recipe asks for. `compress_zeros` is a request to
    `pack-weights`.
    """

    output = result_def(tensor_of(F32, F64, I32, I64))
    traits = traits_def(Repeats())
    accumulate = setting[Accumulator | None](Accumulator, None, read=Accumulator)
    promote_every = setting[int | str | None]((int, str), None)
    exact = setting[bool](bool, False)
    max_error = setting[float | None]((int, float), None)
    routed = setting[bool](bool, False)
    compress_zeros = setting[bool](bool, False)

    @property
    def has_start(self) -> bool:
        """Whether a third operand starts the sums."""
        return len(self.operands) > 2 and not self.routed

    @property
    def work(self) -> Dim:
        return self.spec.size * self.source.shape[-1]

    def infer(self) -> Spec:
        left, right = self.operand_specs[:2]
        if left.rank < 2 or right.rank not in ((3,) if self.routed else (2, left.rank)):
            self.fail(f"cannot multiply {left} by {right}")
        indices = [spec for spec in self.operand_specs[2:] if spec.element is I64]
        if [spec.rank for spec in indices] != [left.rank - 1] * self.routed:
            self.fail("takes indices if and only if it is routed, with one axis fewer than its rows")
        interval = self.promote_every
        if interval not in (None, "never") and not (isinstance(interval, int) and 0 < interval <= 2**31):
            self.fail(f"promotes every positive number of steps, or never; not {interval!r}")
        if self.routed:
            return Spec((*broadcast_shape(left.shape[:-1], indices[0].shape), right.shape[-1]), self.spec.element)
        batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
        return Spec((*batch, left.shape[-2], right.shape[-1]), self.spec.element)

    def constraints(self) -> Iterator[ShapeConstraint]:
        left, right = self.operand_specs[:2]
        yield equal(left.shape[-1], right.shape[-2], "the summed axes of a matmul must agree")
        if self.routed:
            for rows in (left.shape[:-1], self.operand_specs[2].shape):
                yield from broadcast_constraints(rows, self.spec.shape[:-1])
            return
        for spec in (left, right):
            yield from broadcast_constraints(spec.shape[:-2], self.spec.shape[:-2])


@irdl_op_definition
class MatmulOp(MatmulBaseOp, LayerOp):
    """A matmul of plain tensors.

    In a training step, a forward matmul and its two backward matmuls share a `product` number. In a backward matmul,
    `gradient_of` is the index of the forward operand whose gradient it computes; the incoming gradient is at that
    index. `head` says whether this is a language model's output layer, if the front end knows.
    """

    name = "nn.matmul"
    lhs = operand_def(tensor_of(F32, F64, I32, I64))
    rhs = operand_def(tensor_of(F32, F64, I32, I64))
    experts = opt_operand_def(tensor_of(I64))

    product = setting[int | None](int, None)
    gradient_of = setting[int | None](int, None)
    head = setting[bool | None](bool, None)

    @property
    def is_linear_layer(self) -> bool:
        """Whether the right operand is one matrix, or a stack of experts, rather than a batch."""
        return self.routed or self.operand_specs[1].rank == 2

    def infer(self) -> Spec:
        left, right = self.operand_specs[:2]
        if left.element != right.element:
            self.fail(f"cannot mix {left.element} and {right.element}")
        if self.gradient_of not in (None, 0, 1):
            self.fail("gives the gradient of operand 0 or 1")
        return replace(super().infer(), element=left.element)


def gradient_element(element: Element) -> Wide:
    return F64 if element is F64 else F32


@irdl_op_definition
class InTrainingOp(ValueOp):
    """Its second operand in a training step, and otherwise its first. A graph loses these before it is compiled.

    If it `updates`, the first is a weight, such as a running mean, which takes the second's value after each step.
    """

    name = "nn.in_training"
    usual = operand_def(PLAIN)
    training = operand_def(PLAIN)
    updates = setting[bool](bool, False)

    def infer(self) -> Spec:
        if self.operand_specs[1] != self.source:
            self.fail("takes two values of one type")
        return self.source


@irdl_op_definition
class GradientOp(ValueOp):
    """The gradient of a scalar loss, times a scalar seed, with respect to the third operand."""

    name = "nn.gradient"
    loss = operand_def(FLOAT_TENSOR)
    seed = operand_def(FLOAT_TENSOR)
    target = operand_def(FLOAT_TENSOR)

    def infer(self) -> Spec:
        loss, seed, target = self.operand_specs
        if loss.rank or seed.rank:
            self.fail("takes a scalar loss, a scalar seed and a tensor")
        return Spec(target.shape, gradient_element(target.element))
