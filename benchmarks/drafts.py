"""What a step of a few tokens costs, and what drafts and shared prefixes gain. Every way must give the same tokens."""

import argparse
import logging
from functools import partial

import checkpoints
import numpy as np
from harness import Contender, race
from tabulate import tabulate

import lowfp_compiler as lowfp

LARGER_SMOLLM = "hf:HuggingFaceTB/SmolLM2-360M-Instruct"
RECIPE, DRAFT_RECIPE = "int8-block+int8", "int4+int8+fit"
STEPS, CACHED, NEW_TOKENS = (1, 2, 4, 8), 32, 128
QUESTIONS = ("Why is the sky blue?", "Write a short story about a lighthouse keeper.", "How do I make pancakes?")


def passage():
    return " ".join(checkpoints.PROSE.read_text(encoding="utf-8").split()[:110])


def steps(recipe, threads):
    """The time of a step of each size, over that of one token."""
    session = lowfp.compile_lm(checkpoints.seeded_llama(), recipe, threads).session()
    ids = np.random.default_rng(0).integers(0, checkpoints.LLAMA["vocab_size"], CACHED + max(STEPS))
    reference = session.feed(ids)[CACHED].astype(np.float64)

    def step(count):
        session.rewind(ids[:CACHED])
        return session.feed(ids[CACHED : CACHED + count])[0]

    contenders = [Contender(str(count), partial(step, count), 0) for count in STEPS]
    race(contenders, reference, threads)
    return [
        recipe,
        f"{contenders[0].seconds * 1e3:.1f} ms",
        *(c.seconds / contenders[0].seconds for c in contenders[1:]),
    ]


def speedup(slow, fast, threads):
    contenders = [Contender("slow", slow, 0), Contender("fast", fast, 0)]
    race(contenders, np.array(slow()), threads)
    return contenders[0].seconds / contenders[1].seconds


def with_draft(lm, draft, questions, threads, **options):
    """Each session has read its prompt already, so the times are those of decoding."""
    prompts = [lm.text.chat([{"role": "user", "content": question}]) for question in questions]
    sessions = [lm.session() for _ in prompts]

    def answers(draft):
        generate = partial(lm.generate, max_new_tokens=NEW_TOKENS, draft=draft, **options)
        return [token for ids, own in zip(prompts, sessions, strict=True) for token in generate(ids, session=own)]

    return speedup(partial(answers, None), partial(answers, draft), threads)


def with_shared_prefix(lm, threads):
    system = {"role": "system", "content": checkpoints.PROSE.read_text(encoding="utf-8")}
    prompts = [lm.text.chat([system, {"role": "user", "content": text}]) for text in (*QUESTIONS, "Who wrote this?")]

    def in_turn():
        session = lm.session()
        return [list(lm.generate(prompt, 16, (), session=session, draft=None)) for prompt in prompts]

    def together():
        pairs = list(lm.generate_many(prompts, 16, ()))
        return [[token for index, token in pairs if index == number] for number in range(len(prompts))]

    return speedup(in_turn, together, threads)


def gains(threads):
    lm = lowfp.compile_lm(LARGER_SMOLLM, RECIPE, threads)
    lookup = partial(with_draft, lm, "lookup", threads=threads)
    yield "Lookup, copying a passage", lookup([f"Repeat this text exactly:\n\n{passage()}"])
    misspelled = passage().replace(" the ", " teh ")
    yield "Lookup, correcting a passage", lookup([f"Fix the spelling mistakes in this text:\n\n{misspelled}"])
    yield "Lookup, free text", lookup(QUESTIONS)
    yield "Lookup, free text, sampled", lookup(QUESTIONS, temperature=0.8, seed=0)
    yield "Four prompts with one system prompt, together", with_shared_prefix(lm, threads)
    wide, draft = (lowfp.compile_lm(LARGER_SMOLLM, recipe, threads) for recipe in (None, DRAFT_RECIPE))
    yield f"Unquantized, drafted by {DRAFT_RECIPE}", with_draft(wide, draft, QUESTIONS, threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    logging.disable(logging.WARNING)
    headers = "Seeded Llama 1B", "One token", *(f"{count} tokens" for count in STEPS[1:])
    table = [steps(recipe, threads) for recipe in ("mxfp4+int8", RECIPE)]
    print(tabulate(table, headers, "github", floatfmt=".2f"), end="\n\n", flush=True)
    print(tabulate(gains(threads), (f"SmolLM2-360M, {RECIPE}", "Speedup"), "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
