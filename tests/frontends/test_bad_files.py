"""Files that are damaged, or written to do harm. Each gets a quick `LowfpError`."""

import json
import os
import subprocess
import sys

import mutations
import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, lowfp_, matmul_model, mlp, normal, onnx_model
from onnx import helper
from tokenizers_by_hand import as_texts, byte_level

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.lm.text.tokenizer import Text
from lowfp_compiler.model.data import read_arrays
from lowfp_compiler.storage.metadata import Metadata
from lowfp_compiler.storage.saved import write_saved


@pytest.mark.long
@pytest.mark.parametrize("kind", mutations.KINDS)
def test_random_damage(kind):
    # Most of a tokenizer's file is its vocabulary, where a change still leaves a tokenizer.
    count, least_refused = {"checkpoint": (12, 6), "tokenizer": (40, 10)}.get(kind, (40, 20))
    done = subprocess.run([sys.executable, mutations.__file__, kind, str(count)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert "crashed" not in outcomes and outcomes["refused"] > least_refused, done.stderr


def test_a_token_id_that_would_fill_the_memory():
    tokenizer = byte_level()
    tokenizer["model"]["vocab"]["a"] = 2**31
    with pytest.raises(LowfpError, match="token id 2147483648, over the limit"):
        Text(as_texts(tokenizer=tokenizer))


def test_feeds_that_are_compressed_in_an_unknown_way(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.ones(3))
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\1\2") + 10] = 99
    path.write_bytes(content)
    with pytest.raises(LowfpError, match=r"not a whole \.npy or \.npz"):
        read_arrays(path)


@pytest.mark.long
def test_a_checkpoint_with_a_damaged_loss_scale(tmp_path):
    mutations.sound_trainer().save(path := tmp_path / "t.lowfp")
    tensors, metadata = read_tensors(path)
    note = json.loads(metadata["note training"])
    note["loss_scale"]["window"] = "x"
    mutations.write_with_checksum(tmp_path / "bad.lowfp", tensors, metadata | {"note training": json.dumps(note)})
    with pytest.raises(LowfpError, match="loss scale's window"):
        lowfp.Trainer.resume(tmp_path / "bad.lowfp")


def squarings(count):
    return " ".join(f"s{n + 1} = Mul(s{n}, s{n})" for n in range(count))


HARMFUL = {
    "a cycle": ("(float[2] x) => (float[2] y) { a = Add(x, y) y = Relu(a) }", {}, "cycle"),
    "an input of terabytes": ("(float[1048576, 1048576] x) => (float[?, ?] y) { y = Relu(x) }", {}, "GB of memory"),
    "sizes that overflow": (
        "(float[4294967296, 4294967296] x) => (float y) { y = ReduceSum(x) }",
        {},
        r"2\^40 elements",
    ),
    "an output of terabytes": ("(float[1] x) => (float[?] y) { y = Expand(x, n) }", {"n": [2**39]}, "GB of memory"),
    "an endless constant": (
        "(int64[1] x) => (int64[1] y) { all = Range(zero, n, one) sum = ReduceSum(all) y = Add(x, sum) }",
        {"zero": 0, "one": 1, "n": 2**39},
        "steps to compute",
    ),
    "a shape from an endless constant": (
        "(float[1] x) => (float[?] y) { all = Expand(n, n) s = ReduceMax(all) y = Expand(x, s) }",
        {"n": [2**39]},
        "steps to compute",
    ),
    "symbols that overflow": (
        f"(float[n] x) => (float[1] y) {{ s0 = Shape(x) {squarings(6)} e = Expand(one, s6) y = ReduceSum(e) }}",
        {"one": np.float32([1])},
        r"2\^40 elements",
    ),
    "a size squared for ever": (
        f"(float[n] x) => (int64[1] s60) {{ s0 = Shape(x) {squarings(60)} }}",
        {},
        "too intricate",
    ),
    "too many axes": ("(float[1] x) => (float y) { y = Reshape(x, s) }", {"s": [1] * 500}, "limit is 32"),
    "too many parts": ("(float[4] x) => (float[?] y) { y = Split<num_outputs = 4000000000>(x) }", {}, "parts"),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_a_small_graph_that_asks_for_too_much(name):
    graph, weights, cause = HARMFUL[name]
    with pytest.raises(LowfpError, match=cause):
        model = lowfp.compile(onnx_model(graph, **weights))
        model.run(model.sample_inputs({"n": 2} if "[n]" in graph else {}))


@pytest.mark.parametrize("calls, cause", [(10, "nodes"), (1, "call themselves")])
def test_functions_that_never_end(calls, cause):
    model = onnx_model("(float[1] x) => (float[1] y) { y = local.f0(x) }", domains=', "local": 1')
    for number in range(20):
        nodes = [helper.make_node(f"f{(number + 1) % 20}", ["x"], ["y"], domain="local")] * calls
        model.functions.append(helper.make_function("local", f"f{number}", ["x"], ["y"], nodes, model.opset_import))
    with pytest.raises(LowfpError, match=cause):
        lowfp.compile(model)


@pytest.mark.parametrize("way", ["../outside", "absolute", "link", "linked folder/outside"])
def test_a_name_that_leads_out_of_the_folder(way, tmp_path):
    folder = write_checkpoint(tmp_path / "model", *random_checkpoint(), shards=2)
    (folder / "part-0.safetensors").rename(tmp_path / "outside")
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "linked folder").symlink_to(tmp_path)
    name, index = str(tmp_path / "outside") if way == "absolute" else way, folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("part-0.safetensors", name))
    model = matmul_model(normal(2, 2))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], name)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    for source in (folder, folder / "m.onnx"):
        with pytest.raises(LowfpError, match="points outside the model's folder"):
            lowfp.compile(source)


