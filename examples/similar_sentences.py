"""Embeds sentences with MiniLM in int8, and ranks them by their similarity to a query. Needs the `all` extra.

python examples/similar_sentences.py ["a query" ["a sentence" ...]]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import lowfp_compiler as lowfp

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my model smaller?"
SENTENCES = [
    "The bakery on the corner sells sourdough on Saturdays.",
    "Storing weights as 8-bit floats shrinks a model to a quarter of its size.",
    "I keep forgetting where I left my keys.",
    "Deep learning models are trained by gradient descent.",
    "The train to the coast leaves at nine.",
]


def embed(model, tokenizer, sentences):
    rows = [tokenizer.encode(sentence).ids for sentence in sentences]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for row, tokens in zip(ids, rows, strict=True):
        row[: len(tokens)] = tokens
    mask = ids != 0  # 0 is the padding token
    states = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    pooled = (states * mask[..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def main():
    query, *sentences = sys.argv[1:] or [QUERY]
    sentences = sentences or SENTENCES
    model = lowfp.compile(f"hf:{REPOSITORY}/onnx/model.onnx", recipe="int8-block+int8")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    target, *others = embed(model, tokenizer, [query, *sentences])
    print(query)
    for similarity, sentence in sorted(zip(np.array(others) @ target, sentences, strict=True), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")


if __name__ == "__main__":
    main()
