"""The GGUF type that a recipe gives each of a checkpoint's matrices."""

from dataclasses import replace

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.exports.checkpoints.plan import check_settings
from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.numerics.quantization import block_format_of, quantized_spec
from lowfp_compiler.numerics.sites import Site, find_sites, precisions
from lowfp_compiler.recipes.presets import PRESETS
from lowfp_compiler.recipes.recipe import Precision, Recipe
from lowfp_compiler.shapes import dims


def check_precision(precision: Precision) -> None:
    """llama.cpp rounds the activations of each quantized matrix to int8 itself, much as `+int8` does."""
    if precision.activations not in (None, PRESETS["q8_0+int8"].activations):
        raise LowfpError("a GGUF file cannot state how activations are rounded; drop all but the suffix +int8")
    check_settings(replace(precision, activations=None))


def type_of(site: Site) -> str:
    """GGUF's name for the type of a site's weights."""
    how, layer = site.quantizer, site.op.at
    if how.half:
        return how.half.name.upper()
    shape = site.op.operand_specs[site.operand].shape
    name = None if how.adaptive else block_format_of(quantized_spec(shape, how, site.block), site.summed_axis)
    if name is None or name not in TYPES:
        raise LowfpError(f"{layer!r}: GGUF has no type for {how.format} in these blocks; it has {', '.join(TYPES)}")
    if dims.multiple(depth := shape[site.summed_axis]) % TYPES[name].weights:
        fitting = [other for other, kind in TYPES.items() if dims.multiple(depth) % kind.weights == 0]
        remedy = f"give it one of {', '.join(fitting)}" if fitting else "leave it unquantized"
        raise LowfpError(
            f"{layer!r} has rows of {depth}, and {name} needs a multiple of {TYPES[name].weights}; {remedy}, "
            "or let `lowfp tune --for gguf` choose"
        )
    return name.upper()


def stored_name(site: Site) -> str:
    """The checkpoint's tensor that a site's weights are. It must have the summed axis last."""
    op, rank = nn.producer(site.value), site.op.operand_specs[site.operand].rank
    axes = list(range(rank - 2)) + ([rank - 1, rank - 2] if site.summed_axis == -2 else [rank - 2, rank - 1])
    while isinstance(op, nn.TransposeOp) or nn.is_function(op, "cast"):
        axes = [op.order[axis] for axis in axes] if isinstance(op, nn.TransposeOp) else axes
        op = nn.producer(op.operands[0])
    if not isinstance(op, nn.WeightOp) or axes != sorted(axes):
        raise LowfpError(f"{site.op.at!r} does not multiply by the rows of a stored matrix; leave it unquantized")
    return op.named


def check_site(site: Site) -> None:
    type_of(site)
    stored_name(site)


def weight_sites(graph: nn.GraphOp, recipe: Recipe) -> dict[str, Site]:
    """By layer. This refuses what a GGUF file cannot hold, which saves the user a fit."""
    for precision in (recipe, *precisions(graph, recipe).values()):
        check_precision(precision)
    sites = [site for site in find_sites(graph, recipe) if site.is_weight]
    for site in sites:
        check_site(site)
    if len(by_layer := {site.op.at: site for site in sites}) < len(sites):
        raise LowfpError("the experts of a layer differ in type; store them all in one")
    return by_layer
