"""Damages files at random and opens them, under a cap on memory and time: `mutations.py KIND COUNT [FIRST_SEED]`.

Each must be refused with a `LowfpError`, or else run inside its buffers.
"""

import faulthandler
import json
import math
import random
import re
import resource
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import gguf
import gguf_models
import numpy as np
import onnx
from checkpoints import quantize_checkpoint, random_checkpoint, write_checkpoint
from guards import guard_pages
from helpers import mlp, normal, onnx_model
from models import small_cnn
from tokenizers_by_hand import added, as_texts, byte_fallback, byte_level

import lowfp_compiler as lowfp
from lowfp_compiler.cli.feeds import read_feeds
from lowfp_compiler.files import tensor_file
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.sources import open_checkpoint
from lowfp_compiler.lm.text.tokenizer import Text
from lowfp_compiler.shapes import dims
from lowfp_compiler.storage import saved

MOST_BYTES, MOST_SECONDS = 6 * 2**30, 60
# A damaged file can be a sound model that is merely large. That is compiled, and not run.
MOST_WORK = 2**27
NUMBERS = (0, 1, -1, 2, 3, 7, 64, 65, 2**16, 2**31 - 1, 2**31, -(2**31), 2**39, 2**40, 2**62, 2**63 - 1, -(2**63))
VALUES = (*NUMBERS, 10**30, 0.5, 1e308, "", "x", "../x", "e4m3", True, None, [], [[]], [1, 2], {}, {"a": 1})
RECIPE = """version = 1
preset = "e4m3-block+act"
activations.rounding = "stochastic"
summation = { max_error = 1e-3, promote_every = 64, accumulator = "f32" }
training = { master = "bf16", window = 5 }
[[layers]]
match = "fc1"
weights = { format = "hif8", block = [64, 1], scale_type = "bf16", amax_floor = 0.1, scale_target = 8 }
activations = { format = "e5m2", scaling = "delayed", history = 4, margin = 2, saturate = false }
[[layers]]
match = "fc2"
compress_zeros = true
weights = { format = { runs = [[-3, 1], [0, 3], [2, 2]], bits = 6 }, block = [4, 1], adaptive = false }
activations = { format = { values = [-1, -0.5, 0.25, 1] } }
summation = { max_error = "none", accumulator = { bits = 24, overflow = "saturate", fraction_bits = 8 } }
"""


def with_damaged_bytes(content, rng):
    content, at = bytearray(content), rng.randrange(len(content))
    match rng.randrange(4):
        case 0:
            del content[at:]
        case 1:
            del content[at : at + rng.randrange(1, 9)]
        case 2:
            content[at:at] = rng.randbytes(rng.randrange(1, 9))
        case 3:
            content[at] ^= 1 << rng.randrange(8)
    return bytes(content)


def with_another_word(text, rng, values=NUMBERS):
    """Swaps a number for an extreme one, or a word for another of the text."""
    words = list(re.finditer(r'"[^"\n]*"|%?[a-z][\w.-]*?(?=[\s,>\]]|$)|\d+', text))
    word = rng.choice(words)
    new = json.dumps(rng.choice(values)) if word[0][0].isdigit() or rng.random() < 0.2 else rng.choice(words)[0]
    return text[: word.start()] + new + text[word.end() :]


def damage_json(tree, rng):
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.85:
        damage_json(tree[key], rng)
    elif rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = rng.choice(VALUES)
    return tree


def shapes_model():
    return onnx_model(
        """(float[n, 6] x, int64[n] ids) => (float[?, ?] y, float[?, ?] z) {
            s = Shape(x)
            big = ConstantOfShape(size)
            rows = Gather(table, ids)
            wide = Tile(rows, twice)
            a, b = Split<axis = 1, num_outputs = 2>(wide)
            padded = Pad<mode = "reflect">(a, pads)
            cut = Slice(padded, start, stop, axis)
            steps = Range(zero, six, one)
            ramp = Cast<to = 1>(steps)
            sum = Sum(cut, b, x, ramp, big)
            shaped = Reshape(sum, s)
            q = QuantizeLinear<axis = 1>(shaped, scales)
            y = DequantizeLinear<axis = 1>(q, scales)
            grown = Expand(ramp, size)
            z = ReduceSum(grown, axis)
        }""",
        table=normal(5, 6),
        scales=abs(normal(6)),
        size=[1, 6],
        twice=[1, 2],
        pads=[0, 1, 0, 1],
        start=[1],
        stop=[7],
        axis=[1],
        zero=0,
        six=6,
        one=1,
    )


