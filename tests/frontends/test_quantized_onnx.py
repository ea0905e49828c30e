"""Files that onnxruntime quantized give onnxruntime's results, and sum their products in integers."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_same_bits, normal, onnx_model, relative_error
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import lowfp_compiler as lowfp

CONTRIB = ', "com.microsoft": 1'
U8, S8 = QuantType.QUInt8, QuantType.QInt8


def mlp():
    graph = """(float[rows, 40] x) => (float[rows, 10] y) {
        h = Gemm<transB = 1>(x, w1, b1)
        leaky = LeakyRelu<alpha = 0.1>(h)
        gate = Sigmoid(h)
        gated = Mul(leaky, gate)
        y = MatMul(gated, w2)
    }"""
    return onnx_model(graph, w1=normal(24, 40) / 3, b1=normal(24), w2=normal(24, 10)), {"x": normal(7, 40)}


def cnn():
    graph = """(float[batch, 3, 12, 12] x) => (float[batch, 10] y) {
        stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        active = Relu(stem)
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(active)
        depthwise = Conv<group = 16, pads = [1, 1, 1, 1]>(pooled, w2)
        grouped = Conv<group = 2, pads = [1, 1, 1, 1]>(depthwise, w3, b1)
        residual = Add(grouped, pooled)
        joined = Concat<axis = 1>(residual, pooled)
        padded = Pad(joined, pads)
        smaller = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(padded)
        pointwise = Conv(smaller, w4)
        mean = GlobalAveragePool(pointwise)
        flat = Flatten(mean)
        y = Gemm<transB = 1>(flat, w5, b5)
    }"""
    weights = {
        "w1": normal(16, 3, 3, 3) / 5,
        "b1": normal(16) / 4,
        "w2": normal(16, 1, 3, 3) / 3,
        "w3": normal(16, 8, 3, 3) / 8,
        "w4": normal(20, 32, 1, 1) / 5,
        "w5": normal(10, 20),
        "b5": normal(10),
        "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    }
    return onnx_model(graph, **weights), {"x": normal(2, 3, 12, 12)}


def transformer():
    graph = """(int64[2, 6] ids, bool[2, 6, 6] mask) => (float[2, 6, 16] y) {
        embedded = Gather(table, ids)
        x = LayerNormalization(embedded, gain)
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        keys = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, keys)
        masked = Where(mask, scores, low)
        attention = Softmax(masked)
        mixed = MatMul(attention, x)
        y = Add(mixed, x)
    }"""
    weights = {name: normal(16, 16, seed=seed) / 8 for seed, name in enumerate(("wq", "wk"))}
    model = onnx_model(graph, table=normal(30, 16), gain=normal(16), low=np.float32([-8]), **weights)
    return model, {"ids": np.arange(12).reshape(2, 6), "mask": normal(2, 6, 6) > -1}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def quantized(folder, network, form, activations=U8, weights=S8, per_channel=False, **options):
    """`reduce_range` keeps signed weights to 7 bits. Without VNNI, onnxruntime's sums saturate on larger ones."""
    (model, feeds), path = network(), folder / "quantized.onnx"
    options |= {"weight_type": weights, "per_channel": per_channel, "reduce_range": weights == S8}
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, **options)
    else:
        # Without this option, the quantizer writes a broken QOperator file for a Where.
        options.setdefault("extra_options", {"ForceQuantizeNoInputCheck": True})
        quantization.quantize_static(
            model, path, Calibration(feeds), QuantFormat[form], activation_type=activations, **options
        )
    return onnx.load(path), feeds


def reference(model, feeds):
    """onnxruntime's first output, with each node run as the file has it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def checked(model, feeds, recipe=None):
    """The compiled model and its first output, which equals the interpreter's."""
    compiled = lowfp.compile(model, recipe, threads=1)
    (found,), (interpreted,) = compiled.run(feeds).values(), lowfp.interpret(model, feeds, recipe).values()
    assert_same_bits(found, interpreted)
    return compiled, found


def accumulators(compiled):
    return re.findall(r"scaled_matmul .*?accumulate (\S+)", compiled.ir("select-accumulator"))


def output_step(model):
    """The scale of the DequantizeLinear that gives the model's output."""
    (last,) = [node for node in model.graph.node if model.graph.output[0].name in node.output]
    return next(onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == last.input[1])


