"""A user's compile options, checked without importing the compiler."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.errors import LowfpError, byte_count, whole_number
from lowfp_compiler.model.data import Data, DataLike
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.recipes.recipe import ROLES, Precision, Quantizer, Recipe
from lowfp_compiler.recipes.recipe_file import RecipeLike, find_recipe, to_json
from lowfp_compiler.runtime.abi import ALIGNMENT
from lowfp_compiler.runtime.limits import thread_count

if TYPE_CHECKING:
    from lowfp_compiler.api.ranks import Ranks

PrecisionT = TypeVar("PrecisionT", bound=Precision)


class CompileSettings:
    """A user's compile options, validated before any model is read. `origin` is the model as the user named it."""

    def __init__(
        self,
        recipe: RecipeLike,
        target: str | None = None,
        calibration: DataLike | None = None,
        page_bytes: int | None = None,
        origin: Any = None,
        ranks: "Ranks | None" = None,
        expert_memory: int | str | None = None,
        expert_parallel: bool = False,
        sizes: Mapping[str, int] | None = None,
        passes: Mapping[str, Any] | None = None,
    ) -> None:
        if ranks is not None and not isinstance(getattr(ranks, "group", None), RankGroup):
            raise LowfpError(f"ranks must be a lowfp.Ranks(), not {ranks!r}")
        self.ranks, self.group = ranks, ranks.group if ranks else RankGroup()
        with self.group.together():
            self.target = find_target(target).name
            self.data = None if calibration is None else Data(calibration, origin)
            self.page_bytes = None if page_bytes is None else page_size(page_bytes)
            self.expert_memory = None if expert_memory is None else byte_count("expert_memory", expert_memory)
            if expert_parallel and ranks is None:
                raise LowfpError("expert_parallel divides the experts among ranks; also give ranks=lowfp.Ranks()")
            self.expert_parallel = bool(expert_parallel)
            if not isinstance(sizes, Mapping | None):
                raise LowfpError(
                    f'sizes maps the names of dimensions to numbers, such as {{"batch": 1}}; not {sizes!r}'
                )
            self.sizes = {name: whole_number(f"the size {name}", size, 0) for name, size in (sizes or {}).items()}
            if not isinstance(passes, Mapping | None):
                raise LowfpError(f'passes maps places to passes, such as {{"after-raise": MyPass()}}; not {passes!r}')
            self.passes = dict(passes or {})
            asked = find_recipe(recipe)
            terms = {"having calibration data": self.data is not None, "dividing experts": self.expert_parallel}
            self.group.agree({"the recipe": to_json(asked), **terms})
            self.recipe = self.group.gather(resolved_recipe(asked, has_data=self.data is not None))[0]
            # A start's key covers no calibration data, other ranks or user's code, and an open seed is new each time.
            self.is_repeatable = ranks is None and self.data is None and not passes and self.recipe == asked

    def thread_count(self, threads: int | None) -> int:
        return self.ranks.threads if self.ranks and threads is None else thread_count(threads)


def page_size(page_bytes: Any) -> int:
    size = whole_number("page_bytes", page_bytes, ALIGNMENT, 2**20)
    if size % ALIGNMENT:
        raise LowfpError(f"page_bytes must be a multiple of {ALIGNMENT}, not {size}")
    return size


def resolved_recipe(recipe: Recipe, has_data: bool = False) -> Recipe:
    """The recipe with a random seed for each unseeded quantizer and, given data, static activation scales."""
    recipe = _each_quantizer(recipe, _with_seed, *ROLES)
    return _each_quantizer(recipe, Quantizer.as_static, "activations") if has_data else recipe


def _each_quantizer(recipe: Recipe, change: Callable[[Quantizer], Quantizer], *roles: str) -> Recipe:
    def changed(precision: PrecisionT) -> PrecisionT:
        changes: dict[str, Any] = {role: change(q) for role in roles if (q := getattr(precision, role))}
        return replace(precision, **changes)

    embeddings = recipe.embeddings and changed(recipe.embeddings)
    return replace(changed(recipe), layers=tuple(map(changed, recipe.layers)), embeddings=embeddings)


def _with_seed(quantizer: Quantizer) -> Quantizer:
    is_unseeded = quantizer.is_stochastic and quantizer.seed is None
    return replace(quantizer, seed=secrets.randbits(63)) if is_unseeded else quantizer
