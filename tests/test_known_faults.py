"""Small inputs that have broken other low-precision tools."""

import math

import ml_dtypes
import numpy as np
import pytest
from helpers import RUNNABLE_TARGETS, assert_exact, assert_same_bits, mlp, normal, onnx_model

import lowfp_compiler as lowfp

E4M3 = ml_dtypes.float8_e4m3fn


def rounded(x, format, **options):
    return lowfp.decode(lowfp.encode(x, format, **options), format)


def test_overflow_is_judged_after_rounding():
    assert rounded([464, 465], "e4m3").tolist() == [448, 448]
    np.testing.assert_array_equal(rounded([464, 465], "e4m3", saturate=False), [448, math.nan])


@pytest.mark.parametrize("opset, expected", [(21, math.nan), (24, 240)])
@pytest.mark.parametrize("node", ["Cast<to = 18>(x)", "CastLike(x, zero)", "QuantizeLinear(x, one, zero)"])
def test_infinity_to_fnuz_follows_the_opset(node, opset, expected):
    weights = {"one": np.float32(1), "zero": np.zeros((), ml_dtypes.float8_e4m3fnuz)}
    model = onnx_model(f"(float[2] x) => (float[2] y) {{ q = {node} y = Cast<to = 1>(q) }}", opset, **weights)
    np.testing.assert_array_equal(assert_exact(model, {"x": [math.inf, 1e9]})["y"], [expected, 240])


def test_zeros_and_subnormals_decode():
    assert_same_bits(lowfp.decode([0x00, 0x80, 0x01], "e5m2"), np.float32([0, -0.0, 2**-16]))


def test_sticky_bits_and_ties():
    assert rounded(np.float32([0.25000006, 0.25, 1.25, 2.5, 5]), "e2m1").tolist() == [0.5, 0, 1, 2, 4]


def test_float64_is_rounded_once():
    x = np.array([1.0625 + 2**-30])
    cast = onnx_model("(double[1] x) => (float[1] y) { q = Cast<to = 17>(x) y = Cast<to = 1>(q) }")
    assert (
        rounded(x, "e4m3")
        == lowfp.quantize(x, "e4m3", scale=1).dequantize()
        == assert_exact(cast, {"x": x})["y"]
        == 1.125
    )


@pytest.mark.parametrize("rule, expected", [(None, 896), ("pow2", 960)])
def test_mx_scale_rules(rule, expected):
    assert lowfp.quantize([957.0] + [1] * 31, "mxfp8", scale_rule=rule).dequantize()[0] == expected


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["e4m3", "hif8", "int8", "mxfp8", "mxfp4", "nvfp4"])
def test_a_zero_block_stays_zero(format):
    for x, block in (([[0, 0], [1, 2]], (1, None)), ([0] * 16 + [1] * 16, (16,)), ([0] * 4, None)):
        q = lowfp.quantize(x, format, block)
        assert np.isfinite(q.scales).all()
        np.testing.assert_allclose(q.dequantize(), x, rtol=0.07)


def test_ragged_blocks():
    assert lowfp.quantize(normal(576, 2048), "e4m3", (128, 128)).scales.shape == (5, 16)


def test_a_negative_axis_with_a_ragged_block():
    graph = "(float8e4m3fn[1, 5] x) => (float[1, 5] y) { y = DequantizeLinear<axis = -1, block_size = 2>(x, s) }"
    model = onnx_model(graph, s=np.float32([[1, 2, 4]]))
    assert assert_exact(model, {"x": np.ones((1, 5), E4M3)})["y"].tolist() == [[1, 1, 2, 2, 4]]


@pytest.mark.parametrize("how, scales", [("block_size = 2, axis = 0", [[1], [10]]), ("axis = 0", [1, 1, 10, 10])])
def test_a_scale_along_k_stays_out_of_the_epilogue(how, scales):
    graph = f"(float[1, 4] x) => (float[1, 1] y) {{ w = DequantizeLinear<{how}>(q, s) y = MatMul(x, w) }}"
    model = onnx_model(graph, q=np.ones((4, 1), E4M3), s=np.float32(scales))
    assert assert_exact(model, {"x": np.ones((1, 4))}, targets=RUNNABLE_TARGETS)["y"] == 22


