"""Recipes as TOML files, and as the plain tables that those hold."""

import json
import re
import tomllib
from dataclasses import asdict, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from lowfp_compiler.errors import LowfpError, file_errors, unknown, whole_number
from lowfp_compiler.files.reading import as_source
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.recipes.presets import PRESETS, find_preset
from lowfp_compiler.recipes.recipe import ROLES, Override, Precision, Quantizer, Recipe, Summation, Training
from lowfp_compiler.recipes.training_presets import TRAINING_PRESETS

T = TypeVar("T", Summation, Training)
VERSION = 1
RecipeLike: TypeAlias = Recipe | str | PathLike[str] | None
_PRECISION_KEYS = ("preset", *Precision().choices)
_AS_WRITTEN = dict.fromkeys(("none", "f32", "fp32", "float32"), Recipe())
_PRESETS = {**_AS_WRITTEN, **PRESETS, **{f"train-{name}": recipe for name, recipe in TRAINING_PRESETS.items()}}
_WORDS_FOR_NONE = {"accumulator": "auto", "promote_every": "never", "max_error": "none"}
_WORDS_FOR_NONE |= dict.fromkeys(("first_gradient", "initial_loss_scale", "window"), "none")


def find_recipe(recipe: RecipeLike) -> Recipe:
    """The recipe that None, a preset's name, a TOML file or `to_json`'s text stands for."""
    if recipe is None:
        return Recipe()
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | PathLike):
        raise LowfpError(f"a recipe is a preset's name, a TOML file or a Recipe, not {recipe!r}")
    if isinstance(recipe, str) and recipe.startswith("{"):
        return from_json(recipe)
    path = Path(recipe).expanduser()
    if isinstance(recipe, str) and path.suffix.lower() != ".toml" and len(path.parts) <= 1:
        return find_preset("recipe", recipe, PRESETS | _AS_WRITTEN)
    with file_errors("read the recipe", path, ValueError, RecursionError, LowfpError):
        return from_table(tomllib.loads(as_source(path).read_text(encoding="utf-8-sig")))


def find_training_recipe(recipe: RecipeLike) -> Recipe:
    """As `find_recipe`, but a name is first looked for among the training presets."""
    if isinstance(recipe, str) and re.fullmatch(r"[\w+ -]*", recipe):
        presets = TRAINING_PRESETS | {name: each for name, each in _PRESETS.items() if name not in TRAINING_PRESETS}
        found = find_preset("recipe", recipe, presets, f"those for training are {', '.join(TRAINING_PRESETS)}")
    else:
        found = find_recipe(recipe)
    if found.attention:
        raise LowfpError("+attn is for inference; to round attention's matmuls in training, name them in a pattern")
    return found


def from_table(table: dict[str, Any]) -> Recipe:
    keys = "version", *_PRECISION_KEYS, "kv_cache", "attention", "embeddings", "training", "layers"
    _check_keys("the recipe", table, keys)
    if not table:
        raise LowfpError('it is empty; write at least a preset, such as preset = "e4m3"')
    if whole_number("version", table.get("version", VERSION), 1) != VERSION:
        raise LowfpError(f"its version is {table['version']!r} and this lowfp reads {VERSION}; upgrade lowfp")
    base = _precision(table, Precision(), is_top=True)
    layers = table.get("layers", [])
    if not isinstance(layers, list):
        raise LowfpError("write each override as a [[layers]] table")
    overrides = []
    for layer in layers:
        _check_keys("[[layers]]", layer, ("match", *_PRECISION_KEYS))
        if not (isinstance(layer.get("match"), str) and layer["match"]):
            raise LowfpError('each [[layers]] table needs a name pattern, such as match = "*attention*"')
        overrides.append(Override(**vars(_precision(layer, base)), match=layer["match"]))
    kv_cache = None if _is(table.get("kv_cache", "none"), "none") else table["kv_cache"]
    preset = find_preset("preset", table.get("preset", "none"), _PRESETS)
    return Recipe(
        **vars(base),
        layers=tuple(overrides),
        kv_cache=kv_cache,
        attention=None if _is(attention := table.get("attention", preset.attention), "none") else attention,
        training=_amended("training", table.get("training", {}), preset.training),
        embeddings=_embeddings(table["embeddings"], preset.embeddings) if "embeddings" in table else preset.embeddings,
    )


def _embeddings(table: Any, inherited: Precision | None) -> Precision | None:
    if _is(table, "none"):
        return None
    _check_keys("embeddings", table, _PRECISION_KEYS)
    return _precision(table, inherited or Precision())


