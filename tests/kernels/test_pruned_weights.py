"""`compress_zeros`: fewer bytes, and the same bits."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from guards import guard_pages
from helpers import RUNNABLE_TARGETS, assert_same_bits, figures, matmul_model, normal

import lowfp_compiler as lowfp
from lowfp_compiler.formats.wide import U8
from lowfp_compiler.recipes.recipe_file import find_recipe, to_json


def pruned(k, n, zeros=0.6, seed=0):
    """As PyTorch prunes, by a mask, which leaves negative zeros."""
    w = normal(k, n, seed=seed)
    return w * (abs(w) > np.quantile(abs(w), zeros))


def compressed(name):
    return replace(find_recipe(name), compress_zeros=True)


@pytest.mark.long
@pytest.mark.parametrize("name", ["e4m3", "hif8", "int8+int8", "int8-block+int8", "e5m2+bf16", "e4m3+amx", "mxfp8"])
def test_the_bits_are_those_of_dense_weights(name):
    w = pruned(250, 250)
    w[7], w[9, :64] = 0, 1
    source = matmul_model(w)
    for target in RUNNABLE_TARGETS if name in ("hif8", "int8+int8") else ["host"]:
        with guard_pages(True):
            model, dense = lowfp.compile(source, compressed(name), target=target), lowfp.compile(source, name)
            for x in (normal(1, 250), normal(9, 250)):
                assert_same_bits(model(x), dense(x))
        assert model.weight_bytes < 0.62 * dense.weight_bytes
    assert model.verify().ok


@pytest.mark.long
def test_sixty_percent_of_zeros_take_six_tenths_of_the_bytes_also_after_loading(tmp_path):
    source, x = matmul_model(pruned(512, 256)), normal(2, 512)
    model, dense = lowfp.compile(source, compressed("int8+int8")), lowfp.compile(source, "int8+int8")
    model.save(tmp_path / "m.lowfp")
    assert lowfp.load(tmp_path / "m.lowfp").weight_bytes == model.weight_bytes <= 0.6 * dense.weight_bytes
    # Packed for one dot kernel, and read by another.
    model.save_ir(tmp_path / "m.mlir", "pack-weights")
    assert_same_bits(lowfp.compile(tmp_path / "m.mlir", target=RUNNABLE_TARGETS[1])(x), dense(x))
    assert_same_bits(lowfp.interpret(tmp_path / "m.mlir", {"x": x})["y"], dense(x))
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    panels = figures(["datapath", tmp_path / "m.onnx", "--recipe", to_json(compressed("int8+int8"))])["layouts"]
    assert any(
        each["values"] + each["scales"] + each["padding"] == model.weight_bytes and each["padding"] >= 0
        for each in panels
    )


@pytest.mark.long
def test_layers_that_would_not_gain_stay_dense_and_the_others_share_kernels():
    graph = lowfp.Graph()
    x = graph.input("x", ["n", 128])
    for number, zeros in enumerate([0, 0.2, *np.linspace(0.5, 0.95, 8)]):
        x = x @ graph.weight(f"w{number}", pruned(128, 128, zeros, number))
    graph.output("y", x)
    model = lowfp.compile(graph, compressed("e4m3"))
    assert model.ir("pack-weights").count("lowfp.expand") == 8
    assert model.ir("form-kernels").count("nn.graph named matmul") == 5
    assert_same_bits(model(normal(3, 128)), lowfp.compile(graph, "e4m3")(normal(3, 128)))
    assert "lowfp.expand" not in lowfp.compile(graph, compressed("int4")).ir("pack-weights")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["int7", "int7+int8", "int6", "int5", "int3"])
def test_codes_narrower_than_a_byte_stay_dense(name):
    source, x = matmul_model(pruned(64, 128)), normal(3, 64)
    model, dense = lowfp.compile(source, compressed(name)), lowfp.compile(source, name)
    assert model.weight_bytes == dense.weight_bytes
    assert_same_bits(model(x), dense(x))


def filled(graph, w, fill):
    return graph.weight("is_filled", normal(*w.shape, seed=1) > -0.5).select(fill, graph.weight("w", w))


def reread(graph, w):
    """A negative zero of E4M3 is the byte 128."""
    return graph.weight("w", w.astype(ml_dtypes.float8_e4m3fn)).bitcast(U8).cast("f32")


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "build, is_compressed",
    [
        (lambda graph, w: filled(graph, w, 0.0), True),
        (lambda graph, w: filled(graph, w, 0.5), False),
        (lambda graph, w: filled(graph, w, graph.weight("dense", normal(*w.shape, seed=2))), False),
        (reread, True),
    ],
    ids=["zero", "number", "weights", "bitcast"],
)
def test_zeros_that_the_graph_replaces_do_not_count(build, is_compressed):
    graph, x = lowfp.Graph(), normal(3, 128)
    graph.output("y", graph.input("x", ["n", 128]) @ build(graph, pruned(128, 128, 0.8)))
    model = lowfp.compile(graph, compressed("e4m3"))
    assert_same_bits(model(x), lowfp.compile(graph, "e4m3")(x))
    assert ("lowfp.expand" in model.ir("pack-weights")) == is_compressed
