"""Text in and out. `peers_transformers.py` holds the same cases against transformers itself."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from tokenizers_by_hand import PADDED, TRUNCATED, as_texts, byte_fallback, byte_level

from lowfp_compiler import LowfpError
from lowfp_compiler.lm.text.tokenizer import Text


@pytest.mark.parametrize("saved_with", [TRUNCATED, PADDED], ids=["truncation", "padding"])
def test_a_prompt_is_neither_cut_nor_padded(saved_with):
    assert len(Text(as_texts(tokenizer=byte_fallback(**saved_with))).encode("a" * 48)) == 49


@pytest.mark.parametrize("ids", [[-1], [2**40], [1.5], "ok", [[1]], 1])
def test_only_token_ids_are_decoded(ids):
    with pytest.raises(LowfpError, match="token id"):
        Text(as_texts(tokenizer=byte_level())).decode(ids)


def test_an_id_that_only_the_model_has_is_no_text():
    text = Text(as_texts(tokenizer=byte_level()))
    assert text.decode(np.array([*text.encode("ok"), 5000])) == "ok"


@pytest.mark.parametrize("kind", [byte_fallback, byte_level])
@pytest.mark.parametrize(
    "prompt, answer",
    [("go 森林", "河川 ok"), ("🙂" * 30, "🙂 ok"), ("a", " ok  ok"), ("a\ufffd", "é\ufffd b"), ("", "ok")],
)
def test_streaming_gives_whole_characters(kind, prompt, answer):
    text = Text(as_texts(tokenizer=kind()))
    before, whole = text.encode(prompt), text.encode(prompt + answer)
    assert whole[: len(before)] == before
    pieces = list(text.stream(whole[len(before) :], after=before))
    assert "".join(pieces) == answer and len(pieces) > 1 - (len(answer) == 2)


def test_streaming_keeps_a_space_after_many_special_tokens():
    text = Text(as_texts(tokenizer=byte_fallback()))
    assert "".join(text.stream(text.encode("ok"), after=[*text.encode("a"), *[2] * 9])) == " ok"


@pytest.mark.long
def test_a_console_that_lacks_a_character(tmp_path):
    config, tensors = random_checkpoint(num_hidden_layers=1, eos_token_id=None)
    # With a head of zeros, the greedy token is always 0.
    write_checkpoint(tmp_path, config, tensors | {"lm_head.weight": np.zeros_like(tensors["lm_head.weight"])})
    tokenizer = byte_fallback(added_tokens=[])
    tokenizer["model"]["vocab"]["🙂"] = tokenizer["model"]["vocab"].pop(tokenizer["model"].pop("unk_token"))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    script = "from lowfp_compiler.cli.main import main; main()"
    command = [sys.executable, "-c", script, "generate", tmp_path, "a", "--max-new-tokens", "2"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert done.stdout == b"??\n"
