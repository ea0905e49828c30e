"""Language models of real sizes: their peak memory, the time to a first token, and experts that stay on disk.

Each figure comes from a fresh process. The seeded checkpoints need about 2.5 times the machine's memory on disk.
"""

import argparse
import json
import math
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoints
from gguf_files import quantized_gguf
from store import FOLDER
from tabulate import tabulate

from lowfp_compiler.runtime.experts import READERS
from lowfp_compiler.runtime.limits import cores, memory_bytes

STARTS = 5
DECODED = 32
# Each prints a line at its first token.
OURS = """
import json, sys, time, zlib
import lowfp_compiler as lowfp
source, recipe, expert_memory, ids, count = json.loads(sys.argv[1])
lm = lowfp.compile_lm(source, recipe, expert_memory=expert_memory)
session = lm.session()
logits = session.feed(ids, last_only=True)
print(logits.argmax(), flush=True)
before, started, bits = lm.expert_stats, time.perf_counter(), 0
for _ in range(count):
    logits = session.feed([logits.argmax()])
    bits = zlib.crc32(logits, bits)
figures = {"rate": count / (time.perf_counter() - started), "bits": bits}
figures |= {name: value - getattr(before, name) for name, value in vars(lm.expert_stats).items()} if before else {}
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
print(json.dumps(figures | {"peak": peak, "weights": session.decoder.interface.weight_bytes}))
"""
THEIRS = """
import json, sys
import llama_cpp
path, threads, ids = json.loads(sys.argv[1])
llama = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
print(next(llama.generate(ids, temp=0)), "{}", sep="\\n", flush=True)
"""
PROMPT = list(range(1000, 1008))


def fresh(program, *arguments):
    """The program's figures, with the seconds from its start to its first token."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", program, json.dumps(arguments)], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        return {"seconds": time.perf_counter() - started} | json.loads(child.stdout.read())


def ours(source, recipe, expert_memory=None, ids=PROMPT, count=0):
    return fresh(OURS, str(source), recipe, expert_memory, ids, count)


def start(name, source, recipe, kind):
    cold, gguf = ours(source, recipe), str(quantized_gguf(source, kind))
    rounds = [(ours(source, recipe), fresh(THEIRS, gguf, cores(), PROMPT)) for _ in range(1 + STARTS)]
    # The first round brings both files into the page cache.
    cached, rival = (statistics.median(run["seconds"] for run in side[1:]) for side in zip(*rounds, strict=True))
    weights, peak = cold["weights"] / 1e9, max(run["peak"] for run, _ in rounds) / 1e9
    return {
        "Model": f"{name}, {recipe}" if recipe else name,
        "Weights, GB": f"{weights:.2f}",
        "Peak compiling (limit)": f"{cold['peak'] / 1e9:.2f} ({1.1 * weights + 1:.2f})",
        "Peak cached (limit)": f"{peak:.2f} ({1.1 * weights + 0.3:.2f})",
        "Compile, s": f"{cold['seconds']:.0f}",
        "First token, s": f"{cached:.2f}",
        "llama.cpp, s": f"{rival:.2f} ({kind})",
        "Ours over its (limit 2)": f"{cached / rival:.2f}",
    }


def disk_row(name, cold, run):
    return {
        "Model": name,
        "Weights, GB": f"{run['weights'] / 1e9:.2f}",
        "Peak compiling and cached, GB": f"{cold['peak'] / 1e9:.2f}, {run['peak'] / 1e9:.2f}",
        "Hits": f"{run['hits'] / run['requests']:.0%}",
        "MB read a token": f"{run['bytes_read'] / DECODED / 1e6:.0f}",
        "Waiting": f"{run['seconds_waited'] * run['rate'] / DECODED:.0%}",
        "Tokens/s": f"{run['rate']:.2f}",
    }


def granite():
    source, recipe, ids = checkpoints.GRANITE, "e4m3-block", checkpoints.prose_ids(checkpoints.GRANITE)[:64]
    cold, run, resident = (ours(source, recipe, memory, ids, DECODED) for memory in ("128MB", "128MB", None))
    if run["bits"] != resident["bits"]:
        raise SystemExit("experts from disk changed the logits")
    return disk_row(f"Granite MoE, {recipe}, 128 MB", cold, run) | {"Limit": f"{resident['rate']:.1f}, resident"}


def read_rate(path, size, count=2000):
    """Bytes a second, for scattered reads of `size` that bypass the page cache."""
    file, records = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size // size

    def read(numbers):
        with mmap.mmap(-1, size) as buffer:
            for number in numbers:
                os.preadv(file, [buffer], number * 7919 % records * size)

    started = time.perf_counter()
    with ThreadPoolExecutor(READERS) as readers:
        list(readers.map(read, (range(first, count, READERS) for first in range(READERS))))
    os.close(file)
    return count * size / (time.perf_counter() - started)


def larger_than_memory():
    config, cache = checkpoints.QWEN_MOE, Path(os.environ["LOWFP_CACHE_DIR"])
    matrix = config["moe_intermediate_size"] * config["hidden_size"]
    layers = math.ceil(memory_bytes() / (3 * matrix * config["num_experts"]))
    checkpoints.write_block_fp8(source := cache / "source", config | {"num_hidden_layers": layers})
    cold = ours(source, None, "4GB")
    entry = max(cache.glob("*.lowfp-cache"), key=lambda path: path.stat().st_size)
    # Otherwise the system's own cache would serve much of the file.
    with entry.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    run, rate = ours(source, None, "4GB", count=DECODED), read_rate(entry, matrix)
    allowed = f"{rate * DECODED / run['bytes_read']:.2f}, at the disk's {rate / 1e9:.2f} GB/s"
    return disk_row(f"Seeded Qwen3-MoE, {layers} layers, 4 GB", cold, run) | {"Limit": allowed}


PARTS = {
    "1b": lambda: start("Seeded Llama 1B", checkpoints.seeded_llama(), "int8-block+int8", "Q8_0"),
    "8b": lambda: start("Seeded Llama 8B in block FP8", checkpoints.seeded_llama_8b(), None, "Q8_0"),
    "granite": granite,
    "larger-than-memory": larger_than_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    FOLDER.mkdir(parents=True, exist_ok=True)
    os.environ["LOWFP_CACHE_GB"] = str(2 * memory_bytes() / 1e9)
    # An installed package has its bytecode, and so should a checkout.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for part in parser.parse_args().only:
        with tempfile.TemporaryDirectory(prefix="partial-", dir=FOLDER) as os.environ["LOWFP_CACHE_DIR"]:
            print(tabulate([PARTS[part]()], "keys", "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
