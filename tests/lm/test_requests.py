"""What an application asks of generation: stop strings, log-probabilities, penalties, hooks and a running batch."""

import gc
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from gguf_models import talker
from helpers import figures, log_softmax

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = [7, 300, 41]
SAMPLED = {"temperature": 1.0, "seed": 0}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("talker") / "m.gguf")


@pytest.fixture(scope="module")
def lm(path):
    return lowfp.compile_lm(path, "+int8")


def saying(lm, text):
    """A hook that makes the model say this, and then end."""
    ids = [*lm.text.encode(text), 2]
    return {"logits_hook": lambda done, logits: np.where(np.arange(len(logits)) == ids[len(done)], 0, -np.inf)}


@pytest.mark.parametrize(
    "stop, text",
    [
        ("world", "Hello "),
        ("o wor", "Hell"),
        (["d!", "ld! 你"], "Hello worl"),
        ("好", "Hello world! 你"),
        ("Hello", ""),
        ("</s>", "Hello world! 你好 it's"),
        ("it's not", "Hello world! 你好 it's"),
    ],
)
def test_a_stop_string_ends_the_text_exactly(lm, stop, text):
    options = saying(lm, "Hello world! 你好 it's")
    completion = lm.generate(PROMPT, 99, stop, **options)
    assert "".join(completion.stream()) == completion.text == text and completion.finish_reason == "stop"
    ids = list(lm.generate(PROMPT, 99, stop, **options))
    assert ids == completion.ids == [token for _, token in lm.generate_many([PROMPT], 99, stop, **options)]
    assert text.startswith(lm.text.decode(ids)) and len(text) - len(lm.text.decode(ids)) < 7


def test_special_tokens_are_kept_or_stop_on_request(lm):
    options = saying(lm, "a<s>b")
    assert "".join(lm.generate(PROMPT, **options).stream()) == "ab"
    assert "".join(lm.generate(PROMPT, skip_special_tokens=False, **options).stream()) == "a<s>b"
    assert "".join(lm.generate(PROMPT, stop="<s>", **options).stream()) == "a"
    assert "".join(lm.text.stream(lm.generate(PROMPT, **options), skip_special_tokens=False)) == "a<s>b"


def test_log_probabilities_are_the_models_own(lm):
    completion = lm.generate(PROMPT, 12, (), logprobs=3, temperature=2, seed=0, presence_penalty=1)
    ids = list(completion)
    expected = log_softmax(lm.logits([*PROMPT, *ids[:-1]])[len(PROMPT) - 1 :].astype(np.float64))
    assert completion.finish_reason == "length" and [each.id for each in completion.logprobs] == ids
    for found, row in zip(completion.logprobs, expected, strict=True):
        assert found.logprob == pytest.approx(row[found.id]) and list(found.top) == np.argsort(-row)[:3].tolist()


def test_penalties_and_biases_count_only_the_answer(lm):
    ids, bias = [], {5: 6.0, 7: 6.5, 9: -np.inf}
    for _ in range(20):
        logits = lm.logits(PROMPT + ids)[-1]
        counts = np.bincount(ids, minlength=len(logits))
        logits = logits - 0.5 * (counts > 0) - 0.25 * counts
        logits[list(bias)] += list(bias.values())
        ids.append(int(logits.argmax()))
    assert list(lm.generate(PROMPT, 20, (), presence_penalty=0.5, frequency_penalty=0.25, logit_bias=bias)) == ids
    assert len(set(ids)) > 2


def test_min_p_drops_unlikely_tokens(lm):
    completion = lm.generate(PROMPT, 40, (), min_p=0.3, logprobs=1, **SAMPLED)
    list(completion)
    gaps = [max(each.top.values()) - each.logprob for each in completion.logprobs]
    assert 0 < max(gaps) <= -np.log(0.3)


def test_a_hook_sees_each_token_once_whatever_a_draft_guesses(lm):
    seen = []
    ids = list(lm.generate(PROMPT, 15, (), draft=lm, logits_hook=lambda done, logits: seen.append(done)))
    assert seen == [ids[:count] for count in range(15)] and ids == list(lm.generate(PROMPT, 15, ()))


