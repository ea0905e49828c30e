"""Makes the three statements. One flipped rounding grows through a network, so no tolerance is put on outputs."""

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.program import Program
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.quantized import widen
from lowfp_compiler.passes.pipeline import has_reached
from lowfp_compiler.runtime.compilation import Compilation
from lowfp_compiler.verify.code_check import CodeCheck, observe
from lowfp_compiler.verify.names import named_stages
from lowfp_compiler.verify.report import Cost, Report
from lowfp_compiler.verify.rewrite_check import RewriteCheck


def verify(compilation: Compilation, inputs: dict[str, Array], full: bool) -> Report:
    executable = compilation.executable
    sizes = executable.signature.sizes(inputs)
    stages, final = named_stages(compilation.program, compilation.options)
    outputs, observed = observe(executable, final, inputs, sizes, compilation.threads)
    code = CodeCheck(stages[-1], sizes, observed, full).check(inputs, outputs)
    if len(stages) == 1:
        return Report(code, [])

    rewrites = RewriteCheck(stages[0], inputs, sizes, full)
    costs = [] if has_reached(stages[0], "apply-recipe") else _costs(stages[0], outputs, rewrites.outputs(stages[0]))
    for program in stages[1:]:
        if program.stage == "apply-recipe":
            rewrites.restart(program)
        else:
            rewrites.advance(program)
    return Report(code, rewrites.checks, costs)


@np.errstate(all="ignore")
def _costs(source: Program, outputs: dict[str, Array], reference: dict[str, Array]) -> list[Cost]:
    costs = []
    for op in source.main.all(nn.OutputOp):
        if op.role == "data":
            found, ideal = (
                widen(side[op.named], op.source.element).astype(np.float64) for side in (outputs, reference)
            )
            difference = np.where(found == ideal, 0, np.abs(found - ideal))
            relative = np.linalg.norm(difference) / np.linalg.norm(ideal[np.isfinite(ideal)]) if difference.any() else 0
            costs.append(Cost(op.named, float(relative), float(difference.max(initial=0))))
    return costs
