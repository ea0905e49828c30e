"""Routers, which choose each token's experts and weigh them."""

import numpy as np

from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, times, width_of
from lowfp_compiler.lm.families.description import Experts, GroupedRouter, SoftmaxRouter


def route(context: Context, name: str, x: Tensor, how: Experts) -> tuple[Tensor, Tensor]:
    """The chosen experts' numbers and weights, each [sequences, each, chosen]."""
    router = how.router
    with context.graph.layer(name):
        module = name.rpartition(".")[0]
        if isinstance(router, SoftmaxRouter) and router.has_own_norm:
            x = context.bare_norm(x) * context.weights.vector(f"{module}.scale", width_of(x)) * width_of(x) ** -0.5
        logits = context.weights.linear(name, x, how.count)
        if isinstance(router, GroupedRouter):
            scores = composites.sigmoid(logits)
            corrected = context.plus_vector(f"{name}.e_score_correction_bias", scores)
            experts = _in_best_groups(corrected, router).top_k(how.chosen)
            weights = _at(scores, experts)
            # The tiny term keeps scores that all underflowed from giving NaN.
            weights = weights / (weights.sum(-1) + 1e-20) if router.normalizes else weights
            return experts, times(weights, router.scale)
        logits = context.plus_vector(f"{name}.bias", logits) if router.is_biased else logits
        experts = logits.top_k(how.chosen)
        if router.normalizes:
            weights = composites.softmax(_at(logits, experts))
            if router.has_own_norm:
                weights = weights * context.weights.vector(f"{module}.per_expert_scale", how.count).gather(experts)
            return experts, weights
        # Gathering before the softmax's last step, rather than after, makes it all one kernel.
        largest = logits.max(-1)
        return experts, (_at(logits, experts) - largest).exp() / (logits - largest).exp().sum(-1)


def _in_best_groups(scores: Tensor, router: GroupedRouter) -> Tensor:
    """The scores, with minus infinity outside the chosen groups. A group counts as the sum of its two best scores."""
    if router.chosen_groups == router.groups:
        return scores
    grouped = scores.reshape(*scores.shape[:-1], router.groups, width_of(scores) // router.groups)
    best = _at(grouped, grouped.top_k(2)).sum(-1, keepdims=False).top_k(router.chosen_groups)
    is_chosen = scores.builder.iota(router.groups).unsqueeze(1).eq(best.unsqueeze(-2)).max(-1)
    return is_chosen.select(grouped, -np.inf).reshape(*scores.shape)


def _at(values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(indices, -1, pointwise=True)
