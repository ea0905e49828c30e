"""Recipe files, overrides, and which layers a recipe touches."""

import re

import numpy as np
import pytest
from helpers import assert_exact, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Quantizer, Recipe, Summation
from lowfp_compiler.recipes.presets import PRESETS
from lowfp_compiler.recipes.recipe_file import find_recipe, to_json

TEXT = """
version = 1
preset = "E4M3-block+act"
activations.rounding = "toward-zero"
summation = { promote_every = "never" }

[[layers]]
match = "fc2"  # é
weights = { format = "int8", block = [32, "all"], scale_type = "bf16" }
activations = "none"
"""
RECIPE = Recipe(
    Quantizer("e4m3", (128, 128)),
    Quantizer("e4m3", (1, 128), rounding="toward-zero"),
    Summation(promote_every=None),
    layers=[Override(Quantizer("int8", (32, None), "bf16"), None, Summation(promote_every=None), match="fc2")],
)


@pytest.mark.parametrize(
    "content", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")], ids=["unix", "windows"]
)
def test_a_recipe_file(tmp_path, content):
    path = tmp_path / "my recipe.toml"
    path.write_bytes(content)
    assert find_recipe(path) == find_recipe(str(path)) == RECIPE
    assert_exact(mlp(), {"x": normal(3, 200)}, recipe=path, threads=[1])


@pytest.mark.parametrize(
    "recipe", [RECIPE, Recipe(kv_cache="e5m2"), Recipe("e4m3", embeddings=Recipe("hif8", "bf16")), *PRESETS.values()]
)
def test_recipes_are_frozen_and_survive_their_json(recipe):
    assert hash(find_recipe(to_json(recipe))) == hash(recipe) and find_recipe(to_json(recipe)) == recipe
    with pytest.raises(AttributeError):
        recipe.weights = None


@pytest.mark.parametrize(
    "text, message",
    [
        ("version = 2", "upgrade lowfp"),
        ('version = "1"', "whole number"),
        ("", "it is empty"),
        ("preset = e4m3", "line 1"),
        ('wieghts = "e4m3"', "did you mean 'weights'"),
        ('weights = { format = "e4m3", blok = [1, 1] }', "did you mean 'block'"),
        ("weights = { block = [1, 1] }", "needs a format"),
        ("weights = 8", "must be a table"),
        ('weights = { format = "e4m3", block = [128] }', "one entry for each"),
        ('weights = { format = "e4m3", saturate = "no" }', "true or false"),
        ('weights = { format = "mxfp8", scaling = "delayed" }', "one scale for the tensor"),
        ("summation.max_error = -1", "positive number"),
        ('summation.accumulator = "f8"', "unknown accumulator"),
        ('[[layers]]\npreset = "hif8"', "needs a name pattern"),
        ('[layers]\nmatch = "fc1"', re.escape("[[layers]]")),
        ('[[layers]]\nmatch = "fc3"', "unknown layer pattern 'fc3'"),
    ],
)
def test_bad_recipe_files(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(LowfpError, match=message):
        lowfp.compile(mlp(), tmp_path / "r.toml")


def tiny_decoder():
    graph = lowfp.Graph()
    with graph.layer("embed"):
        x = graph.weight("table", normal(900, 64)).gather(graph.input("ids", ["n"], np.int64))
    with graph.layer("project"):
        x = x @ graph.weight("w", normal(64, 64))
    with graph.layer("attend"):
        x = graph.softmax(x @ x.transpose()) @ x
    with graph.layer("head"):
        graph.output("logits", x @ graph.weight("out", normal(64, 900)))
    return graph


def quantized_layers(recipe):
    return sorted(set(re.findall(r"lowfp\.quantize .* at (\w+) :", lowfp.compile(tiny_decoder(), recipe).ir())))


def test_presets_leave_embeddings_attention_and_the_head_alone():
    assert quantized_layers("e4m3+act") == ["project"]


def test_a_pattern_reaches_any_layer_by_its_own_name_or_its_weights():
    recipe = Recipe(layers=[Override("e4m3", "e4m3", match="*"), Override(match="w")])
    assert quantized_layers(recipe) == ["attend", "embed", "head"]
    assert_exact(tiny_decoder(), {"ids": np.arange(20)}, recipe=recipe, threads=[1])
    assert lowfp.compile(tiny_decoder(), recipe).weight_bytes < 2.6 * 900 * 64


@pytest.mark.parametrize(
    "width, mark, is_rounded", [(16, None, False), (16, False, True), (20, None, True), (20, True, False)]
)
def test_a_marked_head_overrules_the_guess_from_its_shape(width, mark, is_rounded):
    graph = lowfp.Graph()
    hidden = graph.weight("table", normal(16, 8)).gather(graph.input("ids", ["n"], "i64"))
    logits = hidden @ graph.weight("last", normal(8, width))
    graph.output("logits", logits if mark is None else graph.mark_head(logits, mark))
    assert ("lowfp.quantize" in lowfp.compile(graph, "e4m3").ir()) == is_rounded
