"""Scales that are quantized themselves, and packed codes of any width."""

import numpy as np
import pytest
from helpers import assert_exact, assert_same_bits, normal, onnx_model, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import Codebook, Quantizer, Recipe

RNG = np.random.default_rng(0)
CODES, STEPS = RNG.integers(-127, 128, (256, 80), np.int8), RNG.integers(3, 64, (8, 80), np.uint8)
X = normal(5, 256)


def doubly_quantized():
    """A scale for each 32 weights, in bytes that have a scale and a zero point for each 4 of them."""
    graph = """(float[n, 256] x) => (float[n, 80] y) {
        scales = DequantizeLinear<axis = 0, block_size = 4>(steps, outer, zeros)
        w = DequantizeLinear<axis = 0, block_size = 32>(codes, scales)
        [fc] y = MatMul(x, w)
    }"""
    outer, zeros = abs(normal(2, 80)) / 4000, np.full((2, 80), 2, np.uint8)
    return onnx_model(graph, codes=CODES, steps=STEPS, outer=outer, zeros=zeros)


@pytest.mark.parametrize("recipe", [None, "int8-block+int8"])
def test_nested_scales_stay_narrow_and_exact(recipe):
    model = lowfp.compile(doubly_quantized(), recipe)
    assert "scale = <uint8, block = [4, 1], scale = f32, zero-point>" in model.ir()
    # Each part is padded to two panels.
    assert model.weight_bytes == 128 * (256 + 8 + 2 * 4 + 2)
    y = assert_exact(doubly_quantized(), {"x": X[:1]}, {"x": X}, recipe=recipe, threads=(1,))["y"]
    assert relative_error(y, run_onnxruntime(doubly_quantized(), {"x": X})[0]) < (0.02 if recipe else 1e-6)
    assert model.verify({"x": X}).ok


def test_nested_scales_in_files_pages_and_traces(tmp_path):
    model = lowfp.compile(doubly_quantized())
    model.save(tmp_path / "m.lowfp")
    model.export(tmp_path / "m.onnx")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(X), model(X))
    assert_same_bits(lowfp.compile(doubly_quantized(), page_bytes=4096)(X), model(X))
    assert relative_error(run_onnxruntime(tmp_path / "m.onnx", {"x": X})[0], model(X)) < 1e-6
    expected = (STEPS - np.float32(2)) * (abs(normal(2, 80)) / 4000).repeat(4, 0)
    assert_same_bits(model.trace({"x": X})["fc.weights.scales"], expected)


def nested_weights(graph, name, *shape):
    """Three levels, stored [..., N, K] as checkpoints are."""
    lead, w = (1,) * (len(shape) - 1), graph.weight(name, normal(*shape))
    codes, scales = graph.quantize(w, Quantizer("int4"), (*lead, 8)).parts().values()
    steps, outer = graph.quantize(scales, Quantizer("uint4"), (*lead, 2)).parts().values()
    nested = graph.assemble(steps, graph.quantize(outer, Quantizer("e4m3"), (*lead, None)), (*lead, 2))
    return graph.assemble(codes, nested, (*lead, 8)).dequantize().move_axis(-1, -2)


def test_nested_scales_of_experts():
    graph = lowfp.Graph()
    x, chosen = graph.input("x", ["n", 64]), graph.input("chosen", ["n"], np.int64)
    graph.output("y", x.routed_matmul(nested_weights(graph, "experts", 3, 20, 64), chosen))
    assert_exact(graph, {"x": normal(4, 64), "chosen": np.array([2, 0, 2, 1])}, threads=(1,))


def test_ranks_split_nested_scales():
    graph, feeds = lowfp.Graph(), {"x": normal(4, 64)}
    hidden = graph.relu(graph.input("x", ["n", 64]) @ nested_weights(graph, "up", 64, 64))
    graph.output("y", hidden @ nested_weights(graph, "down", 16, 64))
    shares = lowfp.interpret_ranks(2, lambda ranks: lowfp.interpret(graph, feeds, ranks=ranks)["y"])
    assert relative_error(shares[0], lowfp.interpret(graph, feeds)["y"]) < 1e-6


@pytest.mark.parametrize("bits, activations", [(2, None), (3, "int8"), (5, None), (7, "int8")])
def test_panels_hold_codes_of_any_width(bits, activations):
    graph, recipe = lowfp.Graph(), Recipe(Codebook(range(-(2 ** (bits - 1)), 2 ** (bits - 1))), activations)
    table = graph.weight("table", normal(40, 256))
    graph.output("y", graph.input("x", ["n", 256]) @ table.transpose())
    assert lowfp.compile(graph, recipe).weight_bytes == 64 * (256 * bits // 8 + 4)
    assert_exact(graph, {"x": X[:1]}, {"x": X}, recipe=recipe, threads=(1,))
