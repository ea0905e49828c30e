"""The ops that work through each line along one axis in order: scans and scatters."""

from collections.abc import Iterator

from xdsl.irdl import irdl_op_definition, operand_def, traits_def

from lowfp_compiler.dialects.functions import NUMBERS
from lowfp_compiler.dialects.nn.base import ValueOp
from lowfp_compiler.dialects.nn.compute import Reduction
from lowfp_compiler.dialects.nn.traits import KernelRoot
from lowfp_compiler.dialects.syntax import setting
from lowfp_compiler.dialects.types import PLAIN, computable, tensor_of
from lowfp_compiler.formats.wide import BOOL, I64, Wide
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least, broadcast_constraints
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec


class LineOp(ValueOp):
    """The result has the first operand's type. No line along `axis` depends on another."""

    axis = setting[int](int)
    traits = traits_def(KernelRoot())

    def infer(self) -> Spec:
        self.check_axis(self.axis, self.source.rank)
        return self.source


@irdl_op_definition
class ScanOp(LineOp):
    """Running sums or products, which start from the identity and take one element at a time.

    They run from the end if `reverse`. If `exclusive`, each result leaves out the element at its own place.
    """

    name = "nn.scan"
    input = operand_def(computable(NUMBERS))
    by = setting[Reduction](Reduction)
    exclusive = setting[bool](bool, False)
    reverse = setting[bool](bool, False)

    @property
    def identity(self) -> int:
        return int(self.by is Reduction.MUL)

    def infer(self) -> Spec:
        if self.by not in (Reduction.ADD, Reduction.MUL):
            self.fail(f"runs by add or mul, not {self.by}")
        return super().infer()


@irdl_op_definition
class ScatterOp(LineOp):
    """A copy of the first operand, with each update at the place along `axis` that its index names.

    On the other axes an update keeps its own place. The indices broadcast to the updates, and a negative one counts
    from the end. Updates land in ascending order: each replaces what is there, or is combined with it `by` a function.
    An index out of range is an error of the call.
    """

    name = "nn.scatter"
    input = operand_def(PLAIN)
    indices = operand_def(tensor_of(I64))
    updates = operand_def(PLAIN)
    by = setting[Reduction | None](Reduction, None)

    @property
    def can_fail(self) -> bool:
        return True

    @property
    def work(self) -> Dim:
        return self.spec.size + self.operand_specs[2].size

    def infer(self) -> Spec:
        data, indices, updates = self.operand_specs
        if not data.rank == indices.rank == updates.rank or data.element != updates.element:
            self.fail(f"cannot write {updates} into {data} at {indices}")
        if self.by and (not isinstance(data.element, Wide) or data.element.is_half or data.element is BOOL):
            self.fail(f"cannot combine {data.element} by {self.by}; cast it to a wider type")
        return super().infer()

    def constraints(self) -> Iterator[ShapeConstraint]:
        data, indices, updates = self.operand_specs
        yield from broadcast_constraints(indices.shape, updates.shape)
        for axis, (have, want) in enumerate(zip(data.shape, updates.shape, strict=True)):
            if axis == self.axis:
                yield at_least(have, dims.minimum(updates.size, 1), "an empty axis has no place for an update")
            else:
                yield at_least(have, want, "updates cannot be larger than the data on other axes")
