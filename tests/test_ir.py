"""The IR is the real thing: it prints, parses back, and compiles from any stage."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_exact, assert_same_bits, matmul_model, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.cli.opt import LowfpOpt
from lowfp_compiler.frontends.mlir import parse_module
from lowfp_compiler.passes.pipeline import PASSES, STAGES

FILECHECK_TESTS = sorted(Path(__file__).with_name("filecheck").glob("*.mlir"))


@pytest.mark.parametrize("path", FILECHECK_TESTS, ids=lambda path: path.stem)
def test_filecheck(path, capsys):
    command = re.match(r"// RUN: lowfp-opt (.*) \| filecheck %s", path.read_text())[1]
    LowfpOpt(args=[str(path) if word == "%s" else word for word in shlex.split(command)]).run()
    check = subprocess.run(
        [sys.executable, "-m", "filecheck", path], input=capsys.readouterr().out, text=True, capture_output=True
    )
    assert check.returncode == 0, check.stderr + check.stdout


def test_each_pass_has_a_filecheck_test():
    assert {kind.name for kind in PASSES} <= {path.stem for path in FILECHECK_TESTS}


@pytest.fixture(scope="module")
def model():
    return lowfp.compile(mlp(), "e4m3-block+act")


@pytest.mark.parametrize("stage", STAGES[:-2])
def test_every_stage_parses_back_and_compiles(model, stage, tmp_path):
    path, feeds = tmp_path / "m.mlir", {"x": normal(3, 200)}
    model.save_ir(path, stage)
    recipe = "e4m3-block+act" if STAGES.index(stage) < STAGES.index("apply-recipe") else None
    again = lowfp.compile(path, recipe)
    assert again.stages[0] == stage and again.ir(stage) == model.ir(stage) == path.read_text()
    assert_same_bits(again.run(feeds)["y"], model.run(feeds)["y"])
    assert_same_bits(lowfp.interpret(path, feeds, recipe)["y"], model.run(feeds)["y"])
    assert again.verify(feeds).ok


def test_the_last_stages_are_llvm_and_assembly(model):
    assert model.stages == list(STAGES)
    assert "llvm.fma" in model.ir("llvm") and "lowfp_main:" in model.ir("asm")
    assert "fmla" in lowfp.compile(mlp(), "hif8", target="aarch64").ir("asm")


def test_editing_the_promotion_interval_changes_the_bits(tmp_path):
    path, feeds = tmp_path / "m.mlir", {"x": normal(4, 512)}
    model = lowfp.compile(matmul_model(normal(512, 64)), "e4m3")
    model.save_ir(path)
    path.write_text(path.read_text().replace("promote-every 128", "promote-every 32"))
    assert (assert_exact(path, feeds)["y"] != model.run(feeds)["y"]).mean() > 0.3


def test_names_stay_text(tmp_path):
    name = 'a "b" \\ \n // é 😀 } : %0'
    source = onnx_model("(float[n] x) => (float[n] y) { y = Add(x, w) }", w=normal(1))
    source.graph.node[0].name = source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    source.graph.input[0].name = source.graph.node[0].input[0] = name
    source.graph.initializer[0].name = source.graph.node[0].input[1] = name * 2
    lowfp.compile(source).save_ir(tmp_path / "m.mlir")
    assert lowfp.compile(tmp_path / "m.mlir").run({name: [0.0]})["y"] == normal(1)


X = "%x = nn.input named x : !nn.tensor<4x8xf32>"
Q = "%q = nn.weight named q : !nn.tensor<8x2xe4m3>\n%s = nn.weight named s : !nn.tensor<2x2xf32>\n"
W = Q + "%w = lowfp.assemble %q, %s : !lowfp.tensor<8x2xe4m3, block = [4, 1], scale = f32>\n"


@pytest.mark.parametrize(
    "ops, message",
    [
        ("%y = nn.add %x, %x : !nn.tensor<4x9xf32>", "gives 4x8xf32, not 4x9xf32"),
        ("%y = nn.add %x : !nn.tensor<4x8xf32>", "cannot take 1 operands"),
        ("%y = nn.xor %x, %x : !nn.tensor<4x8xf32>", "not defined for f32"),
        ("%y = nn.neg %x colour red : !nn.tensor<4x8xf32>", "no setting 'colour'"),
        ("%y = nn.reshape %x : !nn.tensor<33xf32>", "must keep the size"),
        ("%y = nn.slice %x axis 1 start 5 : !nn.tensor<4x4xf32>", "must stay within"),
        ("%y = nn.slice %x axis 1 : !nn.tensor<4x4xf32>", "needs the setting 'start'"),
        ("%y = nn.slice %x axis one start 0 : !nn.tensor<4x4xf32>", "cannot take one as axis"),
        ("%y = nn.transpose %x order [0, 0] : !nn.tensor<4x4xf32>", "needs an order"),
        ("%y = nn.reduce %x by add axis 2 : !nn.tensor<4x1xf32>", "has no axis 2"),
        ("%y = nn.matmul %x, %x : !nn.tensor<4x8xf32>", "summed axes"),
        ("%y = nn.iota : !nn.tensor<[free]xi64>", "no input gives the size free"),
        ("%y = nn.iota : !nn.tensor<[n.real]xi64>", "is not a size"),
        ("%y = nn.iota : !nn.tensor<4xe9m9>", "unknown format"),
        ("%y = lowfp.dequantize %x : !nn.tensor<4x8xf32>", "needs a quantized tensor"),
        ("%y = lowfp.encode %x rounding hybrid saturate true : !nn.tensor<4x8xe4m3>", "hif8 only"),
        ("%y = lowfp.encode %x rounding stochastic saturate true : !nn.tensor<4x8xe4m3>", "u64 key"),
        (
            "%y = lowfp.quantize %x rounding nearest-even saturate true "
            ": !lowfp.tensor<4x8xe4m3, block = [1, *], scale = f32>",
            "or a rule",
        ),
        (Q + "%w = lowfp.assemble %q, %s : !lowfp.tensor<8x2xe4m3, block = [2, 1], scale = f32>", "scales must fit"),
        (Q + "%w = lowfp.assemble %q, %s : !lowfp.tensor<8x2xe4m3, block = [4], scale = f32>", "each of 2 axes"),
        (W + "%y = nn.neg %w : !nn.tensor<8x2xf32>", "dequantize it first"),
        (W + "%y = lowfp.scaled_matmul %x, %w scales [none, epilogue] : !nn.tensor<4x2xf32>", "varies along K"),
        (W + "%y = lowfp.scaled_matmul %x, %w scales [none, none] : !nn.tensor<4x2xf32>", "cannot place"),
        (
            W + "%y = lowfp.scaled_matmul %x, %w scales [none, operand] promote-every 0 : !nn.tensor<4x2xf32>",
            "promotes every",
        ),
        (
            W + "%y = lowfp.scaled_matmul %x, %w scales [none, operand] accumulate i32 : !nn.tensor<4x2xf32>",
            "integer sum",
        ),
    ],
)
def test_verifiers(ops, message):
    with pytest.raises(LowfpError, match=re.escape(message)):
        parse_module(f"nn.graph named main {{\n{X}\n{ops}\n}}", "test")


def test_missing_or_mismatched_weights(model, tmp_path):
    model.save_ir(tmp_path / "m.mlir")
    with pytest.raises(LowfpError, match="takes no other recipe"):
        lowfp.compile(tmp_path / "m.mlir", "hif8")
    lowfp.compile(mlp(100)).save_ir(tmp_path / "other.mlir")
    (tmp_path / "other.safetensors").replace(tmp_path / "m.safetensors")
    with pytest.raises(LowfpError, match="'w1' is float32\\[100, 70\\]"):
        lowfp.compile(tmp_path / "m.mlir")
    with pytest.raises(LowfpError, match=r"is not in .*other\.safetensors"):
        lowfp.compile(tmp_path / "other.mlir")
