"""HiFloat4 and GGUF's types as formats that lowfp rounds to, and integers of every width."""

from dataclasses import replace
from pathlib import Path

import hif4_cases
import ml_dtypes
import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from experts import mixture, rows
from helpers import (
    ALL_RUNNABLE_TARGETS,
    assert_exact,
    assert_same_bits,
    figures,
    lowfp_,
    matmul_model,
    mlp,
    normal,
    relative_error,
    run_onnxruntime,
)
from models import small_cnn

import lowfp_compiler as lowfp
from lowfp_compiler import Codebook, LowfpError, Quantizer, Recipe, Summation
from lowfp_compiler.recipes.presets import PRESETS

BITS = {"hif4": 4.5, "q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625, "iq4_xs": 4.25, "q4_1": 5}
BITS |= {f"int{bits}": bits + 0.5 for bits in (2, 3, 5, 6, 7)}


def rounding_graph(format, shape):
    graph, how = lowfp.Graph(), Quantizer(format)
    q = graph.quantize(graph.input("x", shape), how, (1, how.block_for(1)[1]))
    graph.output("y", q.dequantize())
    return graph


def test_hif4_equals_its_authors_simulator():
    x, stored = hif4_cases.blocks(), np.load(Path(__file__).parents[1] / "fixtures/hif4-simulator.npz")["bfloat16"]
    expected = stored.view(ml_dtypes.bfloat16).astype("f")
    np.testing.assert_array_equal(lowfp.quantize(x, "hif4").dequantize(), expected)
    np.testing.assert_array_equal(lowfp.interpret(rounding_graph("hif4", x.shape), {"x": x})["y"], expected)


def test_hif4_shows_its_fields():
    x = np.zeros((70, 2), "f")
    x[:12, 0] = 7, 0, 0, 0, 1.5, 0, 0, 0, -2, 0, 0, 0
    q = lowfp.quantize(x, "hif4", (64, 1))
    assert q.codes[:12:4, 0].tolist() == [7, 3, 12] and q.scales[:4, 0].tolist() == [4, 2, 2, 1]
    assert q.parts["scales.codes"][:4, 0].tolist() == [1, 0, 1, 0]
    assert q.parts["scales.scales.codes"][:2, 0].tolist() == [1, 0]
    assert q.parts["scales.scales.scales"].tolist() == [[48 * 4, 0], [0, 0]]
    assert_same_bits(lowfp.scaled_matmul(np.eye(70, dtype="f"), q), x)
    assert np.isnan(lowfp.quantize([1e6, 1], "hif4", saturate=False).dequantize()).all()


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["q4_k", "q3_k", "q6_k", "iq4_xs", "q5_1", "q4_0", "hif4"])
def test_hard_blocks_round_as_the_interpreter_does(format):
    x = hif4_cases.blocks()[-100:].reshape(20, 320)[:, :300].copy()
    x[0], x[1], x[2, :40] = abs(x[0]), -abs(x[1]), 0
    assert_exact(rounding_graph(format, x.shape), {"x": x}, threads=(1,))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", BITS)
def test_each_width_has_its_true_size_in_memory_and_in_files(name, tmp_path):
    w, x = normal(512, 128), normal(3, 512)
    model = lowfp.compile(matmul_model(w), f"{name}+int8")
    model.save(path := tmp_path / "m.lowfp")
    assert model.weight_bytes == w.size * BITS[name] / 8 > path.stat().st_size - 4096
    assert "accumulate i32" in model.ir() and model.verify({"x": x}).ok
    assert relative_error(model(x), x @ w) < 2.8 * 2 ** -BITS[name]
    assert_same_bits(lowfp.load(path)(x), model(x))


@pytest.mark.long
@pytest.mark.parametrize("target", [name for name in ALL_RUNNABLE_TARGETS if name not in ("host", "x86-64-v4-bf16")])
def test_hif4_is_summed_as_bytes_under_one_scale(target):
    source = matmul_model(normal(330, 70) * np.exp2(normal(330, 1)))
    assert_exact(source, *({"x": normal(n, 330)} for n in (1, 19)), recipe="hif4+int8", targets=[target], threads=(1,))
    assert "i32 promote-every never scales [per-block, per-block]" in lowfp.compile(source, "hif4+int8").ir(
        "select-accumulator"
    )


@pytest.mark.sweep
@pytest.mark.parametrize("depth", [40, 130])
@pytest.mark.parametrize("accumulator", ["i32", "bf16-dot", "hopper"])
def test_hif4_on_both_sides_in_other_accumulators(accumulator, depth):
    recipe, x = Recipe("hif4", "hif4", Summation(accumulator)), normal(9, depth)
    assert_exact(matmul_model(normal(depth, 20)), {"x": x[:1]}, {"x": x}, recipe=recipe, threads=(1,))


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["hif4+act", "q4_k+int8", "hif4+int8"])
def test_convolutions_and_experts(recipe):
    assert_exact(small_cnn(), {"x": normal(2, 3, 21, 13)}, recipe=recipe, threads=(1,))
    assert_exact(mixture(), rows(19), recipe=recipe, threads=(1,))


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["hif4+act", "q4_k"])
def test_ranks_get_the_codes_of_the_whole_model(recipe):
    source, feeds = mlp(64, 320, 8), {"x": normal(4, 64)}
    shares = lowfp.interpret_ranks(2, lambda ranks: lowfp.interpret(source, feeds, recipe, ranks=ranks)["y"])
    assert relative_error(shares[0], lowfp.interpret(source, feeds, recipe)["y"]) < 1e-6


