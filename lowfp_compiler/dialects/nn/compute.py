"""The ops that compute: elementwise functions, reductions and matmuls."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from xdsl.irdl import irdl_op_definition

from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.dialects.functions import FUNCTIONS, Function
from lowfp_compiler.dialects.nn.base import Need, TensorOp, broadcast_needs, broadcast_shape, equal
from lowfp_compiler.dialects.syntax import op_family, setting
from lowfp_compiler.dialects.types import Spec
from lowfp_compiler.formats.accumulators import ACCUMULATORS
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import BOOL, F32, F64, I32, I64, Wide

# A reduction along the last axis keeps this many running values, whatever the target's vector width.
REDUCTION_LANES = 16


class ElementwiseOp(TensorOp):
    """Operands broadcast as in NumPy."""

    def element(self) -> Element:
        raise NotImplementedError

    def infer(self) -> Spec:
        return Spec(broadcast_shape(*(spec.shape for spec in self.operand_specs)), self.element())

    def needs(self) -> Iterator[Need]:
        for spec in self.operand_specs:
            yield from broadcast_needs(spec.shape, self.spec.shape)


class FunctionOp(ElementwiseOp):
    @property
    def definition(self) -> Function:
        return FUNCTIONS[self.function]

    def takes(self, count: int) -> bool:
        return count == self.definition.arity

    def element(self) -> Element:
        elements = [spec.element for spec in self.operand_specs]
        if self.function == "select" and elements.pop(0) is not BOOL:
            self.fail("needs a boolean condition")
        element, declared = elements[0], self.spec.element
        if any(other != element for other in elements):
            self.fail(f"cannot mix {' and '.join(map(str, elements))}")
        if self.function == "cast" and not (isinstance(element, Wide) and isinstance(declared, Wide)):
            self.fail("works between wide types; use lowfp.encode or lowfp.decode")
        if self.function == "bitcast" and (
            BOOL in (element, declared) or element.storage.itemsize != declared.storage.itemsize
        ):
            self.fail(f"cannot see {element} as {declared}")
        if self.function in ("cast", "bitcast"):
            return declared
        kinds = self.definition.kinds
        computable = isinstance(element, Wide) and element.kind in kinds and not element.is_half
        if (kinds and not computable) or (self.function == "fma" and element is not F32):
            self.fail(f"is not defined for {element}")
        return BOOL if self.definition.compares else element


FUNCTION_OPS = op_family(FunctionOp, "nn", FUNCTIONS)


def is_function(op: object, *functions: str) -> bool:
    return isinstance(op, FunctionOp) and op.function in functions


@irdl_op_definition
class ReduceOp(TensorOp):
    """Folds one axis down to size 1 `by` add, mul, min or max.

    Along the last axis, element i goes to running value i % 16, and then the upper half of those is
    folded into the lower, repeatedly. Any other axis is folded in ascending order.
    """

    name = "nn.reduce"
    by = setting[str](str)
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
        return {"add": 0, "mul": 1, "min": high, "max": low}[self.by]

    def infer(self) -> Spec:
        self.check_axis(self.axis, self.source.rank)
        element = self.source.element
        if self.by not in ("add", "mul", "min", "max"):
            self.fail(f"folds by add, mul, min or max, not {self.by!r}")
        if not isinstance(element, Wide) or element.is_half or element is BOOL:
            self.fail(f"is not defined for {element}")
        return self.source.resized(self.axis, 1)


class ProductOp(TensorOp):
    """[..., M, K] times [K, N], or times [..., K, N] of the same rank with broadcast batches.

    Until `select-accumulator` has run, the settings are what the recipe asks for.
    """

    ARITY: ClassVar[int | None] = 2
    accumulate = setting[str | None](str, None)
    promote_every = setting[int | str | None]((int, str), None)
    exact = setting[bool](bool, False)
    max_error = setting[float | None]((int, float), None)

    @property
    def work(self) -> Dim:
        return self.spec.size * self.source.shape[-1]

    def infer(self) -> Spec:
        left, right = self.operand_specs[:2]
        if left.rank < 2 or right.rank not in (2, left.rank):
            self.fail(f"cannot multiply {left} by {right}")
        if self.accumulate not in (None, *ACCUMULATORS):
            self.fail(f"accumulates in one of {', '.join(ACCUMULATORS)}; not {self.accumulate!r}")
        interval = self.promote_every
        if interval not in (None, "never") and not (isinstance(interval, int) and 0 < interval <= 2**31):
            self.fail(f"promotes every positive number of steps, or never; not {interval!r}")
        if self.spec.element not in (F32, F64, I32, I64):
            self.fail(f"gives f32, f64, i32 or i64, not {self.spec.element}")
        batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
        return Spec((*batch, left.shape[-2], right.shape[-1]), self.spec.element)

    def needs(self) -> Iterator[Need]:
        left, right = self.operand_specs[:2]
        yield equal(left.shape[-1], right.shape[-2], "the summed axes of a matmul must agree")
        for spec in (left, right):
            yield from broadcast_needs(spec.shape[:-2], self.spec.shape[:-2])


@irdl_op_definition
class MatmulOp(ProductOp):
    """In a training step, a matmul and the two that give its operands' gradients share a `product` number.

    In the one for the `gradient_of` an operand, the incoming gradient takes that operand's place.
    """

    name = "nn.matmul"

    product = setting[int | None](int, None)
    gradient_of = setting[int | None](int, None)

    def infer(self) -> Spec:
        left, right = self.operand_specs
        if left.element != right.element:
            self.fail(f"cannot mix {left.element} and {right.element}")
        if self.gradient_of not in (None, 0, 1):
            self.fail("gives the gradient of operand 0 or 1")
        return replace(super().infer(), element=left.element)


def gradient_element(element: Element) -> Wide:
    return F64 if element is F64 else F32


@irdl_op_definition
class GradientOp(TensorOp):
    """The gradient of a scalar loss, times a scalar seed, with respect to the third operand."""

    name = "nn.gradient"
    ARITY: ClassVar[int | None] = 3

    def infer(self) -> Spec:
        loss, seed, target = self.operand_specs
        if (
            loss.rank
            or seed.rank
            or not all(isinstance(x.element, Wide) and x.element.is_float for x in self.operand_specs)
        ):
            self.fail("takes a scalar loss, a scalar seed and a tensor, all of floats")
        return Spec(target.shape, gradient_element(target.element))
