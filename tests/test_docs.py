"""The manual's examples run."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import lowfp_compiler as lowfp
from lowfp_compiler.formats.recipe_file import find_recipe
from lowfp_compiler.frontends.hub import find_file

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec("\n".join(blocks(page, "python")), {})
    assert "\nverified" in capsys.readouterr().out


def test_recipe_examples(tmp_path):
    names = {}
    exec(blocks("docs/recipes.md", "python")[0], names)
    assert lowfp.compile(ROOT / "examples/digits.onnx", names["recipe"]).verify().ok
    (tmp_path / "r.toml").write_text(blocks("docs/recipes.md", "toml")[0])
    assert find_recipe(tmp_path / "r.toml").layers[0].weights.format == "hif8"


@pytest.mark.hub
def test_the_sentence_example_ranks_the_related_sentence_first(from_hub, monkeypatch, capsys):
    from_hub(find_file, "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    monkeypatch.setattr(sys, "argv", ["similar_sentences.py"])
    runpy.run_path(str(ROOT / "examples/similar_sentences.py"), run_name="__main__")
    assert "8-bit floats" in capsys.readouterr().out.splitlines()[1]
