"""`smooth`: moves the activations' outliers into the weights (SmoothQuant, arXiv 2211.10438)."""

from collections import defaultdict

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, scope_of, value_key
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.sites import is_quantized, precisions
from lowfp_compiler.passes.precision.measurements import MeasuringPass, SmoothingGroup
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import find_recipe
from lowfp_compiler.shapes.spec import Spec


class Smooth(MeasuringPass):
    """x @ w becomes (x / s) @ (s * w), with a factor for each k. The factors are new weights."""

    name = "smooth"

    def transform(self, program: Program) -> None:
        builder, found = Builder(program.main), groups(program.main, find_recipe(self.recipe))
        names = [f"smoothing factors {number}" for number in range(len(found))]
        if found and self.measurements:
            arrays = self.measurements.smoothing_factors(program, found)
            program.weights = program.weights | dict(zip(names, arrays, strict=True))
        for name, group in zip(names, found, strict=True):
            first = group.matmuls[0]
            builder.move_to(first)
            factors = builder.emit(nn.WeightOp, spec=Spec(first.source.shape[-1:], F32), named=name, made_by=self.name)
            smoothed: dict[SSAValue, Tensor] = {}
            for matmul in group.matmuls:
                builder.move_to(matmul)
                x, weights, *_ = builder.operands(matmul)
                if x.value not in smoothed:
                    smoothed[x.value] = x / factors
                matmul.operands[0], matmul.operands[1] = smoothed[x.value].value, (weights * factors.unsqueeze(1)).value


def groups(graph: nn.GraphOp, recipe: Recipe) -> list[SmoothingGroup]:
    if not any(precision.smoothing for precision in recipe.precisions):
        return []
    constant, found = constant_values(graph), defaultdict(list)
    for op, precision in precisions(graph, recipe).items():
        is_layer = isinstance(op, nn.MatmulOp) and [x in constant for x in op.operands[:2]] == [False, True]
        is_open = (precision.weights or precision.activations) and not any(map(is_quantized, op.operands))
        if isinstance(op, nn.MatmulOp) and precision.smoothing and is_layer and is_open:
            found[value_key(op.operands[0]), scope_of(op), precision.smoothing].append(op)
    return [SmoothingGroup(alpha, ops) for (*_, alpha), ops in found.items()]