@pytest.mark.long
@pytest.mark.parametrize(
    ("network", "form", "activations", "weights", "per_channel"),
    [
        (mlp, "QOperator", U8, S8, True),
        (mlp, "QOperator", S8, S8, False),
        (mlp, "QDQ", S8, S8, True),
        (cnn, "QOperator", U8, U8, False),
        (cnn, "QOperator", S8, S8, True),
        (cnn, "QDQ", U8, U8, False),
        (cnn, "QDQ", S8, S8, True),
        (transformer, "QOperator", U8, S8, False),
        (transformer, "QDQ", U8, S8, True),
    ],
)
def test_static_quantization(tmp_path, network, form, activations, weights, per_channel):
    model, feeds = quantized(tmp_path, network, form, activations, weights, per_channel)
    compiled, found = checked(model, feeds, "int8+int8" if form == "QDQ" else None)
    assert set(accumulators(compiled)) == {"i32"}
    # The float steps are ordered differently, so a value near a tie can round to the next code.
    assert np.abs(found - reference(model, feeds)).max() <= 1.01 * output_step(model)
    assert compiled.verify(feeds).ok


@pytest.mark.long
@pytest.mark.parametrize(
    ("network", "weights", "per_channel"), [(mlp, S8, True), (cnn, U8, False), (transformer, S8, False)]
)
def test_dynamic_quantization(tmp_path, network, weights, per_channel):
    model, feeds = quantized(tmp_path, network, "dynamic", weights=weights, per_channel=per_channel)
    compiled, found = checked(model, feeds)
    assert accumulators(compiled).count("i32") >= 2
    assert relative_error(found, reference(model, feeds)) < 2e-3
    assert compiled.verify(feeds).ok
    if weights == S8:
        assert not re.search(r"tensor<\S*xint8, .*zero", compiled.ir("select-accumulator")), "a zero point of 0 is kept"


def test_contrib_quantize_ops(tmp_path):
    model, feeds = quantized(tmp_path, mlp, "QDQ", QuantType.QUInt16, extra_options={"UseQDQContribOps": True})
    assert "com.microsoft" in {node.domain for node in model.graph.node}
    assert relative_error(checked(model, feeds)[1], reference(model, feeds)) < 1e-3


@pytest.mark.long
def test_qdq_convolutions_sum_in_floats_unless_a_recipe_asks(tmp_path):
    model, _ = quantized(tmp_path, cnn, "QDQ")
    plain, asked = (lowfp.compile(model, recipe, threads=1) for recipe in (None, "int8+int8"))
    assert accumulators(plain) == ["f32"] * 4 + ["i32"]
    assert accumulators(asked) == ["i32"] * 5
    assert asked.ir("apply-recipe").count("lowfp.quantize") == plain.ir("apply-recipe").count("lowfp.quantize")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_residual_network_stays_in_channels_last_bytes(tmp_path, form):
    def network():
        graph = """(float[1, 16, 9, 9] x) => (float[1, 32, 5, 5] y) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b)
            pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(stem)
            inner = Conv<pads = [1, 1, 1, 1]>(pooled, w2, b)
            residual = Add(inner, pooled)
            active = Relu(residual)
            y = Conv(active, w3)
        }"""
        weights = {"w1": normal(32, 16, 3, 3), "w2": normal(32, 32, 3, 3) / 16, "w3": normal(32, 32, 1, 1)}
        return onnx_model(graph, b=normal(32), **weights), {"x": normal(1, 16, 9, 9)}

    text = lowfp.compile(quantized(tmp_path, network, form)[0], "int8+int8", threads=1).ir("form-kernels")
    main = text.split("nn.graph")[1]
    calls = re.findall(r"nn\.call .*kernel \"?([a-z]+).*tensor<(\S+)>", main)
    assert [kind for kind, _ in calls[:4]] == ["map", "conv", "stencil", "conv"]
    assert all(re.search(r"x32xu(int)?8$", spec) for _, spec in calls[1:4]), calls


