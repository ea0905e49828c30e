"""`count-overflows`: makes each fixed-point sum that can overflow report how many of its results did."""

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.wide import I64
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.numerics.sum_bounds import LONGEST_DEPTH, SumBounds
from lowfp_compiler.shapes.spec import Role


class CountOverflows(CompilerPass):
    """The matmul is done again in a register that turns into NaN when it overflows. The count is an output.

    The output's name is a number, a space, and the layer's name.
    """

    name = "count-overflows"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.OPEN_SUMS))

    def transform(self, program: Program) -> None:
        builder = Builder(program.main)
        for number, op in enumerate(filter(_may_overflow, program.main.all(lowfp.ScaledMatmulOp))):
            builder.move_to(op)
            settings = op.settings | {"accumulate": op.accumulator.with_overflow("nan"), "because": ""}
            flagged = builder.emit(lowfp.ScaledMatmulOp, *builder.operands(op), spec=op.spec, **settings)
            builder.output(f"{number} {op.at}", flagged.is_nan().cast(I64).sum(keepdims=False), Role.OVERFLOWS)


def _may_overflow(op: lowfp.ScaledMatmulOp) -> bool:
    depth = op.depth if isinstance(op.depth, int) else LONGEST_DEPTH
    return op.accumulator.is_fixed_point and SumBounds(op, depth, op.accumulator, op.interval).may_leave_range
