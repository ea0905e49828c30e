"""Encoding and decoding, against outside oracles and against the interpreter."""

import math
import zlib

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from helpers import RUNNABLE_TARGETS, assert_exact, assert_same_bits

import lowfp_compiler as lowfp
from lowfp_compiler import FloatFormat, LowfpError
from lowfp_compiler.formats import codec
from lowfp_compiler.formats.catalog import FORMATS, dtype_of, find_format
from lowfp_compiler.formats.narrow import Format, Tier
from lowfp_compiler.formats.rounding import Rounding, RoundingMode, random_key
from lowfp_compiler.formats.wide import U8, U64

WITH_DTYPES = [
    "e4m3",
    "e5m2",
    "e4m3fnuz",
    "e5m2fnuz",
    "e2m3",
    "e3m2",
    "e2m1",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
]
CUSTOM = [
    FloatFormat(6, 1),
    FloatFormat(7, 0, "fn"),
    FloatFormat(1, 2, "finite"),
    FloatFormat(3, 1, "fnuz", 1),
    FloatFormat(5, 2, "finite"),
]


class Tapered(Format):
    """Unlike in HiFloat8, the step after its largest value is in the next binade."""

    name, bits, tiers = "tapered", 5, (Tier(0, 2), Tier(2, 1))

    def value(self, code):
        magnitude = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 6, 8, 12)[code % 16]
        return math.copysign(magnitude, 15 - code)

    def fields(self, code):
        return {"sign": 1, "magnitude": 4}


