"""ONNX for onnxruntime: its own ops for integer blocks, and a warning where it has no kernel."""

import onnx
import pytest
from helpers import assert_same_bits, matmul_model, normal, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import Override, Quantizer, Recipe


@pytest.mark.long
def test_integer_blocks_become_onnxruntimes_own_ops(tmp_path):
    kinds = {
        "a": Quantizer("int4", (32, 1), "f16"),
        "b": Quantizer("uint4", (16, 1)),
        "c": Quantizer("int8", (64, 1), "bf16"),
        "d": Quantizer("uint8", (32, 1)),
        "e": Quantizer("int4", (24, 1)),
    }
    graph, layers = lowfp.Graph(), []
    ids, x = graph.input("ids", ["n", 2], "i64"), graph.input("x", ["n", 3, 80])
    for name, how in kinds.items():
        with graph.layer(name):
            graph.output(f"{name} product", x @ graph.weight(f"{name} matrix", normal(80, 21)))
            graph.output(f"{name} rows", graph.weight(f"{name} table", normal(9, 80)).gather(ids))
        layers.append(Override(how, match=name))
    model, feeds = lowfp.compile(graph, Recipe(layers=layers)), {"ids": [[8, 0], [3, -1]], "x": normal(2, 3, 80)}
    model.export(tmp_path / "m.onnx", "matmul-nbits")
    ops = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert [ops.count(op) for op in ("MatMulNBits", "GatherBlockQuantized", "MatMul")] == [4, 4, 1]
    again = lowfp.compile(tmp_path / "m.onnx").run(feeds)
    for (name, ours), theirs in zip(model.run(feeds).items(), run_onnxruntime(tmp_path / "m.onnx", feeds), strict=True):
        assert relative_error(theirs, ours) < 1e-6 and relative_error(again[name], ours) < 1e-6, name


def test_int8_activations_become_the_ops_accuracy_level(tmp_path):
    model, x = lowfp.compile(matmul_model(normal(96, 40)), "int4+int8"), normal(5, 96)
    model.export(tmp_path / "m.onnx", "matmul-nbits")
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["MatMulNBits", "Identity"]
    assert_same_bits(lowfp.compile(tmp_path / "m.onnx")(x), model(x))
    assert relative_error(run_onnxruntime(tmp_path / "m.onnx", {"x": x})[0], model(x)) < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe", ["e5m2", "mxfp8", "mxfp6", "mxfp4", "nvfp4", Recipe("int2"), Recipe("e3m2")], ids=range(7)
)
def test_the_warning_comes_exactly_when_onnxruntime_has_no_kernel(recipe, tmp_path, recwarn):
    lowfp.compile(matmul_model(normal(64, 16)), recipe).export(tmp_path / "m.onnx")
    if any("no CPU kernel" in str(each.message) for each in recwarn):
        with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
            run_onnxruntime(tmp_path / "m.onnx", {"x": normal(2, 64)})
    else:
        assert run_onnxruntime(tmp_path / "m.onnx", {"x": normal(2, 64)})[0].shape == (2, 16)
