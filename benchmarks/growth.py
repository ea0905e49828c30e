"""How time and memory grow with the work, and that an idle model uses no CPU.

Each figure comes from a fresh process, so that its peak memory is its own.
"""

import json
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from checkpoints import SMOLLM, write_checkpoint
from tabulate import tabulate

import lowfp_compiler as lowfp

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def fresh(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def cost_of(call):
    """Seconds, and the megabytes that the call adds at its peak."""
    before = resident_mb()
    Path("/proc/self/clear_refs").write_text("5")
    times = []
    for _ in range(3):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), peak_mb() - before


def peak_mb():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def batch(count):
    model = lowfp.compile(MINILM, "e4m3")
    feeds = model.sample_inputs({"batch_size": count, "sequence_length": 128})
    return cost_of(lambda: model.run(feeds))


def context(count):
    lm = lowfp.compile_lm(SMOLLM, "e4m3")
    return cost_of(lambda: lm.session().feed(np.arange(count), last_only=True))


def with_layers(count, folder):
    from lowfp_compiler.lm.checkpoint.folder import read_checkpoint

    checkpoint = read_checkpoint(SMOLLM)
    kept = {
        name: x for name, x in checkpoint.tensors.items() if "layers" not in name or int(name.split(".")[2]) < count
    }
    write_checkpoint(folder, json.loads(checkpoint.texts["config.json"]) | {"num_hidden_layers": count}, kept)


def layers(count):
    with tempfile.TemporaryDirectory() as folder:
        fresh(with_layers, count, Path(folder))
        lm = lowfp.compile_lm(folder, "e4m3")
    return cost_of(lambda: lm.session().feed(np.arange(256), last_only=True))


def idle():
    model = lowfp.compile(MINILM, "e4m3")
    model.run(model.sample_inputs())
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(2)
    return (time.process_time() - before) / 2


def main():
    from lowfp_compiler.files.hub import find_file

    for name in (MINILM, f"{SMOLLM}/model.safetensors"):
        find_file(name)
    with tempfile.TemporaryDirectory() as os.environ["LOWFP_CACHE_DIR"]:
        rows = []
        for what, function, size in (
            ("MiniLM batch", batch, 4),
            ("SmolLM2 prompt", context, 400),
            ("SmolLM2 layers", layers, 3),
        ):
            (short, small), (long, large) = fresh(function, size), fresh(function, 10 * size)
            rows.append([what, f"{size} to {10 * size}", f"{long / short:.1f}x", f"{small:.0f} to {large:.0f}"])
        print(tabulate(rows, ["Ten times the", "Size", "Time", "Memory of a call, MB"], "github"))
        print(f"\nAn idle model uses {fresh(idle):.2%} of a core.")


if __name__ == "__main__":
    main()
