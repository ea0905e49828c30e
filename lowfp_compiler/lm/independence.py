"""Whether a recipe keeps each token's result independent of the other tokens of its call."""

from lowfp_compiler.recipes.recipe import DEFAULT_PROMOTION, Quantizer, Recipe, Summation


def is_batch_invariant(recipe: Recipe, layers: int) -> bool:
    """Whether sequences that share a call get the bits that they get alone."""
    if any(each.activations and _spans_rows(each.activations) for each in recipe.precisions):
        return False
    return not any(changes_attention(recipe, f"model.layers.{number}.self_attn") for number in range(layers))


def changes_attention(recipe: Recipe, layer: str) -> bool:
    """Whether the precision of attention's own matmuls may let masked tokens affect their bits."""
    if (override := recipe.override_for([layer])) is not None:
        return (override.weights, override.activations, override.summation) != (None, None, Summation())
    # The recipe applies to those matmuls only because a quantized cache counts as their weights.
    if recipe.kv_cache is None or recipe.summation.takes_bare_elements:
        return False
    how = recipe.activations
    if recipe.summation != Summation():
        return True
    if how is None or how.half:
        return False
    block = None if how.follows_weights else how.block_for(1)[1]
    return how.is_unsigned_integer or DEFAULT_PROMOTION % (block or 1) != 0


def _spans_rows(how: Quantizer) -> bool:
    if how.half:
        return False
    if how.is_stochastic or how.has_global_scale or how.scaling == "delayed":
        return True
    return how.scaling == "dynamic" and not how.follows_weights and how.block_for(1)[0] != 1
