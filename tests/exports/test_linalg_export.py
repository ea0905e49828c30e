"""The linalg export, compiled and run by IREE."""

import re
from pathlib import Path

import iree.compiler
import iree.runtime
import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, lowfp_, matmul_model, mlp, normal, onnx_model, relative_error
from models import assorted_ops, convolutions, lstm, small_cnn, small_transformer, token_feeds

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe, Summation
from lowfp_compiler.dialects.functions import MATH
from lowfp_compiler.formats.catalog import FORMATS
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.lm.feeds import decoder_feeds

EXAMPLES = Path(__file__).parents[2] / "examples"
# As docs/shipping.md states it, for whole models whose activations stay wide.
MOST_RELATIVE_ERROR = 1e-5


def in_iree(model, folder):
    """A function from the list of inputs to the list of outputs."""
    model.export(path := folder / "m.mlir", layout="linalg")
    dialects = set(re.findall(r"(?m)^ *(?:%\d+ = )?(\w+)\.\w+", path.read_text()))
    assert dialects <= {"func", "linalg", "tensor", "arith", "math"}
    options = ["--iree-llvmcpu-target-cpu=host", "--iree-llvmcpu-link-embedded"]
    code = iree.compiler.compile_file(str(path), target_backends=["llvm-cpu"], extra_args=options)
    main = iree.runtime.load_vm_flatbuffer(code, driver="local-sync").main

    def call(*inputs):
        results = main(*inputs)
        return [np.array(each.to_host()) for each in (results if isinstance(results, tuple) else [results])]

    return call


CASES = {
    "digits": lambda: (EXAMPLES / "digits.onnx", [{"pixels": np.load(EXAMPLES / "digits_held_out.npz")["pixels"]}]),
    "cnn": lambda: (small_cnn(), [{"x": normal(2, 3, 21, 13)}, {"x": normal(1, 3, 30, 32)}]),
    "transformer": lambda: (small_transformer(), [token_feeds(), token_feeds(1, 20)]),
}


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("recipe", ["e4m3", "hif8", "int4"])
def test_iree_agrees_at_any_size(case, recipe, tmp_path):
    source, calls = CASES[case]()
    main = in_iree(model := lowfp.compile(source, recipe), tmp_path)
    for feeds in calls:
        assert relative_error(main(*feeds.values())[0], model(**feeds)) < MOST_RELATIVE_ERROR


@pytest.mark.parametrize("recipe, stored", [("e4m3", "f8E4M3FN"), ("e5m2", "f8E5M2"), ("hif8", "i8"), ("int4", "i8")])
def test_weights_stay_narrow(recipe, stored, tmp_path):
    lowfp_(["export", EXAMPLES / "digits.onnx", "--recipe", recipe, "--layout", "linalg", "-o", tmp_path / "m.mlir"])
    text = (tmp_path / "m.mlir").read_text()
    assert "func.func @main(%0: tensor<?x64xf32>) -> (tensor<?x10xf32>)" in text
    assert re.findall(r"arith.constant dense<.*> : tensor<64x256x(\w+)>", text) == [stored]


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["e4m3-block+act", "nvfp4+act", "hif4+int8", "q4_k+int8", "int8+int8", "e4m3+bf16"])
def test_one_matmul_is_within_the_bound_of_its_sum(recipe, tmp_path):
    """The operands are rounded alike, since nothing comes before them."""
    w, x = normal(512, 24), normal(5, 512)
    model = lowfp.compile(matmul_model(w), recipe)
    (found,) = in_iree(model, tmp_path)(x)
    assert (abs(found - model(x)) <= 2 * (512 + 9) * 2.0**-24 * (abs(x) @ abs(w))).all()
    assert relative_error(found, model(x)) < 1e-6


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["e4m3", "int8-static"])
def test_grouped_dilated_and_transposed_convolutions(recipe, tmp_path):
    x = normal(2, 3, 12, 13)
    model = lowfp.compile(convolutions(), recipe, calibration=[{"x": x}] if recipe == "int8-static" else None)
    assert relative_error(in_iree(model, tmp_path)(x)[0], model(x)) < (1e-2 if "static" in recipe else 1e-6)
    assert "linalg.conv_2d_nhwc_hwcf" in (tmp_path / "m.mlir").read_text()


@pytest.mark.long
def test_a_decoder_takes_and_gives_its_cache(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "lm", *random_checkpoint(num_hidden_layers=1))
    model = lowfp.compile(checkpoint, "e4m3")
    main, signature, states = in_iree(model, tmp_path), model.executable.signature, {}
    for feeds in (decoder_feeds(np.arange(5), 0, 9, 5), decoder_feeds(np.arange(2), 5, 9, 1)):
        inputs = signature.with_state(feeds, states)
        results = main(*(inputs[port.name] for port in signature.inputs))
        states = dict(zip((port.name for port in signature.outputs), results, strict=True))
        assert relative_error(states.pop("logits"), model.run(feeds)["logits"]) < MOST_RELATIVE_ERROR


