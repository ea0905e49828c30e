"""Graphs, their inputs, outputs and constants, and calls to kernels."""

from collections.abc import Iterator
from typing import Any, Self, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, region_def, result_def, traits_def, var_operand_def
from xdsl.traits import IsolatedFromAbove, MemoryWriteEffect, NoTerminator

from lowfp_compiler.dialects.nn.base import TensorOp, ValueOp
from lowfp_compiler.dialects.nn.traits import HasBuffer, Schedules
from lowfp_compiler.dialects.syntax import Op, setting
from lowfp_compiler.dialects.types import PLAIN, tensor_of
from lowfp_compiler.formats.wide import I64, Wide
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint
from lowfp_compiler.shapes.dims import Dim, Expr
from lowfp_compiler.shapes.spec import Role, Spec

DIM = (int, Expr)
OpT = TypeVar("OpT", bound=TensorOp)


class SourceOp(ValueOp):
    def infer(self) -> Spec:
        return Spec(self.spec.shape, self.spec.element)


@irdl_op_definition
class InputOp(SourceOp):
    """An input of the graph. Recipes treat a `trained` state as a weight.

    A cache with a `window` may lose the tokens before the last so many: attention masks those.
    """

    name = "nn.input"
    # Callers pass every input, so an unused one must not count as dead.
    traits = traits_def(HasBuffer(), Schedules(), MemoryWriteEffect())
    named = setting[str](str)
    role = setting[Role](Role, Role.DATA)
    trained = setting[bool](bool, False)
    window = setting[int | None](int, None)

    def infer(self) -> Spec:
        return Spec((), I64) if self.role == Role.SIZE else super().infer()


@irdl_op_definition
class OutputOp(TensorOp):
    name = "nn.output"
    input = operand_def(PLAIN)
    traits = traits_def(Schedules())
    named = setting[str](str)
    role = setting[Role](Role, Role.DATA)


@irdl_op_definition
class WeightOp(SourceOp):
    """A constant whose data is outside the IR. `plan-memory` sets its byte `offset` in the block of weights.

    A `frozen` one is no parameter, and training leaves it alone. `made_by` names the stage that made or changed it.
    """

    name = "nn.weight"
    traits = traits_def(HasBuffer(), Schedules())
    named = setting[str](str)
    offset = setting[int | None](int, None)
    frozen = setting[bool](bool, False)
    made_by = setting[str](str, "")

    def infer(self) -> Spec:
        if dims.symbols(*self.spec.shape):
            self.fail("cannot have a symbolic shape")
        return super().infer()


@irdl_op_definition
class ConstantOp(SourceOp):
    """A scalar. If `data` is set, kernels take it as an argument, so layers that differ only in it share code."""

    name = "nn.constant"
    value = setting[float]((int, float))
    data = setting[bool](bool, False)

    def infer(self) -> Spec:
        element = self.spec.element
        if not isinstance(element, Wide) or element.is_half:
            self.fail(f"cannot be {element}; cast a wider constant")
        if not element.is_float:
            low, high = (element.lowest, element.largest) if element.is_integer else (0, 1)
            if not isinstance(self.value, int) or not low <= self.value <= high:
                self.fail(f"{self.value} is no {element}")
        return Spec((), element)


@irdl_op_definition
class SizeOp(SourceOp):
    """The value of a symbolic size, as a scalar tensor."""

    name = "nn.size"
    output = result_def(tensor_of(I64))
    value = setting[Dim](DIM)

    def infer(self) -> Spec:
        return Spec((), I64)


@irdl_op_definition
class IotaOp(SourceOp):
    """0, 1, 2, ..."""

    name = "nn.iota"
    output = result_def(tensor_of(I64))

    def infer(self) -> Spec:
        if self.spec.rank != 1:
            self.fail("has one axis")
        return Spec(self.spec.shape, I64)


@irdl_op_definition
class RequireOp(TensorOp):
    """A constraint on dimensions that no remaining op implies."""

    name = "nn.require"
    traits = traits_def(Schedules())
    that = setting[tuple[Dim, str, Dim]](tuple, each=(*DIM, str))
    because = setting[str](str)

    def constraints(self) -> Iterator[ShapeConstraint]:
        match self.that:
            case (int() | Expr(), "equals" | "at-least", int() | Expr()):
                yield ShapeConstraint(*self.that, self.because)
            case _:
                self.fail("compares two sizes with equals or at-least")


