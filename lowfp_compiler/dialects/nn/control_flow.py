"""Branches, loops, and the sizes that a graph finds while it runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, region_def, result_def, traits_def
from xdsl.traits import MemoryWriteEffect

from lowfp_compiler.dialects.nn.base import TensorOp, ValueOp
from lowfp_compiler.dialects.nn.graph import DIM
from lowfp_compiler.dialects.nn.regions import RegionOp
from lowfp_compiler.dialects.nn.traits import HasBuffer, Schedules
from lowfp_compiler.dialects.syntax import setting
from lowfp_compiler.dialects.types import PLAIN, tensor_of
from lowfp_compiler.formats.wide import BOOL, I64
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec


@irdl_op_definition
class FindSizeOp(TensorOp):
    """Gives a symbol the value of a scalar, for the ops after it in its region. A negative one fails the call."""

    name = "nn.find_size"
    size = operand_def(tensor_of(I64))
    traits = traits_def(Schedules())
    named = setting[str](str)

    @property
    def found_sizes(self) -> tuple[str, ...]:
        return (self.named,)

    def verify_(self) -> None:
        super().verify_()
        if self.source.rank:
            self.fail("takes one scalar")


class ControlOp(RegionOp):
    """Data decides whether, or how often, its regions run.

    Each symbol that it `finds` is one axis of one result, and takes the length of whatever is yielded there.
    """

    finds = setting[tuple[str, ...]](tuple, (), each=str)
    traits = traits_def(HasBuffer(), Schedules())

    @property
    def found_sizes(self) -> tuple[str, ...]:
        return self.finds

    def lengths(self, number: int, shape: Sequence[Any]) -> dict[str, Any]:
        """What its symbols stand for, if the result `number` has this shape."""
        pairs = zip(map(str, self.result_specs[number].shape), shape, strict=True)
        return {name: length for name, length in pairs if name in self.finds}

    def fits(self, given: Spec, result: Spec) -> bool:
        pairs = zip(given.shape, result.shape, strict=False)
        is_alike = (given.element, given.rank) == (result.element, result.rank)
        return is_alike and all(have == want or str(want) in self.finds for have, want in pairs)

    def _check_finds(self, sizes: Sequence[Dim | None]) -> None:
        if any(list(map(str, sizes)).count(name) != 1 for name in self.finds):
            self.fail("needs each size that it finds on exactly one axis of its results")


@irdl_op_definition
class IfOp(ControlOp):
    """Runs its first region if a scalar is true, and otherwise its second."""

    name = "nn.if"
    condition = operand_def(tensor_of(BOOL))
    then_region = region_def("single_block")
    else_region = region_def("single_block")

    def branch(self, is_true: bool) -> Block:
        return self.regions[not is_true].block

    def takes(self, yielded: Sequence[Spec]) -> bool:
        return len(yielded) == len(self.results) and all(map(self.fits, yielded, self.result_specs))

    def verify_(self) -> None:
        super().verify_()
        self._check_finds([size for spec in self.result_specs for size in spec.shape])
        if self.source.rank:
            self.fail("takes one scalar")


@irdl_op_definition
class LoopOp(ControlOp):
    """Runs its region `count` times. A `conditional` one runs while its first carried value is true, and finds `count`.

    A result that has an `nn.carried` is the last value yielded for it. Any other stacks those of all iterations.
    `plan-memory` gives each result one of the `slots`.
    """

    name = "nn.loop"
    body = region_def("single_block")
    count = setting[Dim | None](DIM, None)
    conditional = setting[bool](bool, False)
    slots = setting[tuple[int, ...]](tuple, (), each=int)

    @property
    def carried(self) -> dict[int, "CarriedOp"]:
        """By the number of the result."""
        return {op.number: op for op in self.body.block.ops if isinstance(op, CarriedOp)}

    @property
    def inner_sizes(self) -> set[str]:
        """The symbols that can change from one iteration to the next."""
        return {name for op in (self, *self.inner_ops) for name in op.found_sizes}

    def stack_of(self, row: Spec) -> Spec | None:
        """None if the loop cannot stack such values."""
        is_steady = all(isinstance(size, int) or size.symbols.isdisjoint(self.inner_sizes) for size in row.shape)
        return Spec((self.count, *row.shape), row.element) if is_steady and self.count is not None else None

    def takes(self, yielded: Sequence[Spec]) -> bool:
        carried = self.carried
        return len(yielded) == len(self.results) and all(
            self.fits(given, result) if number in carried else self.stack_of(given) == result
            for number, (given, result) in enumerate(zip(yielded, self.result_specs, strict=True))
        )

    def constraints(self) -> Iterator[ShapeConstraint]:
        yield at_least(self.count or 0, 0, "a loop cannot run a negative number of times")

    def verify_(self) -> None:
        super().verify_()
        specs, carried = dict(enumerate(self.result_specs)), self.carried
        for op in self.body.block.ops:
            if isinstance(op, CarriedOp) and not (
                op is carried[op.number] and op.spec == specs.get(op.number) and self.fits(op.source, op.spec)
            ):
                self.fail(f"needs one nn.carried for its result {op.number}, of that result's type")
        if self.conditional and not (0 in carried and specs[0] == Spec((), BOOL)):
            self.fail("needs a boolean scalar as its first carried value")
        if (self.count is None or str(self.count) in self.finds) != self.conditional:
            self.fail("has a count, or else a condition; with a condition, it finds its count")
        self._check_finds([self.count, *(size for number in carried for size in specs[number].shape)])


class LoopValueOp(ValueOp):
    """A value that a loop gives its region. It stands for a block argument, so that every value has an op."""

    traits = traits_def(HasBuffer(), Schedules(), MemoryWriteEffect())

    @property
    def loop(self) -> LoopOp:
        if not isinstance(holder := self.parent_op(), LoopOp):
            self.fail("stands only inside nn.loop")
        return holder

    def verify_(self) -> None:
        super().verify_()
        loop = self.loop
        if any(loop.is_ancestor(operand.owner) for operand in self.operands):
            self.fail("starts from a value outside its loop")


@irdl_op_definition
class IterationOp(LoopValueOp):
    """How many iterations came before this one."""

    name = "nn.iteration"
    output = result_def(tensor_of(I64))

    def infer(self) -> Spec:
        return Spec((), I64)


@irdl_op_definition
class CarriedOp(LoopValueOp):
    """Its operand in the first iteration, and later what the one before yielded at the place `number`."""

    name = "nn.carried"
    initial = operand_def(PLAIN)
    number = setting[int](int)


def loops_around(op: TensorOp) -> list[LoopOp]:
    """The innermost first."""
    holder = op.parent_op()
    if not isinstance(holder, RegionOp):
        return []
    return [holder, *loops_around(holder)] if isinstance(holder, LoopOp) else loops_around(holder)


def outer_values(op: TensorOp) -> list[SSAValue]:
    """Its operands, and what its regions take from around it."""
    if not isinstance(op, RegionOp):
        return list(op.operands)
    inner = set(op.inner_ops)
    return list(dict.fromkeys(x for user in (op, *op.inner_ops) for x in user.operands if x.owner not in inner))
