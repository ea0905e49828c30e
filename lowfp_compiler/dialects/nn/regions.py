"""Ops that hold other ops in regions. Those see the values around them, and yield the op's results."""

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
    def holder(self) -> "RegionOp":
        if not isinstance(holder := self.parent_op(), RegionOp):
            self.fail("ends only a region of an op such as nn.if")
        return holder

    def verify_(self) -> None:
        super().verify_()
        if self.operand_types != self.holder.result_types:
            self.fail(f"must give values of the types that its {self.holder.name} has")


class RegionOp(TensorOp):
    outputs = var_result_def(PLAIN)
    traits = traits_def(RecursiveMemoryEffect())

    @classmethod
    def empty(cls, *operands: SSAValue) -> Self:
        regions = [Region(Block([YieldOp.create()])) for _ in cls.get_irdl_definition().regions]
        return cls.create(operands=operands, regions=regions)

    @property
    def yields(self) -> list[YieldOp]:
        ends = [end for region in self.regions if isinstance(end := region.block.last_op, YieldOp)]
        if len(ends) != len(self.regions):
            self.fail("needs an nn.yield at the end of each region")
        return ends

    @property
    def reads(self) -> Sequence[SSAValue]:
        return [*self.operands, *(value for end in self.yields for value in end.operands)]

    def add_result(self, choices: Sequence[SSAValue]) -> SSAValue:
        """`choices` has its value for each region."""
        for end, value in zip(self.yields, choices, strict=True):
            end.operands = [*end.operands, value]
        self.results = SSAValues((*self.results, OpResult(choices[0].type, self, len(self.results))))
        return self.results[-1]

    def verify_(self) -> None:
        super().verify_()
        if not self.yields or any(region.block.args for region in self.regions):
            self.fail("has regions that take no arguments")


@irdl_op_definition
class IfOp(RegionOp):
    """Runs its first region if a scalar is true, and otherwise its second."""

    name = "nn.if"
    condition = operand_def(tensor_of(BOOL))
    then_region = region_def("single_block")
    else_region = region_def("single_block")
    traits = traits_def(HasBuffer(), Schedules())

    def branch(self, is_true: bool) -> Block:
        return self.regions[not is_true].block

    def verify_(self) -> None:
        super().verify_()
        if self.source.rank:
            self.fail("takes one scalar")


class CompositeOp(RegionOp):
    """A layer that stays whole until scheduling. Its one region runs once, and says how the layer rounds and sums.

    Its first result is the layer's. Others pass on what a recipe records inside, such as a count of overflows.
    """

    body = region_def("single_block")

    @property
    def steps(self) -> list[TensorOp]:
        """The ops of its region, without the yield."""
        return [op for op in self.body.block.ops if isinstance(op, TensorOp)][:-1]

    def drop_first_result(self) -> None:
        self.yields[0].operands, self.results = self.yields[0].operands[1:], SSAValues(self.results[1:])
        for result in self.results:
            result.index -= 1

    def verify_(self) -> None:
        super().verify_()
        if not self.results or any(op.regions for op in self.steps):
            self.fail("gives a result, and holds no op with regions")
