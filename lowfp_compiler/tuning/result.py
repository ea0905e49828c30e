"""A choice for each layer as a recipe, and what that recipe measures."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import tomli_w

from lowfp_compiler.errors import file_errors
from lowfp_compiler.files.writing import atomic_write
from lowfp_compiler.progress import log
from lowfp_compiler.recipes.recipe import Override, Precision, Recipe
from lowfp_compiler.recipes.recipe_file import to_table
from lowfp_compiler.tuning.layer_times import median_seconds
from lowfp_compiler.tuning.sensitivity import WIDE, Choice, Layers, Unit
from lowfp_compiler.tuning.subject import ModelUnderTest

Plan = dict[Unit, Choice]


@dataclass(frozen=True)
class Tuning:
    """The result of a search.

    `held_out_error` is on inputs that the search did not use. `tightened` counts the earlier recipes that failed on
    those. The times are those of one feed, if the search minimized time. A search for a size has no `max_error`.
    """

    recipe: Recipe
    metric: str
    max_error: float | None
    search_error: float
    held_out_error: float
    tightened: int
    weight_bytes: int
    wide_bytes: int
    bits: float
    is_seeded: bool
    layers: dict[str, Choice]
    seconds: float
    wide_seconds: float

    @property
    def mix(self) -> dict[str, int]:
        return dict(Counter(choice.candidate for choice in self.layers.values()).most_common())

    def save(self, path: str | PathLike[str]) -> None:
        data = "seeded inputs" if self.is_seeded else "held-out inputs"
        aim = (
            f"a {self.metric} of {self.max_error:g};" if self.max_error else f"{self.bits:.2f} bits; a {self.metric} of"
        )
        header = f"# Tuned for {aim} {self.held_out_error:.3g} on {data}.\n"
        if self.recipe.is_fitted:
            header += "# Compile it with --calibration, on data like that of the search.\n"
        with file_errors("write", path), atomic_write(Path(path).expanduser()) as file:
            file.write((header + tomli_w.dumps(to_table(self.recipe))).encode())


def recipe_of(plan: Plan, candidates: Mapping[str, Precision]) -> Recipe:
    chosen = {
        name: candidates[each.candidate] for unit, each in plan.items() for name in unit if each.candidate != WIDE
    }
    return Recipe(layers=tuple(Override(**each.choices, match=name) for name, each in chosen.items()))


def measured(plan: Plan, layers: Layers, held_out: ModelUnderTest, max_error: float | None) -> Tuning:
    recipe, subject = recipe_of(plan, layers.candidates), layers.subject
    executables = {"ours": subject.compile(recipe).executable, "wide": subject.wide.executable}
    search_error, held_out_error = (each.compare(executables["ours"]).error for each in (subject, held_out))
    is_timed = layers.purpose.minimizes_time
    seconds = median_seconds(executables, subject.feeds[0], subject.threads) if is_timed else {}
    found = Tuning(
        recipe=recipe,
        metric=subject.metric,
        max_error=max_error,
        search_error=search_error,
        held_out_error=held_out_error,
        tightened=0,
        weight_bytes=executables["ours"].weights.nbytes,
        wide_bytes=executables["wide"].weights.nbytes,
        bits=8 * executables["ours"].weights.nbytes / layers.parameters,
        is_seeded=subject.is_seeded,
        layers={", ".join(unit): choice for unit, choice in plan.items()},
        seconds=seconds.get("ours", 0.0),
        wide_seconds=seconds.get("wide", 0.0),
    )
    time = f", {1e3 * found.seconds:.3g} ms" if is_timed else ""
    log(f"tried {found.mix}: {found.weight_bytes / 1e6:.3g} MB{time}, and a {found.metric} of {search_error:.3g}")
    return found
