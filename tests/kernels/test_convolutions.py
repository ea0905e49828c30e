"""The kernels and layouts of CNNs: they keep the interpreter's bits, and gather nothing that a vector can load."""

import os
import re

import numpy as np
import onnxruntime
import pytest
from helpers import RUNNABLE_TARGETS, assert_same_bits, normal, onnx_model, relative_error, run_onnxruntime
from random_cnns import RandomCnn

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Quantizer, Recipe

TARGETS = ["host", *(name for name in reversed(RUNNABLE_TARGETS) if name not in ("host", "x86-64-v4"))]
DEPTHWISE = Recipe("int8", layers=(Override("int4", match="depthwise"),))
STATIC = Quantizer("int8", scale=0.04)
FLOAT_RECIPES = (
    None,
    None,
    "e4m3+bf16",
    "e4m3+amx",
    "int8+int8",
    DEPTHWISE,
    Recipe(layers=(Override("int8", STATIC, match="*"),)),
)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:the recipe quantizes no layer")
@pytest.mark.parametrize("seed", range(int(os.environ.get("LOWFP_RANDOM_CNNS", 36))))
def test_random_cnns(seed):
    cnn = RandomCnn(seed)
    recipe = cnn.pick("int8+int8", "int8+int8", None) if cnn.is_quantized else cnn.pick(*FLOAT_RECIPES)
    # A pattern must name some layer.
    if not cnn.has_depthwise and (recipe is DEPTHWISE or not cnn.has_convolution):
        recipe = None
    y = lowfp.compile(cnn.model, recipe, 1 + seed % 2, TARGETS[seed % len(TARGETS)])(cnn.x)
    assert_same_bits(y, lowfp.interpret(cnn.model, {"x": cnn.x}, recipe)["y"])
    if recipe and not cnn.is_quantized:
        return
    # onnxruntime's fused integer ops saturate on AVX2.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(cnn.model.SerializeToString(), options).run(None, {"x": cnn.x})
    # A last bit can flip the rounding of a code.
    assert np.linalg.norm(y - expected) <= (0.02 if cnn.is_quantized else 1e-5) * np.linalg.norm(expected)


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


@pytest.mark.sweep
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


def plans(model, x):
    return {kernel.layer: kernel for kernel in model.profile({"x": x}, 1) if kernel.operations}


def quantized(name, zero="z"):
    return f"{name}q = QuantizeLinear({name}, s, {zero}) {name}d = DequantizeLinear({name}q, s, {zero})"


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("zero", [np.uint8(100), np.int8(-3)])
def test_each_form_of_convolution_has_its_kernel(target, zero):
    layers = [("stem", "x", 1, (32, 3, 3, 3)), ("dense", "a", 1, (32, 32, 3, 3)), ("grouped", "b", 8, (32, 4, 3, 3))]
    layers += ("depthwise", "c", 32, (32, 1, 3, 3)), ("pointwise", "d", 1, (16, 32, 1, 1))
    body, weights = "", {}
    for (name, source, groups, shape), result in zip(layers, "abcdy", strict=True):
        weights[f"{name}_codes"] = (normal(*shape) * 20).astype(np.int8)
        body += f"""{quantized(source)} {name}_w = DequantizeLinear({name}_codes, t)
            [{name}] {result} = Conv<group = {groups}, auto_pad = "SAME_UPPER">({source}d, {name}_w)
        """
    graph, x = f"(float[1, 3, 14, 25] x) => (y) {{ {body} }}", normal(1, 3, 14, 25)
    source = onnx_model(graph, s=np.float32(0.03), t=np.float32(0.005), z=zero, **weights)
    model = lowfp.compile(source, "int8+int8", target=target)
    assert_same_bits(model(x), lowfp.interpret(source, {"x": x}, "int8+int8")["y"])
    assert model.ir("select-accumulator").count("accumulate i32") == len(layers)
    found = plans(model, x)
    assert all(kernel.kernel.startswith("conv") for kernel in found.values())
    assert all("across groups" in found[name].plan for name in ("grouped", "depthwise"))
    assert all("windows in place" in found[name].plan or "amx" in found[name].plan for name in ("stem", "dense"))


