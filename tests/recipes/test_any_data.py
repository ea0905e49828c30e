"""A recipe does what it says on any data: it drops no sign, hides no NaN, and rounds nothing twice."""

import re

import numpy as np
import pytest
from helpers import (
    DISTINCT_PRESETS,
    RUNNABLE_TARGETS,
    assert_exact,
    assert_same_bits,
    matmul_model,
    mlp,
    normal,
    onnx_model,
    relative_error,
    run_onnxruntime,
)

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Quantizer, Recipe, Summation

W, X = normal(40, 24), normal(64, 40, seed=1)
FC, DATA = matmul_model(W), [{"x": X}]


@pytest.mark.parametrize("kind", ["array", "rows", "one dict"])
def test_a_loader_that_reuses_its_buffer(kind):
    batches = [X * size for size in (30, 1, 0.01)]

    def loader():
        feed = {"x": np.empty_like(X)}
        for batch in batches:
            feed["x"][:] = batch
            yield {"array": dict(feed), "rows": {"x": list(feed["x"])}, "one dict": feed}[kind]

    expected = lowfp.compile(FC, "int8+act", calibration=[{"x": batch} for batch in batches])
    assert_same_bits(lowfp.compile(FC, "int8+act", calibration=loader())(batches[0]), expected(batches[0]))


@pytest.mark.sweep
@pytest.mark.parametrize("x", [X - 1, -abs(X)], ids=["both signs", "negative"])
@pytest.mark.parametrize("method", ["amax", "percentile", "mse", "search"])
def test_calibrated_unsigned_activations_get_a_zero_point(method, x):
    recipe, data = Recipe("int8", Quantizer("uint8", calibration=method)), [{"x": x}]
    model = lowfp.compile(FC, recipe, calibration=data)
    assert relative_error(model(x), x @ W) < 0.02
    assert_same_bits(model(x), lowfp.interpret(FC, {"x": x}, recipe, calibration=data)["y"])


def test_a_calibrated_zero_point_is_saved_and_exported(tmp_path):
    model = lowfp.compile(FC, Recipe("int8", "uint8"), calibration=[{"x": X - 1}])
    assert model.verify({"x": X}).ok
    model.save(tmp_path / "m.lowfp")
    model.export(tmp_path / "m.onnx")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(X), model(X))
    assert relative_error(run_onnxruntime(tmp_path / "m.onnx", {"x": X})[0], model(X)) < 1e-5
    assert "zero-point" not in lowfp.compile(FC, Recipe("int8", "uint8"), calibration=[{"x": abs(X)}]).ir()


def convolution(channels, source="", **weights):
    graph = f"""(float[1, {channels}, 9, 9] x) => (float[1, 8, 9, 9] y) {{
        {source or "v = Identity(x)"} [conv] y = Conv<pads = [1, 1, 1, 1]>(v, w) }}"""
    return onnx_model(graph, w=normal(8, channels, 3, 3), **weights)


def test_a_zero_point_is_what_a_convolution_pads_with():
    source, x = convolution(3), normal(1, 3, 9, 9) - 1
    model = lowfp.compile(source, Recipe("int8", "uint8", Summation("i32")), calibration=[{"x": x}])
    assert relative_error(model(x), lowfp.compile(source)(x)) < 0.02 and model.verify({"x": x}).ok


@pytest.mark.filterwarnings("error")
def test_delayed_unsigned_activations_get_a_zero_point():
    recipe = Recipe(None, Quantizer("uint8", scaling="delayed"))
    assert_exact(FC, {"x": X - 1}, recipe=recipe, threads=[1])
    model = lowfp.compile(FC, recipe)
    for x in (X - 1, X, -abs(X), abs(X)):
        assert relative_error(model(x), x @ W) < 0.02


def with_nan(x):
    x = x.copy()
    x.reshape(-1)[-1] = np.nan
    return x


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:calibration is unused")
@pytest.mark.parametrize("name", [name for name in DISTINCT_PRESETS if name.endswith(("+act", "+int8"))])
def test_no_preset_hides_a_nan(name):
    for data in (None, DATA):
        model = lowfp.compile(FC, name, calibration=data)
        try:
            assert np.isnan(model(with_nan(X))[-1]).all()
        except LowfpError as error:
            assert data and "'fc': its input holds NaN" in str(error)
        assert np.isfinite(model(X)).all()


@pytest.mark.sweep(2)
@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("format", ["int8", "e2m1", lowfp.Codebook([-1, 0.25, 1])], ids=["int8", "e2m1", "codebook"])
def test_a_nan_under_a_static_scale_is_an_error(format, target):
    """A layer's input is rounded in the kernel that makes it, whose vectors may reach past its last column."""
    recipe, source, x = Recipe("int8", Quantizer(format, scale=0.5)), mlp(40, 21, 3), X[:7]
    model = lowfp.compile(source, recipe, target=target)
    for run in (model.run, lambda feeds: lowfp.interpret(source, feeds, recipe)):
        with pytest.raises(LowfpError, match=r"'fc1': its input holds NaN"):
            run({"x": with_nan(x)})
    assert_same_bits(model(x), lowfp.interpret(source, {"x": x}, recipe)["y"])