def damage_graph(graph, rng):
    node, tensor, port = rng.choice(graph.node), rng.choice(graph.initializer), rng.choice(graph.input).type.tensor_type
    match rng.randrange(9):
        case 0:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", tensor.name, *rng.choice(graph.node).output])
        case 1:
            node.op_type = rng.choice(onnx.defs.get_all_schemas()).name
        case 2 if tensor.dims:
            tensor.dims[rng.randrange(len(tensor.dims))] = rng.choice(NUMBERS)
        case 3:
            tensor.data_type = rng.randrange(28)
        case 4:
            rng.choice(port.shape.dim).dim_value = rng.choice(NUMBERS)
        case 5:
            port.elem_type = rng.randrange(28)
        case _ if integers := [t for t in graph.initializer if t.data_type == onnx.TensorProto.INT64 and t.raw_data]:
            tensor = rng.choice(integers)
            values = np.frombuffer(tensor.raw_data[: len(tensor.raw_data) // 8 * 8], np.int64).copy()
            values[rng.randrange(values.size)] = rng.choice(NUMBERS)
            tensor.raw_data = values.tobytes()
        case _ if attributes := [attribute for each in graph.node for attribute in each.attribute]:
            attribute = rng.choice(attributes)
            if attribute.ints:
                attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
            else:
                attribute.i = rng.choice(NUMBERS)


def onnx_file(folder, rng):
    model = rng.choice([shapes_model, shapes_model, small_cnn, lambda: mlp(5, 3, 2)])()
    if is_structural := rng.random() < 0.7:
        damage_graph(model.graph, rng)
    content = model.SerializeToString()
    (folder / "m.onnx").write_bytes(content if is_structural else with_damaged_bytes(content, rng))
    return lowfp.compile(folder / "m.onnx", rng.choice([None, "e4m3-block+act"]))


def recipe_file(folder, rng):
    text = with_another_word(RECIPE, rng, VALUES).encode()
    (folder / "r.toml").write_bytes(text if rng.random() < 0.8 else with_damaged_bytes(RECIPE.encode(), rng))
    return lowfp.compile(mlp(9, 5, 2), folder / "r.toml")


def checkpoint(folder, rng):
    config, stored, _ = quantize_checkpoint(
        *random_checkpoint(num_hidden_layers=1), rng.choice(["ct-block", "ct-nvfp4"])
    )
    which = rng.choice(["config", "config", "index", "header", "header", "bytes"])
    write_checkpoint(folder, damage_json(config, rng) if which == "config" else config, stored, shards=2)
    shard, index = folder / "part-0.safetensors", folder / "model.safetensors.index.json"
    content = shard.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    if which == "index":
        index.write_text(json.dumps(damage_json(json.loads(index.read_text()), rng)))
    if which == "header":
        header = json.dumps(damage_json(json.loads(content[8:start]), rng)).encode()
        shard.write_bytes(len(header).to_bytes(8, "little") + header + content[start:])
    if which == "bytes":
        shard.write_bytes(with_damaged_bytes(content[:start], rng) + content[start:][: rng.choice([None, -1])])
    lm = lowfp.compile_lm(folder)
    list(lm.generate([1, 2], 1))
    return lm.model


@cache
def sound_model(number):
    sources = [(mlp(9, 5, 2), "nvfp4+act"), (small_cnn(), "e4m3"), (shapes_model(), None)]
    adder = lowfp.Summation(lowfp.Accumulator(group=4, fraction_bits=9))
    sources.append((mlp(9, 5, 2), lowfp.Recipe(lowfp.TaperedFormat({-3: 1, 0: 3, 2: 2}, 6), "mxfp6", adder)))
    return lowfp.compile(*sources[number])


def write_with_checksum(path, tensors, metadata):
    """The checksum is made to fit, as in a file that someone has written by hand."""
    metadata = {key: text for key, text in metadata.items() if key != "checksum"}
    tensor_file.write_tensors(path, tensors, metadata | {"checksum": saved._checksum(tensors, metadata)})


def saved_file(folder, rng):
    sound_model(rng.randrange(4)).save(folder / "sound.lowfp")
    if rng.random() < 0.1:
        (folder / "m.lowfp").write_bytes(with_damaged_bytes((folder / "sound.lowfp").read_bytes(), rng))
    else:
        tensors, metadata = tensor_file.read_tensors(folder / "sound.lowfp")
        write_with_checksum(folder / "m.lowfp", tensors, metadata | {"ir": with_another_word(metadata["ir"], rng)})
    return lowfp.load(folder / "m.lowfp")


@cache
def sound_trace():
    return sound_model(0).trace(sound_model(0).sample_inputs())


def trace_file(folder, rng):
    sound_trace().save(path := folder / rng.choice(["hex", "t.safetensors"]))
    file = rng.choice(sorted(path.iterdir())) if path.is_dir() else path
    content = file.read_bytes()
    if path.is_dir() or rng.random() < 0.5:
        file.write_bytes(with_damaged_bytes(content, rng))
    else:
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(damage_json(json.loads(content[8:start]), rng)).encode()
        file.write_bytes(len(header).to_bytes(8, "little") + header + content[start:])
    str(lowfp.diff(sound_trace(), path))
    return sound_model(0)


def ir_text(folder, rng):
    """Up to `form-kernels`. The slots and loops of later stages are trusted."""
    model = sound_model(rng.randrange(4))
    model.save_ir(path := folder / "m.mlir", rng.choice(model.stages[: model.stages.index("plan-memory")]))
    if rng.random() < 0.8:
        path.write_text(with_another_word(path.read_text(), rng))
    else:
        file = rng.choice([path, path.with_suffix(".safetensors")])
        file.write_bytes(with_damaged_bytes(file.read_bytes(), rng))
    return lowfp.compile(path)


BATCH = {"x": normal(4, 9), "labels": np.array([0, 1, 1, 0])}


@cache
def sound_trainer():
    trainer = lowfp.Trainer(mlp(9, 5, 2), "cross-entropy", "fp8", clip_norm=1.0)
    trainer.step(BATCH)
    return trainer


def training_checkpoint(folder, rng):
    sound_trainer().save(folder / "sound.lowfp")
    tensors, metadata = tensor_file.read_tensors(folder / "sound.lowfp")
    if rng.random() < 0.8:
        metadata["note training"] = json.dumps(damage_json(json.loads(metadata["note training"]), rng))
    else:
        name = rng.choice(sorted(tensors))
        tensors[name] = rng.choice([tensors[name].reshape(-1)[:1], tensors[name].astype("f8"), tensors[name] * 0])
    write_with_checksum(folder / "m.lowfp", tensors, metadata)
    lowfp.Trainer.resume(folder / "m.lowfp").step(BATCH)
    return sound_model(0)


def feeds_file(folder, rng):
    name, save = rng.choice([("x.npy", np.save), ("x.npz", np.savez), ("x.npz", np.savez_compressed)])
    save(path := folder / name, normal(2, 9))
    path.write_bytes(with_damaged_bytes(path.read_bytes(), rng))
    sound_model(0).run(read_feeds(sound_model(0), [str(path)]))
    return sound_model(0)


def tokenizer_files(folder, rng):
    settings = {"tokenizer_class": rng.choice(["LlamaTokenizer", "Qwen2Tokenizer", None]), "eos_token": "</s>"}
    settings |= {"added_tokens_decoder": {"2": added(2, "</s>")}, "chat_template": "{{ messages[0].content }}"}
    files = {"tokenizer": rng.choice([byte_fallback, byte_level])(), "tokenizer_config": settings}
    damage_json(files[name := rng.choice(["tokenizer", "tokenizer", "tokenizer_config"])], rng)
    texts = as_texts(**files)
    if rng.random() < 0.2:
        texts[f"{name}.json"] = with_another_word(texts[f"{name}.json"], rng, VALUES)
    text = Text(texts)
    ids = text.encode("ok 12 \N{SNOWMAN}") if rng.random() < 0.9 else text.chat([{"role": "user", "content": "ok"}])
    "".join(text.stream(ids))
    return sound_model(0)


def gguf_file(folder, rng):
    """Compiling takes a second, so a file that opens is mostly interpreted instead."""
    sources = [gguf_models.EVERY_TYPE, gguf_models.talker(folder / "talker.gguf", rng.choice(["gpt2", "llama"]))]
    source, path = (
        rng.choice([*sources, *rng.sample(sorted(gguf_models.FIXTURES.glob("*.gguf")), 2)]),
        folder / "m.gguf",
    )
    content, reader = source.read_bytes(), gguf.GGUFReader(source)
    place = rng.choice([*reader.fields.values(), *(tensor.field for tensor in reader.tensors)])
    match rng.choice(["header", "data", "word", "word", "word", "value", "value"]):
        case "header":
            path.write_bytes(with_damaged_bytes(content[: reader.data_offset], rng) + content[reader.data_offset :])
        case "data":
            path.write_bytes(with_damaged_bytes(content, rng))
        case "word":
            # A length, a type, a size or an offset.
            part = rng.randrange(min(len(place.parts), 7))
            at, size = place.offset + sum(each.nbytes for each in place.parts[:part]), place.parts[part].itemsize
            word = (rng.choice([*NUMBERS, rng.randrange(45)]) % 256**size).to_bytes(size, "little")
            path.write_bytes(content[:at] + word + content[at + size :])
        case "value":
            value = rng.choice([None, -1, 0, 3, 2**31 - 1, 0.5, 1e30, math.nan, "x", True, [1, 2], [0.5], ["x"]])
            gguf_models.edited(source, path, {rng.choice([name for name in reader.fields if "." in name][4:]): value})
    if rng.random() < 0.9:
        checkpoint = open_checkpoint(path)
        lowfp.interpret(checkpoint, decoder_feeds(np.array([1, 2])))
        texts, model = checkpoint.texts, sound_model(0)
    else:
        list((lm := lowfp.compile_lm(path, rng.choice([None, "+int8"]))).generate([1, 2], 2))
        texts, model = lm.model.texts, lm.model
    if "tokenizer.json" in texts:
        text = Text(texts)
        text.decode(text.encode(gguf_models.TEXTS[2]) + text.chat([{"role": "user", "content": "ok"}]))
    return model


KINDS = {
    "onnx": onnx_file,
    "recipe": recipe_file,
    "checkpoint": checkpoint,
    "gguf": gguf_file,
    "saved": saved_file,
    "trace": trace_file,
    "ir": ir_text,
    "training": training_checkpoint,
    "feeds": feeds_file,
    "tokenizer": tokenizer_files,
}


def outcome(kind, seed):
    try:
        with tempfile.TemporaryDirectory() as folder, guard_pages(at_end=seed % 2):
            model = KINDS[kind](Path(folder), random.Random(seed))
            if any(
                dims.evaluate(port.spec.size, dict.fromkeys(dims.symbols(*port.spec.shape), 224)) > MOST_WORK
                for port in model.inputs
            ):
                return "large"
            feeds, executable = model.sample_inputs(), model.compilation.executable
            # A size that the data decides is not known yet.
            sizes = defaultdict(lambda: 1, executable.signature.sizes(feeds))
            if dims.evaluate(executable.interface.work, sizes) > MOST_WORK:
                return "large"
            model.run(feeds)
    except lowfp.LowfpError:
        return "refused"
    # A panic in a Rust library is no `Exception`.
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            raise
        print(f"{kind} {seed}: {traceback.format_exc(limit=-3)}", file=sys.stderr)
        return "crashed"
    return "ran"


def main(kind, count, first="0"):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    outcomes = Counter()
    for seed in range(int(first), int(first) + int(count)):
        print(seed, end=" ", flush=True)
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        outcomes[outcome(kind, seed)] += 1
    print(f"\n{json.dumps(outcomes)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