@pytest.mark.parametrize(
    "options, problem",
    [
        ({"stop": ""}, "cannot be empty"),
        ({"min_p": 2}, "at most 1"),
        ({"presence_penalty": np.nan}, "finite"),
        ({"logit_bias": {10**6: 1}}, "each id of logit_bias"),
        ({"logit_bias": {1: np.inf}}, "finite"),
        ({"logprobs": -1}, "logprobs"),
        ({"logits_hook": 3}, "is a function"),
        ({"logits_hook": lambda ids, logits: logits[:3]}, "not the shape"),
        ({"logits_hook": lambda ids, logits: logits.fill(-np.inf)}, "forbids every token"),
    ],
)
def test_bad_options_are_named(lm, options, problem):
    with pytest.raises(LowfpError, match=problem):
        list(lm.generate(PROMPT, **options))


def test_a_completion_lets_its_cache_go(lm):
    gc.disable()
    try:
        for count in (1, 9):
            completion = lm.generate(PROMPT, 5, (), session=(session := lm.session()))
            session = weakref.ref(session)
            assert len(list(zip(range(count), completion, strict=False))) == min(count, 5)
            completion = completion if count > 5 else None
            assert session() is None
    finally:
        gc.enable()


REQUESTS = [
    {"token_ids": PROMPT, "max_new_tokens": 30, "stop": ()},
    {"token_ids": list(range(4, 290)), "max_new_tokens": 9, "top_k": 5} | SAMPLED,
    {"token_ids": [9], "max_new_tokens": 40, "stop": "e", "frequency_penalty": 1.0} | SAMPLED,
    {"token_ids": PROMPT, "max_new_tokens": 0},
    {"token_ids": [*PROMPT, 8], "max_new_tokens": 25, "logit_bias": {11: 4}, "temperature": 0.5, "seed": 3},
]


def test_requests_join_and_leave_a_running_batch(lm):
    batch, completions = lm.batch(3), []
    leaving, failing = (
        batch.add([5, 6], 400, ()),
        batch.add([5], logits_hook=lambda ids, logits: logits * (1 / (3 - len(ids)))),
    )
    for request in REQUESTS:
        completions.append(batch.add(**request))
        for _ in range(3):
            batch.step()
    leaving.close()
    while batch:
        assert 0 < len(batch.step()) <= 3
    assert [each.ids for each in completions] == [list(lm.generate(**request)) for request in REQUESTS]
    assert leaving.finish_reason == "closed" and leaving.ids == list(lm.generate([5, 6], len(leaving.ids), ())) != []
    assert failing.finish_reason == "error" and len(failing.ids) == 3 and batch.step() == []
    with pytest.raises(ZeroDivisionError):
        list(failing)


def test_threads_share_a_batch(lm):
    batch = lm.batch(4)
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda request: list(batch.add(**request)), REQUESTS * 4))
    assert found == [list(lm.generate(**request)) for request in REQUESTS] * 4


def test_the_command_stops_at_a_string(path):
    line = f"generate {path} Hello --recipe +int8 --max-new-tokens 30 --temperature 1 --seed 0"
    whole = figures(line)["text"]
    letter = next(each for each in whole[5:] if each.isascii() and each.isalpha())
    assert figures(f"{line} --stop {letter} --stop never")["text"] == whole.partition(letter)[0]


@pytest.mark.long
def test_the_example_of_json_output(path):
    done = subprocess.run([sys.executable, EXAMPLES / "json_output.py", path], capture_output=True, check=True)
    assert {key: type(value) for key, value in json.loads(done.stdout).items()} == {
        "city": str,
        "population": int,
        "is_capital": bool,
    }


@pytest.mark.long
def test_the_example_server_streams_to_the_openai_client(lm, path):
    messages = [{"role": "user", "content": "Hello"}]
    request = {"model": "lowfp", "messages": messages, "max_tokens": 30}

    def streamed(seed):
        choices = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, seed=seed, **request)]
        assert choices[-1].finish_reason in ("stop", "length")
        return [choice.delta.content or "" for choice in choices]

    with subprocess.Popen([sys.executable, EXAMPLES / "chat_server.py", path, "0"], stdout=subprocess.PIPE) as server:
        try:
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(
                base_url=server.stdout.readline().decode().strip(), api_key="unused", http_client=direct
            )
            with ThreadPoolExecutor(3) as threads:
                found = list(map("".join, threads.map(streamed, range(3))))
            expected = [
                "".join(lm.generate(lm.text.chat(messages), 30, temperature=1, seed=n).stream()) for n in range(3)
            ]
            assert found == expected
            # Alone, since a request gets in one piece what other threads generated for it meanwhile.
            assert len(streamed(0)) > 4
            assert client.chat.completions.create(seed=0, **request).choices[0].message.content == expected[0]
            with pytest.raises(openai.BadRequestError, match="top_p"):
                client.chat.completions.create(top_p=7, **request)
        finally:
            server.terminate()
