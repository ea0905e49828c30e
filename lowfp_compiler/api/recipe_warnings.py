"""Tells the user where a recipe cannot do what it asks for."""

from collections.abc import Iterator

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import warn
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.numerics.sites import Site, find_sites, is_quantized, precisions
from lowfp_compiler.recipes.recipe import Recipe, Summation


def warn_about(recipe: Recipe, program: Program) -> None:
    for problem in _problems(recipe, program.main):
        warn(problem)


def _problems(recipe: Recipe, graph: nn.GraphOp) -> Iterator[str]:
    choices = [recipe, *recipe.layers]
    if not any(each.weights or each.activations or each.summation != Summation() for each in choices):
        return
    sites = find_sites(graph, recipe)
    if not sites and not any(precision.summation != Summation() for precision in precisions(graph, recipe).values()):
        yield f"the recipe quantizes no layer of this model: {_why_no_sites(graph)}"
    if clipped := [site for site in sites if _loses_signs(site)]:
        yield (
            f"{clipped[0].quantizer.format} holds no negative value at {clipped[0].op.at!r}, since only the dynamic "
            "scales of an unsigned integer come with zero points; if the values can be negative, use a signed format"
        )


def _why_no_sites(graph: nn.GraphOp) -> str:
    constant, matmuls = constant_values(graph), graph.all(nn.MatmulBaseOp)
    plain = [op for op in graph.all(nn.MatmulOp) if not any(map(is_quantized, op.operands))]
    if not matmuls:
        return "it has no matmul, and no convolution but depthwise ones"
    if len(plain) < len(matmuls):
        return "its weights are quantized already, and stay as they are"
    if not any(op.spec.element is F32 for op in plain):
        return f"its matmuls are in {plain[0].spec.element}, and recipes apply to float32 and narrower floats"
    if constant.isdisjoint(x for op in plain for x in op.operands):
        return "no matmul has constant weights; a [[layers]] pattern can name the others"
    return "its patterns leave every layer wide, or its only weights are a language model's head"


def _loses_signs(site: Site) -> bool:
    how = site.quantizer
    if how.half or how.element.lowest < 0:
        return False
    is_given = how.scale is not None or how.scaling == "delayed" or site.needs_calibration
    source = nn.producer(site.value)
    while isinstance(source, nn.ViewOp) or nn.is_function(source, "copy"):
        source = nn.producer(source.operands[0])
    bound = nn.producer(source.operands[1]) if nn.is_function(source, "max") else None
    follows_relu = isinstance(bound, nn.ConstantOp) and bound.value >= 0
    return (is_given or bool(how.element.tiers)) and not follows_relu
