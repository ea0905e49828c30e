"""The same GGUF files in lowfp with `+int8`, llama.cpp and ik_llama.cpp: prompts, decoding, error and memory."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from functools import partial

import checkpoints
import numpy as np
from decoders import DECODED
from gguf_files import quantized_gguf, seeded_qwen
from long_contexts import Rates, llama_cpp, ours
from tabulate import tabulate

import lowfp_compiler as lowfp

PROMPT, ROUNDS = 512, 3
FILES = {
    "llama-q4": lambda: quantized_gguf(checkpoints.seeded_llama(), "Q4_K_M"),
    "llama-iq4": lambda: quantized_gguf(checkpoints.seeded_llama(), "IQ4_XS"),
    "qwen-q4": lambda: seeded_qwen("Q4_K_M"),
}
PEAK_MEMORY = """
import re, sys, lowfp_compiler as lowfp
list(lowfp.compile_lm(sys.argv[1], "+int8", int(sys.argv[2])).generate(range(512), 32, ()))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def ik_llama(bench, path, threads, repacks, ids, length):
    """With flash attention. `repacks` is its option -rtr, which lays the weights out anew. It shows no logits."""
    settings = f"-t {threads} -fa 1 -rtr {repacks} -o json -w 0 -r 1 -p {length} -n 0 -gp {length},{DECODED}"
    output = subprocess.run([bench, "-m", path, *settings.split()], capture_output=True, text=True, check=True).stdout
    return Rates(*(test["avg_ts"] for test in json.loads(output[output.index("[\n") :])))


def rows(name, threads, bench):
    path, ids = FILES[name](), np.random.default_rng(0).integers(0, 10**5, PROMPT + DECODED).tolist()
    expected = ours(lowfp.compile_lm(path, threads=2), ids, PROMPT).logits
    contenders = {
        "lowfp": partial(ours, lowfp.compile_lm(path, "+int8", threads)),
        "llama.cpp": partial(llama_cpp, path, threads),
    }
    if bench and name.startswith("llama"):
        contenders |= {f"ik_llama.cpp -rtr {each}": partial(ik_llama, bench, path, threads, each) for each in (0, 1)}
    found = defaultdict(list)
    for _ in range(ROUNDS):
        for contender, run in contenders.items():
            found[contender].append(run(ids, PROMPT))
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path, str(threads)]))
    print(f"{name}: the file has {path.stat().st_size / 1e9:.2f} GB, and lowfp's process peaks at {peak / 1e9:.2f} GB")
    rates = {each: [statistics.median(run[part] for run in runs) for part in (0, 1)] for each, runs in found.items()}
    for contender, (prompt, decoding) in rates.items():
        logits = found[contender][0].logits
        error = None if logits is None else np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        yield name, contender, prompt, rates["lowfp"][0] / prompt, decoding, rates["lowfp"][1] / decoding, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ik-llama-bench", metavar="PATH", help="ik_llama.cpp's llama-bench, built for this CPU")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=FILES, nargs="+", default=FILES)
    arguments = parser.parse_args()
    table = [row for name in arguments.only for row in rows(name, arguments.threads, arguments.ik_llama_bench)]
    headers = "File", "Engine", "Prompt, tokens/s", "Ours over it", "Decoding, tokens/s", "Ours over it", "Error"
    print(tabulate(table, headers, "github", floatfmt=("", "", ".0f", ".2f", ".1f", ".2f", ".4f")))


if __name__ == "__main__":
    main()
