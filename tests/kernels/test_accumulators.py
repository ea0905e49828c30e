"""`scaled_matmul` against its definition, the tensor-core models, and the choice of accumulator."""

import os
import re
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_exact, assert_same_bits, matmul_model, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe, Summation
from lowfp_compiler.api.model import Model
from lowfp_compiler.dialects.lowfp import ScaledMatmulOp
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.interpreter.exact import fma as interpreted_fma
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.shapes.spec import Spec

# Dot products that Khattak and Mikaitis recorded on NVIDIA GPUs; not ours to ship.
RECORDS = Path(
    os.environ.get("LOWFP_TENSOR_CORE_RECORDS") or Path(__file__).parents[3] / "shared/data/tensor_core_records.npz"
)


def fma(a, b, c):
    """In exact fractions, rounded to 24 bits by Python's round-half-even."""
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    step = Fraction(2) ** (int(np.frexp(float(exact))[1]) - 24)
    return np.float32(round(exact / step) * step)


def test_the_interpreters_fma_rounds_once_in_any_layout():
    """Many of these products lie halfway between two float32 values, and float64 loses the addend that decides."""
    rng = np.random.default_rng(0)
    a, b = (np.float32(2 * rng.integers(2**11, 2**12, (20, 30)) + 1) for _ in range(2))
    c = np.float32(rng.choice([-(2.0**-40), 2.0**-40], 30))
    expected = np.vectorize(fma, [np.float32])(a, b, c)
    assert (np.float32(np.float64(a) * b + c) != expected).sum() > 50
    assert_same_bits(interpreted_fma(a, b, c), expected)
    assert_same_bits(interpreted_fma(a.T, b.T, c[:, None]), expected.T)


