"""Tells the user where a recipe cannot do what it asks for."""

from collections.abc import Callable, Iterator

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.numerics.sites import (
    DEPTHWISE,
    Site,
    find_sites,
    is_depthwise,
    is_quantized,
    narrows_attention,
    precisions,
)
from lowfp_compiler.passes.pipeline import PassOptions, advance, has_reached, stage_before
from lowfp_compiler.passes.precision import smooth
from lowfp_compiler.recipes.recipe import Quantizer, Recipe, Summation

# The keys of a quantizer that only some of its other keys give a meaning: what each is for, and whether it applies.
_SCOPES: dict[str, tuple[str, Callable[[Quantizer], bool]]] = {
    "history": ("delayed scaling", lambda how: how.scaling == "delayed"),
    "margin": ("a delayed or calibrated scale", lambda how: how.scaling != "dynamic" and how.scale is None),
    "percentile": ('calibration = "percentile"', lambda how: how.calibration == "percentile"),
    "seed": ("stochastic rounding", lambda how: how.is_stochastic),
    **dict.fromkeys(
        ("scale_rule", "scale_target", "amax_floor"), ("a scale that is not given", lambda how: how.scale is None)
    ),
}


def warn_about(recipe: Recipe, program: Program) -> None:
    for problem in _problems(recipe, program.main):
        warn(problem)


def check_smoothing(recipe: Recipe, program: Program, options: PassOptions) -> None:
    """Refuses an alpha that no layer takes."""
    if not (asked := {each.smoothing for each in recipe.precisions if each.smoothing}):
        return
    if has_reached(program, "smooth"):
        if not any(op.made_by == "smooth" for op in program.main.all(nn.WeightOp)):
            raise LowfpError("this IR is past the pass smooth, so it takes no smoothing; start from an earlier stage")
        return
    plain = advance(program.copy(), options, stage_before("smooth", options))
    if unused := asked - {group.alpha for group in smooth.groups(plain.main, recipe)}:
        raise LowfpError(
            f"smoothing = {min(unused)} applies to no layer of this model: it needs a matmul of activations by "
            "constant weights, which the recipe quantizes and the model has not quantized already; drop it"
        )


def _problems(recipe: Recipe, graph: nn.GraphOp) -> Iterator[str]:
    if recipe.attention and not narrows_attention(graph, recipe):
        yield "+attn has no effect here: the model has no attention in floats that a pattern does not name"
    if not any(each.weights or each.activations or each.summation != Summation() for each in recipe.precisions):
        return
    sites, chosen = find_sites(graph, recipe), precisions(graph, recipe)
    if not sites and not any(precision.summation != Summation() for precision in chosen.values()):
        yield f"the recipe quantizes no layer of this model: {_why_no_sites(graph)}"
    if clipped := [site for site in sites if _loses_signs(site)]:
        yield (
            f"{clipped[0].quantizer.format} holds no negative value at {clipped[0].op.at!r}, since neither a given "
            "`scale` nor a float has a zero point; if the values can be negative, use a signed format"
        )
    used = [site.quantizer for site in sites]
    for key, (purpose, applies) in _SCOPES.items():
        having = [how for how in used if key in how.choices]
        if having and not any(map(applies, having)):
            yield f"`{key}` has no effect here: it is for {purpose}"
    for site in sites:
        asked = chosen[site.op].weights if site.is_weight and site.op in chosen else None
        if asked and asked.is_fitted and not site.quantizer.is_fitted:
            yield f"{site.op.at!r} is rounded to nearest, since +fit needs constant matrices with scales of their own"
            break


def _why_no_sites(graph: nn.GraphOp) -> str:
    constant, matmuls = constant_values(graph), graph.all(nn.MatmulBaseOp)
    plain = [op for op in graph.all(nn.MatmulOp) if not any(map(is_quantized, op.operands))]
    if not matmuls:
        return "it has no matmul and no convolution"
    if len(plain) < len(matmuls):
        return "its weights are quantized already, and stay as they are"
    if all(map(is_depthwise, plain)):
        return f"its only layers are depthwise convolutions; a [[layers]] pattern {DEPTHWISE!r} names those"
    if not any(op.spec.element is F32 for op in plain):
        return f"its matmuls are in {plain[0].spec.element}, and recipes apply to float32 and narrower floats"
    if constant.isdisjoint(x for op in plain for x in op.operands):
        return "no matmul has constant weights; a [[layers]] pattern can name the others"
    return "its patterns leave every layer wide, or its only weights are a language model's head"


def _loses_signs(site: Site) -> bool:
    how = site.quantizer
    if how.half or how.element.lowest < 0:
        return False
    source = nn.producer(site.value, behind=lambda op: isinstance(op, nn.ViewOp) or nn.is_function(op, "copy"))
    bound = nn.producer(source.operands[1]) if nn.is_function(source, "max") else None
    follows_relu = isinstance(bound, nn.ConstantOp) and bound.value >= 0
    return (how.scale is not None or bool(how.element.tiers)) and not follows_relu
