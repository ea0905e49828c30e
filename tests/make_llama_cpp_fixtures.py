"""Makes the fixtures that come from llama.cpp's quantizer and tokenizer. Needs `llama-cpp-python`.

.venv-torch/bin/python tests/make_llama_cpp_fixtures.py PATH/TO/llama-quantize
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from gguf_models import EVERY_TYPE, FIXTURES, TEXTS, edited, tokenizer_fields, write
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from lowfp_compiler.lm.gguf.tokenizer import PRE_TOKENIZERS

WIDTH, INNER, VOCABULARY = 256, 32, 80
# Those that read the residual stream have rows of 256, which the K-quants need.
TYPES = {
    "attn_q": ("q2_k", "q3_k"),
    "attn_k": ("q5_k", "iq4_xs"),
    "attn_v": ("q6_k", "bf16"),
    "attn_output": ("q4_0", "q4_1"),
    "ffn_gate": ("q8_0", "f16"),
    "ffn_up": ("iq4_nl", "mxfp4"),
    "ffn_down": ("q5_0", "q5_1"),
}
SPECIAL = ["<unk>", "<s>", "</s>", "<tag>"]


def every_type(quantize, folder):
    rng, sizes = np.random.default_rng(0), {"block_count": 2, "context_length": 512, "embedding_length": WIDTH}
    sizes |= {"feed_forward_length": INNER, "attention.head_count": 1, "attention.head_count_kv": 1}
    sizes |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), INNER)
    fields = {
        f"llama.{key}": (size, [gguf.GGUFValueType.UINT32])
        for key, size in (sizes | {"vocab_size": VOCABULARY}).items()
    }
    fields |= {"general.architecture": "llama", "llama.attention.layer_norm_rms_epsilon": 1e-5}
    shapes, options = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}, ["--token-embedding-type", "q4_k"]
    for layer in range(2):
        shapes |= {f"blk.{layer}.{part}_norm": (WIDTH,) for part in ("attn", "ffn")}
        for part, kinds in TYPES.items():
            shapes[f"blk.{layer}.{part}"] = (WIDTH, INNER) if part in ("attn_output", "ffn_down") else (INNER, WIDTH)
            options += ["--tensor-type", f"blk.{layer}.{part}.weight={kinds[layer]}"]
    values = {name: rng.standard_normal(shape, np.float32) / 16 + (len(shape) == 1) for name, shape in shapes.items()}
    wide = write(
        folder / "wide.gguf",
        fields | {"tokenizer.ggml.model": "none"},
        {f"{name}.weight": (x, None) for name, x in values.items()},
    )
    subprocess.run([quantize, *options, wide, EVERY_TYPE, "Q4_K_M"], check=True)


def trained(cutter, alphabet):
    """With no cuts in training, merges cross all those that a pre-tokenizer makes, so a missing cut shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = cutter
    pieces = [text[start : start + 7] for text in TEXTS[:3] for start in range(len(text))]
    options = {"vocab_size": 620, "special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(pieces, trainers.BpeTrainer(**options))
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def vocabularies():
    def kinds(tokens):
        return [2, 3, 3, 4, *(6 if token.startswith("<0x") else 1 for token in tokens[4:])]

    tokens, merges = trained(pre_tokenizers.ByteLevel(False, use_regex=False), pre_tokenizers.ByteLevel.alphabet())
    yield "gpt2", {"tokens": tokens, "token_type": kinds(tokens), "merges": merges}
    tokens, merges = trained(pre_tokenizers.Metaspace(prepend_scheme="never", split=False), [])
    # Without these, some characters need their bytes.
    tokens = [token for token in tokens if not set(token) & set("🙂你\n")] + [f"<0x{byte:02X}>" for byte in range(256)]
    yield "llama", {"tokens": tokens, "token_type": kinds(tokens), "scores": [-float(n) for n in range(len(tokens))]}


def token_ids(folder):
    found = {"vocabularies": {}, "ids": {}}
    for model, vocabulary in vocabularies():
        found["vocabularies"][model] = vocabulary = vocabulary | {"model": model}
        for pre in PRE_TOKENIZERS if model == "gpt2" else ["default"]:
            path = edited(FIXTURES / "llama.gguf", folder / "vocabulary.gguf", tokenizer_fields(vocabulary, pre))
            theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
            found["ids"][f"{model} {pre}"] = [theirs.tokenize(text.encode(), special=True) for text in TEXTS]
    (FIXTURES / "tokenizers.json").write_text(json.dumps(found, separators=(",", ":")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as drafts:
        EVERY_TYPE.parent.mkdir(exist_ok=True)
        every_type(sys.argv[1], Path(drafts))
        token_ids(Path(drafts))
