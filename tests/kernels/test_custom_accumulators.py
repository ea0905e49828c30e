"""Accumulators that users define, against sums of exact fractions."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from helpers import assert_exact, assert_same_bits, matmul_model, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import Accumulator, LowfpError, Recipe, Summation

ROUND = {
    "toward-zero": math.trunc,
    "down": math.floor,
    "nearest-even": round,
    "nearest-away": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
    "away-from-zero": lambda x: math.ceil(x) if x > 0 else math.floor(x),
}


def exponent(x):
    return math.frexp(x)[1] - 1


def by_hand(adder, row, column):
    """One sum, and whether it overflowed."""
    rounded, total, overflowed = ROUND[adder.rounding], Fraction(0), False
    pairs = [(Fraction(float(a)), Fraction(float(b))) for a, b in zip(row, column, strict=True)]
    if adder.bits:
        unit, half = Fraction(2) ** -adder.fraction_bits, 2 ** (adder.bits - 1)
        for a, b in pairs:
            total += rounded(a * b / unit)
            overflowed |= not -half <= total < half
            total = (total + half) % (2 * half) - half if adder.overflow == "wrap" else min(max(total, -half), half - 1)
        return float(total * unit), overflowed
    for start in range(0, len(pairs), adder.group):
        group = [(a, b) for a, b in pairs[start : start + adder.group] if a * b]
        top = max([exponent(a) + exponent(b) for a, b in group] + [exponent(total) if total else -126])
        unit = Fraction(2) ** (top - adder.fraction_bits)
        total = unit * sum(rounded(term / unit) for term in (total, *(a * b for a, b in group)))
        unit = Fraction(2) ** (exponent(total) - adder.fraction_bits)
        total = unit * rounded(total / unit)
    return float(total), False


ADDERS = [Accumulator(group=3 + 7 * n, fraction_bits=4 + 3 * n, rounding=mode) for n, mode in enumerate(ROUND)]
ADDERS += [
    Accumulator(bits=9 + n, overflow=("wrap", "saturate")[n % 2], fraction_bits=3 + n, rounding=mode)
    for n, mode in enumerate(ROUND)
]


@pytest.mark.sweep
@pytest.mark.parametrize("adder", ADDERS)
def test_sums_of_hif8_and_their_overflows(adder, recwarn):
    a, b = (lowfp.quantize(normal(*shape) * 2, "hif8", scale=1.0) for shape in ((3, 70), (70, 5)))
    sums, flags = np.array([by_hand(adder, row, column) for row in a.dequantize() for column in b.dequantize().T]).T
    assert_same_bits(lowfp.scaled_matmul(a, b, adder, None), sums.reshape(3, 5).astype("f"))
    said = [str(each.message) for each in recwarn]
    assert flags.any() == adder.is_fixed_point == bool(said)
    assert not said or f": {int(flags.sum())} sums overflowed" in said[0]


def test_hopper_is_one_of_them():
    hopper = Accumulator(group=32, fraction_bits=13, rounding="toward-zero")
    assert hopper == "hopper" and hopper is Accumulator("HOPPER") is pickle.loads(pickle.dumps(hopper))
    assert (Accumulator("ada").group, Accumulator("fixed9-wrap-fn2-down").fraction_bits) == (16, -2)


def test_a_model_counts_its_overflows_by_layer_and_warns_once(empty_cache):
    source, x = matmul_model(np.ones((64, 16), "f")), np.float32([[1] * 64, [1, -1] * 32])
    roomy = lowfp.compile(source, Recipe("int8", "int8", Summation(Accumulator(bits=22))))
    assert "is exact" in roomy.ir() and "role overflows" not in roomy.ir("count-overflows")
    for _ in ("compiled", "cached"):
        model = lowfp.compile(source.SerializeToString(), Recipe("int8", "int8", Summation("fixed16-saturate")))
        with pytest.warns(UserWarning, match="'fc': 16 sums overflowed") as caught:
            results = [model(x) for _ in range(3)]
        assert len(caught) == 1 and model.overflows == {"fc": 48}
        np.testing.assert_allclose(results[0][:, 0], [32767 / 127**2, 0], 1e-6)


def test_mx_scales_follow_each_block_and_convolutions_take_the_adder_too():
    text = "(float[1, 16, 6, 6] x) => (float[1, 8, 6, 6] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    recipe = Recipe("mxfp8", "mxfp4", Summation("hopper"))
    assert_exact(onnx_model(text, w=normal(8, 16, 3, 3)), {"x": normal(1, 16, 6, 6)}, recipe=recipe, threads=[1])
    assert "scales [per-block, per-block]" in lowfp.compile(matmul_model(normal(64, 16)), recipe).ir()


@pytest.mark.parametrize(
    ("attempt", "problem"),
    [
        (lambda: Accumulator(group=32), "takes `group` and `fraction_bits`"),
        (lambda: Accumulator(group=8, fraction_bits=24), "from 0 to 23"),
        (lambda: Accumulator(group=131, fraction_bits=8), "at most 128"),
        (lambda: Accumulator(bits=64), "from 2 to 52"),
        (lambda: Accumulator(bits=8, overflow="clip"), "unknown overflow"),
        (lambda: Accumulator("hopper", group=8), "not both"),
        (lambda: Summation({"width": 8}), "key of an accumulator"),
        (lambda: lowfp.scaled_matmul(normal(2, 2), normal(2, 2), "fixed20-wrap"), "narrow format on both sides"),
        (
            lambda: lowfp.compile(
                matmul_model(normal(64, 8)), Recipe("int8", "int8", Summation("fixed8-wrap", exact=True))
            ),
            "needs",
        ),
    ],
)
def test_refusals(attempt, problem):
    with pytest.raises(LowfpError, match=problem):
        attempt()
