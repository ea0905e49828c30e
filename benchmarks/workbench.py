"""Zero compression against dense weights, and fitted tapers against HiFloat8."""

from dataclasses import replace
from functools import partial

import checkpoints
import numpy as np
import onnx_models
from harness import Contender, race
from matmuls import SHAPES
from rows import Row

import lowfp_compiler as lowfp
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.recipes.presets import PRESETS

ZEROS = 0.6
PROMPT, DECODED = 256, 32


def pruned(threads):
    shape, random = SHAPES["gemv"], np.random.default_rng(0)
    weights, x = (random.standard_normal(size, np.float32) for size in ((shape.k, shape.n), (1, shape.k)))
    weights *= random.random(weights.shape, np.float32) > ZEROS
    source, reference = onnx_models.matmul(weights), x.astype(np.float64) @ weights
    for cpu in ["host", "x86-64-v3"][: 1 + find_target("x86-64-v3").runs_here]:
        for name in ("hif8", "hif8+bf16", "int8+int8"):
            recipes = {"compressed": replace(PRESETS[name], compress_zeros=True), "dense": name}
            models = {kind: lowfp.compile(source, recipe, threads, cpu) for kind, recipe in recipes.items()}
            ours, dense = (Contender(kind, partial(model, x), 0.05) for kind, model in models.items())
            race([ours, dense], reference, threads)
            share = f"{models['compressed'].weight_bytes / models['dense'].weight_bytes:.0%} of the bytes"
            work = f"{shape}, {name}, {ZEROS:.0%} zeros compressed" + ("" if cpu == "host" else f", for {cpu}")
            yield Row(work, threads, ours, [dense], 1.2 if cpu == "host" else None, share)


def _last_logits(lm, pieces):
    session = lm.session()
    return [session.feed(piece, last_only=True) for piece in pieces][-1]


def adaptive(threads):
    ids = checkpoints.prose_ids()[:PROMPT]
    wide, *models = (lowfp.compile_lm(checkpoints.SMOLLM, each, threads) for each in (None, "hif8-adaptive", "hif8"))
    works = {f"decoding {DECODED} tokens": [[token] for token in ids[:DECODED]], f"{PROMPT}-token prompt": [ids]}
    for work, pieces in works.items():
        ours, plain = (
            Contender(name, partial(_last_logits, lm, pieces), 0.4)
            for name, lm in zip(("hif8-adaptive", "hif8"), models, strict=True)
        )
        race([ours, plain], _last_logits(wide, pieces).astype(np.float64), threads)
        yield Row(f"SmolLM2-135M, hif8-adaptive, {work}", threads, ours, [plain], 0.9, keeps_target=True)


def suites():
    return {"gemv-pruned": pruned, "smollm-adaptive": adaptive}