EVERY_FORMAT = [*FORMATS.values(), *CUSTOM]
GFLOAT = {name: getattr(gfloat.formats, f"format_info_ocp_{name}") for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")}
GFLOAT_MODES = {"nearest-even": "TiesToEven", "nearest-away": "TiesToAway", "toward-zero": "TowardZero"}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def hard_inputs(format, wide=True):
    """Every float16 and bfloat16; and each value and midpoint with both its neighbours, in float32 and float64."""
    every = np.arange(2**16, dtype=np.uint16)
    values = np.unique([v for v in format.values if math.isfinite(v)])
    values = np.r_[values, 2 * values[-1] - values[-2], 2 * values[-1]]
    points = np.r_[values, (values[1:] + values[:-1]) / 2]
    inputs = [every.view(np.float16), every.view(ml_dtypes.bfloat16)]
    for dtype in (np.float32, np.float64)[: 1 + wide]:
        exact = np.r_[points, -points, np.inf, -np.inf, np.nan].astype(dtype)
        inputs.append(np.concatenate([exact, np.nextafter(exact, dtype(np.inf)), np.nextafter(exact, dtype(-np.inf))]))
    return inputs if format.nan_code is not None else [x[~np.isnan(x)] for x in inputs]


def all_codes(format):
    return np.arange(2**format.bits, dtype=np.uint8)


@pytest.mark.parametrize("name", [*WITH_DTYPES, "e8m0", "int4", "uint4", "int2"])
def test_every_code_decodes_as_in_ml_dtypes(name):
    format = find_format(name)
    assert_same_bits(lowfp.decode(all_codes(format), name), all_codes(format).view(dtype_of(format)).astype(np.float32))


def test_int8_is_twos_complement():
    assert lowfp.decode(np.arange(256), "int8").tolist() == np.arange(256).astype(np.int8).tolist()
    x = np.arange(-140, 140, 0.25)
    assert (lowfp.encode(x, "int8").view(np.int8) == np.clip(np.rint(x), -128, 127)).all()


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", WITH_DTYPES)
@pytest.mark.parametrize("saturate", [False, True])
def test_nearest_even_agrees_with_ml_dtypes(name, saturate):
    format = find_format(name)
    for x in hard_inputs(format, wide=False):
        single = x.astype(np.float32)
        expected = (np.clip(single, -format.largest, format.largest) if saturate else single).astype(dtype_of(format))
        assert_same_bits(lowfp.encode(x, name, saturate=saturate).view(expected.dtype), expected)


def test_e8m0_agrees_with_ml_dtypes_on_normal_numbers():
    for x in hard_inputs(FORMATS["e8m0"], wide=False):
        # ml_dtypes rounds every float32 subnormal above 2^-127 up.
        x = x[~((x.astype(np.float32) > 0) & (x.astype(np.float32) < 2.0**-126))]
        expected = x.astype(np.float32).astype(ml_dtypes.float8_e8m0fnu)
        assert (lowfp.encode(x, "e8m0", saturate=False) == expected.view(np.uint8)).all()


@pytest.mark.sweep
@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.parametrize("mode", GFLOAT_MODES)
def test_each_rounding_agrees_with_gfloat(name, mode):
    for saturate in (True, False)[: 1 + (FORMATS[name].nan_code is not None)]:
        for x in hard_inputs(FORMATS[name]):
            expected = gfloat.round_ndarray(
                GFLOAT[name], x.astype(np.float64), gfloat.RoundMode[GFLOAT_MODES[mode]], saturate
            )
            assert_same_bits(lowfp.decode(lowfp.encode(x, name, mode, saturate), name), expected.astype(np.float32))


def test_hif8_agrees_with_en_dtypes():
    hifloat8 = pytest.importorskip("en_dtypes", reason="it has no wheel for this platform").hifloat8
    codes = all_codes(FORMATS["hif8"])
    assert_same_bits(lowfp.decode(codes, "hif8"), codes.view(hifloat8).astype(np.float32))
    for x in hard_inputs(FORMATS["hif8"], wide=False):
        assert (lowfp.encode(x, "hif8", saturate=False) == x.astype(np.float32).astype(hifloat8).view(np.uint8)).all()


def test_hif8_landmarks():
    assert lowfp.encode([0, -0.0, 1, 32768, 40959, 2**-23, 2**-23 * 0.999, math.nan], "hif8").tolist() == [
        0,
        0,
        8,
        0x6E,
        0x6E,
        1,
        0,
        0x80,
    ]
    assert lowfp.encode([40960, -math.inf], "hif8", saturate=False).tolist() == [0x6F, 0xEF]
    assert lowfp.encode([math.inf, math.nan], "hif8", nan_to_zero=True).tolist() == [0x6E, 0]


@pytest.mark.sweep
@pytest.mark.parametrize("format", [*EVERY_FORMAT, Tapered()], ids=str)
def test_compiled_codecs_equal_the_interpreter_in_every_mode_and_on_every_target(format, monkeypatch):
    monkeypatch.setitem(FORMATS, format.name, format)
    graph, feeds = lowfp.Graph(), {"codes": all_codes(format)}
    graph.output("values", graph.input("codes", ["count"], format).widened())
    key = graph.constant(random_key(7), U64)
    for number, x in enumerate(hard_inputs(format)):
        feeds[f"x{number}"] = np.append(x, np.array([np.nan, -np.nan], x.dtype))
        tensor = graph.input(f"x{number}", [f"n{number}"], x.dtype)
        for position, mode in enumerate(RoundingMode):
            if mode != "hybrid" or (format.name == "hif8" and x.dtype != np.float64):
                how = Rounding(mode, saturate=(number + position) % 2 == 0, nan_to_zero=number == 1)
                graph.output(
                    f"{number} {mode}", tensor.encode(format, how, key if mode == "stochastic" else None).bitcast(U8)
                )
    # The two most used formats run on every target, and the others take turns.
    turn = zlib.crc32(format.name.encode()) % len(RUNNABLE_TARGETS)
    targets = RUNNABLE_TARGETS if format.name in ("e4m3", "hif8") else [RUNNABLE_TARGETS[turn]]
    assert_exact(graph, feeds, targets=targets, threads=[2])


@pytest.mark.parametrize("name", ["e4m3", "hif8", "e2m1", "int8"])
def test_stochastic_rounding_is_unbiased(name):
    format, count = FORMATS[name], 400_000
    values = np.unique([v for v in format.values if math.isfinite(v)])
    for low, high in (values[:2], values[-2:], values[len(values) // 2 :][:2]):
        for fraction in (0.01, 0.3, 0.5, 0.9):
            rounded = lowfp.decode(
                lowfp.encode(np.full(count, low + fraction * (high - low)), name, "stochastic", seed=3), name
            )
            assert set(np.unique(rounded)) == {low, high}
            assert abs((rounded == high).mean() - fraction) < 4.5 * math.sqrt(fraction * (1 - fraction) / count)
    exact = np.repeat(values, 100)
    assert (lowfp.decode(lowfp.encode(exact, name, "stochastic"), name) == exact).all()


def test_a_seed_gives_the_same_codes_at_any_thread_count_and_stride():
    x = np.random.default_rng(0).standard_normal((700, 500), np.float32)
    codes = lowfp.encode(x, "e4m3", "stochastic", seed=5, threads=1)
    assert (codes == codec.encode(x, FORMATS["e4m3"], Rounding("stochastic"), random_key(5))).all()
    assert (codes == lowfp.encode(np.asfortranarray(x), "e4m3", "stochastic", seed=5, threads=3)).all()
    assert (codes != lowfp.encode(x, "e4m3", "stochastic", seed=6)).mean() > 0.2
    assert (lowfp.encode(x, "e4m3", "stochastic") != lowfp.encode(x, "e4m3", "stochastic")).mean() > 0.2


def test_hybrid_rounding_takes_its_rule_from_the_source_type():
    def rounded(x):
        return lowfp.decode(lowfp.encode(x, "hif8", "hybrid"), "hif8").tolist()

    # From 16 to 20. The top discarded bits of 17 are a quarter; the threshold is in the source's last bits.
    seventeen = np.float32(17).view(np.uint32)
    assert rounded(np.array([seventeen, seventeen + 0x1000, seventeen + 0x3000], np.uint32).view(np.float32)) == [
        20,
        20,
        16,
    ]
    assert rounded(np.array([16.5, 17, 17 + 2**-6, 19 + 2**-6], np.float16)) == [16, 20, 16, 20]
    assert rounded(np.array([16, 1.0625, 1.06], np.float32)) == [16, 1.125, 1]
    with pytest.raises(LowfpError, match="float64"):
        lowfp.encode(np.ones(1), "hif8", "hybrid")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "hif8", "e2m1", "e8m0"])
@pytest.mark.parametrize("mode", ["nearest-even", "toward-zero"])
def test_arithmetic_in_a_format_is_correctly_rounded(name, mode):
    format, graph = FORMATS[name], lowfp.Graph()
    a, b = graph.input("a", ["n", 1], format), graph.input("b", ["n"], format)
    for function in ("add", "sub", "mul", "div"):
        graph.output(function, graph.calculate(function, a, b, mode).widened())
    found = assert_exact(graph, {"a": all_codes(format)[:, None], "b": all_codes(format)}, threads=[1])
    if name in GFLOAT:
        x = np.array(format.values)
        for function, exact in {
            "add": x[:, None] + x,
            "sub": x[:, None] - x,
            "mul": x[:, None] * x,
            "div": x[:, None] / x,
        }.items():
            known = ~np.isnan(exact)
            expected = gfloat.round_ndarray(GFLOAT[name], exact[known], gfloat.RoundMode[GFLOAT_MODES[mode]], True)
            assert_same_bits(found[function][known], expected.astype(np.float32))
    if (name, mode) == ("e8m0", "toward-zero"):
        assert found["sub"][200, 0] == 2.0**72


@pytest.mark.parametrize(
    "spelling",
    [
        "E4M3",
        "float8_e4m3fn",
        "FLOAT8E4M3FN",
        ml_dtypes.float8_e4m3fn,
        np.dtype(ml_dtypes.float8_e4m3fn),
        FloatFormat(4, 3, "fn"),
    ],
)
def test_spellings(spelling):
    assert lowfp.encode(0.15625, spelling) == 0b00100010


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_kind_of_array_is_taken():
    x = np.array([[1, -2.5], [300, 0.1]], np.float32)
    expected = lowfp.encode(x, "e5m2")
    for given in (x.tolist(), x.astype(">f4"), OnlyDLPack(x), x.astype(ml_dtypes.float8_e5m2)):
        assert (lowfp.encode(given, "e5m2") == expected).all()
    assert lowfp.encode(np.empty((0, 3)), "e5m2").shape == (0, 3)
    assert lowfp.decode([], "e5m2").shape == (0,)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: lowfp.encode([1], "e4m4"), "unknown format"),
        (lambda: lowfp.encode([1], "e4m3", "up"), "unknown rounding"),
        (lambda: lowfp.encode([1.0], "e4m3", "hybrid"), "hif8 only"),
        (lambda: lowfp.encode([1, math.nan], "e2m1"), "nan_to_zero"),
        (lambda: lowfp.encode(["one"], "e4m3"), "not supported"),
        (lambda: lowfp.encode([1j], "e4m3"), "not supported"),
        (lambda: lowfp.encode([[1], [1, 2]], "e4m3"), "cannot be read"),
        (lambda: lowfp.encode([1], "e4m3", "stochastic", seed=-1), "seed"),
        (lambda: lowfp.decode([16], "e2m1"), "only 4 bits"),
        (lambda: lowfp.decode([256], "e4m3"), "cannot"),
        (lambda: lowfp.decode([1.5], "e4m3"), "must be"),
        (lambda: lowfp.decode(np.zeros(1, ml_dtypes.float8_e5m2), "e4m3"), "must be"),
        (lambda: FloatFormat(5, 3), "3 to 8 bits"),
        (lambda: FloatFormat(4, 3, bias=200), "bias"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(LowfpError, match=message):
        call()


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_tapered_format_saturates(target, monkeypatch):
    monkeypatch.setitem(FORMATS, "tapered", Tapered())
    graph = lowfp.Graph()
    graph.output("y", graph.input("x", ["n"]).encode(FORMATS["tapered"], Rounding("nearest-even")).widened())
    x = np.float32([2.4, -5.5, 13.9, 15.9, 16, 99, -math.inf])
    assert lowfp.compile(graph, target=target)(x).tolist() == [2.5, -6, 12, 12, 12, 12, -12]


P3109 = [
    (bits, precision, sign) for bits in range(3, 9) for sign in "su" for precision in range(1, bits + (sign == "u"))
]


def p3109(bits, precision, sign, domain):
    signedness = gfloat.Signedness.Signed if sign == "s" else gfloat.Signedness.Unsigned
    info = gfloat.formats.format_info_p3109(bits, precision, signedness, gfloat.Domain[domain])
    return find_format(f"binary{bits}p{precision}{sign}{domain[0].lower()}"), info


@pytest.mark.parametrize("domain", ["Extended", "Finite"])
def test_every_p3109_format_has_the_values_of_gfloat(domain):
    for format, info in (p3109(*each, domain) for each in P3109):
        np.testing.assert_array_equal(
            format.values, gfloat.decode_ndarray(info, np.arange(2**format.bits)), format.name
        )


@pytest.mark.sweep
@pytest.mark.parametrize("case", ["8 1 s Extended", "8 4 s Extended", "4 2 s Finite", "8 3 u Extended", "5 5 u Finite"])
def test_p3109_formats_round_as_gfloat_does(case):
    bits, precision, sign, domain = case.split()
    format, info = p3109(int(bits), int(precision), sign, domain)
    assert_same_bits(lowfp.decode(all_codes(format), format), np.array(format.values, "f"))
    x = np.concatenate([each.astype("f") for each in hard_inputs(format, wide=False)])
    x = abs(x) if sign == "u" else x
    for saturate in (True, False):
        expected = gfloat.round_ndarray(info, x.astype("d"), sat=saturate)
        codes = lowfp.encode(x, format, saturate=saturate)
        np.testing.assert_array_equal(lowfp.decode(codes, format), expected)
        assert (codec.encode(x, format, Rounding(RoundingMode.NEAREST_EVEN, saturate)) == codes).all()
