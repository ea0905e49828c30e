"""The IR is the real thing: it prints, parses back, and compiles from any stage."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_exact, assert_same_bits, matmul_model, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.cli.opt import LowfpOpt
from lowfp_compiler.ir.program import Program
from lowfp_compiler.passes.pipeline import PASSES, STAGES
from lowfp_compiler.storage.ir_text import parse_module

FILECHECK_TESTS = sorted((Path(__file__).parents[1] / "filecheck").glob("*.mlir"))
RUN_LINES = [(path, line) for path in FILECHECK_TESTS for line in re.findall(r"// RUN: (.*)", path.read_text())]


@pytest.mark.parametrize("path, line", RUN_LINES, ids=lambda each: getattr(each, "stem", None) or each[-40:])
def test_filecheck(path, line, capsys):
    must_fail, command, options = re.fullmatch(r"(not )?lowfp-opt (.*?)(?: 2>&1)? \| filecheck %s(.*)", line).groups()
    tool = LowfpOpt(args=[str(path) if word == "%s" else word for word in shlex.split(command)])
    if must_fail:
        with pytest.raises(LowfpError) as refusal:
            tool.run()
        output = str(refusal.value)
    else:
        tool.run()
        output = capsys.readouterr().out
    command = [sys.executable, "-m", "filecheck", path, *options.split()]
    check = subprocess.run(command, input=output, text=True, capture_output=True)
    assert check.returncode == 0, check.stderr + check.stdout


def test_each_pass_has_a_filecheck_test():
    assert {kind.name for kind in PASSES} <= {path.stem for path in FILECHECK_TESTS}


def test_each_pass_but_the_first_is_tried_too_early():
    last_passes = {line.split()[4].split(",")[-1] for path, line in RUN_LINES if path.stem == "too-early"}
    assert {kind.name for kind in PASSES[1:]} <= last_passes


@pytest.fixture(scope="module")
def model():
    return lowfp.compile(mlp(), "e4m3-block+act")


@pytest.mark.sweep(2)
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


@pytest.mark.sweep
@pytest.mark.parametrize("stage", ["import", "select-accumulator", "form-kernels", "lower"])
def test_stock_passes_keep_the_bits(stage, tmp_path, capsys):
    path, feeds, model = tmp_path / "m.mlir", {"x": normal(9, 200)}, lowfp.compile(mlp(), threads=2)
    model.save_ir(path, stage)
    LowfpOpt(args=[str(path), "-p", "cse,dce"]).run()
    path.write_text(capsys.readouterr().out)
    assert_same_bits(lowfp.compile(path).run(feeds)["y"], model.run(feeds)["y"])


@pytest.mark.parametrize("claimed, message", [("plan-memory", "run fuse-scales first"), ("lower", "run lower first")])
def test_ir_that_claims_a_later_stage_is_refused(claimed, message, model, tmp_path):
    model.save_ir(path := tmp_path / "m.mlir", "import")
    path.write_text(path.read_text().replace('"import"', f'"{claimed}"'))
    with pytest.raises(LowfpError, match=message):
        lowfp.compile(path)


def test_ir_of_a_later_version_is_refused(model):
    with pytest.raises(LowfpError, match="upgrade lowfp"):
        parse_module(model.ir().replace('lowfp.version = "2"', 'lowfp.version = "3"'), "test")


@pytest.mark.long
def test_stock_xdsl_opt_runs_our_passes_and_its_generic_form_compiles(model, tmp_path):
    def xdsl_opt(*options):
        command = [Path(sys.executable).with_name("xdsl-opt"), path, "--print-op-generic", *options]
        path.write_text(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    path, x = tmp_path / "m.mlir", normal(3, 200)
    for stage, options in (("apply-recipe", ["-p", "fuse-scales,select-accumulator"]), ("lower", [])):
        model.save_ir(path, stage)
        xdsl_opt(*options)
        again = lowfp.compile(path)
        assert '"nn.graph"()' in path.read_text() and again.stages[0] == ("select-accumulator" if options else stage)
        assert_same_bits(again(x), model(x))


def test_the_forms_of_version_1_are_upgraded():
    text = """nn.graph named main {
      %x = nn.input named x : !nn.tensor<[n]xf32>
      %h = nn.slice %x axis 0 start 0 step 2 : !nn.tensor<[div(n, 2)]xf32>
      %w = nn.window %h axis 0 size 1 step 3 : !nn.tensor<[div(div(n, 2) + 2, 3)]x1xf32>
      %c = nn.weight named "add (literal)" : !nn.tensor<1xf32>
      %y = nn.add %w, %c : !nn.tensor<[div(div(n, 2) + 2, 3)]x1xf32>
      nn.output %y named y
    }"""
    program = Program(parse_module(text, "test"), {"add (literal)": np.float32([0.5])})
    assert '(literal)" frozen true' in str(program) and 'lowfp.version = "2"' in str(program)
    assert lowfp.compile(program)(np.arange(14, dtype=np.float32)).ravel().tolist() == [0.5, 6.5, 12.5]


@pytest.mark.long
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
        ("%y = nn.add %x : !nn.tensor<4x8xf32>", "2 operands, but got 1"),
        ("%y = nn.xor %x, %x : !nn.tensor<4x8xf32>", "not defined for f32"),
        ("%y = lowfp.decode %x : !nn.tensor<4x8xf32>", "not defined for f32"),
        ("%y = nn.lt %x, %x : !nn.tensor<4x8xf32>", "result 'output'"),
        ("%y = nn.select %x, %x, %x : !nn.tensor<4x8xf32>", "operand 'first'"),
        ("%y = nn.gather %x, %x axis 0 : !nn.tensor<4x8x8xf32>", "operand 'indices'"),
        ("%y = nn.reduce %x by xor axis 1 : !nn.tensor<4x1xf32>", "choose from: add, mul, min, max"),
        ("%y = lowfp.encode %x rounding up saturate true : !nn.tensor<4x8xe4m3>", "choose from: nearest-even"),
        (W + "%y = lowfp.scaled_matmul %x, %w scales [none, late] : !nn.tensor<4x2xf32>", "choose from: none"),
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


@pytest.mark.parametrize(
    "op, message",
    [
        ("%y = simd.add %f, %i : f32", "f32 expected from variable 'T', but got i64"),
        ("%y = simd.add %f, %f : i64", "f32 expected from variable 'T', but got i64"),
        ("%y = simd.sqrt %i : i64", "expected float lanes"),
        ("%y = simd.lt %v, %v : i1", "same number of lanes"),
        ("%y = simd.lt %f, %f : f32", "expected booleans"),
        ("%y = simd.select %i, %f, %f : f32", "expected booleans"),
        ("%y = simd.bitcast %f : i64", "number of bits"),
        ("%y = simd.splat %f : vector<4xi32>", "element type"),
        ("%y = simd.shuffle %v lanes [0, 4] : vector<2xf32>", "do not have"),
        ("%y = simd.constant value [1, 2] : vector<4xf32>", "one for each lane"),
        ("%y = simd.load %i : f32", "expected pointers"),
        ("%y = simd.offset %p, %f stride 4 : !simd.ptr", "expected integers"),
        ("%y = simd.atomic %p action add : i64", "takes a value"),
        ("simd.store %p", "operands"),
    ],
)
def test_ill_typed_loop_ops(op, message):
    text = f"func.func @f(%f: f32, %i: i64, %v: vector<4xf32>, %p: !simd.ptr) {{\n{op}\nfunc.return\n}}"
    with pytest.raises(LowfpError, match=re.escape(message)):
        parse_module(text, "test")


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


@pytest.mark.sweep(2)
@pytest.mark.parametrize("recipe", [None, "e4m3+act"])
@pytest.mark.parametrize(
    "use",
    [
        "t = Transpose(d) y = MatMul(t, square)",
        "t = Transpose(d) y = MatMul(w, t)",
        "y = MatMul(square, d)",
        'y = Einsum<equation = "ij,kj->jk">(d, w)',
    ],
)
def test_stored_scales_along_a_symbolic_axis_keep_every_stage_well_typed(use, recipe):
    """There are two blocks only if `n` is 3 or 4, which is not known until the call."""
    source = onnx_model(
        f"""(float[2, n] x) => (float[a, b] y) {{
            q = QuantizeLinear<axis = 1, block_size = 2>(x, scales, zeros)
            d = DequantizeLinear<axis = 1, block_size = 2>(q, scales, zeros)
            {use}
        }}""",
        scales=abs(normal(2, 2)) / 50,
        zeros=np.uint8([[128, 100], [90, 140]]),
        square=normal(2, 2),
        w=normal(5, 3),
    )
    assert_exact(source, {"x": normal(2, 3)}, recipe=recipe, threads=(1,))
    model = lowfp.compile(source, recipe)
    for stage in STAGES[: STAGES.index("lower") + 1]:
        model.compilation.at(stage).module.verify()
