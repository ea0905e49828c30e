"""The `simd` dialect: arithmetic and memory on scalars and vectors, inside `func` and `scf`.

xDSL's `arith` takes no vectors in casts, compares or selects and has no unsigned types, so this one
dialect covers both. Its functions mean what the `nn` ops of the same names mean.
"""

from functools import cache
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition, irdl_op_definition
from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.dialects.functions import PRIMITIVES
from lowfp_compiler.dialects.syntax import Op, op_family, setting
from lowfp_compiler.formats.wide import BF16, F16, F32, F64, WIDE, Wide


@irdl_attr_definition
class PointerType(ParametrizedAttribute, TypeAttribute):
    name = "simd.ptr"


POINTER = Wide("ptr", "uint", 64, WIDE["u64"].storage)


class Lanes(NamedTuple):
    """A value's type. One lane is a scalar."""

    element: Wide
    width: int = 1


_SCALARS: dict[Wide, Attribute] = {
    POINTER: PointerType(),
    F16: builtin.f16,
    BF16: builtin.bf16,
    F32: builtin.f32,
    F64: builtin.f64,
} | {
    wide: builtin.IntegerType(
        wide.bits, builtin.Signedness.UNSIGNED if wide.kind == "uint" else builtin.Signedness.SIGNLESS
    )
    for wide in WIDE.values()
    if not wide.is_float
}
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


class FunctionOp(Op):
    def verify_(self) -> None:
        super().verify_()
        if len(self.operands) != PRIMITIVES[self.function].arity or len(self.results) != 1:
            self.fail(f"takes {PRIMITIVES[self.function].arity} operands and gives one result")
        widths = {lanes_of(value.type).width for value in (*self.operands, *self.results)}
        if len(widths) != 1 and self.function != "bitcast":
            self.fail("needs the same number of lanes throughout")


# These are the machine's own: a division by zero, a long shift or a cast out of range is undefined.
FUNCTION_OPS = op_family(FunctionOp, "simd", (name for name in PRIMITIVES if name != "copy"))


@irdl_op_definition
class ConstantOp(Op):
    """One value in every lane, or a value for each."""

    name = "simd.constant"
    value = setting[float | tuple[float, ...]]((int, float, tuple), each=(int, float))


@irdl_op_definition
class ShuffleOp(Op):
    """Picks lanes from one or two operands laid end to end."""

    name = "simd.shuffle"
    lanes = setting[tuple[int, ...]](tuple, each=int)


@irdl_op_definition
class SplatOp(Op):
    name = "simd.splat"


@irdl_op_definition
class AnyOp(Op):
    """Whether any lane of a mask is set."""

    name = "simd.any"


@irdl_op_definition
class IntrinsicOp(Op):
    """An instruction that a target's description names."""

    name = "simd.intrinsic"
    named = setting[str](str)


@irdl_op_definition
class TableOp(Op):
    """The address of constant bytes, given in hexadecimal."""

    name = "simd.table"
    hex = setting[str](str)


@irdl_op_definition
class StackOp(Op):
    """The address of room for `count` values of the operand's type, the first of which it sets."""

    name = "simd.stack"
    count = setting[int](int, 1)


@irdl_op_definition
class OffsetOp(Op):
    """A pointer moved by a number of elements of `stride` bytes. A vector of offsets gives a vector of pointers."""

    name = "simd.offset"
    stride = setting[int](int)


@irdl_op_definition
class LoadOp(Op):
    """Reads adjacent lanes, or gathers through a vector of pointers. Lanes outside a mask read as zero."""

    name = "simd.load"


@irdl_op_definition
class StoreOp(Op):
    """Takes a pointer, a value and perhaps a mask."""

    name = "simd.store"


@irdl_op_definition
class PrefetchOp(Op):
    """Never faults. `level` is the cache to fill."""

    name = "simd.prefetch"
    level = setting[int](int)


@irdl_op_definition
class AtomicOp(Op):
    """A load, add or xchg that other threads see in order. Gives the old value."""

    name = "simd.atomic"
    action = setting[str](str)


@irdl_op_definition
class AddressOp(Op):
    name = "simd.address"
    of = setting[str](str)


@irdl_op_definition
class CallOp(Op):
    """Calls the function that its first operand points to."""

    name = "simd.call"


SIMD = Dialect(
    "simd",
    [
        ConstantOp,
        ShuffleOp,
        SplatOp,
        AnyOp,
        IntrinsicOp,
        *FUNCTION_OPS.values(),
        TableOp,
        StackOp,
        OffsetOp,
        LoadOp,
        StoreOp,
        PrefetchOp,
        AtomicOp,
        AddressOp,
        CallOp,
    ],
    [PointerType],
)
