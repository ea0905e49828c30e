"""A thin builder of `func`, `scf` and `simd` ops, so that code which builds loops reads like them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeVar

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Region, SSAValue

from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import simd
from lowfp_compiler.dialects.functions import PRIMITIVES
from lowfp_compiler.dialects.simd import POINTER, Lanes
from lowfp_compiler.dialects.syntax import Op
from lowfp_compiler.formats.wide import BOOL, F64, I32, I64, U32, U64, Wide
from lowfp_compiler.ir.operators import Operators
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.dims import Dim

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Val(Operators):
    """A scalar or a vector. Scalars and Python numbers stretch to the vectors beside them."""

    code: Code
    ssa: SSAValue
    element: Wide
    width: int

    @property
    def constant(self) -> float | None:
        """The number in every lane, if it is known."""
        op = self.ssa.owner
        return op.value if isinstance(op, simd.ConstantOp) and isinstance(op.value, int | float) else None

    def apply(self, function: str, *operands: Any) -> Val:
        return self.code.apply(function, *operands)

    def _as(self, function: str, element: Wide, width: int) -> Val:
        return self if element is self.element else self.code.pure(simd.FUNCTION_OPS[function], [self], element, width)

    def cast(self, element: Wide) -> Val:
        return self._as("cast", element, self.width)

    def bitcast(self, element: Wide) -> Val:
        return self._as("bitcast", element, self.width * self.element.bits // element.bits)

    def splat(self, width: int) -> Val:
        return self if width == self.width else self.code.pure(simd.SplatOp, [self], self.element, width)

    def shuffle(self, lanes: Sequence[int], other: Val | None = None) -> Val:
        operands = [self] if other is None else [self, other]
        if other is None and list(lanes) == list(range(self.width)):
            return self
        return self.code.pure(simd.ShuffleOp, operands, self.element, len(lanes), lanes=tuple(lanes))

    def split(self, width: int) -> list[Val]:
        return [self.shuffle(range(start, start + width)) for start in range(0, self.width, width)]

    def any(self) -> Val:
        return self if self.width == 1 else self.code.pure(simd.AnyOp, [self], BOOL, 1)

    def fold(self, combine: Callable[[Val, Val], Val], down_to: int = 1) -> Val:
        """Combines the upper half of the lanes into the lower, until that many are left."""
        return self if self.width == down_to else combine(*self.split(self.width // 2)).fold(combine, down_to)


def join(parts: Sequence[Val]) -> Val:
    """The lanes of a power-of-two number of vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.width), high)


def interleaved(rows: Sequence[Val]) -> Val:
    """The first lane of each of a power-of-two number of vectors, then the second of each, and so on."""
    width = rows[0].width
    return join(rows).shuffle([row * width + lane for lane in range(width) for row in range(len(rows))])


@dataclass(frozen=True)
class Pointer:
    """A pointer to elements of one type."""

    address: Val
    element: Wide

    def at(self, offset: Dim | Val) -> Pointer:
        code = self.address.code
        if not isinstance(offset, Val) and offset == 0:
            return self
        index = offset if isinstance(offset, Val) else code.dim(offset)
        stride = self.element.storage.itemsize
        address = code.pure(simd.OffsetOp, [self.address, index], POINTER, index.width, stride=stride)
        return Pointer(address, self.element)

    def of(self, element: Wide) -> Pointer:
        return Pointer(self.address, element)

    def load(self, width: int = 1, mask: Val | None = None, volatile: bool = False) -> Val:
        operands = [self.address] if mask is None else [self.address, mask]
        lanes = max(width, self.address.width)
        return self.address.code.effect(simd.LoadOp, operands, self.element, lanes, volatile=volatile)

    def store(self, value: Val | Dim | float, mask: Val | None = None) -> None:
        code = self.address.code
        stored = code.as_val(value, self.element)
        code.statement(simd.StoreOp, [self.address, stored] if mask is None else [self.address, stored, mask])

    def prefetch(self, level: int) -> None:
        self.address.code.statement(simd.PrefetchOp, [self.address], level=level)

    def atomic(self, action: simd.AtomicAction, value: Val | int | None = None) -> Val:
        code = self.address.code
        operands = [self.address] if value is None else [self.address, code.as_val(value, self.element)]
        return code.effect(simd.AtomicOp, operands, self.element, 1, action=action)


