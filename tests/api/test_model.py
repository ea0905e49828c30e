"""The compiled model: calls, shapes, threads, the cache, and bad input."""

import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import assert_exact, assert_same_bits, matmul_model, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.codegen import native


@pytest.fixture(scope="module")
def model():
    return lowfp.compile(mlp(), "e4m3", threads=2)


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(native, "emit_objects", lambda *_: pytest.fail("something was compiled"))


def test_calls_by_position_and_name():
    graph = "(float[n] a, float[n] b) => (float[n] z, float[n] d, float[n] a) { d = Sub(a, b) z = Identity(d) }"
    model, a = lowfp.compile(onnx_model(graph)), np.float32([3, 4])
    assert list(model.run({"b": [1, 1], "a": a})) == ["z", "d", "a"]
    z, d, same = model(a, b=[1, 1])
    assert z.tolist() == d.tolist() == [2, 3] and same.tolist() == [3, 4]
    assert not np.shares_memory(z, d) and not np.shares_memory(same, a)


def test_the_caller_owns_the_outputs(model):
    first = model(normal(3, 200))
    kept = first.copy()
    model(normal(3, 200, seed=1))
    assert first.flags.writeable and (first == kept).all()


def test_a_new_shape_compiles_nothing(model, monkeypatch):
    forbid_compiling(monkeypatch)
    assert [model(normal(rows, 200)).shape[0] for rows in (1, 0, 333)] == [1, 0, 333]


def test_a_symbolic_axis_that_turns_out_to_broadcast():
    source = onnx_model("(float[n, 2] a, float[m, 2] b) => (float[n, 2] y) { [sum] y = Add(a, b) }")
    assert_exact(source, {"a": normal(3, 2), "b": normal(3, 2)}, {"a": normal(1, 2), "b": normal(3, 2)})
    with pytest.raises(LowfpError, match=r"'sum'.*m = 3, n = 2"):
        lowfp.compile(source)(normal(2, 2), normal(3, 2))


def test_a_cache_hit_compiles_nothing_and_still_shows_the_ir(empty_cache, monkeypatch):
    cold = lowfp.compile(mlp(), "e4m3", threads=1)
    forbid_compiling(monkeypatch)
    warm = lowfp.compile(mlp(), "e4m3", threads=1)
    assert warm.compilation.from_cache and not cold.compilation.from_cache
    assert_same_bits(warm(normal(2, 200)), cold(normal(2, 200)))
    assert warm.ir("fuse-scales") == cold.ir("fuse-scales") and warm.verify().ok


def test_the_cache_is_keyed_on_content(empty_cache, tmp_path):
    path, x = tmp_path / "m.onnx", np.ones((1, 2), np.float32)
    for value, recipe, expected in ((1, None, 2), (1.3, None, 2.6), (1.3, "mxfp4", 3)):
        onnx.save(matmul_model(np.full((2, 1), value, np.float32)), path)
        assert lowfp.compile(path, recipe)(x) == np.float32(expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b[:-9] + b"\x55" + b[-8:],
        lambda b: b[:900] + b"??" + b[902:],
    ],
)
def test_a_damaged_entry_is_a_miss(empty_cache, damage):
    expected = lowfp.compile(mlp(8, 8, 8))(normal(2, 8))
    (entry,) = empty_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    again = lowfp.compile(mlp(8, 8, 8))
    assert not again.compilation.from_cache
    assert_same_bits(again(normal(2, 8)), expected)


def test_an_unusable_cache_folder_is_no_error(empty_cache):
    empty_cache.write_text("a file is in the way")
    assert lowfp.compile(mlp(8, 8, 8))(normal(2, 8)).shape == (2, 8)


def test_the_cache_keeps_to_its_limit(empty_cache, monkeypatch):
    monkeypatch.setenv("LOWFP_CACHE_GB", "0.0003")
    for seed in range(3):
        lowfp.compile(matmul_model(normal(200, 128, seed=seed)))
    assert len(list(empty_cache.iterdir())) == 2


