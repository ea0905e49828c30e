"""The base of all tensor ops: a layer name, a checked result type, and shape constraints."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self, cast

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import VarIRConstruct, VerificationContext, irdl_op_verify_arg_list, result_def, traits_def
from xdsl.rewriter import Rewriter
from xdsl.traits import EffectInstance, MemoryEffect
from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.dialects.syntax import Op, setting
from lowfp_compiler.dialects.types import PLAIN, spec_of, type_of
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec

MOST_AXES = 32
# IRDL constraints look only at kinds of tensor and element types, so each combination is checked once.
_VERIFIED: set[object] = set()


class TensorOp(Op):
    """`at` names the layer that the op came from."""

    at = setting[str](str, "")

    @classmethod
    def make(cls, *operands: SSAValue, spec: Spec | None = None, **settings: Any) -> Self:
        """Builds and checks an op. `spec` is for results that do not follow from the operands."""
        types = [type_of(spec or spec_of(operands[0]))] if issubclass(cls, ValueOp) else []
        op = cls.create(operands=operands, result_types=types).configure(settings)
        op.check_settings()
        op._check_irdl(VarIRConstruct.OPERAND)
        if types and (inferred := op.infer()) != types[0].data:
            Rewriter.replace_value_with_new_type(op.result, type_of(inferred))
        op._check_irdl(VarIRConstruct.RESULT)
        op._check_constraints()
        return op

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    @property
    def spec(self) -> Spec:
        return spec_of(self.results[0])

    @property
    def operand_specs(self) -> Sequence[Spec]:
        return list(map(spec_of, self.operands))

    @property
    def source(self) -> Spec:
        return spec_of(self.operands[0])

    @property
    def reads(self) -> Sequence[SSAValue]:
        """The values that its results depend on directly: its operands, and any that its regions yield."""
        return self.operands

    @property
    def symbols(self) -> set[str]:
        """The symbolic sizes in its result's shape and in its settings."""
        values = [x for value in self.settings.values() for x in (value if isinstance(value, tuple) else [value])]
        sizes = [value for value in values if isinstance(value, dims.Expr)]
        return set(dims.symbols(*sizes, *(self.spec.shape if self.results else ())))

    @property
    def found_sizes(self) -> tuple[str, ...]:
        """The symbols that it gives a value while the graph runs."""
        return ()

    @property
    def work(self) -> Dim:
        """Roughly how many steps of arithmetic it takes."""
        return self.spec.size if self.results else 0

    @property
    def can_fail(self) -> bool:
        """Whether its kernel checks the values that it takes, such as that an index is in range."""
        return False

    def infer(self) -> Spec:
        """Infers the result type. Fails on invalid operands or settings."""
        return self.spec

    def constraints(self) -> Iterator[ShapeConstraint]:
        """The constraints on dimensions, such as that two are equal, that keep generated code in bounds."""
        yield from ()

    def open_constraints(self) -> Iterator[ShapeConstraint]:
        """The constraints that cannot be proved at compile time."""
        yield from (constraint for constraint in self.constraints() if not constraint.verdict)
        if self.results:
            for size in self.spec.shape:
                if not (size >= 0 if isinstance(size, int) else dims.at_least(size, 0)):
                    yield at_least(size, 0, "a size cannot be negative")

    def check_axis(self, axis: int, rank: int) -> None:
        if not 0 <= axis < rank:
            self.fail(f"has no axis {axis} in a tensor of rank {rank}")

    def _check_irdl(self, side: Literal[VarIRConstruct.OPERAND, VarIRConstruct.RESULT]) -> None:
        """Checks the IRDL constraints of the operands or of the results, with a message that names the op."""
        specs = map(spec_of, self.operands if side is VarIRConstruct.OPERAND else self.results)
        key = (type(self), side, *((type(spec), spec.element) for spec in specs))
        if key in _VERIFIED:
            return
        try:
            irdl_op_verify_arg_list(self, self.get_irdl_definition(), side, VerificationContext())
            _VERIFIED.add(key)
        except VerifyException as error:
            self.fail(str(error.__cause__ or f"cannot take {len(self.operands)} operands"))

    def _check_constraints(self) -> None:
        shape = self.spec.shape if self.results else ()
        if len(shape) > MOST_AXES:
            self.fail(f"gives {len(shape)} axes, and the limit is {MOST_AXES}")
        if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > dims.SIZE_LIMIT:
            self.fail(f"gives {self.spec}, and the limit is 2^40 elements")
        for constraint in self.open_constraints():
            if constraint.verdict is False:
                self.fail(f"cannot work: {constraint}")

    def verify_(self) -> None:
        self.check_settings()
        if self.results and (inferred := self.infer()) != self.spec:
            self.fail(f"gives {inferred}, not {self.spec}")
        self._check_constraints()


class PureIfProved(MemoryEffect):
    """Makes an op pure unless it has a constraint to check at run time, which `dce` must not erase with it."""

    @classmethod
    def get_effects(cls, op: Operation) -> frozenset[EffectInstance] | None:
        assert isinstance(op, TensorOp)
        return None if any(op.open_constraints()) else frozenset()


class ValueOp(TensorOp):
    """An op with one result and, unless a subclass says otherwise, no other effect."""

    output = result_def(PLAIN)
    traits = traits_def(PureIfProved())


class LayerOp(ValueOp):
    """An op whose operands a recipe can quantize.

    `fit` and `calibrate` note here what they found, with an entry or `none` for each operand: the format of a `taper`
    and its scale's target, how the names of the `fitted` parts begin, and the `amax` and `zero_point` of a static
    scale. `apply-recipe` takes these away.
    """

    taper = setting[tuple[Any, ...]](tuple, (), each=str)
    taper_target = setting[tuple[Any, ...]](tuple, (), each=(int, float, str))
    fitted = setting[tuple[Any, ...]](tuple, (), each=str)
    amax = setting[tuple[Any, ...]](tuple, (), each=(int, float, str))
    zero_point = setting[tuple[Any, ...]](tuple, (), each=(int, str))

    def finding(self, name: str, operand: int) -> Any:
        entry = (*getattr(self, name), "none", "none")[operand]
        return None if entry == "none" else entry

    def note_findings(self, operand: int, **findings: Any) -> None:
        for name, value in findings.items():
            entries = [*getattr(self, name), "none", "none"][:2]
            entries[operand] = "none" if value is None else value
            setattr(self, name, () if entries == ["none"] * 2 else tuple(entries))

    def verify_(self) -> None:
        super().verify_()
        if any(isinstance(each, str) and each != "none" for each in (*self.taper_target, *self.amax, *self.zero_point)):
            self.fail("takes numbers or none as its taper-target, amax and zero-point")


FINDINGS = ("taper", "taper_target", "fitted", "amax", "zero_point")


def ops_of(block: Block) -> list[TensorOp]:
    """Those of the block itself, and none from their regions."""
    return cast(list[TensorOp], list(block.ops))


def producer(value: SSAValue, behind: Callable[[TensorOp], bool] | None = None) -> TensorOp:
    """The op that gives `value`. It looks `behind` the ops that this accepts, to their first operands."""
    op = value.owner
    assert isinstance(op, TensorOp)
    while behind and behind(op):
        op = producer(op.operands[0])
    return op
