"""Windowed caches that forget, and prompts that share their beginning."""

import sys

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits

import lowfp_compiler as lowfp
from lowfp_compiler.lm.generation import caches, slots
from lowfp_compiler.runtime import buffers

IDS = np.random.default_rng(0).integers(0, 301, 3000)


@pytest.fixture(scope="module", params=[None, pytest.param("int8-block+int8+attn", marks=pytest.mark.long)])
def lm(request, tmp_path_factory):
    checkpoint = random_checkpoint("mistral", max_position_embeddings=3000, sliding_window=30, num_hidden_layers=1)
    return lowfp.compile_lm(write_checkpoint(tmp_path_factory.mktemp("lm"), *checkpoint), request.param)


@pytest.fixture(scope="module")
def logits(lm):
    session = lm.session()
    session._caches = caches.Caches(session.decoder.signature, keeps_all=True)
    return session.feed(IDS)


def held_share(session):
    """Forgotten pages read as zeros."""
    codes = [array for name, array in session._caches.arrays.items() if name.endswith(("values", "codes"))]
    return max(np.count_nonzero(array) / array.size for array in codes) * session._caches.capacity / session.length


@pytest.mark.skipif(sys.platform != "linux", reason="other systems free pages only when they are short of memory")
def test_a_window_forgets_unless_a_rewind_needs_more(lm, logits):
    session = lm.session()
    assert_same_bits(session.feed(IDS[:2900]), logits[:2900])
    session.rewind(IDS[:2700])
    assert_same_bits(session.feed(IDS[2700:]), logits[2700:])
    assert held_share(session) < 0.35
    for length in (1000, 40):
        session.rewind(IDS[:length])
        assert session.length == length
        assert_same_bits(session.feed(IDS[length:]), logits[length:])
        assert held_share(session) > 0.8


@pytest.mark.parametrize("length", [0, 1, 63, 700, 1999])
def test_a_fork_goes_its_own_way(lm, logits, length):
    session = lm.session()
    session.feed(IDS[:2000], last_only=True)
    session.rewind(IDS[:length])
    twin = session.fork()
    session.feed([1, 2, 3])
    assert_same_bits(twin.feed(IDS[length : length + 70]), logits[length : length + 70])


@pytest.mark.parametrize("batch_size", [1, 2, 16])
@pytest.mark.parametrize("shared", [67, 1100])
def test_prompts_share_the_work_for_their_beginning(lm, shared, batch_size, monkeypatch):
    prompts = [[*IDS[:shared], *IDS[2000 + 50 * n :][: 3 * n]] for n in (3, 0, 1, 4, 0)]
    fed, feed = [], slots.feed_slot
    monkeypatch.setattr(slots, "feed_slot", lambda *given, keep: fed.append(len(given[-1])) or feed(*given, keep=keep))
    pairs = list(lm.generate_many(prompts, 20, range(20), batch_size=batch_size))
    assert fed == [shared + 9, 1, 3, 12, 1]
    for index, prompt in enumerate(prompts):
        assert [token for at, token in pairs if at == index] == list(lm.generate(prompt, 20, range(20), draft=None))


def test_a_prefix_that_a_window_has_forgotten_is_read_again(lm):
    prompts = [IDS[:2000], [*IDS[:500], 1], IDS[:3], IDS[:2100]]
    for batch_size in (1, 3):
        pairs = list(lm.generate_many(prompts, 4, (), batch_size=batch_size))
        assert [[t for at, t in pairs if at == n] for n in range(4)] == [list(lm.generate(p, 4, ())) for p in prompts]


def test_sequences_that_fit_only_one_at_a_time_are_refused_together(tmp_path, monkeypatch):
    checkpoint = random_checkpoint("llama", max_position_embeddings=3000, num_hidden_layers=1)
    lm = lowfp.compile_lm(write_checkpoint(tmp_path, *checkpoint))
    held = caches.Caches(lm.session().decoder.signature)
    room = 1000 * sum(array.nbytes for array in held.arrays.values()) // held.capacity
    monkeypatch.setattr(caches, "check_room", lambda count, remedy: buffers.check_room(2**60 * (count > room), remedy))
    prompts = [IDS[:600], IDS[600:1200]]
    assert len(list(lm.generate_many(prompts, 2, (), batch_size=1))) == 4
    with pytest.raises(lowfp.LowfpError, match="fewer sequences at once"):
        list(lm.generate_many(prompts, 2, (), batch_size=2))
