"""`fit_format`, and the recipes that fit a taper to each layer."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from helpers import assert_same_bits, lowfp_, mlp, normal, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler.calibration.tapers import MOST_TAPERS
from lowfp_compiler.formats.taper_search import TARGETS
from lowfp_compiler.recipes.recipe_file import find_recipe, to_json

DRAWS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "heavy-tailed": lambda rng, n: rng.standard_t(3, n),
    "log-normal": lambda rng, n: rng.lognormal(0, 1, n),
}


def squared_error(x, format, **options):
    return float(((lowfp.quantize(x, format, **options).dequantize() - x).astype(float) ** 2).sum())


@pytest.mark.parametrize("kind", DRAWS)
def test_a_fitted_format_beats_the_usual_ones(kind):
    x = DRAWS[kind](np.random.default_rng(0), 50_000).astype(np.float32)
    format, target = lowfp.fit_format(x)
    best_usual = min(squared_error(x, usual) for usual in ("hif8", "e4m3", "int8"))
    assert format.bits == 8 and squared_error(x, format, scale_target=target) <= 0.9 * best_usual


@pytest.mark.sweep
@pytest.mark.parametrize("kind", DRAWS)
def test_no_taper_of_four_bits_does_better(kind):
    x = abs(DRAWS[kind](np.random.default_rng(1), 200))

    def error(values, target):
        return (abs(x[:, None] - np.array(values) * x.max() / target).min(1) ** 2).sum()

    def magnitudes(widths):
        return [0, *[2.0**e * (1 + j / 2**m) for e, m in enumerate(widths) for j in range(2**m)][:7]]

    every = {tuple(magnitudes(widths)) for widths in product(range(4), repeat=7)}
    least = min(error(values, target * 2**shift) for values in every for target in TARGETS for shift in range(8))
    format, target = lowfp.fit_format(x, bits=4)
    assert error(format.values[:8], target) == pytest.approx(least)


def test_data_that_a_format_can_hold_is_kept_exactly():
    for x in (np.arange(-127.0, 128), np.ones(3), np.array([0, -3.0]), 1 + np.arange(127) / 128):
        format, target = lowfp.fit_format(x)
        assert squared_error(x, format, scale_target=target) < 1e-9


@pytest.mark.parametrize("x, bits", [([], 8), ([0.0], 8), ([1, np.nan], 8), ([np.inf], 8), ([1], 2), (["a"], 8)])
def test_what_cannot_be_fitted(x, bits):
    with pytest.raises(lowfp.LowfpError):
        lowfp.fit_format(x, bits)


def varied_layers():
    graph, rng = lowfp.Graph(), np.random.default_rng(0)
    x = graph.input("x", ["n", 64])
    for number, freedom in enumerate([2, 2.5, 3, 4, 8, 30, 100, 1000]):
        x = x @ graph.weight(f"w{number}", rng.standard_t(freedom, (64, 64)).astype(np.float32) / 8)
    graph.output("y", x)
    return graph


@pytest.mark.long
def test_the_preset_is_far_closer_than_hif8_with_few_kernels(tmp_path):
    graph, x = varied_layers(), normal(16, 64)
    model, exact = lowfp.compile(graph, "hif8-adaptive"), lowfp.compile(graph)(x)
    assert relative_error(model(x), exact) < 0.5 * relative_error(lowfp.compile(graph, "hif8")(x), exact)
    assert 1 < model.ir("form-kernels").count("nn.graph named matmul") <= MOST_TAPERS
    assert model.verify().ok
    assert_same_bits(lowfp.interpret(graph, {"x": x}, "hif8-adaptive")["y"], model(x))
    model.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(x), model(x))


@pytest.mark.long
def test_it_goes_with_blocks_and_with_fitting():
    how = lowfp.Quantizer("int4", (32, 1), "f16", adaptive=True)
    graph, x = varied_layers(), normal(256, 64)
    recipes = [lowfp.Recipe(replace(how, adaptive=False)), lowfp.Recipe(how), lowfp.Recipe(how.fitted())]
    assert find_recipe(to_json(recipes[2])) == recipes[2]
    models = [lowfp.compile(graph, r, calibration=[{"x": x}] if r.is_fitted else None) for r in recipes]
    errors = [relative_error(model(x), lowfp.compile(graph)(x)) for model in models]
    assert errors == sorted(errors, reverse=True) and "xtaper4_" in models[2].ir()


@pytest.mark.long
def test_the_report_draws_each_taper(tmp_path):
    (tmp_path / "m.onnx").write_bytes(mlp().SerializeToString())
    lowfp_(["report", tmp_path / "m.onnx", "--recipe", "hif8-adaptive", "-o", tmp_path / "r.html"])
    page = (tmp_path / "r.html").read_text()
    assert "taper8_" in page and "data:image/svg+xml" in page


def test_only_constant_weights_can_adapt():
    with pytest.raises(lowfp.LowfpError, match="only weights"):
        lowfp.Recipe(activations=lowfp.Quantizer("hif8", adaptive=True))
    with pytest.raises(lowfp.LowfpError, match="plain format"):
        lowfp.Quantizer("mxfp8", adaptive=True)
    with pytest.raises(lowfp.LowfpError, match="to train"):
        lowfp.Trainer(mlp(), "mse", lowfp.Recipe(lowfp.Quantizer("hif8", adaptive=True))).model.ir()
