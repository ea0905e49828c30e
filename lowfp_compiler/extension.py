"""The names that a pass of one's own is written with. `compile(..., passes={"after-STAGE": MyPass()})` runs it.

class CancelNegations(CompilerPass):
    name = "cancel-negations"

    def transform(self, program):
        sweep(program.main, nn.FUNCTION_OPS["neg"], self.cancel)
        tidy(program.main)

    def cancel(self, builder, op):
        (x,) = builder.operands(op)
        return x.operands[0] if nn.is_function(x.op, "neg") else None
"""

from lowfp_compiler.dialects import lowfp as lowfp_ops
from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass, Illegal
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import TensorRewrite, apply_pattern, backward_slice, constant_values, sweep, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.pipeline import STAGES

__all__ = [
    "STAGES",
    "Builder",
    "CompilerPass",
    "Illegal",
    "Program",
    "Tensor",
    "TensorRewrite",
    "apply_pattern",
    "backward_slice",
    "constant_values",
    "lowfp_ops",
    "nn",
    "sweep",
    "tidy",
]
