"""The mix of precisions with the least error for a size."""

from collections.abc import Mapping
from dataclasses import replace

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.recipes.recipe import Precision
from lowfp_compiler.tuning.result import Plan, Tuning, measured
from lowfp_compiler.tuning.search import improved
from lowfp_compiler.tuning.sensitivity import Layers, TuningConstraints
from lowfp_compiler.tuning.subject import ModelUnderTest


def tune_for_size(
    search: ModelUnderTest,
    held_out: ModelUnderTest,
    bits: float,
    candidates: Mapping[str, Precision],
    purpose: TuningConstraints,
) -> Tuning:
    """`bits` is the mean over all the model's weights, with their scales and the layers that stay wide."""
    layers = Layers(search, candidates, replace(purpose, ties_tables=True))
    return measured(plan_for_size(layers, bits), layers, held_out, None)


def plan_for_size(layers: Layers, bits: float) -> Plan:
    """Starts from the smallest choices, and repeatedly takes the larger one that saves the most error for its bytes."""
    least = layers.other_bytes + sum(min(layers.size(unit, x) for x in names) for unit, names in layers.allowed.items())
    if least > (budget := bits * layers.parameters / 8):
        raise LowfpError(
            f"the smallest mix of these candidates takes {8 * least / layers.parameters:.2f} bits a weight"
        )
    choices = layers.measure()
    plan = {unit: min(options, key=lambda choice: (choice.size, choice.cost)) for unit, options in choices.items()}
    room = budget - layers.other_bytes - sum(choice.size for choice in plan.values())
    return improved(plan, choices, saves="cost", spends="size", allowance=room)
