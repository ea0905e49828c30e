"""The kernels and layouts of CNNs: they keep the interpreter's bits, and gather nothing that a vector can load."""

import re

import numpy as np
import onnxruntime
import pytest
from helpers import assert_same_bits, normal, onnx_model, relative_error
from random_cnns import RandomCnn

import lowfp_compiler as lowfp
from lowfp_compiler.codegen.targets import find_target

TARGETS = [name for name in ("host", "x86-64-v3", "x86-64-v2") if find_target(name).runs_here]


@pytest.mark.filterwarnings("ignore:the recipe quantizes no layer")
@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(24))
def test_random_cnns(seed):
    cnn = RandomCnn(seed)
    recipe = cnn.pick("int8+int8", None) if cnn.is_quantized else None
    y = lowfp.compile(cnn.model, recipe, target=TARGETS[seed % len(TARGETS)])(cnn.x)
    assert_same_bits(y, lowfp.interpret(cnn.model, {"x": cnn.x}, recipe)["y"])
    # onnxruntime's fused integer ops saturate on AVX2.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(cnn.model.SerializeToString(), options).run(None, {"x": cnn.x})
    # A last bit can flip the rounding of a code.
    assert relative_error(y, expected) < (0.02 if cnn.is_quantized else 1e-5)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_ragged_last_word_leaves_the_next_row_alone(target):
    """K is 511, so its last word ends where a packed block's next row begins, for words of 2 and of 4."""
    graph = """(float[1, 73, 20] x) => (y) {
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        y = Conv(d, w)
    }"""
    source, x = onnx_model(graph, s=np.float32(0.03), z=np.uint8(100), w=normal(4, 73, 7)), normal(1, 73, 20)
    expected = lowfp.interpret(source, {"x": x}, "int8+int8")["y"]
    assert_same_bits(lowfp.compile(source, "int8+int8", target=target)(x), expected)


BETWEEN = {
    "norm": "b = InstanceNormalization(a, s, s)",
    "nearest": 'b = Resize<mode = "nearest">(a, "", scales)',
    "linear": 'b = Resize<mode = "linear">(a, "", scales)',
    "gate": "m = ReduceMean(a, axes) b = Mul(a, m)",
    "pool": "b = MaxPool<kernel_shape = [3, 3]>(a)",
    "groups": "b = Conv<group = 4>(a, g)",
    "depthwise": "b = Conv<group = 32, pads = [1, 1, 1, 1]>(a, d)",
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", BETWEEN)
def test_feature_maps_are_never_gathered(name):
    graph = f"(float[1, 32, 20, 20] x) => (y) {{ a = Conv(x, w) {BETWEEN[name]} y = Conv(b, w) }}"
    weights = {"w": normal(32, 32, 3, 3), "s": normal(32), "g": normal(32, 8, 3, 3), "d": normal(32, 1, 3, 3)}
    source = onnx_model(graph, scales=np.float32([1, 1, 2, 2]), axes=np.array([2, 3]), **weights)
    model = lowfp.compile(source)
    kernels = {kernel.kernel for kernel in model.profile({"x": normal(1, 32, 20, 20)}, 1)}
    functions = re.split(r"func.func (?:private )?@", model.ir("lower"))
    gathering = {f.partition("_body(")[0] for f in functions if re.search(r"vector<\d+x!simd.ptr>", f)}
    # The means of the lines of an image are few.
    assert len(gathering & kernels) <= (name == "gate")
    assert any(kernel.startswith("conv") for kernel in kernels)
    assert any(kernel.startswith("stencil") for kernel in kernels) == (name == "pool")


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("zero", [np.uint8(100), np.int8(-3)])
def test_a_function_of_one_code_is_a_table(target, zero):
    graph = f"""({zero.dtype}[n, 70] x) => (y) {{
        a = DequantizeLinear(x, s, z)
        t = Transpose(a)
        g = Gelu(t)
        y = QuantizeLinear(g, s, z)
    }}"""
    source, x = onnx_model(graph, s=np.float32(0.03), z=zero), np.arange(350).reshape(5, 70).astype(zero.dtype)
    model = lowfp.compile(source, target=target)
    assert model.ir("tabulate").count("nn.lookup") == 1
    assert_same_bits(model(x), lowfp.interpret(source, {"x": x})["y"])
    assert model.verify({"x": x}).ok