@pytest.mark.long
def test_hif4_in_traces_text_and_pages(tmp_path):
    w, x = normal(256, 64), normal(3, 256)
    model = lowfp.compile(matmul_model(w), "hif4+act")
    trace = model.trace({"x": x})
    for name, q in {"weights": lowfp.quantize(w, "hif4", (64, 1)), "activations": lowfp.quantize(x, "hif4")}.items():
        for part, expected in q.parts.items():
            assert_same_bits(trace[f"fc.{name}.{part}"], expected)
    trace.save(tmp_path / "trace")
    assert lowfp.diff(trace, tmp_path / "trace").ok
    model.save_ir(tmp_path / "m.mlir", "apply-recipe")
    assert_same_bits(lowfp.compile(tmp_path / "m.mlir")(x), model(x))
    paged = lowfp.compile(matmul_model(w), "hif4+act", page_bytes=4608)
    assert paged.weight_bytes == w.size * 4.5 / 8
    assert_same_bits(paged(x), model(x))
    with pytest.raises(LowfpError, match="ONNX cannot"):
        model.export(tmp_path / "m.onnx")


@pytest.mark.long
def test_the_commands_know_hif4():
    assert figures("formats hif4")[0]["bits a value"] == 4.5
    assert [row["value"] for row in figures("formats hif4 0.3 -1.2 5")] == [0, -1.5, 5.25]
    layout = figures("datapath --format hif4 --elements 6400 --tile 640")["layouts"][1]
    assert (layout["values"], layout["scales"]) == (3200, 400)


@pytest.mark.long
def test_a_codebook_of_three_bits_runs_on_the_integer_kernels():
    how = Quantizer(Codebook([-100, -62, -33, -9, 14, 39, 70, 110]), (32, 1), "f16", "signed")
    source, recipe = matmul_model(normal(128, 64)), replace(PRESETS["int3+int8"], weights=how)
    model = lowfp.compile(source, recipe)
    assert model.weight_bytes == 128 * 64 * 3.5 / 8 and "accumulate i32" in model.ir()
    assert_exact(source, {"x": normal(1, 128)}, {"x": normal(20, 128)}, recipe=recipe, threads=(1,))


def test_the_signed_rule_uses_the_longer_side():
    q = lowfp.quantize([[8, -2, 1], [-8, 2, 7.9]], "int3", (1, None), scale_rule="signed")
    assert q.scales.tolist() == [[-2], [2]] and q.dequantize().tolist() == [[8, -2, 0], [-8, 2, 6]]


@pytest.mark.parametrize(
    ("attempt", "problem"),
    [
        (lambda: Quantizer("hif4", (32, 1)), "defines its own blocks"),
        (lambda: Quantizer("q4_k", scale_type="f32"), "drop its scale_type"),
        (lambda: Quantizer("int4", scale_rule="hif4"), "only for the format hif4"),
        (lambda: Quantizer("uint4", scale_rule="signed"), "takes a signed format"),
        (lambda: Quantizer("mxfp4", scale_rule="signed"), "scales with a sign"),
        (lambda: lowfp.quantize(normal(64, 64), "hif4", (64, 64)), "blocks of 64 along one axis"),
        (lambda: lowfp.quantize(normal(64), "hif4", scale=1.0), "drop the scale"),
        (lambda: lowfp.QuantizedArray.from_codes([1, 2], "hif4"), "make it with `quantize`"),
    ],
)
def test_refusals(attempt, problem):
    with pytest.raises(LowfpError, match=problem):
        attempt()


@pytest.mark.long
def test_exports_hold_a_rotation_and_refuse_what_they_lack(tmp_path):
    source, x = matmul_model(normal(64, 8)), normal(3, 64)
    (model := lowfp.compile(source, "e4m3+rot")).export(path := tmp_path / "m.onnx")
    assert relative_error(run_onnxruntime(path, {"x": x})[0], model(x)) < 1e-5
    with pytest.raises(LowfpError, match="cannot express the format hif4"):
        lowfp.compile(source, "hif4").export(path)
    folder = write_checkpoint(tmp_path / "lm", *random_checkpoint(hidden_size=96, intermediate_size=64, head_dim=16))
    words = ["export", folder, "--recipe", "int3", "--layout", "compressed-tensors", "-o", tmp_path / "out"]
    assert "compressed-tensors cannot hold" in lowfp_(words, 1)