@pytest.mark.sweep
@pytest.mark.parametrize("size, stride", [(4, 2), (3, 2), (2, 3), (5, 3)])
def test_a_transposed_convolution_multiplies_no_zeros(size, stride):
    graph = f"(float[1, 4, 30, 30] x) => (y) {{ y = ConvTranspose<strides = [{stride}, {stride}]>(x, w) }}"
    source, x = onnx_model(graph, w=normal(4, 5, size, size)), normal(1, 4, 30, 30)
    model = lowfp.compile(source)
    assert relative_error(model(x), run_onnxruntime(source, {"x": x})[0]) < 1e-6
    # The windows that hang over the edges add a little.
    assert sum(kernel.operations for kernel in model.profile({"x": x}, 1)) < 1.1 * 2 * x.size * 5 * size**2
    x[0, 0, 7, 7] = np.inf
    assert np.isinf(model(x)).sum() == 5 * size**2 and not np.isnan(model(x)).any()


@pytest.mark.long
def test_a_recipe_quantizes_depthwise_layers_that_it_names():
    graph = "(float[1, 20, 9, 9] x) => (y) { [mix] a = Conv(x, w) [filter] y = Conv<group = 20>(a, d) }"
    source, x = onnx_model(graph, w=normal(20, 20, 1, 1), d=normal(20, 1, 3, 3)), normal(1, 20, 9, 9)
    assert not re.search("lowfp.quantize.* at filter", lowfp.compile(source, "int8").ir("apply-recipe"))
    for name in ("depthwise", "filter"):
        recipe = Recipe("int8", layers=(Override("int8", STATIC, match=name),))
        model = lowfp.compile(source, recipe)
        assert re.search("accumulate i32.* at filter", model.ir("select-accumulator"))
        assert "across groups" in plans(model, x)["filter"].plan
        assert_same_bits(model(x), lowfp.interpret(source, {"x": x}, recipe)["y"])


@pytest.mark.parametrize("recipe", [None, "e4m3+bf16"])
def test_a_depthwise_window_may_be_longer_than_a_span(recipe):
    graph = "(float[1, 18, 20, 20] x) => (y) { y = Conv<group = 18, pads = [6, 6, 6, 6]>(x, w) }"
    source, x = onnx_model(graph, w=normal(18, 1, 13, 13)), normal(1, 18, 20, 20)
    recipe = recipe and Recipe(layers=(Override("e4m3", "bf16", lowfp.Summation("bf16-dot"), match="depthwise"),))
    assert_same_bits(lowfp.compile(source, recipe)(x), lowfp.interpret(source, {"x": x}, recipe)["y"])


def test_a_nan_that_no_window_reads_is_no_error():
    source = onnx_model("(float[1, 4, 9] x) => (y) { y = Conv<strides = [3]>(x, w) }", w=normal(4, 4, 2))
    model, x = lowfp.compile(source, Recipe("int8", STATIC)), normal(1, 4, 9)
    x[0, 1, 2] = np.nan
    assert np.isfinite(model(x)).all()
    x[0, 1, 3] = np.nan
    with pytest.raises(LowfpError, match="NaN"):
        model(x)


@pytest.mark.parametrize("rank", [3, 4])
def test_a_reduction_is_not_repeated_for_each_strip_of_a_row(rank):
    """In one kernel with the product, the mean of a long row would take quadratic time."""
    mean = "GlobalAveragePool(x)" if rank == 3 else "ReduceMean(x, axes) t = Transpose<perm = [0, 2, 3, 1]>(m)"
    product = "Mul(x, m)" if rank == 3 else "Mul(u, t)"
    graph = f"(float[{', '.join(['40'] * rank)}] x) => (y) {{ m = {mean} u = Transpose(x) y = {product} }}"
    model = lowfp.compile(onnx_model(graph, axes=np.array([1])))
    kernels = model.ir("form-kernels").split("nn.graph")[2:]
    assert not any("nn.reduce" in kernel and "nn.mul" in kernel for kernel in kernels)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:uint8 holds no negative")
@pytest.mark.parametrize("recipe", [None, "e4m3+bf16", Recipe("int8", Quantizer("uint8", scale=0.04))])
@pytest.mark.parametrize("size, outputs, dilation", [((3, 5), 70, 1), ((9, 14), 20, 3), ((1, 3, 3), 70, 1)])
def test_skipping_the_padding_changes_no_bit(size, outputs, dilation, recipe):
    """Tiles straddle the lines and the images of a batch, and the padding ends inside a span."""
    settings = f"dilations = {[dilation] * len(size)}, pads = {[dilation] * 2 * len(size)}"
    graph = f"(float[n, 60, {str(size)[1:-1]}] x) => (y) {{ [conv] y = Conv<{settings}>(x, w) }}"
    source, x = onnx_model(graph, w=normal(outputs, 60, *[3] * len(size))), abs(normal(5, 60, *size))
    for target in TARGETS[:2]:
        model = lowfp.compile(source, recipe, 2, target)
        assert re.search("skips padding|amx", plans(model, x)["conv"].plan)
        assert_same_bits(model(x), lowfp.interpret(source, {"x": x}, recipe)["y"])


