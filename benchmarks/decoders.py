"""Language models against llama.cpp, decoding and reading a prompt; and several sequences at once against one."""

from contextlib import closing
from functools import partial
from typing import NamedTuple

import checkpoints
import llama_cpp
import numpy as np
import shares
from gguf_files import quantized_gguf
from harness import Contender, race
from rows import Row
from store import kept

import lowfp_compiler as lowfp

PROMPT, DECODED = 256, 32
SEQUENCES = 8
TOLERANCE = 0.4


class Match(NamedTuple):
    """Our recipe, llama.cpp's kind of file, and the target ratios."""

    recipe: str
    kind: str
    decoding_target: float
    prompt_target: float


def reference_logits(source, ids):
    """The unquantized model's logits after DECODED tokens, and after all of them."""

    def write(path):
        session = lowfp.compile_lm(source).session()
        np.save(path, [session.feed(piece, last_only=True)[0] for piece in (ids[:DECODED], ids[DECODED:])])

    return np.load(kept("logits.npy", write, str(source), ids, DECODED)).astype(np.float64)


def _ours(lm, pieces):
    session = lm.session()
    return [session.feed(piece, last_only=True) for piece in pieces][-1]


def feed_llama_cpp(llama, pieces, kept_tokens=0):
    llama.n_tokens = kept_tokens
    for piece in pieces:
        llama.eval(piece)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))


def load_llama_cpp(path, threads, **options):
    # llama.cpp itself turns flash attention on by default. Only its Python binding turns it off.
    return llama_cpp.Llama(
        str(path), n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False, **options
    )


def _profile(lm, ids):
    return lm.model.profile({"ids": ids, "past": 0, "capacity": PROMPT, "keep": 1}, runs=1)


def _rows(name, source, ids, match, threads):
    after_decoding, after_prompt = reference_logits(source, ids)
    path, lm = quantized_gguf(source, match.kind), lowfp.compile_lm(source, match.recipe, threads)
    with closing(load_llama_cpp(path, threads)) as llama:

        def timed(pieces, reference):
            ours = Contender(match.recipe, partial(_ours, lm, pieces), TOLERANCE)
            rival = Contender(f"llama.cpp {match.kind}", partial(feed_llama_cpp, llama, pieces), TOLERANCE)
            race([ours, rival], reference, threads)
            return ours, [rival]

        ours, rivals = timed([[token] for token in ids[:DECODED]], after_decoding)
        moved = sum(kernel.moved for kernel in _profile(lm, ids[:1]))
        share = shares.of_bandwidth(moved, ours.seconds / DECODED, threads)
        yield Row(
            f"{name}, {match.recipe}, decoding {DECODED} tokens", threads, ours, rivals, match.decoding_target, share
        )

        ours, rivals = timed([ids], after_prompt)
        operations = sum(kernel.operations for kernel in _profile(lm, ids))
        share = shares.of_arithmetic(operations, ours.seconds, threads, match.recipe)
        yield Row(f"{name}, {match.recipe}, {PROMPT}-token prompt", threads, ours, rivals, match.prompt_target, share)


def seeded_ids():
    return np.random.default_rng(0).integers(0, checkpoints.LLAMA["vocab_size"], PROMPT).tolist()


def llama(match, threads):
    return _rows("Seeded Llama 1B", checkpoints.seeded_llama(), seeded_ids(), match, threads)


def smollm(match, threads):
    return _rows("SmolLM2-135M", checkpoints.SMOLLM, checkpoints.prose_ids()[:PROMPT], match, threads)


def granite(match, threads):
    source = checkpoints.GRANITE
    return _rows("Granite MoE", source, checkpoints.prose_ids(source)[:PROMPT], match, threads)


def many_sequences(recipe, threads):
    """Both ways must give the same tokens. The time includes the prompts, of 8 to 22 tokens."""
    lm, prose = lowfp.compile_lm(checkpoints.SMOLLM, recipe, threads), checkpoints.prose_ids()
    prompts = [prose[40 * n :][: 8 + 2 * n] for n in range(SEQUENCES)]

    def in_turn():
        return [list(lm.generate(prompt, 2 * DECODED, (), draft=None)) for prompt in prompts]

    def together():
        pairs = list(lm.generate_many(prompts, 2 * DECODED, ()))
        return [[token for index, token in pairs if index == number] for number in range(SEQUENCES)]

    ours, rival = Contender(name := recipe or "unquantized", together, 0), Contender("one after another", in_turn, 0)
    race([ours, rival], np.array(in_turn()), threads)
    yield Row(
        f"SmolLM2-135M, {name}, {SEQUENCES} sequences of {2 * DECODED} new tokens",
        threads,
        ours,
        [rival],
        3.0,
        keeps_target=True,
    )


def suites():
    q8 = Match("int8-block+int8", "Q8_0", 1.0, 1.3)
    return {
        "llama-q4": partial(llama, Match("mxfp4+int8", "Q4_0", 1.4, 1.7)),
        "llama-q8": partial(llama, Match("int8-block+int8", "Q8_0", 1.2, 1.7)),
        "smollm-q8": partial(smollm, Match("e4m3", "Q8_0", 1.3, 2.0)),
        "granite-q8": partial(granite, q8),
        "smollm-many": partial(many_sequences, q8.recipe),
        "smollm-wide-many": partial(many_sequences, None),
    }
