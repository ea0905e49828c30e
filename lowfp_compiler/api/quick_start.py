"""Starts a language model from the cache without the compiler, whose import and graph building take seconds.

A memo maps what the user gave, the source's content and the options, to the cache entry that they led to before.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from lowfp_compiler.errors import warn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import from_json, to_json
from lowfp_compiler.runtime.cache import load, recall, remember
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.keys import key_of


class Recalled(NamedTuple):
    """`entry` is the key of the cache entry that `executable` came from."""

    executable: Executable
    entry: str
    recipe: Recipe


def start_key(texts: Mapping[str, str], tensors: Mapping[str, Array], options: Iterable[object]) -> str:
    types = [(name, array.dtype.name, array.shape) for name, array in tensors.items()]
    return key_of(
        ["a language model", *options, types, [(name, len(text)) for name, text in texts.items()], *texts.values()],
        tensors.values(),
    )


def note_start(key: str, entry: str, recipe: Recipe, warnings: list[str], workers: bytes) -> None:
    remember(key, [entry, to_json(recipe), warnings, workers.hex()])


def recall_start(key: str, expert_memory: int | None) -> Recalled | None:
    if (memo := recall(key)) is None:
        return None
    entry, recipe, warnings, workers = memo
    if (compiled := load(entry, expert_memory)) is None:
        return None
    for problem in warnings:
        warn(problem)
    return Recalled(Executable(compiled, _worker_loop(workers)), entry, from_json(recipe))


@cache
def _worker_loop(code: str) -> Callable[[], bytes]:
    """One function for each code, since models with the same one share their threads."""
    return lambda: bytes.fromhex(code)
