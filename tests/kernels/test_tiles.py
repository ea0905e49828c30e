"""Tiles are attributes of the IR: an edit changes the code and never the bits, and a bad edit is refused."""

import re

import pytest
from helpers import assert_same_bits, matmul_model, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Recipe, Summation

SOURCE, X = matmul_model(normal(300, 150)), normal(29, 300)


def edited(folder, source, recipe, target="host", **attributes):
    """The model, and the same one compiled on from `select-tiles` with those attributes of its first matmul changed."""
    model, path = lowfp.compile(source, recipe, target=target), folder / "m.mlir"
    model.save_ir(path, "select-tiles")
    text = path.read_text()
    for name, value in attributes.items():
        key = name.replace("_", "-")
        text, count = re.subn(rf" {key} (\[.*?\]|\S+)", f" {key} {value}" if value else "", text, count=1)
        assert count == 1
    path.write_text(text)
    return model, lowfp.compile(path)


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["e4m3-block+act", "int8+act", Recipe("e4m3", "e4m3", Summation("hopper", None))])
@pytest.mark.parametrize("edit", [{"tile": [3, 16]}, {"tile": [1, 16]}, {"cache_block": [17, 64, 32]}], ids=str)
def test_an_edit_changes_the_assembly_and_not_the_bits(recipe, edit, tmp_path):
    model, again = edited(tmp_path, SOURCE, recipe, **edit)
    assert again.ir("asm") != model.ir("asm")
    for rows in (1, 29):
        assert_same_bits(again(X[:rows]), model(X[:rows]))


@pytest.mark.long
def test_another_dot_kernel_gives_the_same_bits(tmp_path):
    model, again = edited(tmp_path, SOURCE, Recipe("e4m3", "e4m3", Summation("bf16-dot")), dot="fma-pairs")
    assert "vdpbf16ps" not in again.ir("asm").replace("tile_vdpbf16ps", "")
    assert_same_bits(again(X), model(X))


@pytest.mark.parametrize(
    "edit, message",
    [
        ({"tile": [12, 64]}, "needs 106 registers, and x86-64-v3 has 16"),
        ({"tile": [2, 24]}, "whole vectors of 8 that divide its panel of 64"),
        ({"tile": [0, 16]}, "2 positive sizes"),
        ({"tile": None}, "all together"),
        ({"cache_block": [4, 256, 128]}, "at least 6 rows"),
        ({"cache_block": [144, 100, 128]}, "a multiple of 64 columns"),
        ({"cache_block": [144, 256, 20]}, "a multiple of 32 deep"),
        ({"cache_block": [144, 256, 2**30]}, "at most 4096"),
        ({"dot": "tensor-core"}, "cannot use the dot kernel 'tensor-core' on x86-64-v3; it can use: fma"),
    ],
    ids=str,
)
def test_a_bad_edit_is_refused(edit, message, tmp_path):
    with pytest.raises(LowfpError, match=re.escape(message)):
        edited(tmp_path, SOURCE, "e4m3", "x86-64-v3", **edit)


def test_both_matmuls_of_attention_need_the_same_rows(tmp_path):
    graph = lowfp.Graph()
    x = graph.input("x", [2, 16, 16])
    graph.output("y", graph.softmax(x @ x) @ x)
    with pytest.raises(LowfpError, match="shares its rows"):
        edited(tmp_path, graph, None, cache_block=[24, 256, 128])


def test_tiled_ir_keeps_its_target(tmp_path):
    _, again = edited(tmp_path, SOURCE, None, "x86-64-v2")
    assert again.compilation.target.name == "x86-64-v2"
    with pytest.raises(LowfpError, match="already tiled or lowered for x86-64-v2"):
        lowfp.compile(tmp_path / "m.mlir", target="aarch64")
