"""The speed of HiFloat4 and of each integer width: on 512 rows, and in a 1B Llama beside ik_llama.cpp's 4-bit types."""

import argparse
import statistics
import subprocess
from collections import defaultdict
from functools import partial
from pathlib import Path

import checkpoints
import numpy as np
from decoders import DECODED
from harness import Contender, race
from llama_cpp_files import unquantized
from long_contexts import ours
from same_files import PROMPT, ROUNDS, ik_llama
from store import kept
from tabulate import tabulate

import lowfp_compiler as lowfp

RECIPES = [f"{name}+int8" for name in ("hif4", "mxfp4", "int2", "int3", "int4", "int5", "int6")]
IK_KINDS = ("Q4_0", "Q4_K_S", "IQ4_XS", "MXFP4")


def matmul_rows(recipes, threads):
    rng, graph = np.random.default_rng(0), lowfp.Graph()
    x, w = rng.standard_normal((512, 4096), np.float32), rng.standard_normal((4096, 4096), np.float32)
    graph.output("y", graph.input("x", x.shape) @ graph.weight("w", w))
    contenders = [Contender(name, partial(lowfp.compile(graph, name, threads), x), 0.5) for name in recipes]
    race(contenders, x @ w, threads)
    return [(each.name, str(each), each.error) for each in contenders]


def ik_file(source, kind, programs):
    def write(path):
        subprocess.run([programs / "llama-quantize", unquantized(source), path, kind], check=True, capture_output=True)

    return kept(f"ik-{kind}.gguf", write, source)


def model_rows(recipes, threads, programs, kinds):
    source, ids = (
        str(checkpoints.seeded_llama()),
        np.random.default_rng(0).integers(0, 10**5, PROMPT + DECODED).tolist(),
    )
    expected = ours(lowfp.compile_lm(source, threads=threads), ids, PROMPT).logits
    contenders = {name: partial(ours, lowfp.compile_lm(source, name, threads)) for name in recipes}
    for kind in kinds if programs else ():
        run = partial(ik_llama, programs / "llama-bench", ik_file(source, kind, programs), threads)
        contenders |= {f"ik_llama.cpp {kind} -rtr {each}": partial(run, each) for each in (0, 1)}
    found = defaultdict(list)
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            found[name].append(run(ids, PROMPT))
    for name, runs in found.items():
        logits = runs[0].logits
        error = None if logits is None else np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        yield name, *(statistics.median(run[part] for run in runs) for part in (0, 1)), error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ik-llama", type=Path, help="the folder of ik_llama.cpp's llama-bench and llama-quantize")
    parser.add_argument("--kinds", nargs="+", default=IK_KINDS)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    recipes, threads = arguments.recipes, arguments.threads
    print(tabulate(matmul_rows(recipes, threads), ("512 x 4096 x 4096", "Time", "Error"), "github", ".3f"), flush=True)
    headers = "Llama 1B", "Prompt, tokens/s", "Decoding, tokens/s", "Error"
    rows = model_rows(recipes, threads, arguments.ik_llama, arguments.kinds)
    print(tabulate(rows, headers, "github", ("", ".0f", ".1f", ".3f")))


if __name__ == "__main__":
    main()
