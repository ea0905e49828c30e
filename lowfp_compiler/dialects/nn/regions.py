"""Ops that hold other ops in regions. Those see the values around them, and yield the op's results."""

from collections.abc import Sequence
from typing import Self

from xdsl.ir import Block, OpResult, Region, SSAValue, SSAValues
from xdsl.irdl import irdl_op_definition, region_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import IsTerminator, NoMemoryEffect, RecursiveMemoryEffect

from lowfp_compiler.dialects.nn.base import TensorOp
from lowfp_compiler.dialects.nn.traits import Schedules
from lowfp_compiler.dialects.types import PLAIN, spec_of, type_of
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Spec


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
        # xDSL verifies a region before the op that holds it.
        self.holder.check_settings()
        if not self.holder.takes(self.operand_specs):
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

    @property
    def result_specs(self) -> list[Spec]:
        return list(map(spec_of, self.results))

    @property
    def symbols(self) -> set[str]:
        return super().symbols | dims.symbols(*(size for spec in self.result_specs for size in spec.shape))

    @property
    def inner_ops(self) -> list[TensorOp]:
        """All that its regions hold, at any depth."""
        return [op for region in self.regions for op in region.walk() if isinstance(op, TensorOp)]

    def takes(self, yielded: Sequence[Spec]) -> bool:
        return list(yielded) == self.result_specs

    def add_result(self, choices: Sequence[SSAValue], spec: Spec | None = None) -> SSAValue:
        """`choices` has its value for each region."""
        for end, value in zip(self.yields, choices, strict=True):
            end.operands = [*end.operands, value]
        self.results = SSAValues(
            (*self.results, OpResult(type_of(spec or spec_of(choices[0])), self, len(self.results)))
        )
        return self.results[-1]

    def verify_(self) -> None:
        super().verify_()
        if not self.yields or any(region.block.args for region in self.regions):
            self.fail("has regions that take no arguments")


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