@pytest.mark.long
def test_every_format_rounds_alike(tmp_path):
    """Each bfloat16 and its two float32 neighbours: all the ties, and the values just beside them."""
    graph, modes = lowfp.Graph(), ["nearest-even", "nearest-away", "toward-zero", "away-from-zero"]
    x = graph.input("x", [3 * 2**16])
    for number, (name, format) in enumerate(FORMATS.items()):
        graph.output(name, x.cast(format).cast("f32"))
        if format.tiers:
            graph.output(
                f"{name} otherwise", x.encode(format, Rounding(RoundingMode(modes[number % 4]), False)).cast("f32")
            )
    values = ((np.arange(2**16, dtype=np.uint32) << 16) + np.uint32([[0], [1], [2**32 - 1]])).view(np.float32).ravel()
    # IREE flushes subnormals to zero.
    values = np.where(abs(values) < 2.0**-125, np.float32(0), values)
    model = lowfp.compile(graph)
    for found, (name, expected) in zip(in_iree(model, tmp_path)(values), model.run({"x": values}).items(), strict=True):
        assert np.array_equal(found, expected, equal_nan=True), name


@pytest.mark.long
def test_functions_and_views(tmp_path):
    graph = assorted_ops()
    x, a, b = graph.input("z", [8]), graph.input("a", [8], np.int32), graph.input("b", [8], np.int32)
    for name in ("div", "rem", "shl", "shr", "min", "lt"):
        graph.output(name, graph.apply(name, a, b).cast("i32"))
        graph.output(f"unsigned {name}", graph.apply(name, a.cast("u8"), b.cast("u8")).cast("i32"))
    graph.output("saturated", (x * 1e9).cast("i32"))
    graph.output("views", x.slice(0, 6, 3, -2).repeat(0, 3, 8).pad(0, -1, 2, 7.0).window(0, 2, 2, 3))
    for name, function in MATH.items():
        graph.output(name, graph.apply(name, *[abs(x).minimum(3)] * function.arity))
    feeds = {
        "x": normal(5, 40),
        "ids": np.int64([4, 0, -1, 2, -5]),
        "z": np.float32([0.5, -7, 3, np.nan, 1, 2.1, -0.3, 9]),
    }
    feeds |= {"a": np.int32([7, -7, -(2**31), 5, 0, 9, 200, -1]), "b": np.int32([2, 2, -1, 0, 3, 33, -3, 31])}
    model = lowfp.compile(graph)
    for found, (name, expected) in zip(
        in_iree(model, tmp_path)(*feeds.values()), model.run(feeds).items(), strict=True
    ):
        if name in (*MATH, "product", "picked"):
            np.testing.assert_allclose(
                found[expected == expected], expected[expected == expected], 1e-5, 1e-5, err_msg=name
            )
        else:
            assert_same_bits(found.view(expected.dtype), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "source, recipe, message",
    [
        (lstm, None, "'lstm': linalg cannot express nn.loop"),
        (mlp, Recipe("e4m3", "e4m3", Summation("hopper")), "'fc1': linalg cannot express the accumulator hopper"),
        (mlp, Recipe("e4m3", Quantizer("e4m3", rounding="stochastic")), "linalg cannot express stochastic rounding"),
        (lambda: onnx_model("(float[9] x) => (float[9] y) { [s] y = CumSum(x, a) }", a=0), None, "'s'.* nn.scan"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(source, recipe, message, tmp_path):
    with pytest.raises(LowfpError, match=message):
        lowfp.compile(source(), recipe).export(tmp_path / "m.mlir")
    assert not list(tmp_path.iterdir())


def test_names_stay_in_comments_and_the_file_is_no_source(tmp_path):
    graph, name = lowfp.Graph(), 'a\n  "broken" }'
    with graph.layer(name):
        graph.output(name, graph.input(name, [3]) * graph.weight(name, normal(3)))
    lowfp.compile(graph).export(path := tmp_path / "m.mlir")
    assert all(line.lstrip().startswith("//") for line in path.read_text().splitlines() if "broken" in line)
    with pytest.raises(LowfpError, match=r"m\.mlir"):
        lowfp.compile(path)
    with pytest.raises(LowfpError, match=r"a linalg export is no \.onnx file"):
        lowfp.compile(graph).export(tmp_path / "m.onnx", layout="linalg")
