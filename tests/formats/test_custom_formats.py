"""Formats that users define. `LOWFP_FORMATS=300 pytest tests/formats/test_custom_formats.py` tries more."""

import os
import pickle

import gfloat
import numpy as np
import pytest
import tomli_w
from guards import guard_pages
from helpers import RUNNABLE_TARGETS, assert_exact, assert_same_bits, lowfp_, matmul_model, normal
from random_formats import NF4, random_accumulator, random_format

import lowfp_compiler as lowfp
from lowfp_compiler import Codebook, FloatFormat, LowfpError, Quantizer, Recipe, Summation, TaperedFormat
from lowfp_compiler.formats import codec
from lowfp_compiler.formats.catalog import E4M3, HIF8, INT8, find_format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.wide import U64
from lowfp_compiler.recipes.recipe_file import find_recipe, to_table

SEEDS = range(int(os.environ.get("LOWFP_FORMATS", 12)))
HIF8_RUNS = {-22: 0, -15: 1, -7: 2, -3: 3, 4: 2, 8: 1}


def hard_cases(format):
    """Every value, every midpoint, the floats beside those, and what lies outside."""
    values = np.unique([value for value in format.values if np.isfinite(value)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, values * 1.07, values * 0.3]).astype("f")
    specials = np.float32([np.inf, -np.inf, np.nan, -np.nan, -0.0, 1e-45, 3e38, format.overflow_threshold])
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf), specials, -specials])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_every_code_and_every_rounding(seed):
    format, graph = random_format(seed), lowfp.Graph()
    x, key = graph.input("x", ["n"]), graph.constant(seed, U64)
    graph.output("values", graph.input("codes", ["m"], format).widened())
    for number, mode in enumerate(list(RoundingMode)[:-1]):
        rounding = Rounding(mode, saturate=bool((seed // 3 + number) % 2), nan_to_zero=number == seed % 5)
        graph.output(mode, x.encode(format, rounding, key if mode == "stochastic" else None))
    feeds = {"x": hard_cases(format), "codes": np.arange(2**format.bits, dtype=np.uint8)}
    found = assert_exact(
        graph, feeds, targets=["host", RUNNABLE_TARGETS[1 + seed // 3 % (len(RUNNABLE_TARGETS) - 1)]], threads=[1]
    )
    assert_same_bits(found["values"], np.float32(format.values))
    # No other value lies nearer than the one that was chosen.
    finite = np.array([value for value in format.values if np.isfinite(value)])
    inside = abs(feeds["x"]) <= abs(finite).max()
    distances = abs(feeds["x"][inside, None] - finite)
    chosen = np.array(format.values)[found["nearest-even"].view(np.uint8)[inside]]
    assert (abs(feeds["x"][inside] - chosen) == distances.min(1)).all()
    assert find_format(format.name) == format == pickle.loads(pickle.dumps(format))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*overflowed")
@pytest.mark.parametrize("seed", SEEDS)
def test_matmuls_in_any_format_and_accumulator_are_exact_and_survive_files(seed, tmp_path):
    rng, format = np.random.default_rng([seed, 1]), random_format(seed)
    other = [random_format(seed + 100), HIF8, E4M3, INT8, "uint4", "mxfp4"][rng.integers(6)]
    block = [None, (32, 1), (20, 3)][rng.integers(3)]
    weights = Quantizer(format, block, "e8m0" if rng.random() < 0.3 else "f32")
    summation = Summation(random_accumulator(seed // 3 + seed), ["auto", None, 40][rng.integers(3)])
    source, target = matmul_model(normal(150, [70, 16, 128][seed // 3 % 3])), rng.choice(RUNNABLE_TARGETS)
    feeds = [{"x": normal(rows, 150)} for rows in (1, 7)]
    for recipe in (Recipe(weights), Recipe(weights, other, summation)):
        with guard_pages(True):
            expected = assert_exact(source, *feeds, recipe=recipe, targets=[target], threads=[2])["y"]
    (tmp_path / "r.toml").write_text(tomli_w.dumps(to_table(recipe)))
    assert find_recipe(tmp_path / "r.toml") == recipe
    model = lowfp.compile(source, recipe, target=target)
    assert (report := model.verify(feeds[1])).ok, report
    model.save(tmp_path / "m.lowfp")
    model.save_ir(tmp_path / "m.mlir", "pack-weights")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(**feeds[1]), expected)
    assert_same_bits(lowfp.interpret(tmp_path / "m.mlir", feeds[1])["y"], expected)


def test_hif8s_values_are_one_taper():
    taper, x = TaperedFormat(HIF8_RUNS, infinity=True), hard_cases(HIF8)
    np.testing.assert_array_equal(np.sort(taper.values), np.sort(HIF8.values))
    for saturate in (True, False):
        ours, theirs = (lowfp.decode(lowfp.encode(x, each, "nearest-away", saturate), each) for each in (taper, HIF8))
        assert_same_bits(ours, theirs)


@pytest.mark.long
@pytest.mark.parametrize("target", [name for name in RUNNABLE_TARGETS if name.endswith("v3")])
def test_tapers_have_short_decoders_on_avx2(target):
    uniform = TaperedFormat({0: 0, 1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 4})
    source, feeds = matmul_model(normal(100, 130)), [{"x": normal(rows, 100)} for rows in (1, 9)]
    for taper in (uniform, TaperedFormat(HIF8_RUNS, infinity=True)):
        assert_exact(source, *feeds, recipe=Recipe(taper), targets=[target], threads=[1])
        assert "vpmaddubsw" in lowfp.compile(source, Recipe(taper), target=target).ir("asm")


def test_a_float_without_subnormals_is_gfloats():
    info = gfloat.FormatInfo(
        "x", 7, 4, bias=3, is_signed=True, domain=gfloat.Domain.Finite, has_nz=True, num_high_nans=0,
        has_subnormals=False, is_twos_complement=False,
    )  # fmt: skip
    format = FloatFormat(3, 3, "finite", subnormals=False)
    assert_same_bits(lowfp.decode(np.arange(128), format), gfloat.decode_ndarray(info, np.arange(128)).astype("f"))
    x = hard_cases(format)
    x = x[abs(x) >= format.smallest]
    assert_same_bits(
        lowfp.decode(lowfp.encode(x, format), format), gfloat.round_ndarray(info, x.astype("d"), sat=True).astype("f")
    )


def test_nf4_quantizes_as_the_paper_says():
    w = normal(8, 128)
    q, blocks = lowfp.quantize(w, NF4, block=(1, 64)), w.reshape(8, 2, 64)
    scaled = blocks / abs(blocks).max(2, keepdims=True)
    assert (q.codes == abs(scaled[..., None] - np.float32(NF4.values)).argmin(-1).reshape(8, 128)).all()
    assert q.nbytes == 8 * 64 + 8 * 2 * 4 and "index 0111" in lowfp_(["formats", "0.01", "--format", NF4.name])
    assert codec.encode(np.float32([np.nan]), NF4, Rounding(RoundingMode.NEAREST_EVEN)) == 7


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["mxfp6", "mxfp6+int8", Recipe("e3m2", "bf16", Summation("bf16-dot"))], ids=range(3))
def test_six_bit_formats_take_six_bits(recipe, tmp_path):
    source, feeds = matmul_model(normal(256, 192)), [{"x": normal(rows, 256)} for rows in (1, 9)]
    assert_exact(source, *feeds, recipe=recipe, targets=RUNNABLE_TARGETS[:3], threads=[1])
    model = lowfp.compile(source, recipe)
    model.save(tmp_path / "m.lowfp")
    scales = 192 * (4 if isinstance(recipe, Recipe) else 8)
    assert model.weight_bytes == 256 * 192 * 6 // 8 + scales > (tmp_path / "m.lowfp").stat().st_size - 3000
    assert_same_bits(lowfp.compile(source, recipe, page_bytes=1024)(**feeds[0]), model(**feeds[0]))
    assert lowfp.quantize(normal(4, 32), "mxfp6").nbytes == 4 * 24 + 4


@pytest.mark.parametrize("format", [FloatFormat(2, 1, "fn"), FloatFormat(3, 2, "fn")], ids=str)
def test_nan_is_found_in_packed_codes(format):
    with pytest.raises(LowfpError, match="holds NaN"):
        lowfp.compile(matmul_model(normal(32, 64) * 99), Recipe(Quantizer(format, scale=1.0, saturate=False)))


def test_recipe_files_define_formats_in_tables(tmp_path):
    text = "weights.format.values = [-1, 0, 0.5, 2]\nactivations.format = { runs = [[-2, 1], [1, 2]], bits = 6 }\n"
    (tmp_path / "r.toml").write_text(text + 'summation.accumulator = { bits = 20, overflow = "saturate" }')
    expected = Recipe(Codebook([-1, 0, 0.5, 2]), TaperedFormat({-2: 1, 1: 2}, 6), Summation("fixed20-saturate"))
    assert find_recipe(tmp_path / "r.toml") == expected


@pytest.mark.parametrize(
    ("attempt", "problem"),
    [
        (lambda: TaperedFormat({0: 6, 3: 1}), "before the run from 2.3"),
        (lambda: TaperedFormat({0: 0}), "the limit is"),
        (lambda: TaperedFormat([1, 2]), "runs maps exponents"),
        (lambda: TaperedFormat({}), "at least one run"),
        (lambda: TaperedFormat({0: 8}), "mantissa bits"),
        (lambda: TaperedFormat({0: 1}, 9), "bits must be"),
        (lambda: Codebook([1, 1.0]), "distinct"),
        (lambda: Codebook([1, np.nan]), "codebook"),
        (lambda: Codebook([1, np.inf]), "magnitudes"),
        (lambda: Codebook(["a", "b"]), "list of numbers"),
        (lambda: Codebook(range(257)), "2 to 256"),
        (lambda: find_format({"value": [1, 2]}), "has `values`"),
        (
            lambda: lowfp.compile(matmul_model(normal(8, 8)), Recipe(NF4, "bf16", Summation("bf16-dot"))),
            "bfloat16 holds",
        ),
    ],
)
def test_refusals(attempt, problem):
    with pytest.raises(LowfpError, match=problem):
        attempt()
