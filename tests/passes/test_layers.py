"""`nn.conv` and `nn.attention` stay whole until scheduling, in every tool, with the bits that they had spelled out."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, normal, onnx_model, relative_error, run_onnxruntime
from models import attention_block, convolutions
from released import digest

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Quantizer, Recipe, Summation

MODELS = {"conv": (convolutions(), normal(2, 3, 9, 11)), "attention": (attention_block(), normal(2, 7, 32))}
# Depthwise and transposed convolutions have other bits than they were released with.
RELEASED_MODELS = MODELS | {"conv": (convolutions(dense_only=True), MODELS["conv"][1])}
STOCHASTIC = Quantizer("e4m3", rounding="stochastic", seed=1)
EVERY_MATMUL = Recipe(layers=(Override("e4m3", "e4m3", match="*"),))
# As commit 2b41b0b computes them.
RELEASED_BITS = [
    ("conv", None, "25a9cc18d40fdda93f415d69"),
    ("conv", "int8+int8", "8a7dc1aa71bcfbd56a8d7b9b"),
    ("conv", "mxfp4+act", "1528eb285a7a2482e980e5f3"),
    ("conv", Recipe(STOCHASTIC, STOCHASTIC), "e5c2fb1985c14e302f27a016"),
    ("attention", None, "558f3c5beb677efbd56ed938"),
    ("attention", EVERY_MATMUL, "3d6e827b07440a11d10c266d"),
]


@pytest.mark.parametrize("name, recipe, bits", RELEASED_BITS)
def test_the_interpreter_gives_the_released_bits(name, recipe, bits):
    source, x = RELEASED_MODELS[name]
    assert digest(lowfp.interpret(source, {"x": x}, recipe)["y"]) == bits


@pytest.mark.sweep
@pytest.mark.parametrize("name, recipe, bits", [RELEASED_BITS[n] for n in (0, 1, 4, 5)])
def test_layers_stay_whole_and_verify(name, recipe, bits):
    source, x = RELEASED_MODELS[name]
    model = lowfp.compile(source, recipe)
    whole = model.ir("expand-quantize")
    assert whole.count(f"nn.{name} ") == {"conv": 4, "attention": 1}[name] and "nn.window" not in whole
    assert digest(model(x)) == bits
    assert model.verify({"x": x}).ok
    assert ("kernel attention" in model.ir("form-kernels")) == (name == "attention")


@pytest.mark.parametrize("name", MODELS)
def test_layers_equal_onnxruntime_and_so_do_their_exports(name, tmp_path):
    source, x = MODELS[name]
    model = lowfp.compile(source)
    model.export(tmp_path / "m.onnx")
    for each in (source, tmp_path / "m.onnx"):
        assert relative_error(model(x), run_onnxruntime(each, {"x": x})[0]) < 1e-6
    exported = [node.name for node in onnx.load(tmp_path / "m.onnx").graph.node if node.op_type == "Conv"]
    assert exported[:6] == (["stem", "left", "right", "grouped", "depthwise", "up"] if name == "conv" else [])


@pytest.mark.parametrize("name", MODELS)
def test_layers_are_saved_whole(name, tmp_path):
    source, x = MODELS[name]
    model = lowfp.compile(source)
    model.save(tmp_path / "m.lowfp")
    loaded = lowfp.load(tmp_path / "m.lowfp")
    assert f"nn.{name} " in loaded.ir()
    assert_same_bits(loaded(x), model(x))


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_layers_go_through_stock_xdsl_opt(name, tmp_path):
    source, x = MODELS[name]
    model = lowfp.compile(source)
    model.save_ir(path := tmp_path / "m.mlir", "select-accumulator")
    command = [Path(sys.executable).with_name("xdsl-opt"), path, "--print-op-generic"]
    path.write_text(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert f'"nn.{name}"()' in path.read_text()
    assert_same_bits(lowfp.compile(path)(x), model(x))


@pytest.mark.long
def test_a_checkpoint_gives_its_attention_the_window(tmp_path):
    write_checkpoint(tmp_path / "c", *random_checkpoint("mistral", sliding_window=3))
    assert (
        lowfp.compile_lm(tmp_path / "c").model.ir("select-accumulator").count("nn.attention causal true window 3") == 2
    )


def test_attention_that_an_earlier_version_stored_is_still_one_kernel(tmp_path):
    source, x = MODELS["attention"]
    model = lowfp.compile(source)
    model.save_ir(path := tmp_path / "m.mlir", "import")
    path.write_text(path.read_text().replace('lowfp.version = "2", lowfp.stage = "import"', 'lowfp.stage = "raise"'))
    older = lowfp.compile(path)
    assert "kernel attention" in older.ir("form-kernels")
    assert_same_bits(older(x), model(x))


def test_weights_that_are_read_elsewhere_are_no_attention():
    graph = lowfp.Graph()
    x = graph.input("x", [2, "t", 8])
    weights = graph.softmax(x @ x.transpose(0, 2, 1))
    graph.output("y", weights @ x)
    graph.output("weights", weights)
    assert "attention" not in lowfp.compile(graph).ir("form-kernels")


def test_layers_of_constants_are_computed_once():
    graph = """(float[1, 2, 3] x) => (float[1, 2, 3] y) {
        c = Conv<pads = [1, 1]>(image, w)
        t = Transpose<perm = [0, 2, 1]>(c)
        s = MatMul(c, t)
        p = Softmax(s)
        a = MatMul(p, c)
        y = Add(x, a)
    }"""
    source, x = onnx_model(graph, image=normal(1, 4, 3), w=normal(2, 4, 3)), normal(1, 2, 3)
    model = lowfp.compile(source)
    assert len(model.profile({"x": x}, 1)) == 1
    assert relative_error(model(x), run_onnxruntime(source, {"x": x})[0]) < 1e-6


@pytest.mark.filterwarnings("ignore:.*overflowed")
def test_counts_and_histories_pass_out_of_a_convolution():
    source = onnx_model("(float[1, 4, n] x) => (y) { [conv] y = Conv(x, w) }", w=normal(3, 4, 2))
    model = lowfp.compile(
        source, Recipe("int8", Quantizer("int8", scaling="delayed"), Summation(lowfp.Accumulator(bits=8)))
    )
    model(x := normal(1, 4, 9))
    assert model.overflows["conv"] > 0
    assert [history.max() for history in model.state.values()] == [abs(x).max()]


def test_ranks_split_attention_by_heads():
    source, x = MODELS["attention"]
    shares = lowfp.interpret_ranks(2, lambda ranks: lowfp.interpret(source, {"x": x}, ranks=ranks)["y"])
    np.testing.assert_allclose(shares[1], lowfp.interpret(source, {"x": x})["y"], atol=1e-5)


@pytest.mark.parametrize(
    "old, new, problem",
    [
        ("strides [2, 3]", "strides [1, 3]", "nn.patches takes whole groups"),
        ("strides [2, 3]", "strides [0, 3]", "needs positive groups"),
        ("taps [3, 2]", "taps [3]", "needs positive groups"),
        ("strides [2, 3]", "", "nn.conv needs the setting 'strides'"),
        ("taps [3, 2]", "taps 3", "nn.conv cannot take 3 as taps"),
        ("groups 2", "groups 3", "nn.patches takes whole groups"),
        (re.compile(r"nn.conv taps .* at stem"), "nn.attention", "stands only inside nn.conv"),
    ],
)
def test_edited_convolutions_are_checked(old, new, problem, tmp_path):
    lowfp.compile(MODELS["conv"][0]).save_ir(path := tmp_path / "m.mlir", "import")
    path.write_text(re.sub(re.escape(old) if isinstance(old, str) else old, new, path.read_text(), count=1))
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile(path)
