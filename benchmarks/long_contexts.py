"""SmolLM2 with `+attn` at long contexts, against itself at a short one, llama.cpp and ik_llama.cpp."""

import argparse
import json
import logging
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import NamedTuple

import checkpoints
import numpy as np
from decoders import DECODED, feed_llama_cpp, load_llama_cpp
from divergence import mean_divergence
from gguf_files import quantized_gguf
from tabulate import tabulate

import lowfp_compiler as lowfp

RECIPE = "int8-block+int8+attn"
SHORT_PROMPT, LENGTHS = 512, (4096, 8000)
ROUNDS = 3


class Rates(NamedTuple):
    """Tokens a second in reading a prompt and in decoding after it, with the decoded tokens' logits."""

    prompt: float
    decoding: float
    logits: np.ndarray | None = None


def timed(feed, ids, length):
    """`feed(tokens, past)` gives the last token's logits."""
    times = [time.perf_counter()]
    feed(ids[:length], 0)
    times.append(time.perf_counter())
    logits = [feed(ids[past : past + 1], past).copy() for past in range(length, length + DECODED)]
    return Rates(length / (times[1] - times[0]), DECODED / (time.perf_counter() - times[1]), np.array(logits))


def ours(lm, ids, length):
    session = lm.session()
    return timed(lambda tokens, past: session.feed(tokens, last_only=True)[0], ids, length)


def llama_cpp(path, threads, ids, length):
    with closing(load_llama_cpp(path, threads, n_ctx=length + DECODED)) as llama:
        return timed(lambda tokens, past: feed_llama_cpp(llama, [tokens], past), ids, length)


def ik_llama(bench, path, threads, ids, length):
    """Its fastest settings: flash attention and an 8-bit cache. It shows no logits."""
    settings = f"-t {threads} -fa 1 -ctk q8_0 -ctv q8_0 -o json -w 0 -r 1"
    settings += f" -p {length} -n 0 -gp {length},{DECODED}"
    output = subprocess.run([bench, "-m", path, *settings.split()], capture_output=True, text=True, check=True).stdout
    return Rates(*(test["avg_ts"] for test in json.loads(output)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ik-llama-bench", metavar="PATH", help="ik_llama.cpp's llama-bench, built for this CPU")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    source, threads = checkpoints.SMOLLM, arguments.threads
    ids, path = np.resize(checkpoints.prose_ids(), max(LENGTHS) + DECODED).tolist(), quantized_gguf(source, "Q8_0")
    contenders = {
        RECIPE: partial(ours, lowfp.compile_lm(source, RECIPE, threads)),
        "llama.cpp Q8_0": partial(llama_cpp, path, threads),
    }
    if arguments.ik_llama_bench:
        contenders["ik_llama.cpp Q8_0, q8_0 cache"] = partial(ik_llama, arguments.ik_llama_bench, path, threads)

    wide, found = lowfp.compile_lm(source), defaultdict(list)
    for _ in range(ROUNDS):
        # Decoding at the start follows a prompt of one token.
        prompt, start = (contenders[RECIPE](ids, length) for length in (SHORT_PROMPT, 1))
        found[RECIPE, SHORT_PROMPT].append(Rates(prompt.prompt, start.decoding))
        for length in LENGTHS:
            for name, run in contenders.items():
                found[name, length].append(run(ids, length))
    references, table = {length: ours(wide, ids, length).logits for length in LENGTHS}, []
    for (name, length), rounds in found.items():
        rates = [statistics.median(each[column] for each in rounds) for column in range(2)]
        logits = rounds[0].logits
        table.append([length, name, *rates, None if logits is None else mean_divergence(references[length], logits)])
    headers = "Context", "Runtime", "Prompt, tokens/s", "Decoding, tokens/s", "KL of the decoded tokens"
    print(tabulate(table, headers, "github", floatfmt=("", "", ".0f", ".1f", ".4f")))


if __name__ == "__main__":
    main()
