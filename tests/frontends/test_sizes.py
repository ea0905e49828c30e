"""A new size compiles nothing. Where it must, lowfp says so once, and keeps few variants."""

import re
import warnings

import numpy as np
import pytest
from helpers import assert_same_bits, lowfp_, normal, onnx_model, run_onnxruntime
from sizes import assert_general

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.driver import variants

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "pads": [0, 1, 0, 2], "start": 0, "step": 1}
CONSTANTS |= {"ratio": np.float32(0.7), "half": np.float32(0.5), "scales": np.float32([1, 0.7])}
FIRST = "first = Slice(x, zero, one, one)"
LENGTH = "n = Shape<start = 1>(x) length = Squeeze(n) real = Cast<to = 1>(length)"
CROPS = " ".join(f"c{n + 1} = Slice(c{n}, one, last, one)" for n in range(8))
GRAPHS = {
    "less the first column": f"{FIRST} y = Sub(x, first)",
    "a padded column less itself": f"{FIRST} padded = Pad(first, pads) y = Sub(padded, first)",
    "eight crops": f"c0 = Identity(x) {CROPS} y = Identity(c8)",
    "a size as a float": f"{LENGTH} root = Sqrt(real) y = Div(x, root)",
    "a range over a scaled size": f"""{LENGTH} scaled = Mul(real, ratio) count = Cast<to = 7>(scaled)
        range = Range(start, count, step) y = Gather<axis = 1>(x, range)""",
    "a float range": f"{LENGTH} range = Range(half, real, half) total = ReduceMax(x, one) y = Mul(total, range)",
    "a resize by a scale": 'y = Resize<mode = "linear">(x, "", scales)',
    "a resize to a computed size": f"""{LENGTH} grown = Add(n, two) halved = Div(grown, two)
        y = Resize<mode = "linear", axes = [1]>(x, "", "", halved)""",
}


def model_of(body, inputs="float[b, n] x"):
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b(?! =)", body)}
    return onnx_model(f"({inputs}) => (float[?, ?] y) {{ {body} }}", **used)


@pytest.mark.sweep
@pytest.mark.parametrize("name", GRAPHS)
def test_one_compile_serves_every_size(name, tmp_path):
    source = model_of(GRAPHS[name])
    feeds = [{"x": normal(1 + n % 3, n)} for n in (2, 3, 10, 16, 17, 30, 90)]
    loaded = assert_general(source.SerializeToString(), feeds, tmp_path)
    assert_same_bits(loaded(**feeds[-1]), lowfp.interpret(source, feeds[-1])["y"])
    loaded.export(tmp_path / "again.onnx")
    for each in feeds:
        np.testing.assert_allclose(run_onnxruntime(tmp_path / "again.onnx", each)[0], loaded(**each), 1e-5, 1e-6)


def test_an_empty_column_cannot_broadcast():
    model = lowfp.compile(model_of(GRAPHS["a padded column less itself"]))
    assert lowfp.compile(model_of(GRAPHS["less the first column"]))(normal(2, 0)).shape == (2, 0)
    with pytest.raises(LowfpError, match="empty axis"):
        model(normal(2, 0))


# The length of the shape is the result's rank.
BY_RANK = onnx_model("(float[6] x, int64[rank] shape) => (y) { z = Add(x, w) y = Reshape(z, shape) }", w=0 * normal(6))


def test_a_model_that_must_be_specialised_warns_once_and_keeps_few_variants(monkeypatch, tmp_path):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    with pytest.warns(UserWarning, match="compiled anew for each shape.*rank") as caught:
        model = lowfp.compile(BY_RANK)
        for shape in ([6], [2, 3], [3, 1, 2], [3, 2]):
            assert_same_bits(model(normal(6), shape), normal(6).reshape(shape))
    assert len(caught) == 1
    assert [each.executable.signature.outputs[0].spec.rank for each in model._graph.variants._special.values()] == [
        3,
        2,
    ]
    with pytest.raises(LowfpError, match="no one graph"):
        model.save(tmp_path / "m.lowfp")


def test_variants_are_bounded_by_their_bytes(monkeypatch):
    monkeypatch.setattr(variants, "MOST_HELD_BYTES", 1)
    with pytest.warns(UserWarning, match="compiled anew"):
        model = lowfp.compile(BY_RANK)
    for shape in ([6], [2, 3], [3, 1, 2]):
        model(normal(6), shape)
    assert len(model._graph.variants._special) == 1


# Which branch is taken depends on the batch, and so does the result's rank.
BRANCHING = model_of("""b = Shape<end = 1>(x) is_one = Equal(b, one)
    y = If(is_one) <then_branch = a () => (float[?, ?] p) { p = Neg(x) },
                    else_branch = c () => (float[?, ?, ?] q) { r = Abs(x) q = Unsqueeze(r, one) }>""")


def test_sizes_fix_dimensions_so_that_the_model_saves(tmp_path):
    with pytest.warns(UserWarning, match="sizes="):
        lowfp.compile(BRANCHING)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lowfp.compile(BRANCHING, sizes={"b": 1}).save(tmp_path / "m.lowfp")
    (tmp_path / "m.onnx").write_bytes(BRANCHING.SerializeToString())
    lowfp_(["compile", tmp_path / "m.onnx", "--size", "b=2", "-o", tmp_path / "two.lowfp"])
    for n in (3, 5):
        assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(normal(1, n)), -normal(1, n))
        assert_same_bits(lowfp.load(tmp_path / "two.lowfp")(normal(2, n)), abs(normal(2, n))[:, None])
    with pytest.raises(LowfpError, match="must have shape"):
        lowfp.load(tmp_path / "m.lowfp")(normal(2, 3))


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [({"bb": 1}, "dimension 'bb'"), ({"b": -1}, "the size b"), ({"b": 1.5}, "the size b"), ([1], "sizes maps")],
)
def test_bad_sizes_are_refused(sizes, problem):
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile(BRANCHING, sizes=sizes)
