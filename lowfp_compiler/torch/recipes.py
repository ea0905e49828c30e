"""Fits a recipe for a whole module to one of Dynamo's graphs, which may hold only some of its layers."""

from collections.abc import Iterable
from dataclasses import replace

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, unknown_pattern
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.numerics.sites import narrows_attention, precisions
from lowfp_compiler.recipes.recipe import Override, Recipe, Summation
from lowfp_compiler.torch.paths import Paths


def check_patterns(recipe: Recipe, paths: Paths) -> None:
    """A pattern may miss a piece, but not the whole module."""
    known = paths.known
    for layer in recipe.layers:
        if not layer.fits(known):
            raise unknown_pattern(layer.match, known)


def recipe_for(graph: nn.GraphOp, recipe: Recipe, paths: Paths) -> Recipe:
    present = dict.fromkeys(op.at for op in graph.all(nn.MatmulOp) + graph.all(nn.GatherOp))
    layers = [each for layer in recipe.layers for each in _with_aliases(layer, present, paths) if _fits(graph, each)]
    fitted = replace(recipe, layers=tuple(layers))
    fitted = fitted if narrows_attention(graph, fitted) else replace(fitted, attention=None)
    chosen = precisions(graph, fitted).values()
    is_idle = not any(each.weights or each.activations or each.summation != Summation() for each in chosen)
    # A piece with nothing to quantize deserves no warning, unless the type of its matmuls is the reason.
    if is_idle and all(op.spec.element is F32 for op in graph.all(nn.MatmulOp)):
        return Recipe(kv_cache=recipe.kv_cache, attention=fitted.attention)
    return fitted


def _with_aliases(layer: Override, present: Iterable[str], paths: Paths) -> list[Override]:
    """Dynamo knows a shared module or weight by only one of its paths."""
    shared = [path for path in present if not layer.fits([path]) and layer.fits(paths.aliases(path))]
    return [layer, *(replace(layer, match=path) for path in shared)]


def _fits(graph: nn.GraphOp, layer: Override) -> bool:
    try:
        precisions(graph, Recipe(layers=(layer,)))
    except LowfpError:
        return False
    return True
