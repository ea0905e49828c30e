"""The suffix `+attn`, and the keys that attention leaves out."""

from itertools import pairwise

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_exact, assert_same_bits, normal, onnx_model, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Recipe
from lowfp_compiler.lm.feeds import LAGS, decoder_feeds
from lowfp_compiler.lm.generation.caches import Caches
from lowfp_compiler.lm.generation.session import feed_slot
from lowfp_compiler.recipes.recipe_file import find_recipe, from_table, to_table

IDS = np.random.default_rng(0).integers(0, 301, 420)
# Steps of every number of rows that has loops of its own, across the ends of words, blocks and spans.
CUTS = [0, 1, 3, 6, 10, 17, 25, 63, 64, 65, 127, 130, 290, 291, 420]
RECIPES = [None, "int8-block+int8+attn", "e4m3+bf16+attn", "e4m3+amx+attn", "e4m3+act+attn", Recipe(attention="int4")]


def small(kind, folder, **changes):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 512}
    return write_checkpoint(folder, *random_checkpoint(kind, **sizes | changes))


def attention_of(heads, rows, keys, size, between="p = Softmax(s)"):
    ports = f"float[{heads}, {rows}, {size}] q, float[{heads}, {keys}, {size}] k, float[{heads}, {keys}, {size}] v"
    body = f"t = Transpose<perm = [0, 2, 1]>(k) [scores] s = MatMul(q, t) {between} [mix] y = MatMul(p, v)"
    return onnx_model(f"({ports}) => (y) {{ {body} }}")


def operands(heads, rows, keys, size):
    q, k, v = (normal(heads, count, size, seed=seed) for seed, count in enumerate((rows, keys, keys)))
    return {"q": q / np.float32(size**0.5), "k": k, "v": v}


def ideal(q, k, v):
    weights = np.exp((scores := q.astype(np.float64) @ k.swapaxes(1, 2)) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: getattr(recipe, "attention", recipe))
@pytest.mark.parametrize(
    "kind, changes", [("llama", {"head_dim": 64}), ("mistral", {"sliding_window": 70, "head_dim": 18})]
)
def test_decoding_equals_prefill_and_the_interpreter(kind, changes, recipe, tmp_path):
    lm = lowfp.compile_lm(small(kind, tmp_path, **changes), recipe)
    session, logits = lm.session(), lm.logits(IDS)
    assert_same_bits(np.concatenate([session.feed(IDS[a:b]) for a, b in pairwise(CUTS)]), logits)
    assert_same_bits(lowfp.interpret(tmp_path, decoder_feeds(IDS[:300]), recipe)["logits"], logits[:300])
    assert any("skips masked keys" in kernel.plan for kernel in lm.model.profile(decoder_feeds(IDS[:2]), 1))


@pytest.mark.long
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("recipe", RECIPES[1:3])
def test_every_target_reads_the_same_cache(recipe, target, tmp_path):
    if not lowfp.codegen.targets.find_target(target).runs_here:
        pytest.skip(f"needs {target}")
    folder = small("llama", tmp_path, head_dim=64)
    session = lowfp.compile_lm(folder, recipe, target=target).session()
    found = np.concatenate([session.feed(IDS[:70]), session.feed(IDS[70:71])])
    assert_same_bits(found, lowfp.compile_lm(folder, recipe).logits(IDS[:71]))


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_no_key_is_read_that_a_query_cannot_see(recipe, tmp_path):
    """NaN would reach the result through a product with a weight of zero."""
    lm = lowfp.compile_lm(small("mistral", tmp_path, sliding_window=70, head_dim=18), recipe)
    decoder, lengths = lm.session().decoder, np.array([400, 20])
    caches = Caches(decoder.signature, 401, 2)
    for slot, length in enumerate(lengths):
        list(feed_slot(decoder, 1, caches, slot, 0, IDS[:length], keep=0))
    (values,) = (array for name, array in caches.arrays.items() if name.endswith(("values", "values scales")))
    values[0, :, :256] = values[1, :, 64:] = np.nan
    inputs = decoder_feeds(IDS[lengths], 400, caches.capacity, keep=1) | caches.arrays | {LAGS: 400 - lengths}
    assert_same_bits(decoder.run(inputs, 1)["logits"], lm.logits(IDS[:401])[lengths])


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "recipe", [None, Recipe(attention="int8"), Recipe(attention="bf16")], ids=["f32", "int8", "bf16"]
)
def test_a_value_that_overflows_reaches_only_the_queries_that_see_it(recipe, tmp_path):
    config, tensors = random_checkpoint(num_hidden_layers=1)
    table, values = tensors["model.embed_tokens.weight"], tensors["model.layers.0.self_attn.v_proj.weight"]
    table[:, 0], table[7, 0], values[0, 0] = 0, 100, 3e38
    lm, ids = lowfp.compile_lm(write_checkpoint(tmp_path, config, tensors), recipe), [1, 2, 3, 7, 4]
    logits = lm.logits(ids)
    assert np.isfinite(logits[:3]).all() and np.isnan(logits[3:]).all()
    assert_same_bits(logits[:3], lm.logits(ids[:3]))