def test_padding_is_multiplied_if_it_or_a_weight_could_change_the_sum():
    graph = "(float[1, 60, 3, 3] x) => (y) { p = Pad(x, pads, fill) y = Conv(p, w) }"
    pads, x, w = np.array([0, 0, 1, 0] * 2), normal(1, 60, 3, 3), normal(20, 60, 3, 3)
    infinite = w.copy()
    infinite[0, 0, 0, 0] = np.inf
    for fill, weights in ((1, w), (0, infinite)):
        source = onnx_model(graph, pads=pads, fill=np.float32(fill), w=weights)
        assert_same_bits(lowfp.compile(source)(x), lowfp.interpret(source, {"x": x})["y"])


@pytest.mark.sweep(3)
@pytest.mark.parametrize("recipe", [None, "int8+int8"])
@pytest.mark.parametrize("outputs", [3, 1, 8, 12])
def test_the_pixels_of_an_image_share_vectors(outputs, recipe):
    """The rows of a task do not end with a vector, and the fused ops read a bias, a residual and one value a pixel."""
    graph = f"""(float[n, 7, 9, 20] x, float[n, 7, 9, {outputs}] r, float[n, 7, 9, 1] g) => (y) {{
        a = MatMul(x, w) c = Add(a, b) t = Tanh(c) s = Add(t, r) y = Mul(s, g)
    }}"""
    source = onnx_model(graph, w=normal(20, outputs), b=normal(outputs))
    feeds = {"x": normal(5, 7, 9, 20), "r": normal(5, 7, 9, outputs), "g": normal(5, 7, 9, 1)}
    assert_same_bits(lowfp.compile(source, recipe, 2).run(feeds)["y"], lowfp.interpret(source, feeds, recipe)["y"])


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_gather_of_adjacent_elements_still_checks_them(target):
    source = onnx_model("(float[2, 40] x, int64[35] i) => (y) { y = Gather<axis = 1>(x, i) }")
    model, x = lowfp.compile(source, target=target), normal(2, 40)
    for first in (0, 5, -3, -40):
        assert_same_bits(model(x, np.arange(35) + first), x[:, np.arange(35) + first])
    for first in (6, 25, -41):
        with pytest.raises(LowfpError, match="index"):
            model(x, np.arange(35) + first)


@pytest.mark.long
def test_each_phase_of_a_depthwise_transposed_convolution_runs_across_groups():
    graph = "(float[1, 20, 9, 11] x) => (y) { y = ConvTranspose<strides = [2, 2], group = 20>(x, w) }"
    source, x = onnx_model(graph, w=normal(20, 1, 3, 3)), normal(1, 20, 9, 11)
    model = lowfp.compile(source)
    assert ["across groups" in kernel.plan for kernel in model.profile({"x": x}, 1) if kernel.operations] == [True] * 4
    assert_same_bits(model(x), lowfp.interpret(source, {"x": x})["y"])


@pytest.mark.parametrize("recipe", [None, "e4m3+bf16", Recipe("int8", STATIC)])
def test_a_span_may_end_inside_the_taps_of_a_line(recipe):
    graph = "(float[2, 58, 4, 13] x) => (y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    source, x = onnx_model(graph, w=normal(20, 58, 3, 3)), normal(2, 58, 4, 13)
    assert_same_bits(lowfp.compile(source, recipe)(x), lowfp.interpret(source, {"x": x}, recipe)["y"])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("width", [13, 14, 19, 28, 47])
def test_tiles_share_a_line_evenly(width):
    source = onnx_model(f"(float[1, 16, 3, {width + 2}] x) => (y) {{ y = Conv(x, w) }}", w=normal(24, 16, 1, 3))
    model, x = lowfp.compile(source, target=TARGETS[1]), normal(1, 16, 3, width + 2)
    heights = {int(rows) for rows in re.findall(r"@tile_\w+?_(\d+)x\d+_", model.ir("lower"))}
    assert max(heights) - min(heights) <= 1
    assert_same_bits(model(x), lowfp.interpret(source, {"x": x})["y"])