@pytest.mark.parametrize(
    ("scale", "window"),
    [(0.5, "[3, 3], pads = [1, 2, 1, 0]"), (-0.5, "[3, 3], pads = [1, 1, 1, 1]"), (0.5, "[2, 2], pads = [2, 0, 0, 0]")],
)
def test_max_pool_of_dequantized_codes(scale, window):
    """The codes can be pooled only if the scale keeps their order, and no window is all padding."""

    def pool(element, source):
        graph = (
            f"({element}[1, 4, 5, 5] x) => (float[1, 4, h, w] y) {{ {source} y = MaxPool<kernel_shape = {window}>(v) }}"
        )
        return onnx_model(graph, s=np.float32(scale), z=np.int8(3))

    codes = random_codes(np.int8, 1, 4, 5, 5)
    expected = lowfp.interpret(pool("float", "v = Identity(x)"), {"x": (codes - np.float32(3)) * np.float32(scale)})
    assert_same_bits(checked(pool("int8", "v = DequantizeLinear(x, s, z)"), {"x": codes})[1], expected["y"])


def test_quantized_attention_keeps_its_transposes(tmp_path):
    """`shard` could not follow the heads through a transpose of the codes."""
    compiled = lowfp.compile(quantized(tmp_path, transformer, "QDQ")[0], threads=1)
    before, after = (re.findall(r"%\w+ = (\S+)", compiled.ir(stage)) for stage in ("differentiate", "sink-transposes"))
    assert before == after


@pytest.mark.long
def test_an_exported_network_gives_the_same_results(tmp_path):
    model, feeds = quantized(tmp_path, cnn, "QDQ")
    lowfp.compile(model, "int8+int8", threads=1).export(tmp_path / "exported.onnx")
    difference = reference(onnx.load(tmp_path / "exported.onnx"), feeds) - reference(model, feeds)
    assert np.abs(difference).max() <= 1.01 * output_step(model)


# Single nodes


def random_codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def node_model(op, *inputs, output=np.uint8, fed=0, **attributes):
    """One node. The input at `fed` is the model's input `x`, the others are constants, and None leaves one out."""
    names = ["" if value is None else "x" if number == fed else f"c{number}" for number, value in enumerate(inputs)]
    domain = "" if op in ("ConvInteger", "QLinearConv") else "com.microsoft"
    data_type, helper = onnx.helper.np_dtype_to_tensor_dtype, onnx.helper
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], domain=domain, **attributes)],
        "node",
        [helper.make_tensor_value_info("x", data_type(inputs[fed].dtype), inputs[fed].shape)],
        [helper.make_tensor_value_info("y", data_type(np.dtype(output)), None)],
        [onnx.numpy_helper.from_array(np.asarray(v), n) for n, v in zip(names, inputs, strict=True) if n[:1] == "c"],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {"x": inputs[fed]}


f32, u8 = np.float32, np.uint8
IMAGE, MATRIX = (random_codes(u8, 2, 4, 7, 6), f32(0.05), u8(100)), (random_codes(u8, 5, 20), f32(0.05), u8(100))
COLUMNS = random_codes(u8, 20, 6), np.linspace(0.01, 0.02, 6, dtype=f32), random_codes(u8, 6)
KERNELS = random_codes(u8, 6, 2, 3, 2), COLUMNS[1], u8(120)
BIAS, OUT = random_codes(np.int16, 6).astype(np.int32), (f32(0.3), u8(128))
SLIDES = {"pads": [1, 2, 0, 1], "strides": [2, 1], "dilations": [1, 2]}