class Variable:
    """A value that loops and branches update. LLVM keeps it in registers."""

    def __init__(self, initial: Val) -> None:
        self.width = initial.width
        self._memory = Pointer(initial.code.effect(simd.StackOp, [initial], POINTER, 1), initial.element)

    def get(self) -> Val:
        return self._memory.load(self.width)

    def set(self, value: Val) -> None:
        self._memory.store(value.splat(self.width))

    def is_positive(self) -> Val:
        return self.get() > 0


class Code:
    """The body of one function. Integer arithmetic is written in dims, whose symbols stand for values."""

    def __init__(self, library: Library, parameters: Sequence[Wide]) -> None:
        self.library, self.target = library, library.target
        self.entry = self._block = Block(arg_types=[simd.type_of(Lanes(element)) for element in parameters])
        self.parameters = [Val(self, ssa, element, 1) for ssa, element in zip(self.entry.args, parameters, strict=True)]
        self._known: dict[Hashable, Any] = {}
        self._symbols: dict[str, Val] = {}
        self._vector_symbols: set[str] = set()

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gave for this key before, if that is still in scope."""
        if key not in self._known:
            self._known[key] = build()
        known: T = self._known[key]
        return known

    def statement(self, kind: type[Op], operands: Sequence[Val], *results: Lanes, **settings: Any) -> Op:
        op = kind.create(operands=[v.ssa for v in operands], result_types=[simd.type_of(r) for r in results])
        self._block.add_op(op.configure(settings))
        return op

    def effect(self, kind: type[Op], operands: Sequence[Val], element: Wide, width: int, **settings: Any) -> Val:
        return Val(self, self.statement(kind, operands, Lanes(element, width), **settings).results[0], element, width)

    def pure(self, kind: type[Op], operands: Sequence[Val], element: Wide, width: int, **settings: Any) -> Val:
        key = (kind, element, width, repr(settings), *(operand.ssa for operand in operands))
        return self.once(key, lambda: self.effect(kind, operands, element, width, **settings))

    def constant(self, value: float | Sequence[float], element: Wide, width: int = 1) -> Val:
        number = float if element.is_float else int
        if isinstance(value, Sequence):
            return self.pure(simd.ConstantOp, [], element, len(value), value=tuple(map(number, value)))
        return self.pure(simd.ConstantOp, [], element, width, value=number(value))

    def table(self, content: bytes, element: Wide) -> Pointer:
        return Pointer(self.pure(simd.TableOp, [], POINTER, 1, hex=content.hex()), element)

    def intrinsic(self, name: str, operands: Sequence[Val], element: Wide, width: int) -> Val:
        return self.pure(simd.IntrinsicOp, operands, element, width, named=name)

    def expect(self, condition: Val, outcome: bool) -> Val:
        """The same condition, for `when`. The code for the other outcome goes out of the way."""
        return self.intrinsic("llvm.expect.i1", [condition, self.constant(outcome, BOOL)], BOOL, 1)

    def stack(self, element: Wide, count: int) -> Pointer:
        return Pointer(self.effect(simd.StackOp, [self.constant(0, element)], POINTER, 1, count=count), element)

    def as_val(self, operand: Any, element: Wide, width: int = 1) -> Val:
        if isinstance(operand, dims.Expr):
            return self.dim(operand)
        return operand if isinstance(operand, Val) else self.constant(operand, element, width)

    def apply(self, function: str, *operands: Any) -> Val:
        values = operands[1:] if function == "select" else operands
        element = next((value.element for value in values if isinstance(value, Val)), I64)
        resolved = [self.dim(operand) if isinstance(operand, dims.Expr) else operand for operand in operands]
        width = max(operand.width for operand in resolved if isinstance(operand, Val))
        stretched = [self.as_val(operand, element, width).splat(width) for operand in resolved]
        result = BOOL if PRIMITIVES[function].compares else element
        return self.pure(simd.FUNCTION_OPS[function], stretched, result, width)

    # Dims

    def bind(self, name: str, value: Val, limit: float = float("inf")) -> Dim:
        self._symbols[name] = value
        if value.width > 1:
            self._vector_symbols.add(name)
        return dims.symbol(name, limit)

    def name(self, value: Val, limit: float = float("inf")) -> Dim:
        """A fresh symbol for a value from 0 up to, but not including, `limit`."""
        return self.bind(f"_{len(self._symbols)}", value, limit)

    def materialize(self, dim: Dim) -> Dim:
        """Computes a non-negative dim here, so that later polynomials carry one symbol in its place."""
        return dim if isinstance(dim, int) else self.name(self.dim(dim))

    def lane(self, width: int) -> Dim:
        """The symbol that is 0 in the first lane, 1 in the next, and so on."""
        if width == 1:
            return 0
        self._vector_symbols.add(f"_lane{width}")
        return dims.symbol(f"_lane{width}", width)

    def varies(self, *indices: Dim) -> bool:
        """Whether any of these differs from lane to lane."""
        return not self._vector_symbols.isdisjoint(dims.symbols(*indices))

    def varying_part(self, index: Dim) -> Dim:
        """The terms that differ from lane to lane."""
        terms = [dims.Expr({monomial: factor}) for monomial, factor in dims.terms(index).items() if monomial]
        return sum(term for term in terms if self.varies(term))

    def dim(self, dim: Dim) -> Val:
        if isinstance(dim, int):
            return self.constant(dim, I64)
        return self.once(dim, lambda: dims.fold(dim, self._atom, self.dim, _combine))

    def _atom(self, atom: dims.Atom) -> Val:
        if atom.text.startswith("_lane"):
            return self.constant(range(int(atom.high) + 1), I64)
        if not atom.function:
            return self._symbols[atom.text]
        if atom.formula:
            real = reals.emit(atom.formula, lambda leaf: self.as_val(leaf, F64).cast(F64))
            return real.is_nan().select(0, real.clamp(-dims.SIZE_LIMIT, dims.SIZE_LIMIT)).cast(I64)
        if atom.function == "div" and (quotient := self._quotient_by_lane(*atom.arguments)) is not None:
            return quotient
        left, right = map(self.dim, atom.arguments)
        if atom.function != "div":
            return self.apply(atom.function, left, right)
        divisor = right if isinstance(atom.arguments[1], int) else right.maximum(1)
        if atom.low >= 0:
            return (left.bitcast(U64) / divisor.bitcast(U64)).bitcast(I64)
        return (left < 0).select(left - divisor + 1, left) / divisor

    def _quotient_by_lane(self, dividend: Dim, divisor: Dim) -> Val | None:
        """No CPU divides vectors of 64 bits. If the lanes differ only a little, that part is divided in 32 bits."""
        by_lane = self.varying_part(dividend)
        (low, high), shared = dims.bounds(by_lane), dividend - by_lane
        if by_lane == 0 or not isinstance(divisor, int) or low < 0 or high + divisor >= 2**31:
            return None
        rest = (self.dim(shared % divisor).cast(U32) + self.dim(by_lane).cast(U32)) / divisor
        return rest.cast(I64) + self.dim(shared // divisor)

    # Control flow

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """What is computed inside is not reused after."""
        known_outside = len(self._known)
        yield
        while len(self._known) > known_outside:
            self._known.popitem()

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer, self._block = self._block, block
        with self.forgetting():
            yield
        self._block = outer

    @contextmanager
    def _body(self, block: Block) -> Iterator[None]:
        with self._inside(block):
            yield
        block.add_op(scf.YieldOp())

    @contextmanager
    def loop(self, start: Dim, stop: Dim) -> Iterator[Dim]:
        if stop - start == 1:
            yield start
            return
        block = Block(arg_types=[simd.type_of(Lanes(I64))])
        self._block.add_op(scf.ForOp(self.dim(start).ssa, self.dim(stop).ssa, self.dim(1).ssa, [], Region(block)))
        with self._body(block):
            yield self.name(Val(self, block.args[0], I64, 1))

    @contextmanager
    def chunks(self, start: Dim, stop: Dim, size: int) -> Iterator[tuple[Dim, Dim]]:
        """Cuts a range into pieces of `size`, counted from its start."""
        if dims.at_least(size, stop - start):
            yield start, stop
            return
        with self.loop(0, dims.ceil_div(stop - start, size)) as chunk:
            first = start + chunk * size
            yield first, first + size if dims.multiple(stop - start) % size == 0 else dims.minimum(first + size, stop)

    @contextmanager
    def periods(self, start: Dim, stop: Dim, periods: Sequence[int]) -> Iterator[tuple[Dim, Dim]]:
        """Cuts a range at each multiple of any of `periods`."""
        if not periods:
            yield start, stop
            return
        period = max(periods)
        rest = [other for other in periods if other != period]
        if dims.multiple(start) % period == 0:
            with self.chunks(start, stop, period) as piece, self.periods(*piece, rest) as finest:
                yield finest
            return
        with self.loop(start // period, dims.ceil_div(stop, period)) as index:
            piece = dims.maximum(start, index * period), dims.minimum(stop, (index + 1) * period)
            with self.periods(*piece, rest) as finest:
                yield finest

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        block = Block()
        self._block.add_op(scf.IfOp(condition.ssa, [], Region(block)))
        with self._body(block):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows `when` directly."""
        branch, block = self._block.last_op, Block()
        assert isinstance(branch, scf.IfOp)
        branch.false_region.add_block(block)
        with self._body(block):
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Val]) -> Iterator[None]:
        test, body = Block(), Block()
        self._block.add_op(scf.WhileOp([], [], Region(test), Region(body)))
        with self._inside(test):
            test.add_op(scf.ConditionOp(condition().ssa))
        with self._body(body):
            yield

    # Calls

    def call(self, function: str | Val, *arguments: Val | Pointer | Dim) -> None:
        if isinstance(function, Val):
            self.statement(simd.CallOp, [function, *self._arguments(arguments)])
        else:
            self._block.add_op(func.CallOp(function, [value.ssa for value in self._arguments(arguments)], []))

    def _arguments(self, arguments: Sequence[Val | Pointer | Dim]) -> list[Val]:
        return [a.address if isinstance(a, Pointer) else self.as_val(a, I64) for a in arguments]

    def result_of(self, function: str, *arguments: Val | Pointer | Dim) -> Val:
        """Calls a function of the library that returns a value."""
        (result,) = self.library.functions[function].function_type.outputs
        self._block.add_op(call := func.CallOp(function, [x.ssa for x in self._arguments(arguments)], [result]))
        return Val(self, call.results[0], *simd.lanes_of(result))

    def libc(self, name: str, *arguments: Val | Pointer | Dim, gives: Wide = I32, fixed: int | None = None) -> Val:
        """Calls a function of the C library. A variadic one has `fixed` parameters before the others."""
        values = self._arguments(arguments)
        declared = func.FuncOp.external(name, [x.ssa.type for x in values[:fixed]], [simd.type_of(Lanes(gives))])
        if fixed is not None:
            declared.attributes["variadic"] = UnitAttr()
        self.library.functions[name] = declared
        return self.result_of(name, *values)

    def leave(self, *result: Val) -> None:
        self.statement(simd.LeaveOp, result)

    def address_of(self, function: str) -> Val:
        return self.pure(simd.AddressOp, [], POINTER, 1, of=function)


def _combine(function: str, values: list[Val]) -> Val:
    """Scalars first, so that as little as possible is done in vectors."""
    return reduce(partial(values[0].apply, function), sorted(values, key=lambda value: value.width))


class Library:
    """The functions of one object file. An inline one's pointers never overlap."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, func.FuncOp] = {}

    @contextmanager
    def function(
        self,
        name: str,
        parameters: Sequence[Wide],
        export: bool = False,
        inline: bool = False,
        gives: Wide | None = None,
    ) -> Iterator[Code]:
        """One that `gives` a value returns 0, unless it leaves with another."""
        code = Code(self, parameters)
        yield code
        results = [code.constant(0, gives).ssa] if gives else []
        code.entry.add_op(func.ReturnOp(*results))
        signature = code.entry.arg_types, [result.type for result in results]
        function = func.FuncOp(name, signature, Region(code.entry), None if export else "private")
        if inline:
            function.attributes["inline"] = UnitAttr()
        self.functions[name] = function