def test_a_nan_from_inside_a_model_is_an_error_too(tmp_path):
    graph = "(float[n, 40] x) => (float[n, 24] y) { h = MatMul(x, a) r = Sqrt(h) [fc] y = MatMul(r, w) }"
    source = onnx_model(graph, a=np.eye(40, dtype="f"), w=W)
    lowfp.compile(source, "int8+act", calibration=[{"x": abs(X)}]).save(tmp_path / "m.lowfp")
    model = lowfp.load(tmp_path / "m.lowfp")
    assert np.isfinite(model(abs(X))).all()
    with pytest.raises(LowfpError, match="'fc': its input holds NaN"):
        model(X)


def test_a_nan_under_a_delayed_scale_shows_and_is_not_remembered():
    model = lowfp.compile(FC, Recipe("int8", Quantizer("int8", scaling="delayed")))
    expected = model(X)
    assert np.isnan(model(with_nan(X))[-1]).all()
    assert_same_bits(model(X), expected)


@pytest.mark.parametrize("how", [{"scale": 0.05}, {"scaling": "delayed"}, {}])
def test_nan_to_zero_holds_under_every_kind_of_scale(how):
    recipe, x = Recipe("int8", Quantizer("int8", nan_to_zero=True, **how)), with_nan(X)
    assert_same_bits(lowfp.compile(FC, recipe)(x), lowfp.compile(FC, recipe)(np.nan_to_num(x)))


def test_a_training_step_with_a_nan_under_a_static_scale_is_skipped():
    trainer = lowfp.Trainer(FC, "mse", Recipe("int8", Quantizer("int8", scale=0.05)))
    assert trainer.step({"x": with_nan(X), "targets": X @ W}).skipped
    assert not trainer.step({"x": X, "targets": X @ W}).skipped


@pytest.mark.parametrize("channels", [3, 32])
@pytest.mark.parametrize("recipe", ["int8+act", "int8+int8", "e4m3+act"])
def test_a_quantized_input_is_left_as_it_is(recipe, channels):
    rounding = "q = QuantizeLinear(x, s, z) v = DequantizeLinear(q, s, z)"
    source = convolution(channels, rounding, s=np.float32(0.05), z=np.int8(0))
    # One for the graph's own input, and one for the weights.
    assert lowfp.compile(source, recipe).ir("apply-recipe").count("lowfp.quantize") == 2


@pytest.mark.filterwarnings("ignore:the recipe quantizes no layer")
@pytest.mark.parametrize("pieces, count", [("v, v", 1), ("v, x", 2), ("x, v", 2)])
def test_a_concat_is_quantized_already_only_if_all_of_it_is(pieces, count):
    graph = f"""(float[n, 20] x) => (float[n, 24] y) {{
        q = QuantizeLinear(x, s) v = DequantizeLinear(q, s) c = Concat<axis = 1>({pieces}) y = MatMul(c, w) }}"""
    model = lowfp.compile(onnx_model(graph, s=np.float32(0.05), w=W), Recipe(None, "int8"))
    assert model.ir("apply-recipe").count("lowfp.quantize") == count


def test_smoothing_applies_to_the_embeddings():
    graph, spread = lowfp.Graph(), np.where(np.arange(40) < 2, 100, 1).astype("f")
    graph.output("y", graph.mark_head(graph.input("x", ["n", 40]) @ graph.weight("head", W / spread[:, None])))
    x = X * spread
    plain, smoothed = (
        lowfp.compile(graph, Recipe(embeddings=Recipe("int8", "int8", smoothing=alpha)), calibration=[{"x": x}])
        for alpha in (None, 0.5)
    )
    assert relative_error(smoothed(x), X @ W) < 0.02 < 0.2 < relative_error(plain(x), X @ W)


def test_what_cannot_apply_is_refused(tmp_path):
    lowfp.compile(FC, "int8").save(saved := tmp_path / "m.lowfp")
    lowfp.compile(FC).save_ir(smoothed := tmp_path / "smoothed.mlir", "smooth")
    lowfp.compile(FC, "int8").save_ir(packed := tmp_path / "packed.mlir", "pack-weights")
    for source, recipe, options, cause in [
        (FC, Recipe(smoothing=0.5), {}, "smoothing = 0.5 applies to no layer"),
        (FC, Recipe("int8", embeddings=Recipe("int8", smoothing=0.7)), {}, "smoothing = 0.7 applies to no layer"),
        (smoothed, Recipe("int8", smoothing=0.5), {}, "takes no smoothing"),
        (saved, None, {}, "takes no calibration"),
        (packed, None, {"calibration": None, "page_bytes": 1024}, "takes no page_bytes"),
    ]:
        with pytest.raises(LowfpError, match=cause):
            lowfp.compile(source, recipe, **{"calibration": DATA} | options)
    with pytest.raises(LowfpError, match="one layer"):
        Recipe(embeddings=Recipe(layers=[Override("int8", match="*")]))


@pytest.mark.parametrize(
    "keys", [{"history": 4}, {"margin": 2}, {"percentile": 90}, {"seed": 1}, {"scale": 1, "scale_target": 100}]
)
def test_a_key_that_has_no_effect_is_named(keys):
    with pytest.warns(UserWarning, match=re.escape(f"`{list(keys)[-1]}` has no effect")):
        lowfp.compile(FC, Recipe(Quantizer("e4m3", **keys)))


@pytest.mark.parametrize("fraction_bits", [-3, -64])
def test_a_fixed_point_sum_may_end_above_the_units(fraction_bits):
    summation = Summation(lowfp.Accumulator(bits=24, fraction_bits=fraction_bits))
    found = assert_exact(FC, {"x": X}, recipe=Recipe("int8", "int8", summation), threads=[1])["y"]
    assert relative_error(found, X @ W) < 0.02 if fraction_bits == -3 else not found.any()
