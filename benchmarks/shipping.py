"""Models that have left Python: built for C, exported to onnxruntime, and compiled by IREE. For docs/shipping.md."""

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import onnx_quantizers
import peers
from harness import race
from networks import INT8_TOLERANCE, MINILM
from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_dim_param_fixed
from sklearn.datasets import load_sample_images
from speech import UNITS, lstm
from tabulate import tabulate

import lowfp_compiler as lowfp
from lowfp_compiler.files.hub import find_file
from lowfp_compiler.lm.feeds import decoder_feeds

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from c_programs import CProgram

ROUNDS, ROUND_SECONDS = 15, 0.25
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def photos(count, seed):
    """Crops of scikit-learn's two photographs."""
    rng, images = np.random.default_rng(seed), load_sample_images().images
    corners = zip(rng.integers(0, 427 - 224, count), rng.integers(0, 640 - 224, count), strict=True)
    crops = np.float32([images[n % 2][top : top + 224, left : left + 224] for n, (top, left) in enumerate(corners)])
    return [{"x": x.transpose(2, 0, 1)[None].copy()} for x in (crops / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION]


def sentence(length):
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _built_cases():
    minilm, ids = find_file(f"{MINILM}/model.onnx"), np.arange(1000, 1048)
    steps = [decoder_feeds(ids[start:stop], start, 256, 1) for start, stop in pairwise([0, *range(16, 49)])]
    yield "MiniLM, 128 tokens", minilm, "int8+int8", [sentence(128)]
    yield "MiniLM, 128 tokens", minilm, "e4m3", [sentence(128)]
    yield "ResNet-18", onnx_models.resnet18(), "e4m3", photos(1, 0)
    yield "LSTM, 100 steps", lstm(), "int8+int8", [{"x0": np.ones((100, 1, UNITS), np.float32)}]
    yield "SmolLM2-135M, 16 tokens and 32 more", "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "int8+int8", steps


def _python_seconds(model, calls):
    session, start = model.texts and lowfp.LanguageModel(model).session(), time.perf_counter()
    for feeds in calls:
        session.feed(feeds["ids"], last_only=True) if session else model.run(feeds)
    return time.perf_counter() - start


def built(folder, thread_counts):
    """Rounds alternate between Python and a new C process. Each time is the median of a round, less its first pass."""
    for work, source, recipe, calls in _built_cases():
        program = CProgram(lowfp.compile(source, recipe), folder)
        row = {"Model": work, "Recipe": recipe}
        for threads in thread_counts:
            model, ratios = lowfp.compile(source, recipe, threads), []
            repeats = 3 + int(ROUND_SECONDS / min(_python_seconds(model, calls) for _ in range(2)))
            program.write_calls(calls)
            for _ in range(ROUNDS):
                python = [_python_seconds(model, calls) for _ in range(repeats)]
                time.sleep(0.01)
                in_c = np.array(program.start(threads, repeats).stderr.split(), float).reshape(repeats, -1).sum(1)
                ratios.append(np.median(in_c[1:]) / np.median(python[1:]))
            row[f"C over Python, {threads} threads"] = f"{statistics.median(ratios):.3f}"
        program.write_calls(calls[:1])
        starts = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            assert program.start(max(thread_counts)).returncode == 0
            starts.append(time.perf_counter() - start)
        row["A whole process with one call"] = f"{statistics.median(starts) * 1e3:.0f} ms"
        row["Code"] = f"{(folder / 'model.o').stat().st_size / 1e3:.0f} kB"
        yield row | {"Weights": f"{(folder / 'model.weights').stat().st_size / 1e6:.1f} MB"}


def in_onnxruntime(folder, thread_counts):
    """Both quantizers calibrate on the same 32 crops. The error is that of the logits, on 32 others."""
    resnet, samples, held_out = onnx_models.resnet18(), photos(32, 1), photos(32, 2)
    files = {"onnxruntime's quantize_static": folder / "theirs.onnx", "The float32 file": resnet}
    onnx_quantizers.write_static_qdq(resnet, samples, folder / "theirs.onnx")
    for recipe, calibration in (("int8-static", samples), ("int8", None)):
        lowfp.compile(resnet, recipe, calibration=calibration).export(path := folder / f"{recipe}.onnx")
        files[f"lowfp's export, `{recipe}`"] = path
    batch, rows = {"x": np.concatenate([feeds["x"] for feeds in held_out])}, {name: {"File": name} for name in files}
    wide = peers.onnx_runtime(resnet, batch, 2).call()
    for name, file in files.items():
        rows[name]["Error"] = (
            f"{np.linalg.norm(peers.onnx_runtime(file, batch, 2).call() - wide) / np.linalg.norm(wide):.3f}"
        )
    for threads in thread_counts:
        contenders = [
            peers.onnx_runtime(file, held_out[0], threads, name, INT8_TOLERANCE) for name, file in files.items()
        ]
        race(contenders, wide[:1], threads)
        for each in contenders:
            rows[each.name][f"{threads} threads"] = f"{each}, {each.seconds / contenders[0].seconds:.2f}x"
    return rows.values()


def _imported_by_iree(source, sizes, folder):
    """The float32 model as IREE's own importer reads it, with fixed sizes."""
    model = onnx.ModelProto.FromString(source.SerializeToString())
    for name, size in sizes.items():
        make_dim_param_fixed(model.graph, name, size)
    fix_output_shapes(model)
    onnx.save(model, folder / "float.onnx")
    importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx", "--opset-version=21"]
    subprocess.run([*importer, folder / "float.onnx", "-o", folder / "float.mlir"], check=True)
    return folder / "float.mlir"


def in_iree(folder, thread_counts):
    minilm = onnx.load(find_file(f"{MINILM}/model.onnx"))
    for work, source, feeds, sizes in (
        ("MiniLM, 128 tokens", minilm, sentence(128), {"batch_size": 1, "sequence_length": 128}),
        ("ResNet-18", onnx_models.resnet18(), photos(1, 0)[0], {"batch": 1}),
    ):
        lowfp.compile(source, "e4m3", sizes=sizes).export(folder / "ours.mlir")
        theirs, wide = _imported_by_iree(source, sizes, folder), peers.onnx_runtime(source, feeds, 1).call()
        for threads in thread_counts:
            contenders = [
                peers.ours(source, feeds, "e4m3", threads)[0],
                peers.iree(folder / "ours.mlir", feeds, threads, "IREE, on that export", 0.2),
                peers.iree(theirs, feeds, threads, "IREE, on the float32 ONNX", 1e-4),
            ]
            race(contenders, wide, threads)
            yield {"Model": work, "Threads": threads} | {
                each.name: f"{each}, error {each.error:.2g}" for each in contenders
            }


def main():
    tables = {"c": built, "onnxruntime": in_onnxruntime, "iree": in_iree}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            print(
                tabulate(tables[name](Path(folder), arguments.threads), "keys", "github", disable_numparse=True),
                end="\n\n",
            )


if __name__ == "__main__":
    main()
