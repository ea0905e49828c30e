"""Several sequences in one call, sessions that are rewound, and conversations."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy
from pathlib import Path

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from click.testing import CliRunner
from helpers import assert_same_bits, normal
from tokenizers_by_hand import as_texts, byte_level

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Quantizer, Recipe
from lowfp_compiler.cli.main import main
from lowfp_compiler.lm.feeds import LAGS, decoder_feeds
from lowfp_compiler.lm.generation.caches import Caches
from lowfp_compiler.lm.generation.session import feed_slot
from lowfp_compiler.lm.independence import is_batch_invariant
from lowfp_compiler.recipes.presets import PRESETS

IDS = np.random.default_rng(0).integers(0, 301, 300)
# The caches grow while the second runs, and the last two end with the context.
PROMPTS = [IDS[:3], IDS[10:278], IDS[40:41], IDS[5:135], IDS[7:20], IDS[:295], IDS]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checkpoint = random_checkpoint("mistral", max_position_embeddings=300, sliding_window=30)
    folder = write_checkpoint(tmp_path_factory.mktemp("lm"), *checkpoint)
    for name, text in as_texts(tokenizer=byte_level(), tokenizer_config={"chat_template": TEMPLATE}).items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return lowfp.compile_lm(folder)


def assert_as_alone(lm, prompts, batch_size=16, **options):
    """Returns the indices in the order that their tokens came."""
    pairs = list(lm.generate_many(prompts, batch_size=batch_size, **options))
    for index, prompt in enumerate(prompts):
        assert [token for at, token in pairs if at == index] == list(lm.generate(prompt, **options)), index
    return [index for index, _ in pairs]


@pytest.mark.long
@pytest.mark.parametrize("batch_size", [1, 3, 16])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1, "top_k": 50, "seed": 5, "repetition_penalty": 1.2}], ids=str
)
def test_each_prompt_gets_the_tokens_that_it_gets_alone(lm, batch_size, options):
    order = assert_as_alone(lm, PROMPTS, batch_size, max_new_tokens=24, stop=range(15), **options)
    assert len(set(np.bincount(order))) > 2 and (order == sorted(order)) == (batch_size == 1)


def test_a_call_for_several_sequences_gives_each_its_own_bits(lm):
    decoder, lengths = lm.session().decoder, np.array([200, 1, 170, 16])
    caches = Caches(decoder.signature, 202, len(lengths))
    for slot, length in enumerate(lengths):
        list(feed_slot(decoder, 1, caches, slot, 0, IDS[:length], keep=0))
    places = (lengths[:, None] + [0, 1]).ravel()
    inputs = decoder_feeds(IDS[places], 200, caches.capacity, keep=2) | caches.arrays | {LAGS: 200 - lengths}
    assert_same_bits(decoder.run(inputs, 2)["logits"], lm.logits(IDS[:202])[places])


@pytest.mark.parametrize(
    "recipe, is_tied",
    [
        (Recipe("e4m3", Quantizer("e4m3", (None, None))), True),
        (Recipe("e4m3", Quantizer("e4m3", (4, 32))), True),
        (Recipe("e4m3", Quantizer("e4m3", scaling="delayed")), True),
        (Recipe(embeddings=Recipe("e4m3", Quantizer("e4m3", rounding="stochastic"))), True),
        (Recipe(layers=[Override("e4m3", "nvfp4", match="*up_proj")]), True),
        (Recipe(layers=[Override("e4m3", match="model.layers.1.*")]), True),
        (Recipe("e4m3", Quantizer("e4m3", (1, 96)), kv_cache="e4m3"), True),
        (Recipe("e4m3", Quantizer("e4m3", (1, 96))), False),
        (Recipe("e4m3", layers=[Override(match="model.layers.1.*")]), False),
        (Recipe("e4m3", Quantizer("e4m3", scale=0.1), kv_cache="e4m3"), False),
    ],
)
def test_which_recipes_tie_rows(recipe, is_tied):
    assert is_batch_invariant(recipe, layers=2) != is_tied


def test_one_preset_ties_rows():
    assert [name for name, recipe in PRESETS.items() if not is_batch_invariant(recipe, layers=2)] == ["nvfp4+act"]


def test_a_recipe_that_ties_rows_takes_one_sequence_a_call(lm):
    model = copy(lm.model)
    model.recipe = PRESETS["nvfp4+act"]
    assert assert_as_alone(lowfp.LanguageModel(model), PROMPTS[:2], max_new_tokens=2, stop=()) == [0, 0, 1, 1]


@pytest.mark.long
def test_a_released_graph_takes_one_sequence_a_call():
    lm = lowfp.compile_lm(Path(__file__).parents[1] / "fixtures/0.1.0/language-model.lowfp")
    assert assert_as_alone(lm, [[1, 2, 3], [4]], max_new_tokens=2, stop=()) == [0, 0, 1, 1]


def test_nothing_to_generate(lm):
    assert list(lm.generate_many([])) == list(lm.generate_many(iter(PROMPTS), 0)) == []


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        ([[1], []], {}, "at least one token"),
        ([[1], [301]], {}, "outside the vocabulary"),
        ([1, 2], {}, "one sequence"),
        ("hello", {}, "list of sequences"),
        ([[1]], {"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_prompts_are_refused_before_the_first_token(lm, prompts, options, message):
    with pytest.raises(LowfpError, match=message):
        lm.generate_many(prompts, **options)


def test_a_session_keeps_what_the_next_prompt_shares(lm):
    session = lm.session()
    for prompt in (IDS[:200], IDS[:200], IDS[:220], [*IDS[:9], 0, 0], [1]):
        assert list(lm.generate(prompt, 5, (), session=session)) == list(lm.generate(prompt, 5, ()))
    session.rewind([])
    session.feed(IDS[:20])
    session.rewind([*IDS[:7], 0, *IDS[8:30]])
    assert session.length == 7
    with pytest.raises(LowfpError, match="this model's session"):
        lm.generate([1], session=object())


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda lm, session: next(lm.generate(IDS[20:26], session=session, stop=())),
        lambda lm, session: session.feed([1, 2, 3]),
        lambda lm, session: session.rewind(IDS[:2]),
    ],
)
def test_a_generation_whose_session_was_used_is_an_error(lm, meanwhile):
    session, expected = lm.session(), list(lm.generate(IDS[:6], 4, ()))
    tokens = lm.generate(IDS[:6], 4, (), session=session)
    assert next(tokens) == expected[0]
    meanwhile(lm, copy(session))
    assert next(tokens) == expected[1]
    meanwhile(lm, session)
    with pytest.raises(LowfpError, match="session was used meanwhile"):
        next(tokens)
    assert list(lm.generate(IDS[:6], 4, (), session=session)) == expected


@pytest.mark.parametrize("duplicate", [copy, deepcopy])
def test_a_copy_of_a_session_is_independent(lm, duplicate):
    session = lm.session()
    session.feed(IDS[:5])
    twin = duplicate(session)
    session.feed(IDS[5:8])
    twin.feed(IDS[20:23])
    assert_same_bits(session.feed(IDS[8:9]), lm.logits(IDS[:9])[-1:])
    prompt = [*IDS[:5], *IDS[20:24]]
    assert list(lm.generate(prompt, 3, (), session=twin)) == list(lm.generate(prompt, 3, ()))
    with pytest.raises(LowfpError, match="pickled"):
        pickle.dumps(session)


def test_threads_take_turns_at_a_session(lm):
    session = lm.session()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(session.feed, [[7, 8]] * 20))
    assert_same_bits(session.feed([9]), lm.logits([7, 8] * 20 + [9])[-1:])


def test_a_conversation(lm, folder):
    arguments = ["generate", str(folder), "ok", "--chat", "--system", "Be brief.", "--max-new-tokens", "4", "--json"]
    result = CliRunner().invoke(main, arguments, input="12\n\nand so\n", catch_exceptions=False)
    answers = json.loads(f"[{result.stdout}]".replace("}\n{", "},{"))
    messages, earlier = [{"role": "system", "content": "Be brief."}], 0
    for turn, answer in zip(["ok", "12", "and so"], answers, strict=True):
        messages.append({"role": "user", "content": turn})
        ids = lm.text.chat(messages)
        assert answer["token_ids"] == list(lm.generate(ids, 4)) and 0 < answer["prompt_tokens"] <= len(ids) - earlier
        messages.append({"role": "assistant", "content": answer["text"]})
        earlier = len(ids)


def test_only_a_raw_prompt_spells_control_tokens(lm, folder, tmp_path):
    plain = shutil.copytree(folder, tmp_path / "plain", ignore=shutil.ignore_patterns("tokenizer_config.json"))
    for arguments, count in [([folder], len("user: <|endoftext|>\nassistant:")), ([plain], 13), ([folder, "--raw"], 1)]:
        result = CliRunner().invoke(
            main, ["generate", *map(str, arguments), "<|endoftext|>", "--max-new-tokens=1", "--json"]
        )
        assert json.loads(result.stdout)["prompt_tokens"] == count


def test_what_a_conversation_needs(lm, folder, tmp_path):
    plain = shutil.copytree(folder, tmp_path / "plain", ignore=shutil.ignore_patterns("tokenizer_config.json"))
    for arguments, message in [
        ([folder], "PROMPT"),
        ([folder, "--chat", "--raw"], "--raw"),
        ([plain, "--chat"], "none"),
    ]:
        result = CliRunner().invoke(main, ["generate", *map(str, arguments)])
        assert result.exit_code and message in result.stderr


def test_an_update_checks_its_offsets():
    graph = lowfp.Graph()
    state, values = graph.input("state", [3, 6, 5], role="state"), graph.input("values", [3, 2, 5])
    with graph.layer("cache"):
        updated = state.update(values, 1, 2, graph.input("offsets", [3], np.int64))
    graph.output("state", updated, role="state")
    graph.output("seen", updated + 0)
    model, x, expected = lowfp.compile(graph), normal(3, 2, 5), np.zeros((3, 6, 5), "f")
    expected[0, :2], expected[1, 4:], expected[2, 2:4] = x
    for run in (model.run, lambda feeds: lowfp.interpret(graph, feeds)):
        assert_same_bits(run({"values": x, "offsets": [-2, 2, 0]})["seen"], expected)
        for offset, index in [(-3, -1), (3, 6), (2**62, 2**62 + 2)]:
            with pytest.raises(LowfpError, match=f"'cache': index {index} is out of range for an axis of size 6"):
                run({"values": x, "offsets": [0, offset, 0]})
