"""A quantized checkpoint with a tensor for each expert, through everything that a user can do with it."""

import numpy as np
import pytest
from checkpoints import random_mixture, write_checkpoint
from helpers import assert_same_bits, figures, lowfp_, relative_error
from packed_layers import gptq, named

import lowfp_compiler as lowfp
from lowfp_compiler.lm.feeds import decoder_feeds

IDS, EXPERTS, CHOSEN, RECIPE = np.array([7, 250, 3, 99, 41]), 6, 2, "int4+int8"


def write_folders(folder, left_in_floats=()):
    """GPTQ with act-order in its experts, and the same values as floats."""
    config, plain = random_mixture(experts=EXPERTS, head_dim=24)
    packed = dict(plain)
    for seed, name in enumerate(plain):
        if ".experts." in name and not any(part in name for part in left_in_floats):
            parts, plain[name] = gptq(*packed.pop(name).shape, order="shuffled", seed=seed)
            packed |= named(name.removesuffix(".weight"), parts)
    table = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    quantized = write_checkpoint(folder / "gptq", config | {"quantization_config": table}, packed, shards=2)
    return quantized, write_checkpoint(folder / "plain", config, plain)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("moe"))


@pytest.mark.long
def test_experts_that_were_left_in_floats(tmp_path):
    mixed, plain = write_folders(tmp_path, ("experts.0.", "experts.3.w2"))
    feeds = decoder_feeds(ids := np.arange(30))
    found = lowfp.interpret(mixed, feeds)["logits"]
    assert relative_error(found, lowfp.interpret(plain, feeds)["logits"]) < 1e-5
    assert_same_bits(lowfp.compile_lm(mixed, expert_memory="40kB").logits(ids), found)
    for each in lowfp.interpret_ranks(
        2, lambda ranks: lowfp.interpret(mixed, feeds, ranks=ranks, expert_parallel=True)
    ):
        assert_same_bits(each["logits"], found)


def test_the_codes_give_the_logits_of_their_values(folders):
    found, expected = (lowfp.interpret(folder, decoder_feeds(IDS))["logits"] for folder in folders)
    assert relative_error(found, expected) < 1e-5


@pytest.mark.long
def test_from_disk_saved_and_across_ranks(folders, tmp_path):
    lm, expected = (
        lowfp.compile_lm(folders[0], RECIPE, expert_memory="40kB"),
        lowfp.interpret(folders[0], decoder_feeds(IDS), RECIPE)["logits"],
    )
    session = lm.session()
    assert_same_bits(np.concatenate([session.feed([token]) for token in IDS]), expected)
    assert lm.expert_stats.requests == len(IDS) * CHOSEN * 3 > lm.expert_stats.hits
    assert_same_bits(lm.logits(IDS), expected)
    assert lm.verify(IDS).ok
    lm.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.interpret(tmp_path / "m.lowfp", decoder_feeds(IDS))["logits"], expected)

    def divided(ranks):
        return lowfp.interpret(folders[0], decoder_feeds(IDS), RECIPE, ranks=ranks, expert_parallel=True)["logits"]

    for found in lowfp.interpret_ranks(2, divided):
        assert_same_bits(found, expected)


@pytest.mark.long
def test_datapath_sets_its_prediction_beside_the_reads(folders):
    line = ["datapath", folders[0], "--recipe", RECIPE, "--size", "tokens=60", "--expert-memory"]
    tight, roomy = (figures([*line, size]) for size in ("80kB", "1MB"))
    assert tight["predicted"]["requests"] == tight["measured"]["requests"] == 60 * CHOSEN * 3
    # The prediction is the share of the experts that fits. This router has favourites, so it hits more often.
    share = 80_000 / roomy["measured"]["bytes_read"]
    assert tight["predicted"]["hits"] / tight["predicted"]["requests"] == pytest.approx(share, abs=0.1)
    assert tight["predicted"]["hits"] < tight["measured"]["hits"] < roomy["measured"]["hits"]
    for figure in ("hits", "bytes_read", "pages_read"):
        assert roomy["predicted"][figure] == roomy["measured"][figure]
    assert "seconds waited" in lowfp_([*line, "1MB"])
