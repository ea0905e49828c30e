"""Whole networks: in int8 against onnxruntime, and with FP8 weights against the float32 peers."""

import numpy as np
import onnx_models
import onnx_quantizers
import onnxruntime
import peers
import shares
from harness import race
from rows import Row
from store import kept

from lowfp_compiler.files.hub import find_file

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx"
MINILM_SHAPES = [(1, 16), (1, 128), (8, 128)]
CALIBRATION_IMAGES = 8
# A whole network in int8 strays further from float32 than one matmul does.
INT8_TOLERANCE = 0.5


def _rows(entries, rivals, reference, feeds, threads, *, target):
    """`entries` maps the name of each row to the model and the recipe that we compile for it."""
    compiled = {
        work: peers.ours(model, feeds, recipe, threads, tolerance=0.2 if recipe == "e4m3" else INT8_TOLERANCE)
        for work, (model, recipe) in entries.items()
    }
    race([*(ours for ours, _ in compiled.values()), *rivals], reference.astype(np.float64), threads)
    for work, (ours, model) in compiled.items():
        operations = sum(kernel.operations for kernel in model.profile(feeds, runs=1))
        share = shares.of_arithmetic(operations, ours.seconds, threads, recipe=entries[work][1])
        yield Row(work, threads, ours, rivals, target, share)


def _against_float32(work, model, feeds, threads, target):
    rivals = [peers.onnx_runtime(model, feeds, threads), peers.open_vino_float32(model, feeds, threads)]
    return _rows({f"{work}, e4m3": (model, "e4m3")}, rivals, rivals[0].call(), feeds, threads, target=target)


def _sentences():
    for batch, length in MINILM_SHAPES:
        ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        yield f"MiniLM, {batch}x{length} tokens", feeds


def minilm_float32(threads):
    for work, feeds in _sentences():
        yield from _against_float32(work, find_file(f"{MINILM}/model.onnx"), feeds, threads, 1.25)


def minilm_int8(threads):
    wide, published = find_file(f"{MINILM}/model.onnx"), find_file(f"{MINILM}/model_quantized.onnx")
    for work, feeds in _sentences():
        entries = {f"{work}, its int8 file": (published, None), f"{work}, int8+act": (wide, "int8+act")}
        rival = peers.onnx_runtime(published, feeds, threads, "onnxruntime int8", INT8_TOLERANCE)
        reference = peers.onnx_runtime(wide, feeds, threads).call()
        yield from _rows(entries, [rival], reference, feeds, threads, target=1.0)


def _image(seed):
    return {"x": np.random.default_rng(seed).standard_normal((1, 3, 224, 224), np.float32)}


def _write_resnet_qdq(path):
    samples = [_image(seed) for seed in range(1, CALIBRATION_IMAGES + 1)]
    onnx_quantizers.write_static_qdq(onnx_models.resnet(), samples, path)


def resnet_float32(threads):
    return _against_float32("ResNet-50, batch 1", onnx_models.resnet(), _image(0), threads, 1.0)


def resnet_int8(threads):
    feeds = _image(0)
    qdq = kept("resnet-qdq.onnx", _write_resnet_qdq, CALIBRATION_IMAGES, onnxruntime.__version__)
    logits = kept(
        "resnet-logits.npy", lambda path: np.save(path, peers.onnx_runtime(onnx_models.resnet(), feeds, threads).call())
    )
    rival = peers.onnx_runtime(qdq, feeds, threads, "onnxruntime QDQ", INT8_TOLERANCE)
    entries = {"ResNet-50, batch 1, its QDQ file, int8+int8": (qdq, "int8+int8")}
    return _rows(entries, [rival], np.load(logits), feeds, threads, target=1.0)


def suites():
    return {
        "minilm-int8": minilm_int8,
        "minilm-float32": minilm_float32,
        "resnet-int8": resnet_int8,
        "resnet-float32": resnet_float32,
    }
