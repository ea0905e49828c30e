"""Estimates which layers cause a recipe's error, as `tune` does: a layer's own error times its gain."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from lowfp_compiler.dialects import nn
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.numerics.sites import Site, precisions
from lowfp_compiler.recipes.recipe import Precision, Recipe
from lowfp_compiler.tuning.sensitivity import Layers, NoLayers, TuningConstraints
from lowfp_compiler.tuning.subject import ModelUnderTest

# The model runs once for each layer, so a language model reads only this many tokens.
MOST_TOKENS = 48


def error_shares(subject: ModelUnderTest, recipes: Mapping[str, Recipe]) -> dict[str, dict[str, float]]:
    """For each recipe, the share of its error that each layer with rounded weights causes, the largest first."""
    if subject.is_language_model:
        subject = subject.on([decoder_feeds(subject.feeds[0]["ids"][:MOST_TOKENS])])
    distinct = dict.fromkeys(_for_one_layer(each) for recipe in recipes.values() for each in recipe.precisions)
    candidates = {str(number): each for number, each in enumerate(distinct) if each.weights}

    @cache
    def chosen(graph: nn.GraphOp, name: str) -> dict[nn.TensorOp, Precision]:
        return {op: _for_one_layer(each) for op, each in precisions(graph, recipes[name]).items()}

    def precision_of(site: Site, name: str) -> Precision | None:
        return chosen(nn.graph_of(site.op), name).get(site.op)

    def is_used(site: Site, precision: Precision) -> bool:
        return any(precision_of(site, name) == precision for name in recipes)

    try:
        layers = Layers(subject, candidates, TuningConstraints(is_used))
    except NoLayers:
        return {name: {} for name in recipes}
    choices, shares = layers.measure(), {}
    for name in recipes:
        costs = {
            sites[0].op.at or unit[0]: choice.cost
            for unit, sites in layers.units.items()
            for choice in choices[unit][1:]
            if candidates[choice.candidate] == precision_of(sites[0], name) and choice.cost > 0
        }
        shares[name] = {layer: costs[layer] / sum(costs.values()) for layer in sorted(costs, key=lambda x: -costs[x])}
    return shares


def _for_one_layer(precision: Precision) -> Precision:
    """What a layer can be tried in on its own. A fitted taper counts as the format that it starts from."""
    weights = precision.weights and replace(precision.weights, adaptive=False)
    return Precision(weights, precision.activations)
