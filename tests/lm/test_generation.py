"""A checkpoint's generation settings, and the end of its context."""

import json
from copy import copy

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.lm.generation.sampling import Sampler

PROMPT = [5, 9, 5, 200]


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    checkpoint = random_checkpoint(num_hidden_layers=1, max_position_embeddings=40, tie_word_embeddings=True)
    return lowfp.compile_lm(write_checkpoint(tmp_path_factory.mktemp("lm"), *checkpoint))


def configured(lm, **keys):
    model = copy(lm.model)
    model.texts = lm.model.texts | {"generation_config.json": json.dumps(keys)}
    return lowfp.LanguageModel(model)


@pytest.mark.long
def test_the_repetition_penalty_applies_unless_an_argument_overrides_it(lm):
    tokens = list(PROMPT)
    for _ in range(20):
        logits = lm.logits(tokens)[-1]
        logits[tokens] = np.where(logits[tokens] < 0, logits[tokens] * 1.3, logits[tokens] / 1.3)
        tokens.append(int(logits.argmax()))
    penalized, plain = configured(lm, repetition_penalty=1.3), list(lm.generate(PROMPT, 20, stop=()))
    assert list(penalized.generate(PROMPT, 20)) == tokens[len(PROMPT) :] != plain
    assert list(penalized.generate(PROMPT, 20, repetition_penalty=1)) == plain


def test_sampling_takes_the_checkpoints_cuts(lm):
    greedy, narrow = list(lm.generate(PROMPT, 20, stop=())), configured(lm, top_k=1)
    assert list(narrow.generate(PROMPT, 20, temperature=9, seed=0)) == greedy
    assert list(narrow.generate(PROMPT, 20, temperature=9, top_k=0, seed=0)) != greedy
    sampler = Sampler(1, None, 1, seed=0, min_p=0.5)
    assert {sampler.pick(np.log(np.float32([0.2, 0.5, 0.3]))) for _ in range(100)} == {1, 2}


@pytest.mark.parametrize("keys", [{"num_beams": 4}, {"stop_strings": ["a"]}, {"sequence_bias": [[[1], 2.0]]}])
def test_a_setting_that_is_not_supported_is_refused_by_name(lm, keys):
    with pytest.raises(LowfpError, match=next(iter(keys))):
        configured(lm, **keys).generate(PROMPT)


def test_a_setting_that_changes_nothing_is_accepted(lm):
    idle = configured(lm, num_beams=1, typical_p=0.5, do_sample=True, use_cache=False, stop_strings=None)
    assert list(idle.generate(PROMPT, 5)) == list(lm.generate(PROMPT, 5, stop=()))
    with pytest.raises(LowfpError, match="typical_p"):
        idle.generate(PROMPT, temperature=1)


@pytest.mark.parametrize("keys", [{"eos_token_id": None}, {}])
def test_the_end_token_of_the_config_ends_generation(lm, keys):
    plain = list(lm.generate(PROMPT, 5, stop=()))
    ending = configured(lm, **keys)
    ending.model.texts["config.json"] = json.dumps(
        json.loads(lm.model.texts["config.json"]) | {"eos_token_id": plain[0]}
    )
    assert ending.end_tokens == {plain[0]} and list(ending.generate(PROMPT, 5)) == []


@pytest.mark.parametrize("prompt", ["Hello", ["Hello"], [{"role": "user", "content": "Hello"}]])
def test_text_in_place_of_ids_names_the_remedy(lm, prompt):
    for call in (lm.generate, lm.logits, lambda prompt: lm.generate_many([prompt])):
        with pytest.raises(LowfpError, match=r"lm\.text\.chat"):
            call(prompt)


def test_generation_ends_when_the_context_is_full(lm):
    """Five tokens fill the context, and a sixth comes from the last of them."""
    assert len(list(lm.generate([7] * 35, 64, stop=()))) == 6