def from_json(text: str) -> Recipe:
    with file_errors("read", "the recipe's JSON", ValueError, RecursionError):
        return from_table(json.loads(text))


def to_json(recipe: Recipe) -> str:
    return json.dumps(to_table(recipe), default=lambda number: number.item())


def to_table(recipe: Recipe) -> dict[str, Any]:
    """Says only what differs from the defaults, and in an override from the recipe's own choices."""
    table = {"version": VERSION, **_precision_table(recipe, Precision())}
    layers = [{"match": layer.match, **_precision_table(layer, recipe)} for layer in recipe.layers]
    training = {key: value for key, value in asdict(recipe.training).items() if value != getattr(Training(), key)}
    embeddings = recipe.embeddings and (_precision_table(recipe.embeddings, Precision()) or {"preset": "none"})
    rest: dict[str, Any] = {"kv_cache": recipe.kv_cache, "attention": recipe.attention}
    rest |= {"embeddings": embeddings, "training": training, "layers": layers}
    return table | {key: value for key, value in rest.items() if value}


def _precision_table(precision: Precision, inherited: Precision) -> dict[str, Any]:
    return {key: _written(value) for key, value in precision.choices.items() if value != getattr(inherited, key)}


def _written(value: Quantizer | Summation | float | None) -> Any:
    match value:
        case Quantizer(format=name, choices=choices, block=block):
            format = (not (value.half or value.block_format) and value.element.definition) or name
            sizes = {"block": [size or "all" for size in block]} if isinstance(block, tuple) else {}
            return {"format": format, **choices} | sizes if choices or format != name else name
        case Summation():
            return {key: _WORDS_FOR_NONE[key] if item is None else item for key, item in asdict(value).items()}
    return "none" if value is None else value


def _precision(table: dict[str, Any], inherited: Precision, is_top: bool = False) -> Precision:
    base = find_preset("preset", table["preset"], _PRESETS) if "preset" in table else inherited
    if not is_top and isinstance(base, Recipe) and base.attention:
        raise LowfpError(f"+attn is for the whole recipe; drop it from {table['preset']!r}, and set it at the top")
    weights, activations, gradients = (_quantizer(role, table.get(role, {}), getattr(base, role)) for role in ROLES)
    # A layer with a preset of its own keeps the recipe's summation, unless either has one as part of a suffix.
    summation = base.summation if any(map(_has_suffix_sum, (base, inherited))) else inherited.summation
    smoothing = table.get("smoothing", inherited.smoothing)
    return Precision(
        weights,
        activations,
        _amended("summation", table.get("summation", {}), summation),
        smoothing=None if _is(smoothing, "none") else smoothing,
        gradients=gradients,
        compress_zeros=table.get("compress_zeros", inherited.compress_zeros),
        round_results=table.get("round_results", base.round_results),
    )


def _has_suffix_sum(precision: Precision) -> bool:
    """Whether the activations are those of `+int8`, `+bf16` or `+amx`, in that suffix's accumulator."""
    how, accumulator = precision.activations, precision.summation.accumulator
    takes_bfloat16 = isinstance(accumulator, Accumulator) and accumulator.takes_bfloat16
    return how is not None and (how.follows_weights or (how.half is not None and takes_bfloat16))


def _quantizer(role: str, table: Any, inherited: Quantizer | None) -> Quantizer | None:
    """A table that names a format starts afresh; one that doesn't amends what it inherits."""
    if isinstance(table, str):
        return None if _is(table, "none") else Quantizer(table)
    _check_keys(role, table, tuple(field.name for field in fields(Quantizer)))
    settings = dict(table)
    if isinstance(block := settings.get("block"), list):
        settings["block"] = [None if _is(size, "all") else size for size in block]
    if "format" in settings:
        return Quantizer(**settings)
    if inherited is None and settings:
        raise LowfpError(f'{role} needs a format, such as format = "e4m3"')
    return inherited and replace(inherited, **settings)


def _amended(where: str, table: Any, inherited: T) -> T:
    _check_keys(where, table, tuple(field.name for field in fields(inherited)))
    unset = {key: None for key, value in table.items() if _is(value, _WORDS_FOR_NONE.get(key))}
    return replace(inherited, **(table | unset))


def _is(value: object, word: str | None) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _check_keys(where: str, table: Any, allowed: tuple[str, ...]) -> None:
    if not isinstance(table, dict):
        raise LowfpError(f"{where} must be a table, not {table!r}")
    for key in table:
        if key not in allowed:
            raise unknown(f"key in {where}:", key, allowed)
