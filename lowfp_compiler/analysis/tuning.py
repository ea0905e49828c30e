"""The search for the smallest recipe that stays within an error budget."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import tomli_w

from lowfp_compiler.analysis import sensitivity
from lowfp_compiler.analysis.sensitivity import WIDE, Choice
from lowfp_compiler.analysis.subject import Subject
from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import atomic_write
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.presets import PRESETS
from lowfp_compiler.recipes.recipe import Override, Precision, Quantizer, Recipe
from lowfp_compiler.recipes.recipe_file import to_table

CANDIDATES: dict[str, Precision] = {
    **{name: PRESETS[name] for name in ("mxfp4", "nvfp4", "e4m3", "e4m3-block", "hif8", "int8")},
    "int8 in 32s": Precision(Quantizer("int8", (32, 1), "f16")),
    "f16": Precision(Quantizer("f16")),
}
# The search aims at this fraction of the budget's cost, to leave a margin for unseen inputs.
AIM = 0.85
CLOSE_ENOUGH = 0.85
ROUNDS = 4
MOST_ROUNDS = 12

Plan = dict[str, Choice]


@dataclass(frozen=True)
class Tuning:
    """The result of a search.

    `held_out_error` is on inputs that the search did not use. `tightened` counts the earlier recipes that failed on
    those.
    """

    recipe: Recipe
    metric: str
    max_error: float
    search_error: float
    held_out_error: float
    tightened: int
    weight_bytes: int
    wide_bytes: int
    is_seeded: bool
    layers: Plan

    @property
    def mix(self) -> dict[str, int]:
        return dict(Counter(choice.candidate for choice in self.layers.values()).most_common())

    def save(self, path: str | PathLike[str]) -> None:
        data = "seeded inputs" if self.is_seeded else "held-out inputs"
        header = f"# Tuned for a {self.metric} of {self.max_error:g}; {self.held_out_error:.3g} on {data}.\n"
        with file_errors("write", path), atomic_write(Path(path).expanduser()) as file:
            file.write((header + tomli_w.dumps(to_table(self.recipe))).encode())


def tune(search: Subject, held_out: Subject, max_error: float, candidates: Mapping[str, Precision]) -> Tuning:
    for name, candidate in candidates.items():
        if candidate.weights is None or (isinstance(candidate, Recipe) and (candidate.layers or candidate.kv_cache)):
            raise LowfpError(f"the candidate {name!r} must give one precision for weights, with no layers or kv_cache")
    choices = sensitivity.measure(search, candidates)
    if not choices:
        raise LowfpError("the model has no wide weights to choose a precision for")
    aim = allowance = AIM * search.cost(max_error)
    measured: dict[Recipe, tuple[Plan, float, int]] = {}
    checked: dict[Recipe, float] = {}
    for done in progress(range(1, MOST_ROUNDS + 1), "searching"):
        plan = _plan(choices, allowance)
        recipe = _recipe(plan, candidates)
        is_new = recipe not in measured
        if is_new:
            executable = search.compile(recipe).executable
            measured[recipe] = plan, search.error(executable), executable.weights.nbytes
        cost, estimate = search.cost(measured[recipe][1]), sum(choice.cost for choice in plan.values())
        within = [each for each, (_, error, _) in measured.items() if search.cost(error) <= aim and each not in checked]
        if within and (done >= ROUNDS or not is_new or CLOSE_ENOUGH * aim <= cost <= aim):
            best = min(within, key=lambda each: measured[each][2])
            if not best.layers:
                break
            checked[best] = held_out.error(search.compile(best).executable)
            plan, error, size = measured[best]
            if checked[best] <= max_error:
                figures = (error, checked[best], len(checked) - 1, size, search.wide.executable.weights.nbytes)
                return Tuning(best, search.metric, max_error, *figures, search.is_seeded, plan)
            aim = AIM * search.cost(error) * search.cost(max_error) / search.cost(checked[best])
        # Rescale the allowance by the ratio of estimated to measured cost, to correct the estimates' bias.
        allowance = estimate * min(aim / cost * (1 + CLOSE_ENOUGH) / 2, 4) if cost else allowance
    least = min((checked.get(each, error) for each, (_, error, _) in measured.items() if each.layers), default=None)
    closest = "" if least is None else f"; the closest recipe tried has {least:.3g}"
    raise LowfpError(
        f"a {search.metric} of {max_error:g} cannot be met with any layer narrowed{closest}. "
        "Raise the budget, or run the model as it is"
    )


def _plan(choices: Mapping[str, list[Choice]], allowance: float) -> Plan:
    """Greedy knapsack: repeatedly takes the choice that saves the most bytes for its cost, within `allowance`."""
    plan = {pattern: options[0] for pattern, options in choices.items()}
    while steps := [
        ((choice.cost - now.cost) / (now.size - choice.size), pattern, choice)
        for pattern, now in plan.items()
        for choice in choices[pattern]
        if choice.size < now.size and choice.cost - now.cost <= allowance
    ]:
        _, pattern, choice = min(steps, key=lambda step: step[0])
        allowance -= choice.cost - plan[pattern].cost
        plan[pattern] = choice
    return plan


def _recipe(plan: Plan, candidates: Mapping[str, Precision]) -> Recipe:
    chosen = {pattern: candidates[choice.candidate] for pattern, choice in plan.items() if choice.candidate != WIDE}
    overrides = [
        Override(p.weights, p.activations, p.summation, smoothing=p.smoothing, match=name) for name, p in chosen.items()
    ]
    return Recipe(layers=tuple(overrides))