def test_the_definition_in_exact_fractions():
    a, b = lowfp.quantize(normal(2, 300), "e4m3", (1, 128)), lowfp.quantize(normal(300, 3), "e5m2", (128, 128))
    left, right, expected = lowfp.decode(a.codes, "e4m3"), lowfp.decode(b.codes, "e5m2"), np.zeros((2, 3), np.float32)
    ends = sorted({*range(0, 300, 128), *range(0, 300, 50), 300})
    for m, n in np.ndindex(2, 3):
        for start, stop in pairwise(ends):
            partial = 0
            for k in range(start, stop):
                partial = fma(left[m, k], right[k, n], partial)
            expected[m, n] = fma(partial, a.scales[m, start // 128] * b.scales[start // 128, 0], expected[m, n])
    assert_same_bits(lowfp.scaled_matmul(a, b, promote_every=50), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("name, accumulator", [("e4m3", "f64"), ("int8", "i32"), ("e2m1", "i32"), ("e2m3", None)])
def test_wide_accumulators_are_exact_until_the_last_scale(name, accumulator):
    a, b = lowfp.quantize(normal(3, 5000), name, (1, None)), lowfp.quantize(normal(5000, 20), name, (None, 1))
    exact = lowfp.decode(a.codes, name).astype(np.float64) @ lowfp.decode(b.codes, name)
    expected = (exact * (a.scales * b.scales)).astype(np.float32)
    assert_same_bits(lowfp.scaled_matmul(a, b, accumulator, promote_every=None), expected)


@pytest.mark.long
def test_half_accumulators_stall_and_overflow():
    ones = np.ones((1, 3000), np.float32)
    sums = [lowfp.scaled_matmul(ones, ones.T, name, None).item() for name in ("f16", "bf16", "f32")]
    assert sums == [2048, 256, 3000]
    assert lowfp.scaled_matmul(ones, ones.T, "bf16", promote_every=128).item() == 3000
    assert lowfp.scaled_matmul(ones * 300, ones.T * -300, "f16").item() == -np.inf


def test_nan_codes_in_an_operand_reach_the_result():
    b = np.ones((4, 64), np.float32)
    b[2, 5] = np.nan
    for rows in (1, 3):
        product = lowfp.scaled_matmul(np.ones((rows, 4)), lowfp.quantize(b, "e4m3", scale=1))
        assert np.isnan(product[0]).nonzero()[0].tolist() == [5]


def tensor_core_graph(format, accumulator):
    graph = lowfp.Graph()
    operands = (
        graph.input("a", ["n", "m", 32], format),
        graph.input("b", ["n", 32, 1], format),
        graph.input("start", ["n", "m", 1]),
    )
    settings = {"scales": ("none", "none"), "accumulate": accumulator, "promote_every": "never"}
    graph.output("y", graph.emit(ScaledMatmulOp, *operands, spec=Spec((), F32), **settings))
    return graph


@pytest.mark.skipif(not RECORDS.exists(), reason="the hardware records are absent; set LOWFP_TENSOR_CORE_RECORDS")
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("accumulator", ["hopper", "ada"])
def test_tensor_cores_reproduce_the_hardware_records(format, accumulator):
    records = np.load(RECORDS)
    expected = records[f"{format}_{accumulator}"].reshape(-1, 1, 1).view(np.float32)
    start = (
        records[f"{format}_ada_start"].reshape(-1, 1, 1).view(np.float32)
        if accumulator == "ada"
        else np.zeros_like(expected)
    )
    feeds = {"a": records[f"{format}_a"][:, None], "b": records[f"{format}_b"][:, :, None], "start": start}
    tiled = feeds | {name: np.repeat(feeds[name], 3, axis=1) for name in ("a", "start")}
    assert len(expected) == 5000
    assert_same_bits(assert_exact(tensor_core_graph(format, accumulator), tiled, feeds)["y"], expected)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_tensor_cores_on_every_kind_of_code(format):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, (3000, 32), np.uint8) * (rng.random((3000, 32)) < 0.4) for _ in "ab")
    start = normal(3000, 1, 1) * np.exp(normal(3000, 1, 1, seed=1) * 12)
    assert_exact(
        tensor_core_graph(format, "hopper"), {"a": a[:, None], "b": b[:, :, None], "start": start}, threads=[1]
    )


def test_promotion_rescues_a_long_tensor_core_sum():
    rng = np.random.default_rng(0)
    a, b = (lowfp.quantize(rng.random(shape), "e4m3") for shape in ((8, 4096), (4096, 8)))
    exact = a.dequantize().astype(np.float64) @ b.dequantize()
    errors = [np.abs(lowfp.scaled_matmul(a, b, "hopper", every) / exact - 1).mean() for every in (None, 128)]
    assert 0.05 < errors[0] < 0.1 and errors[1] < 0.001


def decision(weights, activations, k=4096, **summation):
    recipe = Recipe(weights, activations, Summation(**summation))
    text = Model(matmul_model(np.ones((k, 1), np.float32)), CompileSettings(recipe), 1, lazy=True).ir()
    return re.search(r'accumulate (\S+) promote-every (\S+) .*because "(.*?)"', text).groups()


@pytest.mark.parametrize(
    "weights, activations, options, expected",
    [
        ("e4m3", None, {}, ("f32", "128", "error at most")),
        ("int8", "int8", {}, ("i32", "never", "is exact")),
        ("int8", "int8", {"k": 2**17 - 1}, ("i32", "never", "is exact")),
        ("int8", "int8", {"k": 2**17}, ("i32", "128", "error at most")),
        ("e2m1", "e2m1", {}, ("i32", "never", "is exact")),
        ("mxfp4", "mxfp4", {}, ("f32", "128", "error at most")),
        ("e4m3", "e4m3", {"exact": True, "k": 2**17}, ("f64", "never", "exact sum demanded")),
        ("nvfp4", "nvfp4", {"exact": True, "k": 512}, ("f64", "never", "is exact")),
        ("e4m3", "e4m3", {"max_error": 1e-4}, ("f32", "128", "budget")),
        ("e4m3", "e4m3", {"max_error": 9e-6}, ("f32", "64", "budget")),
        ("e4m3", "e4m3", {"max_error": 1e-6}, ("f64", "never", "budget")),
        ("e4m3", "e4m3", {"accumulator": "hopper", "promote_every": 64}, ("hopper", "64", "named")),
        ("e4m3", "e4m3", {"accumulator": "f16"}, ("f16", "128", "may leave the range")),
    ],
)
def test_select_accumulator_decides(weights, activations, options, expected):
    accumulator, interval, reason = decision(weights, activations, **options)
    assert (accumulator, interval) == expected[:2] and expected[2] in reason


@pytest.mark.parametrize(
    "weights, activations, options, message",
    [
        ("e4m3", None, {"exact": True}, "needs \\d+ bits"),
        ("e5m2", "e5m2", {"exact": True}, "needs \\d+ bits"),
        (Quantizer("e4m3", (128, 128)), "e4m3", {"exact": True}, "spans are added in float32"),
        ("e4m3", "e4m3", {"max_error": 1e-9}, "above the budget"),
        ("e4m3", "e4m3", {"accumulator": "f16", "max_error": 0.5}, "outside the range of f16"),
        ("e4m3", "e4m3", {"accumulator": "i32"}, "integer sum"),
        ("int8", "int8", {"accumulator": "i32", "promote_every": None, "k": 2**17}, "overflows i32"),
        ("e4m3", None, {"accumulator": "hopper"}, "both sides"),
    ],
)
def test_select_accumulator_refuses(weights, activations, options, message):
    with pytest.raises(LowfpError, match=f"'fc'.*{message}"):
        decision(weights, activations, **options)


def test_bad_operands():
    with pytest.raises(LowfpError, match="summed axes differ"):
        lowfp.scaled_matmul(normal(2, 3), normal(4, 2))
    with pytest.raises(LowfpError, match="must be a matrix"):
        lowfp.scaled_matmul(normal(3), normal(3, 2))
    with pytest.raises(LowfpError, match="promote_every"):
        lowfp.scaled_matmul(normal(2, 3), normal(3, 2), promote_every=0)
