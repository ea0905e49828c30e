"""How far quantizing moves SmolLM2's predictions on a page of prose."""

import numpy as np
from checkpoints import SMOLLM, prose_ids
from rows import Divergence
from store import kept

import lowfp_compiler as lowfp

TOKENS = 512
TARGETS = {"int8-block+int8": 0.005, "int8-block+int8+attn": 0.0055}
TARGETS |= {"mxfp4+int8": None, "int4+int8": None, "hif8": None, "hif8-adaptive": None}


def _log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def mean_divergence(reference, logits):
    p, q = _log_softmax(reference), _log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(1).mean())


def smollm(threads):
    ids = prose_ids()[:TOKENS]

    def logits(recipe):
        return lowfp.compile_lm(SMOLLM, recipe, threads).logits(ids)

    reference = np.load(kept("prose-logits.npy", lambda path: np.save(path, logits(None)), SMOLLM, ids))
    for recipe, target in TARGETS.items():
        yield Divergence(f"SmolLM2-135M, {recipe}", mean_divergence(reference, logits(recipe)), target)
