"""`smooth`: moves the activations' outliers into the weights (SmoothQuant, arXiv 2211.10438)."""

from collections import defaultdict
from dataclasses import dataclass

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.numerics.sites import SMOOTHING, is_quantized, precisions
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import find_recipe
from lowfp_compiler.shapes.spec import Spec


@dataclass(frozen=True)
class Smooth(CompilerPass):
    """x @ w becomes (x / s) @ (s * w), with a factor for each k. The factors are weights that calibration supplies."""

    name = "smooth"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)
    recipe: str | None = None

    def transform(self, program: Program) -> None:
        graph = program.main
        builder = Builder(graph)
        for group in groups(graph, find_recipe(self.recipe)):
            first = group.matmuls[0]
            builder.anchor, builder.layer_name = first, first.at
            factors = builder.emit(nn.WeightOp, spec=Spec(first.source.shape[-1:], F32), named=group.factors)
            smoothed = builder.operands(first)[0] / factors
            for matmul in group.matmuls:
                builder.anchor, builder.layer_name = matmul, matmul.at
                matmul.operands[1] = (builder.operands(matmul)[1] * factors.unsqueeze(1)).value
                matmul.operands[0] = smoothed.value


@dataclass(frozen=True)
class SmoothingGroup:
    """Layers with one input share their factors, so that the input is still quantized only once."""

    factors: str
    alpha: float
    matmuls: list[nn.MatmulOp]


def groups(graph: nn.GraphOp, recipe: Recipe) -> list[SmoothingGroup]:
    if not any(precision.smoothing for precision in recipe.precisions):
        return []
    constant, found = constant_values(graph), defaultdict(list)
    for op, precision in precisions(graph, recipe).items():
        is_layer = isinstance(op, nn.MatmulOp) and [x in constant for x in op.operands[:2]] == [False, True]
        is_open = (precision.weights or precision.activations) and not any(map(is_quantized, op.operands))
        if isinstance(op, nn.MatmulOp) and precision.smoothing and is_layer and is_open:
            found[op.operands[0], precision.smoothing].append(op)
    return [SmoothingGroup(f"{SMOOTHING} {n}", alpha, ops) for n, ((_, alpha), ops) in enumerate(found.items())]
