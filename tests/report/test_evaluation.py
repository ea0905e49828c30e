"""`lowfp eval`, and the same figures in `lowfp report`."""

import json

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import figures, log_softmax, lowfp_
from tokenizers_by_hand import byte_fallback

import lowfp_compiler as lowfp
from lowfp_compiler.report import evaluation

TEXT = "Eight bits are few, and four are fewer.\r\nA café sells neither. " * 2
BOS = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<s>", "type_id": 0}}


@pytest.fixture
def lm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_checkpoint(tmp_path / "lm", *random_checkpoint(num_hidden_layers=1, max_position_embeddings=40))
    template = {
        "single": BOS[::-1],
        "pair": [*BOS[::-1], {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    tokenizer = byte_fallback(post_processor={"type": "TemplateProcessing", **template})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "t.txt").write_text(TEXT.replace("\r", ""), encoding="utf-8-sig")
    return lowfp.compile_lm(folder)


@pytest.mark.long
def test_the_figures_of_a_text_that_is_longer_than_the_context(lm, monkeypatch):
    monkeypatch.setattr(evaluation, "PIECE", 16)
    wide, narrow = figures("eval lm t.txt --recipe int4")["recipes"]
    first, *ids = lm.text.encode(TEXT.replace("\r", ""))
    assert first == 1 and len(ids) > 2 * 39

    def predicted(model):
        windows = [[first, *ids[:-1][start : start + 39]] for start in range(0, len(ids) - 1, 39)]
        return np.concatenate([log_softmax(model.logits(window)[1:].astype("d")) for window in windows])

    p, q = predicted(lm), predicted(lowfp.compile_lm("lm", "int4"))
    for row, found in ((wide, p), (narrow, q)):
        assert row["perplexity"] == pytest.approx(np.exp(-found[range(len(found)), ids[1:]].mean()), 1e-5)
        assert row["kl"] == pytest.approx((np.exp(p) * (p - found)).sum(1).mean(), 1e-4)
        assert row["top1_agreement"] == (p.argmax(1) == found.argmax(1)).mean()
    assert "100.0%" in lowfp_("eval lm t.txt --context 8")


@pytest.mark.long
def test_a_report_has_them_too(lm, tmp_path):
    rows = figures("report lm --recipe int8 --calibration t.txt -o r.html")["recipes"]
    assert rows[-1]["top1_agreement"] == 1 and rows[0]["perplexity"] == pytest.approx(rows[-1]["perplexity"], 0.05)
    assert "Top-1 agreement" in (tmp_path / "r.html").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("lm empty.txt", "fewer than two tokens"),
        ("lm missing.txt", "cannot read"),
        ("lm t.txt --context 41", "from 2 to 40"),
        ("m.onnx t.txt", "use lowfp report"),
    ],
)
def test_refusals(lm, tmp_path, line, problem):
    (tmp_path / "empty.txt").touch()
    assert problem in lowfp_(f"eval {line}", exit_code=1)
