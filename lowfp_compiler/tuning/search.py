"""The search for the smallest or fastest recipe that stays within an error budget."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.recipes.recipe import Precision, Recipe
from lowfp_compiler.tuning.result import Plan, Tuning, measured, recipe_of
from lowfp_compiler.tuning.sensitivity import Choice, Layers, TuningConstraints, Unit
from lowfp_compiler.tuning.subject import ModelUnderTest

# The search aims at this fraction of the budget's cost, to leave a margin for unseen inputs.
AIM = 0.85
CLOSE_ENOUGH = 0.85
ROUNDS = 4
MOST_ROUNDS = 12


class _Search:
    """Compiles and measures plans. `on_better` gets each one that meets the budget and beats those before it."""

    def __init__(
        self, layers: Layers, held_out: ModelUnderTest, max_error: float, on_better: Callable[[Tuning], None]
    ) -> None:
        self.layers, self.held_out, self.max_error, self.on_better = layers, held_out, max_error, on_better
        self.measured: dict[Recipe, Tuning] = {}
        self.best: Tuning | None = None

    def amount(self, tuning: Tuning) -> float:
        return tuning.seconds / tuning.wide_seconds if self.layers.purpose.minimizes_time else tuning.weight_bytes

    def measure(self, plan: Plan) -> Tuning:
        if (recipe := recipe_of(plan, self.layers.candidates)) in self.measured:
            return self.measured[recipe]
        self.measured[recipe] = found = measured(plan, self.layers, self.held_out, self.max_error)
        is_within_budget = recipe.layers and max(found.search_error, found.held_out_error) <= self.max_error
        if is_within_budget and (not self.best or self.amount(found) < self.amount(self.best)):
            self.best = found
            self.on_better(found)
        return found


def tune(
    search: ModelUnderTest,
    held_out: ModelUnderTest,
    max_error: float,
    candidates: Mapping[str, Precision],
    purpose: TuningConstraints,
    on_better: Callable[[Tuning], None] | None,
) -> Tuning:
    """`on_better` gets the best recipe so far, whenever there is a new one."""
    layers = Layers(search, candidates, purpose)
    trials = _Search(layers, held_out, max_error, on_better or (lambda tuning: None))
    if on_better and (plan := _first_plan(layers)):
        trials.measure(plan)
    choices, failed, tried = layers.measure(), list[Tuning](), list[Tuning]()
    aim = allowance = AIM * search.cost(max_error)
    for done in range(1, MOST_ROUNDS + 1):
        plan = _plan(choices, allowance, layers.purpose.minimizes_time)
        is_new = (latest := trials.measure(plan)) not in tried
        tried += [latest] if is_new else []
        cost, estimate = search.cost(latest.search_error), sum(choice.cost for choice in plan.values())
        within = [each for each in tried if search.cost(each.search_error) <= aim and each not in failed]
        if within and (done >= ROUNDS or not is_new or CLOSE_ENOUGH * aim <= cost <= aim):
            best = min(within, key=trials.amount)
            if not best.recipe.layers:
                break
            if best.held_out_error <= max_error:
                return replace(best, tightened=len(failed))
            failed.append(best)
            aim = AIM * search.cost(best.search_error) * search.cost(max_error) / search.cost(best.held_out_error)
        # Rescale the allowance by the ratio of estimated to measured cost, to correct the estimates' bias.
        allowance = estimate * min(aim / cost * (1 + CLOSE_ENOUGH) / 2, 4) if cost else allowance
    if trials.best:
        return trials.best
    errors = [max(each.search_error, each.held_out_error) for each in trials.measured.values() if each.recipe.layers]
    closest = f"; the closest recipe tried has {min(errors):.3g}" if errors else ""
    gain = " that is faster" if layers.purpose.minimizes_time else ""
    raise LowfpError(
        f"a {search.metric} of {max_error:g} cannot be met with any layer narrowed{gain}{closest}. "
        "Raise the budget, or run the model as it is"
    )


def _first_plan(layers: Layers) -> Plan:
    """Eight bits everywhere. It needs no measuring, so that a search that is stopped early still leaves something."""
    bytes_each = {
        name: how
        for name, precision in layers.candidates.items()
        if (how := precision.weights) and not (how.half or how.is_fitted) and how.element.bits == 8
    }
    preferred = sorted(bytes_each, key=lambda name: bool(bytes_each[name].element.tiers))
    found = {unit: [name for name in preferred if name in names] for unit, names in layers.allowed.items()}
    return {unit: Choice(names[0], layers.size(unit, names[0]), 0.0) for unit, names in found.items() if names}


def _plan(choices: Mapping[Unit, list[Choice]], allowance: float, minimizes_time: bool) -> Plan:
    plan = {unit: options[0] for unit, options in choices.items()}
    return improved(plan, choices, saves="seconds" if minimizes_time else "size", spends="cost", allowance=allowance)


def improved(plan: Plan, choices: Mapping[Unit, list[Choice]], saves: str, spends: str, allowance: float) -> Plan:
    """Greedy knapsack: repeatedly takes the choice that `saves` the most for what it `spends`, within `allowance`."""
    amount, price = attrgetter(saves), attrgetter(spends)
    while steps := [
        ((price(choice) - price(now)) / (amount(now) - amount(choice)), unit, choice)
        for unit, now in plan.items()
        for choice in choices[unit]
        if amount(choice) < amount(now) and price(choice) - price(now) <= allowance
    ]:
        _, unit, choice = min(steps, key=lambda step: step[0])
        allowance -= price(choice) - price(plan[unit])
        plan[unit] = choice
    return plan
