"""A real language model from the hub."""

import json

import numpy as np
import pytest
from checkpoints import quantize_checkpoint, write_checkpoint
from click.testing import CliRunner
from helpers import assert_same_bits, log_softmax
from models import PROSE, SMOLLM

import lowfp_compiler as lowfp
from lowfp_compiler.cli.main import main
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm")]


@pytest.fixture(scope="module")
def wide(from_hub):
    from_hub(read_checkpoint, SMOLLM)
    return lowfp.compile_lm(SMOLLM)


@pytest.fixture(scope="module")
def ids(wide):
    return wide.text.encode(PROSE.read_text(encoding="utf-8"))[:512]


@pytest.mark.parametrize(
    "recipe, limit",
    [
        ("e4m3", 0.015),
        ("hif8", 0.018),
        ("e4m3-block+act", 0.025),
        ("int8-block+int8", 0.005),
        ("int8-block+int8+attn", 0.0055),
    ],
)
def test_kl_from_float32(wide, ids, recipe, limit):
    lm = lowfp.compile_lm(SMOLLM, recipe)
    logits, session = lm.logits(ids), lm.session()
    p, q = log_softmax(wide.logits(ids)), log_softmax(logits)
    divergence = (np.exp(p) * (p - q)).sum(1).mean()
    print(f"KL of {recipe}: {divergence:.4f}")
    assert len(ids) == 512 and 0 < divergence <= limit
    assert_same_bits(np.concatenate([session.feed([token]) for token in ids[:140]]), logits[:140])


@pytest.mark.parametrize("layout", ["deepseek", "ct-nvfp4"])
def test_its_weights_in_a_quantized_layout(wide, ids, layout, tmp_path):
    checkpoint = read_checkpoint(SMOLLM)
    config = json.loads(checkpoint.texts["config.json"]) | {"num_hidden_layers": 2}
    tensors = {name: x for name, x in checkpoint.tensors.items() if "layers" not in name or int(name.split(".")[2]) < 2}
    quantized, stored, plain = quantize_checkpoint(config, tensors, layout)
    folders = (
        write_checkpoint(tmp_path / "narrow", quantized, stored),
        write_checkpoint(tmp_path / "plain", config, plain),
    )
    np.testing.assert_allclose(*(lowfp.compile_lm(folder).logits(ids[:32]) for folder in folders), atol=2e-3)


def test_text_streams_in_whole_characters(wide):
    text = "naïve 日本語 🙂 end"
    pieces = list(wide.text.stream(wide.text.encode(text)))
    assert "".join(pieces) == text and len(pieces) > 4


def test_generate_answers_in_the_chat_template(wide):
    result = CliRunner().invoke(main, ["generate", SMOLLM, "--recipe", "e4m3", "What is the capital of France?"])
    assert result.exit_code == 0 and "Paris" in result.stdout and "<|im_end|>" not in result.stdout
    assert "tokens/s" in result.stderr