def test_a_global_scale_that_divides():
    graph = lowfp.Graph()
    parts = (
        graph.weight("q", np.full((16, 1), 6, ml_dtypes.float4_e2m1fn)),
        graph.weight("s", np.full((1, 1), 448, E4M3)),
    )
    w = graph.assemble(*parts, (16, 1), global_scale=graph.weight("g", 2688.0), global_use="divide").dequantize()
    graph.output("w", w)
    graph.output("y", graph.input("x", [1, 16]) @ w)
    outputs = assert_exact(graph, {"x": np.ones((1, 16))})
    assert (outputs["w"] == 1).all() and outputs["y"] == 16


def test_relu_survives_beside_a_signed_pair():
    graph = "(float[4] x) => (float[4] y) { r = Relu(x) q = QuantizeLinear(r, s, z) y = DequantizeLinear(q, s, z) }"
    model = onnx_model(graph, s=np.float32(1), z=np.zeros((), E4M3))
    assert assert_exact(model, {"x": [-3, -1, 2, 9]})["y"].tolist() == [0, 0, 2, 9]


def test_strides_are_respected():
    x, model = normal(16, 40), lowfp.compile(mlp(16), "e4m3")
    unaligned = np.frombuffer(b"\0" + x[:, :16].tobytes(), np.float32, offset=1).reshape(16, 16)
    for view in (x[:, :16], x[:, :16].T, x[::-1, 15::-1], unaligned, np.broadcast_to(x[0, :16], (16, 16))):
        for function in (
            model,
            lambda a: lowfp.encode(a, "e4m3"),
            lambda a: lowfp.quantize(a, "mxfp4").dequantize(),
            lambda a: lowfp.scaled_matmul(a, a),
        ):
            assert_same_bits(function(view), function(view.copy()))
    codes = lowfp.encode(x, "hif8")
    assert_same_bits(lowfp.decode(codes.T[::-2], "hif8"), lowfp.decode(codes, "hif8").T[::-2])


@pytest.mark.parametrize("block", [None, (2, None)])
def test_an_empty_block_has_a_finite_scale(block):
    assert (lowfp.quantize(np.zeros((3, 0), np.float32), "e4m3", block).scales == 1).all()


def test_a_symbolic_size_where_the_weights_fix_one():
    conv = onnx_model("(float[1, c, 5] x) => (float[?, ?, ?] y) { y = Conv(x, w) }", w=np.ones((2, 3, 2), np.float32))
    assert lowfp.compile(conv)(np.ones((1, 3, 5), np.float32)).tolist() == [[[6] * 4] * 2]
    diagonal = onnx_model('(float[n, m] x) => (float[?] y) { y = Einsum<equation = "ii->i">(x) }')
    assert lowfp.compile(diagonal)([[1, 2], [3, 4]]).tolist() == [1, 4]
    with pytest.raises(lowfp.LowfpError, match="needs a square"):
        lowfp.compile(diagonal)(np.ones((2, 8), np.float32))


def test_fixed_scales_for_a_symbolic_axis_leave_the_ir_well_typed():
    graph = """(float[n, 4] x) => (float[4, n] y) {
        q = QuantizeLinear<block_size = 2>(x, scales) d = DequantizeLinear<block_size = 2>(q, scales) y = Transpose(d)
    }"""
    model = lowfp.compile(onnx_model(graph, scales=np.full((3, 2), 0.5, np.float32)))
    model.compilation.at("expand-quantize").module.verify()
    assert model(np.full((3, 4), 1.1, np.float32)).tolist() == [[1] * 3] * 4


def test_an_einsum_over_an_empty_axis_has_no_terms():
    graph = '(float[2, n] x, float[2] w) => (float[2] y) { y = Einsum<equation = "ab,a->a">(x, w) }'
    model, w = lowfp.compile(onnx_model(graph)), np.float32([np.inf, 2])
    assert model(np.ones((2, 0), "f"), w).tolist() == [0, 0]
    assert model(np.ones((2, 3), "f"), w).tolist() == [np.inf, 6]