NODES = {
    "grouped conv": node_model("QLinearConv", *IMAGE, *KERNELS, *OUT, BIAS, group=2, **SLIDES),
    "integer conv": node_model("ConvInteger", IMAGE[0], KERNELS[0], u8(9), u8(200), output="i4", group=2, **SLIDES),
    "gemm to float": node_model("QGemm", MATRIX[0].T.copy(), *MATRIX[1:], *COLUMNS, BIAS, output=f32, transA=1),
    "gemm": node_model("QGemm", *MATRIX, *COLUMNS, None, *OUT, alpha=0.5),
    "integer to float": node_model(
        "MatMulIntegerToFloat", MATRIX[0], COLUMNS[0], MATRIX[1], COLUMNS[1], u8(7), COLUMNS[2], normal(6), output=f32
    ),
    "dynamic matmul": node_model("DynamicQuantizeMatMul", normal(2, 3, 20), *COLUMNS, normal(6), output=f32),
    "add": node_model("QLinearAdd", *IMAGE, random_codes(u8, 4, 1, 1), f32(0.1), u8(0), f32(0.2), u8(9)),
    "where": node_model("QLinearWhere", normal(5, 20) > 0, *MATRIX, MATRIX[0][:1], f32(0.2), u8(3), *OUT, fed=1),
    "old softmax": node_model("QLinearSoftmax", *IMAGE, f32(1 / 256), u8(0), axis=2, opset=11),
    "pool": node_model("QLinearAveragePool", *IMAGE, f32(0.03), u8(90), kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    "last pool": node_model("QLinearAveragePool", *IMAGE, f32(0.03), u8(90), kernel_shape=[2, 2], channels_last=1),
    "last mean": node_model("QLinearGlobalAveragePool", *IMAGE, f32(0.03), u8(90), channels_last=1),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", NODES)
def test_single_nodes(name):
    found, expected = checked(*NODES[name])[1], reference(*NODES[name])
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    # A requantized value near a tie can round to the next code. An int32 sum is exact.
    tolerance = {"uint8": 1, "int32": 0, "float32": 1e-4}[found.dtype.name]
    assert np.abs(found.astype(np.float64) - expected).max() <= tolerance


@pytest.mark.parametrize(("per_group", "groups"), [(4, 1), (2, 2), (1, 4)])
def test_integer_convolution_with_a_zero_point_for_each_channel(per_group, groups):
    """onnxruntime refuses these, so the reference is a float convolution, which is exact at this size."""
    x, weights, zeros = (
        random_codes(np.int8, 1, 4, 5, 5),
        random_codes(np.int8, 4, per_group, 3, 3),
        np.int8([-128, 0, 5, 127]),
    )
    model, feeds = node_model("ConvInteger", x, weights, np.int8(-7), zeros, output="i4", group=groups, pads=[1] * 4)
    plain = onnx_model(
        f"(float[1, 4, 5, 5] x) => (float[1, 4, 5, 5] y) {{ y = Conv<group = {groups}, pads = [1, 1, 1, 1]>(x, w) }}",
        w=weights.astype(f32) - zeros.reshape(4, 1, 1, 1),
    )
    np.testing.assert_array_equal(checked(model, feeds)[1], reference(plain, {"x": x + f32(7)}))


def n_bits(bits=4, zeros=None, depth=80, dtype=f32, g_idx=None, **attributes):
    columns, blocks = 24, -(-depth // 32)
    zero_points = {
        None: None,
        "packed": random_codes(u8, columns, -(-blocks * bits // 8)),
        "whole floats": (random_codes(u8, columns, blocks) & (2**bits - 1)).astype(dtype),
        "floats": (normal(columns, blocks) + 8).astype(dtype),
    }[zeros]
    return node_model(
        "MatMulNBits",
        normal(2, 3, depth).astype(dtype),
        random_codes(u8, columns, blocks, 4 * bits),
        (normal(columns * blocks) / 2**bits).astype(dtype),
        zero_points,
        g_idx,
        normal(columns).astype(dtype),
        output=dtype,
        **{"K": depth, "N": columns, "bits": bits, "block_size": 32} | attributes,
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("bits", "zeros", "dtype"),
    [
        (2, None, f32),
        (2, "packed", f32),
        (4, None, np.float16),
        (4, "packed", f32),
        (4, "whole floats", f32),
        (4, "floats", f32),
        (8, None, f32),
        (8, "packed", f32),
    ],
)
def test_matmul_n_bits(bits, zeros, dtype):
    model, feeds = n_bits(bits, zeros, dtype=dtype)
    compiled, found = checked(model, feeds)
    assert relative_error(found.astype(f32), reference(model, feeds).astype(f32)) < (1e-5 if dtype is f32 else 2e-3)
    assert accumulators(compiled) == ["f32"]
    assert "nn.shr" not in compiled.ir("hoist-constants").split("nn.graph")[1], "the weights are unpacked in each call"


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (8, None)])
def test_matmul_n_bits_in_integers(bits, zeros):
    """The file can ask for int8 activations, or a recipe can, with the same result."""
    model, feeds = n_bits(bits, zeros, depth=96, accuracy_level=4)
    compiled, found = checked(model, feeds)
    by_recipe, same = checked(n_bits(bits, zeros, depth=96)[0], feeds, "int4+int8")
    assert accumulators(compiled) == accumulators(by_recipe) == ["i32"]
    assert_same_bits(found, same)
    # On some CPUs onnxruntime ignores the level, so the bound is the error of int8 activations.
    assert relative_error(found, reference(model, feeds)) < 0.01
    assert compiled.verify(feeds).ok


def test_matmul_n_bits_takes_a_g_idx_that_changes_nothing():
    model, feeds = n_bits(g_idx=np.arange(80, dtype=np.int32) // 32)
    assert_same_bits(lowfp.interpret(model, feeds)["y"], lowfp.interpret(*n_bits())["y"])


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zeros"),
    [(ml_dtypes.int4, 4, False), (ml_dtypes.uint4, 4, True), (u8, 4, False), (u8, 4, True), (u8, 8, True)],
)
def test_gather_block_quantized(dtype, bits, has_zeros):
    per_byte = 8 // bits if dtype is u8 else 1
    table, zeros = random_codes(u8, 9, 48 // per_byte), random_codes(u8, 9, -(-3 // per_byte))
    table, zeros = (x if dtype is u8 else (x % 16).astype(dtype) for x in (table, zeros))
    inputs = table, np.array([[8, 0], [-2, 3]]), normal(9, 3), zeros if has_zeros else None
    model, feeds = node_model("GatherBlockQuantized", *inputs, output=f32, fed=1, bits=bits, block_size=16)
    np.testing.assert_array_equal(checked(model, feeds)[1], reference(model, feeds))


def test_gathered_codes_reach_an_integer_matmul():
    graph = """(int64[3] ids) => (float[3, 5] y) {
        rows = com.microsoft.GatherBlockQuantized<bits = 8, block_size = 16>(table, ids, scales)
        y = MatMul(rows, w)
    }"""
    model = onnx_model(graph, 21, CONTRIB, table=random_codes(u8, 9, 32), scales=normal(9, 2), w=normal(32, 5))
    feeds = {"ids": np.array([8, 0, 3])}
    compiled, found = checked(model, feeds, "int8+int8")
    assert accumulators(compiled) == ["i32"]
    assert relative_error(found, reference(model, feeds)) < 0.02


MALFORMED = {
    "g_idx that reorders": n_bits(g_idx=np.arange(80, dtype=np.int32) % 3),
    "bits = 3": n_bits(bits=3),
    "power of two": n_bits(block_size=24),
    r"packed weights of shape \[25, 3, 16\]": n_bits(N=25),
    "last axis must be K": n_bits(K=81),
    "int32 bias of shape": node_model("QLinearConv", *IMAGE, *KERNELS, *OUT, BIAS[:5], group=2),
    "one for each of 6 channels": node_model("QLinearConv", *IMAGE, KERNELS[0], normal(5), u8(0), *OUT, group=2),
    "channels must fit": node_model("QLinearConv", *IMAGE, *KERNELS, *OUT),
    "needs a zero point of u8": node_model("QLinearSigmoid", *IMAGE[:2], np.int8(1), *OUT),
    "needs int8 or uint8": node_model("QLinearAdd", normal(3), *OUT, *MATRIX, *OUT),
    "missing its input number 7": node_model("QLinearMul", *MATRIX, *MATRIX),
    "for each part": node_model("QLinearConcat", *OUT, *MATRIX[:2], fed=2, axis=0),
    "two matrices": node_model("QGemm", *IMAGE, *COLUMNS),
    r"scales of shape \[5, 3\]": node_model(
        "GatherBlockQuantized", MATRIX[0], BIAS, normal(5, 2), fed=1, block_size=16
    ),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_nodes(message):
    with pytest.raises(lowfp.LowfpError, match=message):
        lowfp.compile(MALFORMED[message][0])


@pytest.mark.parametrize("recipe", ["int8+int8", "int8-block+int8", "e4m3+bf16"])
def test_a_layer_whose_scales_change_along_k_keeps_its_float_sum(recipe):
    """onnxruntime's quantizer gives a batch of weights such scales, as in DeBERTa's relative attention."""
    graph = """(float[2, 5, 8] x) => (float[2, 5, 6] y) {
        w = DequantizeLinear<axis = 1>(codes, scales)
        y = MatMul(x, w)
    }"""
    source = onnx_model(graph, codes=(normal(2, 8, 6) * 30).astype(np.int8), scales=abs(normal(8)))
    with pytest.warns(UserWarning, match="quantized already"):
        model = lowfp.compile(source, recipe)
    assert_same_bits(model(normal(2, 5, 8)), lowfp.compile(source)(normal(2, 5, 8)))
    with pytest.raises(lowfp.LowfpError, match="no scale on the operand"):
        lowfp.compile(source, lowfp.Recipe("e4m3", "e4m3", lowfp.Summation("hopper")))
