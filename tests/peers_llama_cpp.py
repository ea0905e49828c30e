"""llama.cpp's own programs run our GGUF exports: `make test-torch`, which takes them from conda-forge."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from gguf_models import export
from helpers import log_softmax, normal, relative_error
from make_converter_fixtures import CHANGES
from models import PROSE
from peers_families import saved, their_logits
from tokenizers_by_hand import byte_fallback, byte_level

from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.text.tokenizer import Text

PROGRAMS = Path(os.environ.get("LLAMA_CPP_BIN", "missing"))
pytestmark = pytest.mark.skipif(not (PROGRAMS.is_dir() or os.environ.get("CI")), reason="needs LLAMA_CPP_BIN")
PROMPT = "It's ok, 12 said: ok\n\nand then ok, and so it went on for a while."
PLAIN_HEADS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 301}
OWN = {"gemma2": {"query_pre_attn_scalar": 16}, "gemma3_text": {"query_pre_attn_scalar": 16}}
OWN["phi3"] = {"hidden_size": 32, "head_dim": 8, "sliding_window": None}
OWN["smollm3"] = {"num_hidden_layers": 4, "no_rope_layer_interval": 4}
OWN["olmo2"] = {"attention_bias": False}
OWN["qwen3"] = {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}}
FAMILIES = "llama mistral mixtral qwen2 qwen3 qwen3_moe granite granitemoe gemma2 gemma3_text phi3 smollm3 olmo2"


def run(program, *words):
    done = subprocess.run([PROGRAMS / program, *map(str, words)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def ids_and_last_logits(path):
    folder = path.with_suffix("")
    run("llama-debug", "-m", path, "-p", PROMPT, "-t", 1, "-c", 512, "--save-logits", "--logits-output-dir", folder)
    stem = folder / f"llamacpp-{path.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def log_probabilities(path, text):
    """From the file that llama-perplexity saves, since a busy machine may lose the end of its log."""
    run("llama-perplexity", "-m", path, "-f", text, "-c", 256, "-t", 1, "--kl-divergence-base", f"{path}.logits")
    content = Path(f"{path}.logits").read_bytes()
    context, size, chunks = np.frombuffer(content, np.int32, 3, len("_logits_"))
    row = np.dtype([("scale", "f"), ("least", "f"), ("steps", "u2", (size + size % 2,))])
    rows = np.frombuffer(content, row, offset=len("_logits_") + 4 * (3 + context * chunks))
    return log_softmax(rows["steps"][:, :size] * rows["scale"][:, None].astype(float))


@pytest.mark.parametrize("kind", FAMILIES.split())
def test_llama_cpp_gives_transformers_logits_from_our_file(kind, tmp_path):
    folder = saved(tmp_path / "lm", kind, CHANGES.get(kind, {}) | PLAIN_HEADS | OWN.get(kind, {}))
    tokenizer = byte_fallback() if kind in ("mistral", "mixtral", "phi3") else byte_level()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    ids, logits = ids_and_last_logits(export(folder, tmp_path / "m.gguf", "none"))
    assert ids.tolist() == Text(read_checkpoint(folder).texts).encode(PROMPT)
    # Its KV cache is in float16.
    assert relative_error(logits, their_logits(folder, ids.astype(np.int64))[-1]) < 3e-3


def test_our_file_has_less_divergence_than_llama_cpps_own_of_that_size(tmp_path):
    config, tensors = random_checkpoint(hidden_size=256, intermediate_size=256, num_attention_heads=4, head_dim=64)
    tensors = {name: array if array.ndim == 1 else array / 4 for name, array in tensors.items()}
    # Correlated, as the inputs of a trained model's layers are.
    tensors["model.embed_tokens.weight"] = normal(301, 24) @ normal(24, 256) / 5 + normal(301, 256, seed=1) / 4
    folder, prose = write_checkpoint(tmp_path / "lm", config, tensors), PROSE.read_text()
    (folder / "tokenizer.json").write_text(json.dumps(byte_level()))
    (seen := tmp_path / "seen.txt").write_text(prose[:1500])
    (unseen := tmp_path / "unseen.txt").write_text(prose[1500:])
    wide, theirs, matrix = export(folder, tmp_path / "wide.gguf", "none"), tmp_path / "q.gguf", tmp_path / "i.gguf"
    run("llama-imatrix", "-m", wide, "-f", seen, "-c", 256, "-t", 1, "-o", matrix)
    run("llama-quantize", "--imatrix", matrix, wide, theirs, "Q4_K_M", 1)
    (recipe := tmp_path / "r.toml").write_text(
        'preset = "q4_k+fit"\n[[layers]]\nmatch = "model.embed_tokens"\npreset = "q4_k+fit"\n'
        + "".join(f'[[layers]]\nmatch = "{match}"\npreset = "q6_k+fit"\n' for match in ("lm_head", "*.1.mlp.down*"))
    )
    ours = export(folder, tmp_path / "ours.gguf", recipe, "--calibration", seen)
    expected, *others = (log_probabilities(path, unseen) for path in (wide, ours, theirs))
    found = [(np.exp(expected) * (expected - each)).sum(1).mean() for each in others]
    assert ours.stat().st_size <= theirs.stat().st_size and 0 < found[0] < 0.8 * found[1]
