"""The language models that the benchmarks run, and the text that they read."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from store import kept

SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "hf:ibm-granite/granite-3.1-1b-a400m-instruct"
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
BLOCK = 128
_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}}
# The sizes of Llama-3.1-8B.
LLAMA_8B = LLAMA | _BLOCK_FP8 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"head_dim": 128, "tie_word_embeddings": False}
# The sizes of Qwen3-30B-A3B, but for its number of layers.
QWEN_MOE = _BLOCK_FP8 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
# Random layers amplify each other's errors. With embeddings about as large as all that the layers add to them,
# the logits of a 4-bit model stay near enough to the reference to tell it from a broken one.
EMBEDDING_DEVIATION = 2.0


def write_checkpoint(folder, config, tensors):
    # Imported late, because growth.py times the compiler's import.
    from lowfp_compiler.files.tensor_file import write_tensors

    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors, {})
    (folder / "config.json").write_text(json.dumps(config))


def _projections(config):
    """The [N, K] of each linear layer of a decoder layer."""
    width, inner = config["hidden_size"], config.get("moe_intermediate_size") or config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    mlps = [f"mlp.experts.{expert}" for expert in range(config.get("num_experts", 0))] or ["mlp"]
    return {f"self_attn.{part}_proj": shape for part, shape in attention.items()} | {
        f"{name}.{part}_proj": shape for name in mlps for part, shape in mlp.items()
    }


def _normal(rng, shape, deviation):
    values = rng.standard_normal(shape, np.float32)
    values *= deviation
    return values.astype(ml_dtypes.bfloat16)


def _norms(config):
    yield "model.norm.weight", (ones := np.ones(config["hidden_size"], ml_dtypes.bfloat16))
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{name}.weight", ones
        for part in "qk" if "qwen3" in config["model_type"] else ():
            yield f"model.layers.{layer}.self_attn.{part}_norm.weight", ones[: config["head_dim"]]


def _seeded_tensors(config):
    rng = np.random.default_rng(0)
    yield "model.embed_tokens.weight", _normal(rng, (config["vocab_size"], config["hidden_size"]), EMBEDDING_DEVIATION)
    yield from _norms(config)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in _projections(config).items():
            yield f"model.layers.{layer}.{name}.weight", _normal(rng, shape, shape[1] ** -0.5)


def _block_fp8_tensors(config):
    """Each tensor is a run of one pool of random values, so that a checkpoint larger than memory can be written."""
    rng, table = np.random.default_rng(0), (config["vocab_size"], config["hidden_size"])
    codes = (rng.standard_normal(2**27, np.float32) * 64).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    wide = _normal(rng, math.prod(table) + 2**20, 1)

    def run_of(pool, shape):
        start = rng.integers(pool.size - math.prod(shape))
        return pool[start:][: math.prod(shape)].reshape(shape)

    yield from ((name, run_of(wide, table)) for name in ("model.embed_tokens.weight", "lm_head.weight"))
    yield from _norms(config)
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        if "num_experts" in config:
            yield f"{layer}.mlp.gate.weight", _normal(rng, (config["num_experts"], table[1]), table[1] ** -0.5)
        for name, (rows, columns) in _projections(config).items():
            yield f"{layer}.{name}.weight", run_of(codes, (rows, columns))
            scales = np.full((rows // BLOCK, columns // BLOCK), columns**-0.5 / 64, np.float32)
            yield f"{layer}.{name}.weight_scale_inv", scales


def write_block_fp8(folder, config):
    write_checkpoint(folder, config, dict(_block_fp8_tensors(config)))


def seeded_llama_8b():
    return kept("llama-8b", lambda folder: write_block_fp8(folder, LLAMA_8B), LLAMA_8B)


def seeded_llama():
    """The folder of a bfloat16 checkpoint with random weights. Speed does not depend on what a model has learned."""

    def write(folder):
        write_checkpoint(folder, LLAMA, dict(_seeded_tensors(LLAMA)))

    return kept("llama", write, LLAMA, EMBEDDING_DEVIATION)


def prose_ids(source=SMOLLM):
    """PROSE, in a model's tokens."""
    from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
    from lowfp_compiler.lm.text.tokenizer import Text

    return list(map(int, Text(read_checkpoint(source).texts).encode(PROSE.read_text(encoding="utf-8"))))
