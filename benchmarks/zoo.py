"""Seeded models of many kinds, in float32 and as onnxruntime quantizes them, against the faster of two peers."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_quantizers
import onnxruntime
import peers
from harness import race
from networks import INT8_TOLERANCE
from rows import Row
from store import kept

IMAGE = (3, 224, 224)
# The shape of each model's input, after a batch of 1.
SHAPES = {
    "vit_small": IMAGE,
    "whisper_tiny": (80, 3000),
    "resnet18": IMAGE,
    "resnext": IMAGE,
    "mobilenet_v2": IMAGE,
    "mobilenet_v3": IMAGE,
    "efficientnet_b0": IMAGE,
    "convnext": IMAGE,
    "detector_pyramid": (3, 384, 384),
    "unet": (3, 128, 128),
    "dilated_segmenter": (3, 256, 256),
    "diffusion_decoder": (4, 24, 24),
    "wav2vec_front": (1, 32000),
    "video_resnet": (3, 8, 64, 64),
}
# These show how tuning carries over to other models, which they can only do while nobody profiles them.
SET_ASIDE = {
    "mobilevit": (3, 256, 256),
    "shufflenet": IMAGE,
    "densenet": IMAGE,
    "vocoder": (80, 200),
}
# These are written in transformers' code, and not in ours.
FROM_TRANSFORMERS = {
    "swin": IMAGE,
    "segformer": (3, 256, 256),
    "t5": (128,),
    "deberta": (256,),
    "conformer": (250, 256),
}
TAKE_TOKENS = ("t5", "deberta")
ALL_SHAPES = SHAPES | SET_ASIDE | FROM_TRANSFORMERS
# `make bench` creates this environment. transformers needs an older tokenizers than the other benchmarks.
TRANSFORMERS_PYTHON = f"{sys.prefix}-torch/bin/python"
# onnxruntime gives a softmax the range from 0 to 1, in which the weights of 1,500 keys would all round to 0.
FLOAT_OPS = {"whisper_tiny": ("Softmax",)}
# OpenVINO cannot compile these models' int8 files. With the first, it ends the process by a segmentation fault.
CRASHES_OPENVINO = {"densenet", "conformer"}
CALIBRATION_INPUTS = 2
TARGET = 0.9


def feeds_for(name, seed=0):
    rng, shape = np.random.default_rng(seed), (1, *ALL_SHAPES[name])
    return {"x": rng.integers(1, 1000, shape) if name in TAKE_TOKENS else rng.standard_normal(shape, np.float32)}


def _script(name):
    return Path(__file__).with_name("transformers_models.py" if name in FROM_TRANSFORMERS else "zoo_models.py")


def _source(name):
    return _script(name).read_text(), ALL_SHAPES[name]


def float_file(name):
    def write(path):
        if name in FROM_TRANSFORMERS:
            np.save(example := path.with_suffix(".npy"), feeds_for(name)["x"])
            subprocess.run([TRANSFORMERS_PYTHON, _script(name), name, example, path], check=True)
        else:
            import zoo_models

            zoo_models.export(name, feeds_for(name)["x"], path)

    return kept(f"{name}.onnx", write, _source(name))


def int8_file(name):
    def write(path):
        samples = [feeds_for(name, seed + 1) for seed in range(CALIBRATION_INPUTS)]
        onnx_quantizers.write_static_qdq(onnx.load(float_file(name)), samples, path, FLOAT_OPS.get(name, ()))

    settings = CALIBRATION_INPUTS, onnxruntime.__version__, *FLOAT_OPS.get(name, ())
    return kept(f"{name}-qdq.onnx", write, _source(name), *settings)


def _float32(name, feeds, threads):
    path = float_file(name)
    rivals = [peers.onnx_runtime(path, feeds, threads), peers.open_vino_float32(path, feeds, threads)]
    return peers.ours(path, feeds, None, threads, tolerance=1e-4)[0], rivals


def _int8_peers(name, feeds, threads):
    runtimes = [peers.onnx_runtime] if name in CRASHES_OPENVINO else [peers.onnx_runtime, peers.open_vino]
    return [peer(int8_file(name), feeds, threads, tolerance=INT8_TOLERANCE) for peer in runtimes]


def _int8(name, feeds, threads):
    ours = peers.ours(int8_file(name), feeds, "int8+int8", threads, tolerance=INT8_TOLERANCE)[0]
    return ours, _int8_peers(name, feeds, threads)


def _bfloat16(name, feeds, threads):
    path = float_file(name)
    ours = peers.ours(path, feeds, "e4m3+bf16", threads, tolerance=INT8_TOLERANCE)[0]
    return ours, [peers.open_vino(path, feeds, threads, tolerance=INT8_TOLERANCE)]


def _narrow_attention(name, feeds, threads):
    ours = peers.ours(float_file(name), feeds, "int8+int8+attn", threads, tolerance=INT8_TOLERANCE)[0]
    return ours, _int8_peers(name, feeds, threads)


KINDS = {"float32": _float32, "int8": _int8, "bf16": _bfloat16, "int8+attn": _narrow_attention}


def rows(names, kind, threads, target=TARGET):
    for name in names:
        feeds = feeds_for(name)
        ours, rivals = KINDS[kind](name, feeds, threads)
        race([ours, *rivals], peers.onnx_runtime(float_file(name), feeds, threads).call().astype(np.float64), threads)
        yield Row(f"{name}, {kind}", threads, ours, rivals, target)


def suites():
    groups = {"zoo": SHAPES, "aside": SET_ASIDE, "transformers": FROM_TRANSFORMERS}
    kinds = "float32", "int8", "bf16"
    found = {f"{group}-{kind}": partial(rows, names, kind) for group, names in groups.items() for kind in kinds}
    return found | {"whisper-attn": partial(rows, ["whisper_tiny"], "int8+attn", target=1.6)}
