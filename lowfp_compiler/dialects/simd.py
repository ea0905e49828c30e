"""The `simd` dialect: arithmetic and memory on scalars and vectors, inside `func` and `scf`.

xDSL's `arith` takes no vectors in casts, compares or selects and has no unsigned types, so this one
dialect covers both. Its functions mean what the `nn` ops of the same names mean.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from typing import Any, ClassVar, NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    VarConstraint,
    VerificationContext,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_result_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import (
    EffectInstance,
    MemoryAllocEffect,
    MemoryEffect,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoMemoryEffect,
)
from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.dialects.functions import PRIMITIVES
from lowfp_compiler.dialects.syntax import Op, TypeConstraint, dialect, op_family, setting
from lowfp_compiler.formats.wide import BF16, BOOL, F16, F32, F64, WIDE, Wide


@irdl_attr_definition
class PointerType(ParametrizedAttribute, TypeAttribute):
    name = "simd.ptr"


POINTER = Wide("ptr", "uint", 64, WIDE["u64"].storage)


class Lanes(NamedTuple):
    """A value's type. One lane is a scalar."""

    element: Wide
    width: int = 1


def _integer_type(element: Wide) -> Attribute:
    sign = builtin.Signedness.UNSIGNED if element.kind == "uint" else builtin.Signedness.SIGNLESS
    return builtin.IntegerType(element.bits, sign)


_SCALARS = {wide: _integer_type(wide) for wide in WIDE.values() if not wide.is_float}
_SCALARS |= {POINTER: PointerType(), F16: builtin.f16, BF16: builtin.bf16, F32: builtin.f32, F64: builtin.f64}
_ELEMENTS = {scalar: wide for wide, scalar in _SCALARS.items()}


@cache
def type_of(lanes: Lanes) -> Attribute:
    scalar = _SCALARS[lanes.element]
    return scalar if lanes.width == 1 else builtin.VectorType(scalar, [lanes.width])


@cache
def lanes_of(type: Attribute) -> Lanes:
    if isinstance(type, builtin.VectorType):
        return Lanes(lanes_of(type.element_type).element, type.get_shape()[0])
    if type not in _ELEMENTS:
        raise VerifyException(f"simd has no type {type}")
    return Lanes(_ELEMENTS[type])


@dataclass(frozen=True)
class LanesOf(TypeConstraint):
    """A scalar, or a vector if `may_be_vector`, whose element `accepts` allows."""

    what: str
    accepts: Callable[[Wide], bool] = lambda element: True
    may_be_vector: bool = True

    def verify(self, attr: Attribute, constraint_context: VerificationContext) -> None:
        element, width = lanes_of(attr)
        if not self.accepts(element) or (width > 1 and not self.may_be_vector):
            raise VerifyException(f"expected {self.what}, not {attr}")


ANY = LanesOf("a scalar or a vector")
SCALAR = LanesOf("a scalar", may_be_vector=False)
MASK = LanesOf("booleans", lambda element: element is BOOL)
INDICES = LanesOf("integers", lambda element: element.is_integer and element is not POINTER)
POINTERS = LanesOf("pointers", lambda element: element is POINTER)
ONE_POINTER = replace(POINTERS, what="one pointer", may_be_vector=False)


class PureOp(Op):
    traits = traits_def(NoMemoryEffect())


def _check_widths(op: Op, *values: SSAValue | None) -> None:
    if len({lanes_of(value.type).width for value in values if value is not None}) > 1:
        op.fail("needs the same number of lanes throughout")


class FunctionOp(PureOp):
    def verify_(self) -> None:
        super().verify_()
        if self.function != "bitcast":
            _check_widths(self, *self.operands, *self.results)
            return
        source, result = lanes_of(self.operands[0].type), lanes_of(self.results[0].type)
        if source.element.bits * source.width != result.element.bits * result.width:
            self.fail("must keep the number of bits")


def _function_fields(name: str) -> dict[str, Any]:
    function = PRIMITIVES[name]
    kinds = LanesOf(f"{' or '.join(function.kinds)} lanes", lambda element: element.kind in function.kinds)
    values = VarConstraint("T", kinds if function.kinds else ANY)
    operands = {operand: operand_def(values) for operand in function.operand_names}
    if name == "select":
        operands["first"] = operand_def(MASK)
    result = MASK if function.compares else ANY if name in ("cast", "bitcast") else values
    return operands | {"output": result_def(result)}


# Unlike the `nn` ops, these are undefined for a division by zero, an oversized shift or an out-of-range cast.
FUNCTION_OPS = op_family(FunctionOp, "simd", (name for name in PRIMITIVES if name != "copy"), _function_fields)


@irdl_op_definition
class ConstantOp(PureOp):
    """One value in every lane, or a value for each."""

    name = "simd.constant"
    output = result_def(ANY)
    value = setting[float | tuple[float, ...]]((int, float, tuple), each=(int, float))

    def verify_(self) -> None:
        super().verify_()
        if isinstance(self.value, tuple) and len(self.value) != lanes_of(self.output.type).width:
            self.fail("needs one value, or one for each lane")


