"""Control flow: ops that hold other ops in regions. Those see the values around them, and yield the op's results."""

from collections.abc import Sequence
from typing import Self

from xdsl.ir import Block, OpResult, Region, SSAValue, SSAValues
from xdsl.irdl import irdl_op_definition, operand_def, region_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import IsTerminator, NoMemoryEffect, RecursiveMemoryEffect

from lowfp_compiler.dialects.nn.base import TensorOp
from lowfp_compiler.dialects.nn.traits import HasBuffer, Schedules
from lowfp_compiler.dialects.types import PLAIN, tensor_of
from lowfp_compiler.formats.wide import BOOL


@irdl_op_definition
class YieldOp(TensorOp):
    """Ends a region. Its operands become the results of the op that holds it."""

    name = "nn.yield"
    values = var_operand_def(PLAIN)
    traits = traits_def(IsTerminator(), NoMemoryEffect(), Schedules())

    @property
    def holder(self) -> "IfOp":
        if not isinstance(holder := self.parent_op(), IfOp):
            self.fail("ends only a branch of nn.if")
        return holder

    def verify_(self) -> None:
        super().verify_()
        if self.operand_types != self.holder.result_types:
            self.fail("must give values of the types that its nn.if has")


@irdl_op_definition
class IfOp(TensorOp):
    """Runs its first region if a scalar is true, and otherwise its second."""

    name = "nn.if"
    condition = operand_def(tensor_of(BOOL))
    outputs = var_result_def(PLAIN)
    then_region = region_def("single_block")
    else_region = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect(), HasBuffer(), Schedules())

    @classmethod
    def empty(cls, condition: SSAValue) -> Self:
        return cls.create(operands=[condition], regions=[Region(Block([YieldOp.create()])) for _ in range(2)])

    @property
    def yields(self) -> list[YieldOp]:
        ends = [end for region in self.regions if isinstance(end := region.block.last_op, YieldOp)]
        if len(ends) != 2:
            self.fail("needs an nn.yield at the end of each branch")
        return ends

    @property
    def reads(self) -> Sequence[SSAValue]:
        return [self.condition, *(value for end in self.yields for value in end.operands)]

    def branch(self, is_true: bool) -> Block:
        return self.regions[not is_true].block

    def add_result(self, choices: Sequence[SSAValue]) -> SSAValue:
        """`choices` has its value for each branch."""
        for end, value in zip(self.yields, choices, strict=True):
            end.operands = [*end.operands, value]
        self.results = SSAValues((*self.results, OpResult(choices[0].type, self, len(self.results))))
        return self.results[-1]

    def verify_(self) -> None:
        super().verify_()
        if self.source.rank or not self.yields or any(region.block.args for region in self.regions):
            self.fail("takes one scalar, and its branches take no arguments")
