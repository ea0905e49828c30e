"""ONNX's loops, recurrent layers, sequences, data-dependent sizes and remaining numeric ops, against other runtimes."""

import warnings

import numpy as np
import pytest
from helpers import RUNNABLE_TARGETS, assert_exact, assert_same_bits, normal, onnx_model, run_onnxruntime
from onnx.reference import ReferenceEvaluator

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.frontends.onnx.ops.gguf_blocks import FORMATS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)


def assert_as_onnxruntime(model, *calls, tolerance=1e-5):
    assert_exact(model, *calls, threads=[2])
    compiled = lowfp.compile(model, threads=2)
    for feeds in calls:
        for found, wanted in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=tolerance)
    assert not compiled._graph.variants.has_special


@pytest.mark.sweep
@pytest.mark.parametrize(
    "op, gates, settings",
    [
        ("LSTM", 4, ""),
        ("LSTM", 4, ", clip = 0.7, input_forget = 1"),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset = 1"),
        (
            "RNN",
            1,
            ', activations = ["LeakyRelu", "HardSigmoid"], activation_alpha = [0.1, 0.3], activation_beta = [0.4]',
        ),
    ],
)
def test_recurrent_layers_in_both_directions_over_sequences_of_other_lengths(op, gates, settings):
    given, results = ("first, first, p", "y, h, c") if op == "LSTM" else ("first", "y, h")
    shapes = {"w": (2, gates * 9, 5), "r": (2, gates * 9, 9), "b": (2, gates * 18), "p": (2, 27), "first": (2, 3, 9)}
    model = onnx_model(
        f"""(float[t, 3, 5] x, int32[3] lengths) => ({results}) {{
            {results} = {op}<hidden_size = 9, direction = "bidirectional"{settings}>(
                x, w, r, b, lengths, {given}) }}""",
        **{name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())},
    )
    assert_as_onnxruntime(model, *({"x": normal(t, 3, 5), "lengths": np.int32([t, 1, t // 2])} for t in (7, 2)))


def test_a_scan_along_other_axes_and_backward():
    model = onnx_model("""(float[3, n] x, float[n, 3] z, float[3] start) => (last, all) {
        last, all = Scan(start, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[3] h, float[3] a, float[3] b) => (float[3] next, float[3] shown) {
                product = Mul(h, a) next = Add(product, b) shown = Abs(next) }> }""")
    assert_as_onnxruntime(model, *({"x": normal(3, n), "z": normal(n, 3, seed=1), "start": normal(3)} for n in (6, 1)))


@pytest.mark.parametrize("joined", ["axis = 0", "axis = 1, new_axis = 1"])
def test_a_loop_collects_a_sequence(joined):
    """As exporters write `for row in x: results.append(...)`. With no new axis, the results' lengths differ."""
    result = "Compress(row, positive)" if "new_axis" not in joined else "Neg(row)"
    model = onnx_model(
        f"""(float[n, 5] x) => (y, count) {{
        rows = SplitToSequence<keepdims = 0>(x)
        count = SequenceLength(rows)
        empty = SequenceEmpty()
        begun = SequenceInsert(empty, first)
        all = Loop(count, true, begun) <body = step (int64 i, bool go, seq(float) held) => (
            bool more, seq(float) longer) {{
            more = Identity(go) row = SequenceAt(rows, i) positive = Greater(row, zero)
            result = {result} longer = SequenceInsert(held, result) }}>
        y = ConcatFromSequence<{joined}>(all) }}""",
        true=True,
        zero=np.float32(0),
        first=normal(5, seed=3),
    )
    assert_as_onnxruntime(model, *({"x": normal(n, 5)} for n in (9, 1)))


COMPUTED = {
    "Reshape(x, a)": [[4, -1], [0, 6], [-1, 1]],
    "Slice(x, a, b)": [[1, -2], [-9, 0], [3, 3]],
    "Slice(x, b, a, axes, a)": [[-1, -2], [1, 2], [2, -1]],
    "Tile(x, a)": [[2, 3], [0, 1]],
    "Pad(x, a, , one)": [[1, 2], [-1, 3]],
    'Pad<mode = "reflect">(x, a, , one)': [[1, 2], [0, 0]],
    "Expand(x, a)": [[1, 6], [4, 1]],
    "ReduceSum<keepdims = 0>(x, first)": [[0, 0], [-1, 0]],
    "Unsqueeze(x, a)": [[0, 3], [-2, 1]],
    "CumSum(x, start)": [[0, 0], [-1, 0]],
    "Range(start, stop, two)": [[-3, 8], [5, 1]],
    "Add(x, row)": [[1, 0], [6, 0]],
    'Einsum<equation = "ij,j->i">(x, row)': [[1, 0], [6, 0]],
    "MatMul(stacks, matrices)": [[1, 0], [2, 0]],
    'Resize<mode = "linear">(x, , , a)': [[4, 6], [7, 3]],
    'Resize<mode = "linear", antialias = 1>(x, , , a)': [[3, 4], [1, 1], [7, 3]],
    'Resize<mode = "cubic", antialias = 1>(x, , scales)': [[2, 4], [1, 2]],
}


@pytest.mark.sweep
@pytest.mark.parametrize("node", COMPUTED)
def test_one_compile_serves_all_computed_sizes_and_axes(node):
    helpers = {
        "first": "first = Slice(a, zero, one)",
        "start": "start = Gather(a, index) stop = Gather(a, next)",
        "row": "count = Slice(a, zero, one) row = ConstantOfShape<value = float[1] {3}>(count)",
        "stacks": "stacks = Reshape(x, split) count = Slice(a, zero, one) shape = Concat<axis = 0>(count, six, one)"
        " matrices = ConstantOfShape<value = float[1] {2}>(shape)",
        "scales": "whole = Cast<to = 1>(a) scales = Mul(whole, half)",
    }
    before = " ".join(text for name, text in helpers.items() if name in node)
    numbers = {
        "zero": [0],
        "one": [1],
        "index": 0,
        "next": 1,
        "two": 2,
        "six": [6],
        "split": [2, 2, 6],
        "b": [3, 99],
        "axes": [1, 0],
    }
    model = onnx_model(f"(float[4, 6] x, int64[2] a) => (y) {{ {before} y = {node} }}", half=np.float32(0.5), **numbers)
    assert_as_onnxruntime(model, *({"x": normal(4, 6), "a": np.array(a)} for a in COMPUTED[node]))


def test_a_shape_keeps_the_sizes_that_data_does_not_decide():
    graph = """(float[n, 6] x, int64[1] a) => (y) {
        n = Shape<end = 1>(x) s = Concat<axis = 0>(n, a, one) y = Expand(one, s) }"""
    assert str(lowfp.compile(onnx_model(graph, one=[1])).outputs[0]) == "y: int64[n, found1, 1]"


def test_data_cannot_decide_a_rank():
    with pytest.raises(LowfpError, match=r"'y'.*data decides"):
        lowfp.compile(onnx_model("(float[6] x, int64[3] a, bool[3] m) => (y) { s = Compress(a, m) y = Reshape(x, s) }"))


def test_a_branch_that_cannot_work_fails_only_the_calls_that_take_it():
    warnings.filterwarnings("ignore", ".*a compile of their own")
    for size in ("n", 3):
        model = lowfp.compile(
            onnx_model(
                f"""(float[{size}] x, bool flag) => (y) {{ y = If(flag) <
                    then_branch = a () => (p) {{ [odd] p = Add(x, four) }},
                    else_branch = b () => (q) {{ q = Neg(x) }}> }}""",
                four=normal(4),
            )
        )
        assert_same_bits(model(normal(3), False), -normal(3))
        with pytest.raises(LowfpError, match=r"odd.*must broadcast"):
            model(normal(3), True)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", ["", "<sorted = 0>", "<axis = 1>", "<axis = 0, sorted = 0>"])
def test_unique(settings):
    model = onnx_model(
        f"(float[n, m] x) => (y, first, inverse, counts) {{ y, first, inverse, counts = Unique{settings}(x) }}"
    )
    arrays = [RNG.integers(-most, most, shape) for most, shape in ((2, (400, 3)), (1, (2, 300)), (900, (30, 50)))]
    assert_as_onnxruntime(model, *({"x": x.astype(np.float32)} for x in arrays))


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    model = onnx_model(
        f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most) => (y) {{
            y = NonMaxSuppression<center_point_box = {centered}>(boxes, scores, most, overlap, least) }}""",
        overlap=np.float32([0.3]),
        least=np.float32([0.2]),
    )
    sizes = (2, 3, 200, 2**62), (1, 5, 40, 3), (1, 1, 9, 0)
    calls = [
        {"boxes": RNG.random((b, n, 4), "f"), "scores": RNG.random((b, c, n), "f"), "most": np.array([most])}
        for b, c, n, most in sizes
    ]
    assert_as_onnxruntime(model, *calls)


@pytest.mark.long
@pytest.mark.parametrize("lengths", [[10], [400], [2 * 37], ["n", 1, 2, 37, 1024, 100_003]])
def test_fourier_transforms_are_right_to_the_last_bit_or_so(lengths):
    model = lowfp.compile(
        onnx_model(f"(float[2, {lengths[0]}, 2] x) => (y, z) {{ y = DFT(x) z = DFT<inverse = 1>(x) }}")
    )
    for length in filter(lambda length: length != "n", lengths):
        x = normal(2, length, 2)
        for found, transform in zip(model(x), (np.fft.fft, np.fft.ifft), strict=True):
            wanted = transform(x.astype(np.float64).view(np.complex128), axis=1).view(np.float64)
            np.testing.assert_allclose(found, wanted, rtol=2**-23, atol=1e-12 * abs(wanted).max())


@pytest.mark.long
def test_a_mel_spectrogram():
    model = onnx_model(
        """(float[1, n, 1] x) => (y) {
            window = HannWindow(size) z = STFT(x, step, window, size) power = ReduceSumSquare<keepdims = 0>(z, last)
            bank = MelWeightMatrix(bands, size, rate, low, high) y = MatMul(power, bank) }""",
        size=400,
        step=160,
        last=[-1],
        bands=20,
        rate=16000,
        low=np.float32(60),
        high=np.float32(7600),
    )
    assert_as_onnxruntime(model, *({"x": normal(1, n, 1)} for n in (400, 3000)), tolerance=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("mode, ratio", [("avg", 0), ("max", 0), ("avg", 2)])
def test_roi_align(mode, ratio):
    model = onnx_model(f"""(float[2, 3, 20, 30] x, float[n, 4] boxes, int64[n] image) => (y) {{
        y = RoiAlign<mode = "{mode}", sampling_ratio = {ratio},
            output_height = 3, output_width = 2, spatial_scale = 0.5>(x, boxes, image) }}""")
    starts = RNG.uniform(-5, 40, (11, 2))
    boxes = np.hstack([starts, starts + RNG.uniform(1, 30, (11, 2))]).astype(np.float32)
    assert_as_onnxruntime(model, {"x": normal(2, 3, 20, 30), "boxes": boxes, "image": np.arange(11) % 2})


def test_a_deformable_convolution_with_groups():
    model = onnx_model(
        """(float[2, 6, 7, 8] x, float[2, 36, 4, 6] offsets, float[2, 18, 4, 6] mask) => (y) {
        y = DeformConv<group = 2, offset_group = 3, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 1, 0]>(
            x, w, offsets, b, mask) }""",
        opset=22,
        w=normal(4, 3, 3, 2),
        b=normal(4),
    )
    feeds = {"x": normal(2, 6, 7, 8), "offsets": normal(2, 36, 4, 6), "mask": normal(2, 18, 4, 6, seed=1)}
    assert_as_onnxruntime(model, feeds)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks_decode_as_in_the_reference(name):
    elements, size, _ = FORMATS[name]
    graph = f"""(uint8[{size * 600}] x) => (y) {{
        y = DequantizePacked<format = "gguf:{name}", shape = [2, {300 * elements}]>(x) }}"""
    model, x = onnx_model(graph, opset=29), np.random.default_rng(1).integers(0, 256, size * 600, np.uint8)
    with np.errstate(all="ignore"):
        assert_same_bits(lowfp.compile(model)(x), ReferenceEvaluator(model).run(None, {"x": x})[0])


RANDOM = """(float[n] x, float[1, 3] logits) => (u, g, twin, b, d, m, fixed, steps) {
    u = RandomUniformLike<low = 2.0, high = 4.0>(x) g = RandomNormalLike<mean = 1.0, scale = 3.0>(x)
    twin = RandomNormalLike<mean = 1.0, scale = 3.0>(x) b = Bernoulli(x) d = Dropout(x, ratio, true)
    m = Multinomial<sample_size = 20000>(logits) fixed = RandomNormal<shape = [4], seed = 7.0>()
    steps = Loop(three, true) <body = step (i, go) => (go, drawn) { drawn = RandomUniform<shape = [2]>() }> }"""


@pytest.mark.long
def test_random_ops_have_their_distributions_and_follow_the_seed(tmp_path):
    source = onnx_model(RANDOM, ratio=np.float32(0.2), true=True, three=3)
    model, feeds = lowfp.compile(source), {"x": np.full(20000, 0.3, "f"), "logits": np.log([[1, 2, 7]], dtype="f")}
    u, g, twin, b, d, m, _, steps = (seeded := model.run(feeds, seed=5)).values()
    figures = [
        u.min(),
        u.max(),
        u.mean(),
        g.mean(),
        g.std(),
        np.corrcoef(g, twin)[0, 1],
        b.mean(),
        (d == 0).mean(),
        d.max(),
    ]
    np.testing.assert_allclose(figures, [2, 4, 3, 1, 3, 0, 0.3, 0.2, 0.375], atol=0.03, rtol=0.02)
    np.testing.assert_allclose(np.bincount(m[0]) / m.size, [0.1, 0.2, 0.7], atol=0.015)
    assert len(np.unique(steps)) == 6 and model.verify(feeds).ok
    model.save(tmp_path / "m.lowfp")
    elsewhere = lowfp.load(tmp_path / "m.lowfp", target=RUNNABLE_TARGETS[0])
    for again in (elsewhere(**feeds, seed=5), lowfp.interpret(source, feeds, seed=5).values()):
        for found, wanted in zip(again, seeded.values(), strict=True):
            assert_same_bits(found, wanted)
    first, second = model.run(feeds), model.run(feeds)
    assert [name for name in first if np.array_equal(first[name], second[name])] == ["fixed"]
    with pytest.raises(LowfpError, match="seed"):
        model.run(feeds, seed=-1)
