"""The language models that the benchmarks run, and the text that they read."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from store import kept

SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).parents[1] / "tests/fixtures/prose.txt"
# The sizes of Llama-3.2-1B.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
# Random layers amplify each other's errors. With embeddings about as large as all that the layers add to them,
# the logits of a 4-bit model stay near enough to the reference to tell it from a broken one.
EMBEDDING_DEVIATION = 2.0


def write_checkpoint(folder, config, tensors):
    # Imported late, because growth.py times the compiler's import.
    from lowfp_compiler.frontends.tensor_file import write_tensors

    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors, {})
    (folder / "config.json").write_text(json.dumps(config))


def _seeded_tensors(config):
    rng = np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    projections = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }

    def normal(shape, deviation):
        values = rng.standard_normal(shape, np.float32)
        values *= deviation
        return values.astype(ml_dtypes.bfloat16)

    ones = np.ones(width, ml_dtypes.bfloat16)
    yield "model.embed_tokens.weight", normal((config["vocab_size"], width), EMBEDDING_DEVIATION)
    yield "model.norm.weight", ones
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{name}.weight", ones
        for name, shape in projections.items():
            yield f"model.layers.{layer}.{name}.weight", normal(shape, shape[1] ** -0.5)


def seeded_llama():
    """The folder of a bfloat16 checkpoint with random weights. Speed does not depend on what a model has learned."""

    def write(folder):
        write_checkpoint(folder, LLAMA, dict(_seeded_tensors(LLAMA)))

    return kept("llama", write, LLAMA, EMBEDDING_DEVIATION)


def prose_ids():
    """PROSE, in SmolLM2's tokens."""
    from lowfp_compiler.lm.checkpoint import read_checkpoint
    from lowfp_compiler.lm.text import Text

    return list(map(int, Text(read_checkpoint(SMOLLM).texts).encode(PROSE.read_text(encoding="utf-8"))))
