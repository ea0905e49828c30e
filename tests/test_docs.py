"""The manual's examples run."""

import inspect
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx_cases
import pytest
from helpers import lowfp_

import lowfp_compiler as lowfp
from lowfp_compiler.files.hub import find_file
from lowfp_compiler.recipes.recipe_file import find_recipe

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.long
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("python", "training", "experts", "workbench", "architecture"))],
)
def test_python_examples(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec("\n".join(blocks(page, "python")), {})
    assert "\nverified" in capsys.readouterr().out


@pytest.mark.long
def test_the_c_example(tmp_path):
    lowfp.compile(ROOT / "examples/digits.onnx", "e4m3").build(tmp_path / "build", "digits")
    (body,) = blocks("docs/shipping.md", "c")
    (tmp_path / "main.c").write_text(f'#include <stdio.h>\n#include "build/digits.h"\nint main(void) {{ {body} }}')
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "build/digits.o", "-pthread", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], cwd=tmp_path, check=True, capture_output=True).stderr == b""


@pytest.mark.long
def test_the_walkthrough_runs_and_shows_real_ir(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "".join(blocks("docs/walkthrough.md", "sh"))
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)
    assert all(line in printed for line in "".join(blocks("docs/walkthrough.md", "mlir")).splitlines())
    assert "\nverified" in printed and "toward-zero" in (tmp_path / "digits.mlir").read_text()


def test_the_collectives_example(capsys):
    exec(blocks("docs/ranks.md", "python")[0], {})
    assert capsys.readouterr().out == "[((3, 256), (3, 256), [0, 0]), ((3, 256), (3, 256), [3, 3])]\n"


def test_the_command_line_example():
    command, shown = blocks("docs/cli.md", "console")[0].split("\n", 1)
    assert lowfp_(command.removeprefix("$ lowfp ")) == shown


@pytest.mark.long
def test_the_guide_to_choosing_precision(tmp_path, monkeypatch):
    """With the small model and its data in place of MiniLM, which the hub's tests take through the same steps."""
    monkeypatch.chdir(tmp_path)
    text = "".join(blocks("docs/choosing.md", "sh")).replace("$MODEL", str(ROOT / "examples/digits.onnx"))
    text = text.replace("tests/fixtures/prose.txt", str(ROOT / "examples/digits_held_out.npz"))
    for line in re.findall(r"^lowfp (.*)", text, re.MULTILINE):
        lowfp_(shlex.split(line))
    assert sorted(os.listdir()) == ["minilm.lowfp", "report.html", "tuned.toml"]


@pytest.mark.sweep
@pytest.mark.parametrize("page", ["recipes", "cli", "files", "numerics", "onnx", "workbench", "shipping"])
def test_shell_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    lines = blocks(f"docs/{page}.md", "sh")[0].splitlines()
    assert lines and all(lowfp_(shlex.split(line)[1:]) for line in lines)


@pytest.mark.long
def test_the_contributors_patches(tmp_path):
    shutil.copytree(ROOT / "lowfp_compiler", tmp_path / "lowfp_compiler")
    for patch in blocks("CONTRIBUTING.md", "diff"):
        subprocess.run(
            ["git", "apply", "--recount", "--unidiff-zero"], input=patch, text=True, cwd=tmp_path, check=True
        )
    script = f"import sys; sys.path[0] = {str(tmp_path)!r}\n" + "".join(blocks("CONTRIBUTING.md", "python"))
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            content = (page.parent / (name or page.name)).read_bytes().decode(errors="replace")
            headings = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"#+ (.*)", content)]
            assert not anchor or anchor in headings, (page, anchor)


def test_as_many_onnx_cases_must_pass_as_the_docs_say():
    assert f"**{onnx_cases.LEAST_PASSING:,} pass**" in onnx_cases.PAGE.read_text(encoding="utf-8")


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[0] == lowfp.__version__


def test_recipe_examples(tmp_path):
    names = {}
    exec(blocks("docs/recipes.md", "python")[0], names)
    assert lowfp.compile(ROOT / "examples/digits.onnx", names["recipe"]).verify().ok
    (tmp_path / "r.toml").write_text(blocks("docs/recipes.md", "toml")[0])
    assert find_recipe(tmp_path / "r.toml").layers[0].weights.format == "hif8"
    (tmp_path / "r.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert find_recipe(tmp_path / "r.toml").gradients.rounding == "hybrid"


@pytest.mark.hub
def test_the_sentence_example_ranks_the_related_sentence_first(from_hub, monkeypatch, capsys):
    from_hub(find_file, "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    monkeypatch.setattr(sys, "argv", ["similar_sentences.py"])
    runpy.run_path(str(ROOT / "examples/similar_sentences.py"), run_name="__main__")
    assert "8-bit floats" in capsys.readouterr().out.splitlines()[1]


@pytest.mark.hub
@pytest.mark.xdist_group("smollm")
def test_the_language_model_example(from_hub, capsys):
    from_hub(find_file, "hf:HuggingFaceTB/SmolLM2-135M-Instruct/config.json")
    exec(blocks("docs/language-models.md", "python")[0], {})
    assert "FP8" in capsys.readouterr().out


@pytest.mark.parametrize("name", lowfp.__all__)
def test_help_describes_each_public_name_and_its_members(name):
    public = getattr(lowfp, name)
    assert public.__doc__ and not public.__doc__.startswith(f"{name}(")
    for member, value in inspect.getmembers(public) if inspect.isclass(public) else ():
        if not member.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
            assert inspect.getdoc(value), member