@irdl_op_definition
class GraphOp(Op):
    """Tensor ops in the order that they run: the model, the preparation of its weights, or one kernel.

    `plan-memory` sets `slots`, the byte size of each arena slot. `lower` sets `scratch`, each worker's bytes of scratch
    memory, and a kernel's `plan`, a summary of its loops for profiles.
    """

    name = "nn.graph"
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator())
    named = setting[str](str)
    slots = setting[tuple[Dim, ...]](tuple, (), each=DIM)
    scratch = setting[Dim](DIM, 0)
    plan = setting[str](str, "")

    @classmethod
    def empty(cls, name: str) -> Self:
        return cls.create(regions=[Region(Block())]).configure({"named": name})

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def ops(self) -> list[TensorOp]:
        return self.all(TensorOp)

    @property
    def data_outputs(self) -> dict[str, SSAValue]:
        """What a caller gets back, by name. That leaves out state, and counts of overflows."""
        return {op.named: op.input for op in self.all(OutputOp) if op.role == Role.DATA}

    @property
    def finders(self) -> dict[str, TensorOp]:
        """The op that finds each size that data decides."""
        return {name: op for op in self.ops for name in op.found_sizes}

    def all(self, kind: type[OpT]) -> list[OpT]:
        """In order. The ops in a region come before the op that holds them, so each value comes before its uses."""
        found: list[Any] = []
        matches: dict[type, bool] = {}

        def search(block: Block) -> None:
            # xDSL's iterator and `isinstance` would take three times as long.
            op = block.first_op
            while op is not None:
                for region in op.regions:
                    search(region.block)
                if type(op) not in matches:
                    matches[type(op)] = isinstance(op, kind)
                if matches[type(op)]:
                    found.append(op)
                op = op.next_op

        search(self.block)
        return found

    def verify_(self) -> None:
        super().verify_()
        self._check_block(self.block, set())
        for ports in (self.all(InputOp), self.all(OutputOp)):
            if len({op.named for op in ports}) != len(ports):
                self.fail("has two inputs, or two outputs, of one name")
            if any(op.parent is not self.block for op in ports):
                self.fail("cannot have an input or an output inside a region")

    def _check_block(self, block: Block, defined: set[object]) -> None:
        for op in block.ops:
            if not isinstance(op, TensorOp):
                self.fail(f"holds tensor ops only, not {op.name}")
            if not defined.issuperset(op.operands):
                self.fail(f"uses a value in {op.name} before defining it")
            for region in op.regions:
                self._check_block(region.block, set(defined))
            defined.update(op.results)


@irdl_op_definition
class CallOp(ValueOp):
    """Runs a kernel. Its result lies in the arena at `slot`, unless it is an output or updates state.

    `checks` names the layer of each of the kernel's ops that can fail.
    """

    name = "nn.call"
    arguments = var_operand_def(PLAIN)
    traits = traits_def(Schedules(), MemoryWriteEffect())
    kernel = setting[str](str)
    slot = setting[int | None](int, None)
    checks = setting[tuple[str, ...]](tuple, (), each=str)

    def verify_(self) -> None:
        super().verify_()
        module = self.get_toplevel_object()
        kernel = graphs(module).get(self.kernel) if isinstance(module, ModuleOp) else None
        if kernel is None:
            self.fail(f"names no kernel: {self.kernel!r}")
        takes, gives = [op.spec for op in kernel.all(InputOp)], [op.source for op in kernel.all(OutputOp)]
        if takes != self.operand_specs or gives != [self.spec]:
            self.fail(f"does not match the inputs and output of {self.kernel}")


def graphs(module: ModuleOp) -> dict[str, GraphOp]:
    return {op.named: op for op in module.ops if isinstance(op, GraphOp)}


def graph_of(op: TensorOp) -> GraphOp:
    holder = op.parent_op()
    while not isinstance(holder, GraphOp):
        assert holder is not None
        holder = holder.parent_op()
    return holder
