"""States that cannot be rewound by a length, and a rope that switches: every way to feed gives the same bits."""

import numpy as np
import pytest
from gguf_models import FIXTURES
from helpers import assert_same_bits

import lowfp_compiler as lowfp
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.generation import drafts, session
from lowfp_compiler.lm.generation.caches import Caches

IDS = np.random.default_rng(0).integers(0, 16, 400)
LONG = pytest.mark.long


@pytest.fixture(
    scope="module", params=["qwen3_5_text", *(pytest.param(kind, marks=LONG) for kind in ("granitemoehybrid", "lfm2"))]
)
def lm(request):
    return lowfp.compile_lm(FIXTURES / f"{request.param}.gguf", threads=2)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each call."""
    counts, feed = [], Caches.feed
    monkeypatch.setattr(Caches, "feed", lambda *given: counts.append(len(given[5])) or feed(*given))
    return counts


def test_prefill_equals_decoding_and_the_interpreter(lm):
    whole, steps = lm.logits(IDS[:300]), lm.session()
    pieces = np.split(IDS[:300], [0, 1, 2, 5, 5, 40, 41, 290])
    assert_same_bits(np.concatenate(list(map(steps.feed, pieces))), whole)
    assert lm.verify(IDS[:5]).ok
    # A state that an earlier sequence left counts for nothing.
    for _ in range(2):
        assert_same_bits(lm.model.run(decoder_feeds(IDS[:7]))["logits"], whole[:7])


def test_a_rewind_goes_on_from_the_last_snapshot(lm, fed):
    steps = lm.session()
    for piece in np.split(IDS[:104], [50, 100, 101, 102, 103]):
        steps.feed(piece)
    for length, again in ((103, 0), (102, 2), (100, 0), (60, 10), (20, 20), (0, 0)):
        expected = lm.logits([*IDS[:length], 1, 2])[length:]
        steps.rewind(IDS[:length])
        twin = steps.fork()
        fed.clear()
        assert_same_bits(steps.feed([1, 2]), expected)
        assert fed == [again + 2]
        assert_same_bits(twin.feed([1, 2]), expected)


class Guesses(drafts.Draft):
    """Is right for a random number of tokens."""

    def __init__(self, right):
        self.right, self.rng = right, np.random.default_rng(0)

    def guess(self, generation, most):
        guesses = self.right[len(generation.tokens) :][:most]
        return [token ^ (place == self.rng.integers(5)) for place, token in enumerate(guesses)]


def assert_guesses_change_nothing(lm, prompt, monkeypatch):
    options = {"max_new_tokens": 60, "stop": (), "temperature": 3, "seed": 0}
    expected = list(lm.generate(prompt, draft=None, **options))
    assert list(lm.generate(prompt, draft=lm, **options)) == expected
    monkeypatch.setattr(lm, "_draft", lambda *_: Guesses([*map(int, prompt), *expected]))
    return lambda: list(lm.generate(prompt, **options)) == expected


def test_wrong_guesses_are_taken_back(lm, fed, monkeypatch):
    agrees = assert_guesses_change_nothing(lm, IDS[:20], monkeypatch)
    fed.clear()
    assert agrees() and len(fed) < 45 and max(fed[1:]) <= 8


def assert_batches_change_nothing(lm, prompts):
    options = {"max_new_tokens": 12, "stop": [3], "temperature": 3, "seed": 1}
    expected = [list(lm.generate(prompt, draft=None, **options)) for prompt in prompts]
    for batch_size in (1, 3):
        pairs = list(lm.generate_many(prompts, batch_size=batch_size, **options))
        assert [[token for at, token in pairs if at == index] for index in range(len(prompts))] == expected


def test_each_sequence_of_a_batch_has_its_own_states(lm):
    assert_batches_change_nothing(lm, [IDS[:30], IDS[:1], IDS[:250], IDS[:30], IDS[5:9], IDS[:300], IDS[7:8]])


def test_an_interrupted_call_leaves_the_session_whole(lm, monkeypatch):
    steps, run = lm.session(), lm.model.executable.run
    steps.feed(IDS[:30])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lm.model.executable, "run", interrupted)
        steps.feed([1, 2, 3])
    assert_same_bits(steps.feed(IDS[30:35]), lm.logits(IDS[:35])[30:])


@LONG
def test_a_sequence_is_read_again_when_its_rope_switches(monkeypatch):
    lm, expected = lowfp.compile_lm(FIXTURES / "phi3.gguf"), np.load(FIXTURES / "phi3.npz")
    ids, steps = expected["ids"], lm.session()
    monkeypatch.setattr(session, "PROMPT_PIECE", 4)
    np.testing.assert_allclose(whole := lm.logits(ids), expected["logits"], atol=1e-5)
    short = steps.feed(ids[:24])
    assert np.abs(short - whole[:24]).max() > 1e-3
    assert_same_bits(np.concatenate([steps.feed([token]) for token in ids[24:]]), whole[24:])
    steps.rewind(ids[:10])
    assert_same_bits(steps.feed(ids[10:12]), short[10:12])
    assert_batches_change_nothing(lm, [IDS[:20], IDS[:40], IDS[:23], IDS[:2]])
    assert assert_guesses_change_nothing(lm, IDS[:20], monkeypatch)()
