"""A real model from the hub."""

import numpy as np
import pytest
from helpers import assert_same_bits, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler.files.hub import find_file

pytestmark = pytest.mark.hub
REPOSITORY = "hf:Xenova/all-MiniLM-L6-v2"
SENTENCES = ["The cat sat on the mat.", "Eight-bit floats halve the memory that a model's weights take.", "It rained."]


@pytest.fixture(scope="module")
def feeds(from_hub):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(from_hub(find_file, f"{REPOSITORY}/tokenizer.json"))).compile()
    ids = np.zeros((len(SENTENCES), 19), np.int64)
    for row, sentence in zip(ids, SENTENCES, strict=True):
        tokens = list(tokenizer.encode(sentence).ids)[:19]
        row[: len(tokens)] = tokens
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


@pytest.fixture(scope="module")
def reference(from_hub, feeds):
    return run_onnxruntime(from_hub(find_file, f"{REPOSITORY}/onnx/model.onnx"), feeds)[0]


def cosines(found, expected, feeds):
    a, b = ((states * feeds["attention_mask"][..., None]).sum(1) for states in (found, expected))
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_with_no_recipe_it_matches_onnxruntime(feeds, reference):
    model = lowfp.compile(f"{REPOSITORY}/onnx/model.onnx")
    assert np.abs(model(**feeds) - reference).max() < 1e-4
    with pytest.raises(lowfp.LowfpError, match="sequence_length = 513"):
        model(**model.sample_inputs() | dict.fromkeys(feeds, np.zeros((1, 513), np.int64)))


def test_e4m3_keeps_the_embeddings_and_verifies(feeds, reference):
    model = lowfp.compile(f"{REPOSITORY}/onnx/model.onnx", "e4m3")
    assert cosines(model(**feeds), reference, feeds).min() >= 0.995
    assert model.verify(feeds).ok
    short = {name: array[2:, :5] for name, array in feeds.items()}
    assert_same_bits(
        model(**short), lowfp.interpret(f"{REPOSITORY}/onnx/model.onnx", short, "e4m3")["last_hidden_state"]
    )


def test_the_int8_export_runs(from_hub, feeds, reference):
    model = lowfp.compile(from_hub(find_file, f"{REPOSITORY}/onnx/model_quantized.onnx"))
    assert cosines(model(**feeds), reference, feeds).min() >= 0.98
    assert model.verify(feeds).ok


def test_an_export_with_narrow_activations_differs_as_another_order_of_summation_does(from_hub, tmp_path):
    """A flipped rounding is a rare event, so this takes enough tokens for every sentence to have some."""
    source, ids = (
        from_hub(find_file, f"{REPOSITORY}/onnx/model.onnx"),
        np.random.default_rng(0).integers(1000, 30000, (4, 128)),
    )
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    reference = run_onnxruntime(source, feeds)[0]
    model = lowfp.compile(source, "e4m3+act")
    model.export(tmp_path / "m.onnx")
    ours, theirs = model(**feeds), run_onnxruntime(tmp_path / "m.onnx", feeds)[0]
    reordered = lowfp.compile(source, lowfp.Recipe("e4m3", "e4m3", lowfp.Summation("f32", promote_every=32)))(**feeds)
    differences = relative_error(theirs, ours), relative_error(reordered, ours)
    errors = relative_error(theirs, reference), relative_error(ours, reference)
    print(f"onnxruntime and another order differ by {differences}; from float32, theirs and ours by {errors}")
    assert differences[0] < 2 * differences[1] and errors[0] == pytest.approx(errors[1], rel=0.1)