def test_a_folder_of_links_as_the_hub_keeps_them(tmp_path):
    blobs, snapshot = (
        write_checkpoint(tmp_path / "blobs", *random_checkpoint(num_hidden_layers=1), shards=2),
        tmp_path / "main",
    )
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert len(lowfp_(["ir", snapshot]).split()) > 10


@pytest.mark.parametrize("name", ["m.onnx", "m.lowfp", "m.mlir"])
def test_a_pipe_is_never_waited_on(name, tmp_path):
    os.mkfifo(tmp_path / name)
    with pytest.raises(LowfpError, match="not a regular file"):
        lowfp.compile(tmp_path / name)


@pytest.mark.parametrize("stage", ["form-kernels", "lower"])
def test_a_saved_model_cannot_carry_code(stage, tmp_path):
    program = lowfp.compile(mlp(8, 8, 8)).compilation.at(stage)
    write_saved(program, Metadata(), tmp_path / "m.lowfp")
    with pytest.raises(LowfpError, match="later stage"):
        lowfp.load(tmp_path / "m.lowfp")


def test_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = matmul_model(normal(4, 4)), normal(3, 4)
    names = [f'../{n}"\\ }}\n@main(%0) <b>$(touch pwned) \0 é // nn.output' for n in range(5)]
    graph, (node,) = model.graph, model.graph.node
    node.name, graph.input[0].type.tensor_type.shape.dim[0].dim_param = names[3:]
    graph.input[0].name, graph.initializer[0].name, graph.output[0].name = names[:3]
    node.input[:], node.output[:] = names[:2], names[2:3]
    compiled = lowfp.compile(model, "e4m3")
    compiled.save("m.lowfp")
    compiled.save_ir("m.mlir", "lower")
    for each in (compiled, lowfp.load("m.lowfp"), lowfp.compile("m.mlir")):
        assert_same_bits(each.run({names[0]: x})[names[2]], lowfp.compile(matmul_model(normal(4, 4)), "e4m3")(x))
    assert "pwned" not in compiled.ir("llvm")
    assert sorted(os.listdir()) == ["m.lowfp", "m.mlir", "m.safetensors"]


@pytest.mark.parametrize("key, value", [("tie_word_embeddings", "false"), ("head_dim", 2**30), ("rope_theta", "n/a")])
def test_a_config_value_that_would_be_misread(key, value, tmp_path):
    config, tensors = random_checkpoint()
    with pytest.raises(LowfpError, match=key):
        lowfp.compile_lm(write_checkpoint(tmp_path, config | {key: value}, tensors))
