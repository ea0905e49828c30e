"""Speech synthesizers and a recurrent layer, against onnxruntime."""

import argparse
import logging
import tempfile
from functools import partial

import numpy as np
import onnx
import onnxruntime
from harness import Contender, race
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from tabulate import tabulate

import lowfp_compiler as lowfp

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
PHASES = "/decoder/decoder/generator/Where_1_output_0"
UNITS, STEPS = 512, 100
# The layers that decide lengths and pitch stay wide, so that the samples line up with those of float32.
PIPER_LAYERS, KOKORO_LAYERS = ["/dec/*"], ["/decoder/decoder/generator/resblocks.*"]


def piper_feeds(length):
    """With its noise off."""
    phonemes = np.random.default_rng(length).integers(3, 120, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def kokoro_feeds(length):
    rng = np.random.default_rng(length)
    tokens = np.pad(rng.integers(43, 130, (1, length - 2)), ((0, 0), (1, 1)))
    return {"input_ids": tokens, "style": 0.1 * rng.standard_normal((1, 256), np.float32), "speed": np.float32([1])}


def lstm():
    rng = np.random.default_rng(0)
    layers = " ".join(
        f"all{n} = LSTM<hidden_size = {UNITS}>(x{n}, w{n}, r{n}, b{n}) x{n + 1} = Squeeze(all{n}, one)"
        for n in range(2)
    )
    graph = f"lstm (float[t, n, {UNITS}] x0) => (float[t, n, {UNITS}] x2) {{ {layers} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    shapes = {"w": (1, 4 * UNITS, UNITS), "r": (1, 4 * UNITS, UNITS), "b": (1, 8 * UNITS)}
    weights = {f"{name}{n}": rng.uniform(-1, 1, shape) / UNITS**0.5 for name, shape in shapes.items() for n in range(2)}
    arrays = {name: array.astype(np.float32) for name, array in weights.items()} | {"one": np.array([1])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def row(work, model, peer, reference, feeds, threads, tolerance):
    ours = Contender("lowfp", partial(model, **feeds), tolerance)
    theirs = Contender("onnxruntime", lambda: peer.run(None, feeds)[0], tolerance)
    race([ours, theirs], reference.run(None, feeds)[0].astype(np.float64), threads)
    return [work, ours.seconds * 1e3, ours.error, theirs.seconds * 1e3, theirs.error, theirs.seconds / ours.seconds]


def recurrent_rows(threads):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(lstm(), wide := f"{folder}/wide.onnx")
        quantize_dynamic(wide, narrow := f"{folder}/narrow.onnx", weight_type=QuantType.QInt8)
        for recipe, path, tolerance in ((None, wide, 1e-5), ("int8+int8", narrow, 0.05)):
            contenders = lowfp.compile(wide, recipe, threads), session(path, threads), session(wide, threads)
            for batch in (1, 32):
                feeds = {"x0": np.random.default_rng(1).standard_normal((STEPS, batch, UNITS), np.float32)}
                yield row(f"LSTM, {recipe or 'float32'}, batch {batch}", *contenders, feeds, threads, tolerance)


def piper():
    return onnx.load(hf_hub_download(*PIPER)), {length: piper_feeds(length) for length in (20, 60, 150)}


def kokoro():
    """It takes the phases of a silent signal, which are rounding noise. So all get onnxruntime's, as one more input."""
    model = onnx.load(hf_hub_download(*KOKORO))
    model.graph.output.add(name=PHASES)
    peer, calls = session(model.SerializeToString(), 1), {length: kokoro_feeds(length) for length in (10, 25, 50)}
    for feeds in calls.values():
        feeds[PHASES] = peer.run([PHASES], feeds)[0]
    model.graph.output.pop()
    model.graph.node.remove(next(node for node in model.graph.node if PHASES in node.output))
    model.graph.input.append(onnx.helper.make_tensor_value_info(PHASES, onnx.TensorProto.FLOAT, [1, 11, "frames"]))
    return model, calls


def speech_rows(load, layers, threads):
    source, calls = load()
    peer = session(source.SerializeToString(), threads)
    narrow = lowfp.Recipe(
        layers=[lowfp.Override("bf16", "bf16", lowfp.Summation("bf16-dot"), match=pattern) for pattern in layers]
    )
    for recipe, label, tolerance in ((None, "float32", 0.01), (narrow, "bf16", 0.1)):
        model = lowfp.compile(source, recipe, threads)
        for length, feeds in calls.items():
            yield row(
                f"{load.__name__.title()}, {label}, {length} tokens", model, peer, peer, feeds, threads, tolerance
            )


SUITES = {
    "lstm": recurrent_rows,
    "piper": partial(speech_rows, piper, PIPER_LAYERS),
    "kokoro": partial(speech_rows, kokoro, KOKORO_LAYERS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    headers = "Work", "lowfp (ms)", "Error", "onnxruntime (ms)", "Its error", "Ratio"
    for suite in given.suites:
        formats = "", ".1f", ".1e", ".1f", ".1e", ".2f"
        print(tabulate(SUITES[suite](given.threads), headers, "github", floatfmt=formats), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
