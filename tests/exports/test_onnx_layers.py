"""An ONNX export has layers as ONNX's own ops, in the Q/DQ patterns that onnxruntime fuses."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_exact, lowfp_, normal, onnx_model, relative_error, run_onnxruntime
from models import convolutions, small_transformer, token_feeds
from random_cnns import RandomCnn

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe
from lowfp_compiler.files.hub import find_file


def exported_ops(model, folder, feeds, tolerance=1e-5):
    model.export(folder / "m.onnx")
    assert relative_error(run_onnxruntime(folder / "m.onnx", feeds)[0], model(**feeds)) < tolerance
    return Counter(node.op_type for node in onnx.load(folder / "m.onnx").graph.node)


def fused_ops(folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    onnxruntime.InferenceSession(str(folder / "m.onnx"), options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "node",
    [
        "BatchNormalization<epsilon = 0.01>(c, gain, bias, bias, gain)",
        "InstanceNormalization(c, gain, bias)",
        "GroupNormalization<num_groups = 2>(c, gain, bias)",
        "LayerNormalization<axis = 2>(c, plane, plane)",
        "LayerNormalization(c, row)",
        "RMSNormalization(c, row)",
        "Softmax<axis = 1>(c)",
        "Sigmoid(c)",
        'Gelu<approximate = "tanh">(c)',
        "Clip(c, zero, six)",
        "MaxPool<kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1], dilations = [1, 2]>(c)",
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 0, 2]>(c)",
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 0, 2], count_include_pad = 1>(c)",
        "GlobalAveragePool(c)",
    ],
    ids=lambda node: node[:18],
)
def test_a_layer_after_a_convolution_comes_out_as_itself(node, tmp_path):
    vectors = {"gain": abs(normal(8)) + 1, "bias": normal(8), "plane": normal(9, 7), "row": normal(7)}
    source = onnx_model(
        f"""(float[n, 3, 9, 7] x) => (float[n, 4, ?, ?] y) {{
            c = Conv<pads = [1, 1, 1, 1]>(x, w1, bias)
            z = {node}
            y = Conv(z, w2)
        }}""",
        23,
        **vectors | {"w1": normal(8, 3, 3, 3), "w2": normal(4, 8, 1, 1), "zero": np.float32(0), "six": np.float32(6)},
    )
    ops = exported_ops(lowfp.compile(source, "int8"), tmp_path, {"x": normal(2, 3, 9, 7)})
    assert ops == {"DequantizeLinear": 2, "Conv": 2, source.graph.node[1].op_type: 1, "Identity": 1}


def test_a_transformer_keeps_its_norms_and_attention(tmp_path):
    ops = exported_ops(lowfp.compile(small_transformer(), "e4m3"), tmp_path, token_feeds())
    assert [ops[op] for op in ("LayerNormalization", "RMSNormalization", "Attention", "Gelu", "MatMul")] == [
        1,
        1,
        1,
        1,
        4,
    ]
    assert not any(op.startswith("Reduce") for op in ops)
    assert (
        relative_error(
            lowfp.compile(tmp_path / "m.onnx")(**token_feeds()), run_onnxruntime(tmp_path / "m.onnx", token_feeds())[0]
        )
        < 1e-5
    )


@pytest.mark.hub
def test_minilm_gets_the_ops_that_its_exporter_spelled_out(from_hub, tmp_path):
    model = lowfp.compile(from_hub(find_file, "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), "e4m3")
    ops = exported_ops(model, tmp_path, model.sample_inputs({"batch_size": 2, "sequence_length": 9}))
    assert (ops["LayerNormalization"], ops["Attention"], ops["ReduceSum"]) == (13, 6, 0)


@pytest.mark.long
def test_grouped_dilated_and_transposed_convolutions_need_no_gather(tmp_path):
    ops = exported_ops(lowfp.compile(convolutions(), "e4m3"), tmp_path, {"x": normal(2, 3, 12, 13)})
    assert ops["Conv"] == 9 and not ops.keys() & {"Gather", "MatMul"}


def residual_network():
    """One channel of the stem is dead, as in trained networks: its weights are almost zero, and its bias is not."""
    graph = """(float[n, 3, 16, 16] x) => (float[n, 5] y) {
        s = Conv<pads = [1, 1, 1, 1]>(x, w1, b)  r = Relu(s)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)
        d = Conv<group = 16, pads = [1, 1, 1, 1]>(p, w2, b)  e = Relu(d)
        f = Conv(e, w3, b)
        a = Add(f, p)  z = Relu(a)
        g = GlobalAveragePool(z)  h = Flatten(g)
        y = Gemm(h, w4, c)
    }"""
    weights = {"w1": normal(16, 3, 3, 3), "w2": normal(16, 1, 3, 3), "w3": normal(16, 16, 1, 1), "w4": normal(16, 5)}
    weights["w1"][0] *= 1e-12
    return onnx_model(graph, b=abs(normal(16)) + 1, c=normal(5), **{name: w / 4 for name, w in weights.items()})


IMAGES = {"x": normal(8, 3, 16, 16)}


@pytest.mark.long
def test_int8_static_runs_wholly_in_onnxruntimes_integer_kernels(tmp_path):
    model = lowfp.compile(residual_network(), "int8-static", calibration=[IMAGES])
    exported_ops(model, tmp_path, IMAGES, tolerance=3e-3)
    fused = fused_ops(tmp_path)
    assert [fused[op] for op in ("QLinearConv", "QLinearAdd", "QLinearGlobalAveragePool", "QGemm")] == [3, 1, 1, 1]
    assert (fused["QuantizeLinear"], fused["DequantizeLinear"]) == (1, 0)


@pytest.mark.long
def test_int8_static_is_exact_and_close_to_float32(tmp_path):
    model = lowfp.compile(residual_network(), "int8-static", calibration=[IMAGES])
    assert (
        model.verify(IMAGES).ok and relative_error(model(**IMAGES), lowfp.compile(residual_network())(**IMAGES)) < 0.02
    )
    assert model.ir().count("accumulate i32") == 4
    model.save(tmp_path / "m.lowfp")
    assert lowfp.load(tmp_path / "m.lowfp").recipe == model.recipe
    assert_exact(tmp_path / "m.lowfp", IMAGES)


def test_rounded_results_need_calibrated_scales():
    with pytest.raises(LowfpError, match="needs `calibration`"):
        lowfp.compile(residual_network(), "int8-static")
    for how in ("uint8", Quantizer("uint8", scale=0.1), Quantizer("hif8", calibration="search")):
        with pytest.raises(LowfpError, match="round_results takes activations whose static scales"):
            Recipe("int8", how, round_results=True)


@pytest.mark.long
def test_a_scale_for_each_window_is_written_as_a_matmul_with_a_warning(tmp_path):
    with pytest.warns(match="scales each window on its own.*int8-static"):
        ops = exported_ops(lowfp.compile(residual_network(), "int8+int8"), tmp_path, IMAGES, tolerance=1e-2)
    assert (ops["Conv"], ops["MatMul"]) == (1, 3)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:the recipe quantizes no layer")
@pytest.mark.parametrize("seed", range(12))
def test_random_cnns_mean_the_same(seed, tmp_path):
    cnn, path = RandomCnn(seed), tmp_path / "m.onnx"
    onnx.save(cnn.model, tmp_path / "source.onnx")
    lowfp_(["export", tmp_path / "source.onnx", "-o", path])
    for found, expected in zip(
        *(lowfp.interpret(each, {"x": cnn.x}).values() for each in (path, cnn.model)), strict=True
    ):
        assert relative_error(found, expected) < 2e-3
