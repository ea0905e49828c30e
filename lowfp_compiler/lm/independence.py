"""Whether a recipe keeps each token's result independent of the other tokens of its call."""

from lowfp_compiler.recipes.recipe import Quantizer, Recipe, Summation

_UNCHANGED = None, None, Summation()


def ties_rows(recipe: Recipe, layers: int) -> bool:
    """Whether sequences that share a call could get other bits than they get alone."""
    precisions = [recipe, *recipe.layers, *([recipe.embeddings] if recipe.embeddings else [])]
    if any(each.activations and _spans_rows(each.activations) for each in precisions):
        return True
    return any(changes_attention(recipe, f"model.layers.{number}.self_attn") for number in range(layers))


def changes_attention(recipe: Recipe, layer: str) -> bool:
    """Whether a pattern sets the precision of attention's own matmuls. Masked tokens may then affect their bits."""
    override = recipe.override_for([layer])
    return override is not None and (override.weights, override.activations, override.summation) != _UNCHANGED


def _spans_rows(how: Quantizer) -> bool:
    if how.half:
        return False
    if how.is_stochastic or how.has_global_scale or how.scaling == "delayed":
        return True
    return how.scaling == "dynamic" and not how.follows_weights and how.block_for(1)[0] != 1