def test_a_model_outlives_its_file(tmp_path):
    folder = tmp_path / "é and space"
    folder.mkdir()
    onnx.save(mlp(), folder / "m.onnx")
    model = lowfp.compile(folder / "m.onnx", "e4m3")
    shutil.rmtree(folder)
    assert model.verify().ok


@pytest.mark.parametrize(
    "feeds, message",
    [
        ({}, r"input 'x' is missing.*float32\[rows, 200\]"),
        ({"x": normal(1, 200), "z": 1}, "unknown input 'z'"),
        ({"x": normal(2, 199)}, r"'x' must have shape \[rows, 200\].*not \[2, 199\]"),
        ({"x": normal(200)}, "'x' must have shape"),
        ({"x": np.ones((1, 200), np.int64)}, "'x' must be float32, not int64"),
        ({"x": np.full((1, 200), 1e300)}, "too large"),
        ({"x": "text"}, "'x' must be float32"),
        ({"x": None}, "'x' must be float32"),
        ([normal(1, 200)], "as a dict"),
    ],
)
def test_bad_feeds(model, feeds, message):
    for run in (model.run, model.verify, lambda feeds: lowfp.interpret(mlp(), feeds)):
        with pytest.raises(LowfpError, match=message):
            run(feeds)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
def test_an_index_out_of_range(index, axis):
    source = onnx_model(
        f"(int64[n] ids) => (float[?, ?] y) {{ [lookup] y = Gather<axis = {axis}>(table, ids) }}", table=normal(5, 5)
    )
    model = lowfp.compile(source)
    for run in (model.run, lambda feeds: lowfp.interpret(source, feeds)):
        with pytest.raises(LowfpError, match=f"'lookup': index {index} is out of range for an axis of size 5"):
            run({"ids": [0, -5, index, 4]})
    assert_same_bits(model([-1, 0]), normal(5, 5).take([-1, 0], axis))


@pytest.mark.parametrize("recipe, value", [(None, np.nan), ("e4m3", -np.nan), ("hif8", np.inf), ("mxfp4", -np.inf)])
def test_a_weight_that_is_not_a_number(recipe, value):
    weights = normal(8, 8)
    weights[3, 4] = value
    with pytest.raises(LowfpError, match="'fc': the weight 'w' holds NaN"):
        lowfp.compile(matmul_model(weights), recipe)


@pytest.mark.parametrize(
    "nodes", ["w = DequantizeLinear(codes, s)", "q = Cast<to = 17, saturate = 0>(large) w = Cast<to = 1>(q)"]
)
def test_a_nan_code_in_packed_weights(nodes):
    weights = {
        "codes": np.full((2, 2), np.nan, ml_dtypes.float8_e4m3fn),
        "s": np.float32(1),
        "large": np.full((2, 2), 500, np.float32),
    }
    with pytest.raises(LowfpError, match=r"'fc'.*holds NaN"):
        lowfp.compile(onnx_model(f"(float[1, 2] x) => (float[1, 2] y) {{ {nodes} [fc] y = MatMul(x, w) }}", **weights))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"recipe": "e4m3-blok"}, "unknown recipe 'e4m3-blok' .did you mean 'e4m3-block'"),
        ({"recipe": "absent.toml"}, "cannot read the recipe absent.toml"),
        ({"recipe": 3}, "a recipe is"),
        ({"threads": 0}, "threads must be"),
        ({"target": "gpu"}, "unknown target"),
        ({"calibration": {"x": 1}}, "iterable of feeds"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(LowfpError, match=message):
        lowfp.compile(mlp(), **options)


@pytest.mark.parametrize("name", ["m.onnx", "m.mlir", "m.lowfp"])
@pytest.mark.parametrize(
    "content",
    [None, b"", b"\xff\xfe not a model", mlp().SerializeToString()[:5000]],
    ids=["absent", "empty", "junk", "cut"],
)
def test_broken_files(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(LowfpError):
        lowfp.compile(tmp_path / name)


def test_code_for_another_cpu_is_never_run():
    other = "x86-64-v3" if lowfp.compile(mlp(8, 8, 8)).compilation.target.is_arm else "aarch64"
    with pytest.raises(LowfpError, match=f"cannot run {other}"):
        lowfp.compile(mlp(8, 8, 8), target=other)(normal(1, 8))
