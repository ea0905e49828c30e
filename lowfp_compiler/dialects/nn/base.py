"""What every op on tensors has: a layer name, a checked result type, and the sizes it relies on."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from lowfp_compiler.dialects import dims
from lowfp_compiler.dialects.dims import Dim, Shape
from lowfp_compiler.dialects.syntax import Op, setting
from lowfp_compiler.dialects.types import QuantizedSpec, Spec, spec_of, type_of

MOST_AXES = 32


class Need(NamedTuple):
    """Generated code stays in bounds only if `left` equals, or is at least, `right`.

    A need that cannot be decided at compile time is checked before each call.
    """

    left: Dim
    relation: str
    right: Dim
    why: str

    @property
    def verdict(self) -> bool | None:
        low, high = dims.gap(self.left, self.right)
        if high < 0 or (self.relation == "equals" and low > 0):
            return False
        return True if low == high or (self.relation == "at-least" and low >= 0) else None

    def __str__(self) -> str:
        return f"{self.why}: {self.left} must {'equal' if self.relation == 'equals' else 'be at least'} {self.right}"


def equal(left: Dim, right: Dim, why: str) -> Need:
    return Need(left, "equals", right, why)


def at_least(left: Dim, right: Dim, why: str) -> Need:
    return Need(left, "at-least", right, why)


def broadcast_shape(*shapes: Shape) -> Shape:
    """Only a literal 1 stretches. Of sizes that must be equal, the simplest stands for all."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        min((size for size in sizes if size != 1), key=lambda d: (not isinstance(d, int), len(str(d))), default=1)
        for sizes in columns
    )


def broadcast_needs(shape: Shape, to: Shape) -> Iterator[Need]:
    for size, target in zip(reversed(shape), reversed(to), strict=False):
        if size != 1 and size != target:
            yield equal(size, target, f"shape {list(shape)} must broadcast to {list(to)}")


def same_shape_needs(shape: Shape, other: Shape, why: str) -> Iterator[Need]:
    yield equal(len(shape), len(other), f"{why} (rank)")
    yield from (equal(left, right, why) for left, right in zip(shape, other, strict=False))


class TensorOp(Op):
    ARITY: ClassVar[int | None] = 1
    HAS_RESULT: ClassVar[bool] = True
    TAKES_QUANTIZED: ClassVar[bool] = False

    at = setting[str](str, "")

    @classmethod
    def make(cls, *operands: SSAValue, spec: Spec | None = None, **settings: Any) -> Self:
        """Builds and checks an op. `spec` is for results that do not follow from the operands."""
        types = [type_of(spec or spec_of(operands[0]))] if cls.HAS_RESULT else []
        op = cls.create(operands=operands, result_types=types).configure(settings)
        op._check_operands()
        if cls.HAS_RESULT and (inferred := op.infer()) != op.spec:
            Rewriter.replace_value_with_new_type(op.result, type_of(inferred))
        op._check_needs()
        return op

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    @property
    def spec(self) -> Spec:
        return spec_of(self.results[0])

    @property
    def operand_specs(self) -> Sequence[Spec]:
        return [spec_of(operand) for operand in self.operands]

    @property
    def source(self) -> Spec:
        return spec_of(self.operands[0])

    @property
    def work(self) -> Dim:
        """Roughly how many steps of arithmetic it takes."""
        return self.spec.size if self.results else 0

    def takes(self, count: int) -> bool:
        return count > 0 if self.ARITY is None else count == self.ARITY

    def infer(self) -> Spec:
        """The right result type. Fails on operands or settings that make no sense."""
        return self.spec

    def needs(self) -> Iterator[Need]:
        yield from ()

    def open_needs(self) -> Iterator[Need]:
        """The needs that are not known to hold."""
        yield from (need for need in self.needs() if not need.verdict)
        for size in self.spec.shape if self.results else ():
            if not (size >= 0 if isinstance(size, int) else dims.at_least(size, 0)):
                yield at_least(size, 0, "a size cannot be negative")

    def check_axis(self, axis: int, rank: int) -> None:
        if not 0 <= axis < rank:
            self.fail(f"has no axis {axis} in a tensor of rank {rank}")

    def _check_operands(self) -> None:
        self.check_settings()
        if not self.takes(len(self.operands)):
            self.fail(f"cannot take {len(self.operands)} operands")
        if len(self.results) != self.HAS_RESULT:
            self.fail("needs a result type" if self.HAS_RESULT else "has no result")
        if not self.TAKES_QUANTIZED and any(isinstance(spec, QuantizedSpec) for spec in self.operand_specs):
            self.fail("cannot take a quantized tensor; dequantize it first")

    def _check_needs(self) -> None:
        shape = self.spec.shape if self.results else ()
        if len(shape) > MOST_AXES:
            self.fail(f"gives {len(shape)} axes, and the limit is {MOST_AXES}")
        if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > dims.SIZE_LIMIT:
            self.fail(f"gives {self.spec}, and the limit is 2^40 elements")
        for need in self.open_needs():
            if need.verdict is False:
                self.fail(f"cannot work: {need}")

    def verify_(self) -> None:
        self._check_operands()
        if self.HAS_RESULT and (inferred := self.infer()) != self.spec:
            self.fail(f"gives {inferred}, not {self.spec}")
        self._check_needs()


def producer(value: SSAValue) -> TensorOp:
    op = value.owner
    assert isinstance(op, TensorOp)
    return op
