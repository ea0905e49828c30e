"""`apply-recipe`: writes a recipe into the graph. No later pass adds, drops or moves a quantization."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.program import main_graph
from lowfp_compiler.dialects.tensor import Tensor
from lowfp_compiler.dialects.types import Block, Spec
from lowfp_compiler.formats.recipe import Quantizer
from lowfp_compiler.formats.recipe_file import find_recipe
from lowfp_compiler.formats.rounding import random_key
from lowfp_compiler.formats.wide import F32, U64, Wide
from lowfp_compiler.passes import layers
from lowfp_compiler.passes.rewriting import tidy


@dataclass(frozen=True)
class ApplyRecipe(ModulePass):
    """`recipe` is a preset, a file or a recipe's JSON. `amax` has a calibrated value for each static site."""

    name = "apply-recipe"

    recipe: str | None = None
    amax: tuple[float, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph, recipe = main_graph(op), find_recipe(self.recipe)
        for matmul, precision in layers.precisions(graph, recipe).items():
            if isinstance(matmul, nn.MatmulOp):
                summation = precision.summation
                matmul.accumulate, matmul.exact = summation.accumulator, summation.exact
                matmul.promote_every = None if summation.promote_every == "auto" else summation.promote_every or "never"
                matmul.max_error = summation.max_error and float(summation.max_error)

        builder, calibrated = Builder(graph), iter(self.amax)
        shared: dict[object, Tensor] = {}
        for number, site in enumerate(layers.sites(graph, recipe)):
            builder.anchor, builder.layer_name = site.op, site.op.at
            x = builder.operands(site.op)[site.operand]
            amax = next(calibrated, None) if site.needs_calibration else None
            if site.needs_calibration and amax is None:
                raise builder.error("static scales need `calibration` inputs, or a `scale` in the recipe")
            block = _block(site, x.rank)
            key = (x.value, site.quantizer, block)
            if key not in shared:
                shared[key] = _quantize(x, site, block, amax, number).dequantize().cast(x.element)
            site.op.operands[site.operand] = shared[key].value
        tidy(graph)


def _block(site: layers.Site, rank: int) -> Block:
    block = site.quantizer.block_for(0 if site.is_weight else 1)
    along_k, across = block if site.is_weight else block[::-1]
    batch = (1 if across else None,) * (rank - 2)
    return (*batch, across, along_k) if site.summed_axis == -1 else (*batch, along_k, across)


def _quantize(x: Tensor, site: layers.Site, block: Block, amax: float | None, number: int) -> Tensor:
    builder, how = x.builder, site.quantizer
    given = {}
    if how.scale is not None:
        given["scales"] = _data(builder, float(how.scale), F32).cast(how.scale_element).with_rank(x.rank)
    elif amax is not None:
        given["scales"] = _scale_for(_data(builder, amax, F32), how, x.rank)
    elif how.scaling == "delayed":
        given["scales"] = _scale_for(_delayed_amax(x, how, f"amax history {number}"), how, x.rank)
    key = _data(builder, random_key(how.seed or 0, number), U64) if how.round.mode == "stochastic" else None
    return builder.quantize(x, how, block, given, key)


def _data(builder: Builder, value: float, element: Wide) -> Tensor:
    return builder.emit(nn.ConstantOp, spec=Spec((), element), value=value, data=True)


def _scale_for(amax: Tensor, how: Quantizer, rank: int) -> Tensor:
    """The scale that the quantizer's rule gives a tensor whose largest magnitude is `amax`, with the margin."""
    builder = amax.builder
    key = builder.constant(0, U64) if how.round.mode == "stochastic" else None
    largest = (amax * how.margin).reshape(*(1,) * rank)
    return builder.quantize(largest, how, (None,) * rank, key=key).parts()["scales"]


def _delayed_amax(x: Tensor, how: Quantizer, name: str) -> Tensor:
    """The largest amax of earlier calls, or this call's while there is none. Infinity and NaN are not recorded."""
    builder = x.builder
    history = builder.input(name, (how.history,), F32, role="state")
    current = abs(x.widened()).max().reshape(1).maximum(0)
    recorded = (current <= F32.largest).select(current, 0)
    builder.output(name, builder.concat([history.slice(0, 1, how.history - 1), recorded], 0), role="state")
    earlier = history.max()
    return (earlier > 0).select(earlier, current)
