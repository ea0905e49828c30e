"""Drafts change how many calls a generation takes, and nothing else."""

import json
import random
from copy import copy

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from click.testing import CliRunner
from helpers import assert_same_bits
from tokenizers_by_hand import as_texts, byte_level

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.cli.main import main
from lowfp_compiler.lm.generation import drafts, session
from lowfp_compiler.recipes.presets import PRESETS

CONTEXT = 120


def checkpoint(folder, **changes):
    settings = {"max_position_embeddings": CONTEXT, "sliding_window": 30, "num_hidden_layers": 1} | changes
    return write_checkpoint(folder, *random_checkpoint("mistral", **settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoint(tmp_path_factory.mktemp("lm"))
    for name, text in as_texts(tokenizer=byte_level()).items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return lowfp.compile_lm(folder)


@pytest.fixture(scope="module")
def narrow(folder):
    return lowfp.compile_lm(folder, "int8-block+int8+attn")


@pytest.fixture
def calls(lm, monkeypatch):
    """The number of tokens in each call of `lm`."""
    counts, feed = [], session.feed_slot

    def counted(decoder, threads, caches, slot, past, ids, *, keep):
        counts.extend([len(ids)] if decoder is lm.model.executable else [])
        return feed(decoder, threads, caches, slot, past, ids, keep=keep)

    monkeypatch.setattr(session, "feed_slot", counted)
    return counts


@pytest.fixture
def free_guesses(monkeypatch):
    """These models are too small for a draft to be worth its cost."""
    monkeypatch.setattr(drafts.HitRate, "best_count", lambda self, cost: random.randint(0, drafts.MOST_GUESSES))
    random.seed(0)


def test_no_draft_changes_a_token(lm, narrow, calls, free_guesses):
    rng, generated = random.Random(0), 0
    for _ in range(40):
        model, other = rng.sample([lm, narrow], 2)
        prompt = rng.choices(range(rng.choice([3, 301])), k=rng.choice([1, 5, 40, CONTEXT - 9, CONTEXT]))
        options = {
            "max_new_tokens": rng.choice([1, 2, 30, 200]),
            "stop": rng.sample(range(301), rng.choice([0, 8])),
            "temperature": rng.choice([0, 0, 0.05, 1]),
            "top_k": rng.choice([0, 2]),
            "top_p": rng.choice([1, 0.5]),
            "repetition_penalty": rng.choice([1, 0.5, 1.3]),
            "seed": rng.randrange(100),
        }
        expected = list(model.generate(prompt, draft=None, **options))
        for draft in ("auto", "lookup", other, model):
            assert list(model.generate(prompt, draft=draft, **options)) == expected, (prompt, options, draft)
        generated += len(expected)
    assert generated > 300 and set(calls) >= set(range(1, drafts.MOST_GUESSES + 2))


def test_lookup_takes_few_calls_for_text_that_repeats(lm, calls):
    tokens = list(lm.generate([5, 6, 7], 100, (), repetition_penalty=0.01))
    assert len(tokens) == 100 and len(calls) < 60 and max(calls) == drafts.MOST_GUESSES + 1


def test_a_draft_with_the_same_random_numbers_guesses_sampled_tokens(lm, narrow, calls, free_guesses):
    list(lm.generate([1, 2], 100, (), temperature=1, top_k=3, seed=0, draft=narrow))
    assert len(calls) < 45


def test_guesses_that_fail_become_rare():
    rate, guessed = drafts.HitRate(drafts.MODEL_HIT_RATE), []
    for _ in range(200):
        guessed.append(rate.best_count(0.3))
        rate.record(guessed[-1], held=0)
    assert guessed[0] > 1 and 0 < sum(guessed[100:]) <= 20
    for _ in range(30):
        rate.record(count := rate.best_count(0.3), held=count)
    assert count >= 3


@pytest.mark.parametrize("taken", [1, 2, 5, 11, 40])
def test_a_session_is_left_as_without_a_draft(lm, taken, free_guesses):
    found = []
    for draft in (None, lm):
        own = lm.session()
        tokens = lm.generate([1, 2, 3], 40, (), session=own, draft=draft)
        assert all(next(tokens) >= 0 for _ in range(taken)) and own.length == 2 + taken
        found.append(own.feed([9, 8]))
    assert_same_bits(*found)


def test_a_session_that_is_used_between_two_guessed_tokens_is_an_error(lm, calls, free_guesses):
    own = lm.session()
    tokens = lm.generate([5] * 20, 40, (), session=own, draft=lm)
    while calls[-1:] in ([], [1], [20]):
        next(tokens)
    own.feed([1])
    with pytest.raises(LowfpError, match="session was used meanwhile"):
        next(tokens)


@pytest.mark.long
def test_a_draft_with_a_shorter_context_or_another_vocabulary(lm, tmp_path, free_guesses):
    short = lowfp.compile_lm(checkpoint(tmp_path / "short", max_position_embeddings=40))
    assert list(lm.generate([1], 80, (), draft=short)) == list(lm.generate([1], 80, (), draft=None))
    config, tensors = random_checkpoint(num_hidden_layers=1)
    tensors = {name: array[:200] if len(array) == 301 else array for name, array in tensors.items()}
    other = lowfp.compile_lm(write_checkpoint(tmp_path / "other", config | {"vocab_size": 200}, tensors))
    with pytest.raises(LowfpError, match="its own has 200 tokens, and the model's 301"):
        lm.generate([1], draft=other)


def test_a_recipe_that_ties_rows_takes_no_draft(lm, calls):
    model = copy(lm.model)
    model.recipe = PRESETS["nvfp4+act"]
    tied = lowfp.LanguageModel(model)
    assert len(list(tied.generate([5] * 20, 9, (), repetition_penalty=0.01))) == len(calls) == 9
    for draft in ("lookup", lm):
        with pytest.raises(LowfpError, match="not batch-invariant"):
            tied.generate([1], draft=draft)


@pytest.mark.parametrize("draft", ["look up", 3, True, np.zeros(2)])
def test_an_unknown_draft_is_refused(lm, draft):
    with pytest.raises(LowfpError, match="draft"):
        lm.generate([1], draft=draft)


@pytest.mark.long
def test_the_option(lm, narrow, folder, tmp_path):
    narrow.save(saved := tmp_path / "draft.lowfp")
    expected = list(lm.generate(lm.text.encode("abab"), 12, draft=None))
    for draft in ("none", "Lookup", "int8-block+int8+attn", str(saved), str(folder)):
        arguments = ["generate", str(folder), "abab", "--max-new-tokens", "12", "--json", "--draft", draft]
        assert json.loads(CliRunner().invoke(main, arguments).stdout)["token_ids"] == expected
    assert "unknown recipe" in CliRunner().invoke(main, [*arguments[:-1], "nonsense"]).output