@irdl_op_definition
class ShuffleOp(PureOp):
    """Picks lanes from one or two operands laid end to end."""

    name = "simd.shuffle"
    T: ClassVar = VarConstraint("T", ANY)
    first = operand_def(T)
    second = opt_operand_def(T)
    output = result_def(ANY)
    lanes = setting[tuple[int, ...]](tuple, each=int)

    def verify_(self) -> None:
        super().verify_()
        element, width = lanes_of(self.first.type)
        if lanes_of(self.output.type) != (element, len(self.lanes)):
            self.fail("gives one of its operands' elements for each lane that it picks")
        if not all(0 <= lane < width * len(self.operands) for lane in self.lanes):
            self.fail("picks a lane that its operands do not have")


@irdl_op_definition
class SplatOp(PureOp):
    name = "simd.splat"
    input = operand_def(SCALAR)
    output = result_def(ANY)

    def verify_(self) -> None:
        super().verify_()
        if lanes_of(self.output.type).element is not lanes_of(self.input.type).element:
            self.fail("keeps its operand's element type")


@irdl_op_definition
class AnyOp(PureOp):
    """Whether any lane of a mask is set."""

    name = "simd.any"
    mask = operand_def(MASK)
    output = result_def(builtin.i1)


class _PureIfItHasAResult(MemoryEffect):
    """Makes an intrinsic pure if it has a result. One without, such as a spin hint, exists for its side effect."""

    @classmethod
    def get_effects(cls, op: Operation) -> frozenset[EffectInstance] | None:
        return frozenset() if op.results else None


@irdl_op_definition
class IntrinsicOp(Op):
    """A call to the LLVM intrinsic `named`, which comes from the target's description."""

    name = "simd.intrinsic"
    arguments = var_operand_def(ANY)
    output = opt_result_def(ANY)
    traits = traits_def(_PureIfItHasAResult())
    named = setting[str](str)


@irdl_op_definition
class TableOp(PureOp):
    """The address of constant bytes, given in hexadecimal. If they are `executable`, they can be called."""

    name = "simd.table"
    output = result_def(ONE_POINTER)
    hex = setting[str](str)
    executable = setting[bool](bool, False)


@irdl_op_definition
class StackOp(Op):
    """Allocates stack space for `count` values of the operand's type, and stores the operand in the first."""

    name = "simd.stack"
    initial = operand_def(ANY)
    output = result_def(ONE_POINTER)
    traits = traits_def(MemoryAllocEffect(), MemoryWriteEffect())
    count = setting[int](int, 1)


@irdl_op_definition
class OffsetOp(PureOp):
    """A pointer moved by a number of elements of `stride` bytes. A vector of offsets gives a vector of pointers."""

    name = "simd.offset"
    base = operand_def(POINTERS)
    index = operand_def(INDICES)
    output = result_def(POINTERS)
    stride = setting[int](int)

    def verify_(self) -> None:
        super().verify_()
        _check_widths(self, self.index, self.output)


@irdl_op_definition
class LoadOp(Op):
    """Reads adjacent lanes, or gathers through a vector of pointers. Lanes outside a mask read as zero."""

    name = "simd.load"
    address = operand_def(POINTERS)
    mask = opt_operand_def(MASK)
    output = result_def(ANY)
    traits = traits_def(MemoryReadEffect())
    # A plain load that LLVM must leave where it is.
    volatile = setting[bool](bool, False)

    def verify_(self) -> None:
        super().verify_()
        _check_widths(self, self.mask, self.output)


@irdl_op_definition
class StoreOp(Op):
    """Writes adjacent lanes, or scatters through a vector of pointers. Lanes outside a mask are left alone."""

    name = "simd.store"
    address = operand_def(POINTERS)
    value = operand_def(ANY)
    mask = opt_operand_def(MASK)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        super().verify_()
        _check_widths(self, self.mask, self.value)


@irdl_op_definition
class PrefetchOp(Op):
    """Prefetches an address into the cache `level`. It never faults."""

    name = "simd.prefetch"
    address = operand_def(ONE_POINTER)
    level = setting[int](int)


class AtomicAction(StrEnum):
    LOAD = "load"
    ADD = "add"
    XCHG = "xchg"


@irdl_op_definition
class AtomicOp(Op):
    """An atomic load, add or exchange, ordered with respect to other threads. Returns the old value."""

    name = "simd.atomic"
    T: ClassVar = VarConstraint("T", replace(INDICES, may_be_vector=False))
    address = operand_def(ONE_POINTER)
    value = opt_operand_def(T)
    output = result_def(T)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    action = setting[AtomicAction](AtomicAction)

    def verify_(self) -> None:
        super().verify_()
        if (self.value is None) != (self.action is AtomicAction.LOAD):
            self.fail("takes a value to add or exchange, and none to load")


@irdl_op_definition
class AddressOp(PureOp):
    name = "simd.address"
    output = result_def(ONE_POINTER)
    of = setting[str](str)


@irdl_op_definition
class CallOp(Op):
    """Calls the function that its first operand points to."""

    name = "simd.call"
    callee = operand_def(ONE_POINTER)
    arguments = var_operand_def(ANY)


@irdl_op_definition
class LeaveOp(Op):
    """Returns from the function early, which `scf` cannot."""

    name = "simd.leave"
    value = opt_operand_def(SCALAR)


SIMD = dialect("simd", [PointerType])