@pytest.mark.long
@pytest.mark.parametrize("recipe, dtype", [("int8+int8+attn", np.uint8), ("e4m3+bf16+attn", np.uint16)])
def test_the_cache_is_in_the_activations_type(recipe, dtype, tmp_path):
    lm = lowfp.compile_lm(small("llama", tmp_path), recipe)
    arrays = Caches(lm.session().decoder.signature).arrays
    stored = [array for name, array in arrays.items() if name != LAGS and "scales" not in name]
    assert [array.itemsize for array in stored] == [np.dtype(dtype).itemsize] * 2
    lm.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.compile_lm(tmp_path / "m.lowfp").logits(IDS[:70]), lm.logits(IDS[:70]))


@pytest.mark.sweep
@pytest.mark.parametrize("format, error", [("int8", 0.02), ("bf16", 0.006), ("e4m3", 0.07)])
@pytest.mark.parametrize("rows, keys, size", [(150, 200, 64), (3, 1, 8), (1, 64, 24), (7, 700, 5)])
def test_an_encoder(rows, keys, size, format, error):
    source, feeds, recipe = attention_of(2, "m", "n", size), operands(2, rows, keys, size), Recipe(attention=format)
    for each in (source, attention_of(2, rows, keys, size)) if keys > 1 else (source,):
        assert_exact(each, feeds, recipe=recipe)
        model = lowfp.compile(each, recipe)
        assert "kernel attention" in model.ir("form-kernels")
        assert relative_error(model.run(feeds)["y"], ideal(**feeds)) < error


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_it_goes_with_fitted_weights(kind, tmp_path):
    folder, calibration = small(kind, tmp_path), [IDS[:200], IDS[200:]]
    wide = lowfp.compile_lm(folder).logits(IDS[:80])
    errors = [
        relative_error(
            lowfp.compile_lm(folder, f"int4+int8+fit{suffix}", calibration=calibration).logits(IDS[:80]), wide
        )
        for suffix in ("", "+attn")
    ]
    assert errors[1] < 1.15 * errors[0]


def test_a_long_flat_row_keeps_its_weights_beside_one_large_one():
    """Under one scale for the row, all the small weights would round to 0."""
    feeds = operands(1, 4, 4096, 32)
    feeds["q"] = np.full_like(feeds["q"], 0.01)
    feeds["k"][0, 0], feeds["v"][0, 1:] = 25, feeds["v"][0, 1:] + 3
    found = lowfp.compile(attention_of(1, 4, 4096, 32), Recipe(attention="int8")).run(feeds)["y"]
    assert relative_error(found, ideal(**feeds)) < 0.03


def test_the_rotation_spreads_a_channel_of_outliers():
    feeds = operands(2, 20, 100, 64)
    feeds["k"][..., 5] += 100
    feeds["q"][..., 5] /= 100
    found = lowfp.compile(attention_of(2, 20, 100, 64), Recipe(attention="int8")).run(feeds)["y"]
    assert relative_error(found, ideal(**feeds)) < 0.08


def test_an_exporters_mask_gives_weights_of_exactly_zero():
    source = attention_of(1, 3, 70, 16, "masked = Add(s, mask) p = Softmax(masked)")
    mask = np.where(np.arange(70) < 40, 0, np.finfo(np.float32).min).astype(np.float32)
    source.graph.initializer.extend(onnx_model("(float[1] x) => (y) { y = Neg(x) }", mask=mask).graph.initializer)
    model, feeds = lowfp.compile(source, Recipe(attention="int8")), operands(1, 3, 70, 16)
    changed = feeds | {"v": np.where(np.arange(70)[:, None] < 40, feeds["v"], np.float32(1e20))}
    assert_same_bits(model.run(changed)["y"], model.run(feeds)["y"])


def test_a_pattern_takes_its_attention_out():
    source, feeds = attention_of(2, 5, 9, 8), operands(2, 5, 9, 8)
    with pytest.warns(UserWarning, match="attn has no effect"):
        model = lowfp.compile(source, Recipe(attention="int8", layers=[Override(match="mix")]))
    assert_same_bits(model.run(feeds)["y"], lowfp.compile(source).run(feeds)["y"])


@pytest.mark.parametrize(
    "name, format", [("int8-block+int8+attn", "int8"), ("E4M3+attn+bf16", "bf16"), ("mxfp4+int8+fit+attn", "int8")]
)
def test_the_suffix_stands_for_a_key(name, format):
    recipe = find_recipe(name)
    assert recipe.attention == format and to_table(recipe)["attention"] == format
    assert from_table(to_table(recipe)) == recipe == from_table({"preset": name})
    assert from_table({"preset": name, "attention": "none"}) == find_recipe(name.replace("+attn", ""))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: find_recipe("e4m3+attn"), r"as in e4m3\+bf16\+attn"),
        (lambda: Recipe(attention="uint8"), "signed format"),
        (lambda: Recipe(attention="mxfp4"), "signed format"),
        (lambda: Recipe(attention="int8", kv_cache="e4m3"), "drop kv_cache"),
        (lambda: Recipe(embeddings=Recipe(attention="int8")), "move its attention"),
        (lambda: from_table({"layers": [{"match": "*", "preset": "int8+int8+attn"}]}), "for the whole recipe"),
        (lambda: lowfp.Trainer(attention_of(2, 5, 9, 8), recipe="int8+int8+attn"), "for inference"),
    ],
)
def test_what_is_refused(make, message):
    with pytest.raises(LowfpError, match=message):
        make()
