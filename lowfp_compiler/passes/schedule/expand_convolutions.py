"""`expand-convolutions`: makes each convolution's patches views of its input, which its kernel reads in place."""

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import dissolve, tidy


class ExpandConvolutions(CompilerPass):
    """Convolutions that slide alike over one input then share its windows, and their rounding."""

    name = "expand-convolutions"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.QUANTIZED_OPS))
    illegal_after = (legality.CONVOLUTIONS,)

    def transform(self, program: Program) -> None:
        if convolutions := program.main.all(nn.ConvOp):
            dissolve(convolutions)
            tidy(program.main)
