"""The commands, as a user types them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_same_bits, lowfp_, mlp, normal

import lowfp_compiler as lowfp


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "m.onnx")
    np.save("data.npy", normal(3, 200))
    np.savez("feeds.npz", x=normal(3, 200))


@pytest.mark.parametrize("inputs", ["data.npy", "x=data.npy", "feeds.npz", "--input data.npy"])
def test_run(inputs):
    assert "y: float32[3, 10]" in lowfp_(f"run m.onnx {inputs} --recipe e4m3 -o out.npz")
    assert_same_bits(np.load("out.npz")["y"], lowfp.compile("m.onnx", "e4m3")(normal(3, 200)))


def test_compile_saves_what_run_takes():
    assert json.loads(lowfp_("compile m.onnx --recipe hif8 -o m.lowfp --json"))["inputs"] == ["x: float32[rows, 200]"]
    assert "Loaded from the cache" in lowfp_("compile m.onnx --recipe hif8")
    assert json.loads(lowfp_("run m.lowfp data.npy --json")) == json.loads(
        lowfp_("run m.onnx data.npy --json --recipe hif8")
    )


def test_ir_lists_prints_diffs_and_writes():
    assert lowfp_("ir m.onnx").split() == lowfp.compile("m.onnx").stages
    assert "lowfp.dequantize" in lowfp_("ir m.onnx --recipe e4m3 --after apply-recipe")
    diff = lowfp_("ir m.onnx --recipe e4m3 --after fuse-scales --diff")
    assert diff == lowfp_("ir m.onnx --recipe e4m3 --diff fuse-scales")
    changed = [line for line in diff.splitlines()[2:] if line[0] in "+-"]
    assert any("+" in line and "scaled_matmul" in line for line in changed) and not any(
        "nn.erf" in line for line in changed
    )
    lowfp_("ir m.onnx --recipe e4m3 --after fuse-scales -o m.mlir")
    assert Path("m.safetensors").exists() and "verified" in lowfp_("verify m.mlir")


def test_verify_and_bench_make_their_own_inputs():
    assert json.loads(lowfp_("verify m.onnx --recipe e4m3 --full --json"))["ok"]
    figures = json.loads(lowfp_("bench m.onnx --recipe e4m3 --runs 2 --size rows=5 --threads 1 --json"))
    assert figures["inputs"] == {"x": [5, 200]} and [row["recipe"] for row in figures["results"]] == [
        "e4m3",
        "as written",
    ]


def test_the_profile_counts_each_layers_work():
    layers = json.loads(lowfp_("bench m.onnx data.npy --recipe e4m3 --runs 2 --threads 1 --profile --json"))["layers"]
    assert [layer["layer"] for layer in layers] == ["fc1", "fc2"] and "tile" in layers[0]["plan"]
    assert layers[0]["GFLOP/s"] * layers[0]["us"] * 1e3 == pytest.approx(2 * 3 * 200 * 70)


def test_cache(empty_cache):
    lowfp_("compile m.onnx")
    assert "1 entries" in lowfp_("cache") and "0 entries" in lowfp_("cache --clear")


@pytest.mark.parametrize(
    "line, expected",
    [
        ("formats", ["e5m2fnuz", "57344", "hif8", "38"]),
        ("formats 0.15625 --format e4m3", ["00100010", "exponent 0100", "0.140625", "0.171875"]),
        ("formats -0.3 e4m3", ["-0.3125", "-0.0125"]),
        ("formats 0b01100010 --format e4m3", [" 40 "]),
        ("formats 0x6e --format hif8", ["32768", "dot 11"]),
        ("formats 465 --format e4m3 --no-saturate", ["nan"]),
        ("formats 0.15625 + 0.0625 --format e4m3", ["00100110", "moves right by 1"]),
        ("formats 0.15625 x 0.0625 --format e4m3", ["00000101"]),
        ("formats 1/3 --format e2m1", ["lies between 0 and 0.5"]),
    ],
)
def test_formats(line, expected):
    output = lowfp_(line)
    assert all(text in output for text in expected), output
    assert json.loads(lowfp_(f"{line} --json"))


@pytest.mark.parametrize(
    "line, message",
    [
        ("run m.onnx", "input 'x' is missing"),
        ("run m.onnx m.onnx", "not a whole .npy"),
        ("run m.onnx data.npy data.npy", "each input once"),
        ("run m.onnx data.npy -o absent/out.npz", "cannot write"),
        ("verify m.onnx --size cols=3", "unknown dimension"),
        ("ir m.onnx --after fuse", "unknown stage"),
        ("formats 1 ++", "cannot read"),
        ("formats 0x100 --format e4m3", "does not fit"),
    ],
)
def test_errors(line, message):
    assert message in lowfp_(line, exit_code=1)


@pytest.mark.parametrize("command", [["lowfp", "run", "absent.onnx"], ["lowfp-opt", "m.onnx.mlir"]])
def test_the_installed_commands_fail_with_no_traceback(command):
    Path("m.onnx.mlir").write_text("nn.graph named main { nn.nothing }")
    result = subprocess.run([Path(sys.executable).with_name(command[0]), *command[1:]], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("Error") and "Traceback" not in result.stderr


def test_starting_imports_nothing_heavy():
    script = "import sys, lowfp_compiler.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "click" in loaded and not {"numpy", "xdsl", "llvmlite", "onnx"} & {*loaded}


@pytest.mark.parametrize(
    "module, extra, line",
    [("huggingface_hub", "hub", "ir hf:a/b/c.onnx"), ("mpi4py", "mpi", "ir m.onnx --tensor-parallel")],
)
def test_a_missing_extra_names_its_install_command(module, extra, line, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in lowfp_(line, exit_code=1)
