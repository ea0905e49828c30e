"""`expand-softmax`: spells out the mask and the softmax of causal attention."""

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import as_primitives, sweep


class ExpandSoftmax(CompilerPass):
    """The attention itself stays whole, so that `form-kernels` makes it one kernel."""

    name = "expand-softmax"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.OPEN_SUMS))
    illegal_after = (legality.SOFTMAXES,)

    def transform(self, program: Program) -> None:
        sweep(program.main, nn.SoftmaxOp, lambda builder, op: as_primitives(op, *builder.operands(op)))
