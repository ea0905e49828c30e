"""GGUF files. llama.cpp's converter, quantizer and tokenizer made the fixtures."""

import shutil

import gguf
import gguf_models
import numpy as np
import pytest
from gguf_models import EVERY_TYPE, FIXTURES, TEXTS, edited, talker
from helpers import ALL_RUNNABLE_TARGETS, assert_exact, assert_same_bits, figures, lowfp_, normal, relative_error

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.ir.block_types import from_blocks
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.gguf.config import ARCHITECTURES
from lowfp_compiler.lm.gguf.tokenizer import PRE_TOKENIZERS
from lowfp_compiler.lm.sources import open_checkpoint
from lowfp_compiler.lm.text.tokenizer import Text

CONVERTED = sorted(path.stem for path in FIXTURES.glob("*.gguf"))
IDS = np.random.default_rng(0).integers(0, 80, 20)


def interpreted(source, ids=IDS, recipe=None):
    return lowfp.interpret(source, decoder_feeds(ids), recipe)["logits"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.sweep(4)
@pytest.mark.parametrize("kind", CONVERTED)
def test_a_converted_model_gives_transformers_logits(kind):
    expected = np.load(FIXTURES / f"{kind}.npz")
    np.testing.assert_allclose(interpreted(FIXTURES / f"{kind}.gguf", expected["ids"]), expected["logits"], atol=1e-5)


def test_the_fixtures_cover_every_architecture_and_type():
    found = {gguf_models.read(FIXTURES / f"{kind}.gguf")[0]["general.architecture"][0] for kind in CONVERTED}
    assert found == set(ARCHITECTURES)
    assert {kind.name.lower() for _, kind in gguf_models.read(EVERY_TYPE)[1].values()} == {*TYPES, "f32", "f16", "bf16"}


def quantized(name):
    """The bytes of a matrix that llama.cpp quantized, and its values."""
    stored, kind = next(each for each in gguf_models.read(EVERY_TYPE)[1].values() if each[1].name.lower() == name)
    return stored.reshape(len(stored), -1, TYPES[name].size), gguf.dequantize(stored, kind)


@pytest.mark.parametrize("name", TYPES)
def test_weights_equal_those_of_the_gguf_package(name):
    (blocks, expected), graph = quantized(name), lowfp.Graph()
    graph.output("w", from_blocks(graph.input("blocks", blocks.shape, np.uint8), TYPES[name]).dequantize())
    np.testing.assert_array_equal(lowfp.interpret(graph, {"blocks": blocks})["w"], expected)


def product_with(name, columns, depth):
    """A matmul by the fixture's blocks, in another shape, and the values of its weights."""
    (blocks, values), kind, graph = quantized(name), TYPES[name], lowfp.Graph()
    blocks = np.resize(blocks, (columns, depth // kind.weights, kind.size))
    weights = from_blocks(graph.weight("blocks", blocks), kind).dequantize()
    graph.output("y", graph.input("x", ["rows", depth]) @ weights.transpose())
    return graph, np.resize(values, (columns, depth))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", TYPES)
def test_integer_kernels_take_the_codes_at_their_own_size(name):
    graph, values = product_with(name, 128, 768)
    calls = [{"x": normal(rows, 768, seed=rows)} for rows in (1, 2, 7, 29)]
    found = assert_exact(graph, *calls, recipe="+int8", threads=[2])["y"]
    assert relative_error(found, calls[-1]["x"] @ values.T) < 0.01
    model = lowfp.compile(graph, "+int8", threads=2)
    assert "accumulate i32" in model.ir()
    assert model.weight_bytes <= values.size // TYPES[name].weights * TYPES[name].size + 256


@pytest.mark.long
@pytest.mark.parametrize("target", ALL_RUNNABLE_TARGETS)
def test_offsets_and_nested_scales_on_every_target(target):
    for name, recipe in (("q4_k", "+int8"), ("iq4_xs", "+int8"), ("q5_1", None)):
        calls = [{"x": normal(rows, 512, seed=rows)} for rows in (1, 13)]
        assert_exact(product_with(name, 70, 512)[0], *calls, recipe=recipe, targets=[target], threads=[1])


@pytest.mark.long
def test_a_model_of_every_type_runs_verifies_and_saves(tmp_path):
    expected = interpreted(gguf_models.dequantized(EVERY_TYPE, tmp_path / "wide.gguf"))
    assert relative_error(interpreted(EVERY_TYPE), expected) < 1e-5
    lm = lowfp.compile_lm(EVERY_TYPE, "+int8")
    whole, session = lm.logits(IDS), lm.session()
    assert relative_error(whole, expected) < 0.03 and lm.verify().ok
    assert_same_bits(whole, interpreted(EVERY_TYPE, recipe="+int8"))
    assert_same_bits(np.concatenate([session.feed([token]) for token in IDS]), whole)
    lm.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.compile_lm(tmp_path / "m.lowfp").logits(IDS), whole)
    assert (tmp_path / "m.lowfp").stat().st_size < 3 * EVERY_TYPE.stat().st_size


@pytest.mark.long
def test_ranks_split_only_between_whole_blocks():
    (down, values), graph = quantized("q4_k"), lowfp.Graph()
    down, values = down[:72].reshape(24, 3, -1), values[:72].reshape(24, 768)
    hidden = graph.relu(graph.input("x", [3, 32]) @ graph.weight("up", normal(32, 768)))
    graph.output("y", hidden @ from_blocks(graph.weight("down", down), TYPES["q4_k"]).dequantize().transpose())
    feeds = {"x": normal(3, 32)}
    for found in lowfp.interpret_ranks(2, lambda ranks: lowfp.interpret(graph, feeds, "+int8", ranks=ranks)["y"]):
        assert relative_error(found, lowfp.interpret(graph, feeds, "+int8")["y"]) < 1e-5


@pytest.mark.parametrize("name", ["llama default", *(f"gpt2 {pre}" for pre in PRE_TOKENIZERS)])
def test_token_ids_are_llama_cpps(name, tmp_path):
    model, pre = name.split()
    text = Text(open_checkpoint(talker(tmp_path / "m.gguf", model, **{"tokenizer.ggml.pre": pre})).texts)
    assert list(map(text.encode, TEXTS)) == gguf_models.tokenizers()["ids"][name]
    assert [text.decode(text.encode(each)) for each in TEXTS[:3]] == TEXTS[:3]


def test_the_chat_template_and_the_end_tokens(tmp_path):
    fields = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.ggml.eot_token_id": 0}
    checkpoint = open_checkpoint(talker(tmp_path / "m.gguf", **fields))
    text = Text(checkpoint.texts)
    ids = text.chat([{"role": "user", "content": "a </s>"}])
    assert text.decode(ids, skip_special_tokens=False) == "<s>user: a </s></s><s>" and ids.count(2) == 1
    assert text.chat_templates["tool_use"] == "tools" and "[2, 0]" in checkpoint.texts["generation_config.json"]


def test_a_split_file_opens_from_any_part(tmp_path):
    edited(EVERY_TYPE, tmp_path / "m.gguf", split_max_tensors=7)
    first, second, third = sorted(tmp_path.iterdir())
    whole = open_checkpoint(EVERY_TYPE).tensors
    for part in (first, third):
        found = open_checkpoint(part).tensors
        assert found.keys() == whole.keys() and all(found[name].tobytes() == whole[name].tobytes() for name in whole)
    shutil.copy(third, second)
    with pytest.raises(LowfpError, match="not of one model"):
        open_checkpoint(first)
    second.unlink()
    with pytest.raises(LowfpError, match="00002-of-00003"):
        open_checkpoint(first)


def test_a_file_is_known_by_its_content(tmp_path):
    shutil.copy(FIXTURES / "llama.gguf", blob := tmp_path / "sha256-0f3a")
    assert_same_bits(interpreted(blob, IDS % 16), interpreted(FIXTURES / "llama.gguf", IDS % 16))


IQ2_XXS = np.zeros((32, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS
NAN_SCALES = np.full((32, 272), 0xFF, np.uint8), gguf.GGMLQuantizationType.Q8_0


@pytest.mark.parametrize(
    "fields, tensors, problem",
    [
        ({}, {"blk.0.attn_q.weight": IQ2_XXS}, "'blk.0.attn_q.weight' has the GGUF type IQ2_XXS"),
        ({}, {"blk.0.attn_q.weight": NAN_SCALES}, "q_proj.* holds NaN"),
        ({}, {"blk.0.attn_q.scale": (normal(1), None)}, "'blk.0.attn_q.scale', which this architecture has no use"),
        ({}, {"blk.2.attn_norm.weight": (normal(256), None)}, "'blk.2.attn_norm.weight'"),
        ({}, {"blk.1.ffn_down.weight": None}, "no tensor 'model.layers.1.mlp.down_proj"),
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7' is not supported"),
        ({"general.type": "adapter"}, {}, "of the type 'adapter'"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal is not supported"),
        ({"llama.block_count": "two"}, {}, "llama.block_count must be a whole number"),
        (
            {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.pre": "viking"},
            {},
            "'viking'",
        ),
        ({"tokenizer.ggml.model": "bert", "tokenizer.ggml.tokens": ["a"]}, {}, "tokenizer 'bert' is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(fields, tensors, problem, tmp_path):
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile_lm(edited(EVERY_TYPE, tmp_path / "m.gguf", fields, tensors))


@pytest.mark.parametrize(
    "content, problem",
    [
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"\x80\x02}q\x00" + bytes(40), "pickle"),
        (b'\x02\x00\x00\x00\x00\x00\x00\x00{"a": 1}', "safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (b"tjgg\x03\x00\x00\x00", "GGUF has replaced"),
    ],
)
@pytest.mark.parametrize("name", ["model.bin", "model.gguf"])
def test_a_file_of_another_kind_says_what_it_is(content, problem, name, tmp_path):
    (tmp_path / name).write_bytes(content)
    for compile in (lowfp.compile, lowfp.compile_lm):
        with pytest.raises(LowfpError, match=problem):
            compile(tmp_path / name)


def test_a_folder_of_gguf_files_says_to_name_one():
    with pytest.raises(LowfpError, match=r"name one of its GGUF files, such as model\.gguf"):
        lowfp.compile_lm(EVERY_TYPE.parent)


@pytest.mark.long
def test_the_commands_take_it(tmp_path):
    path = talker(tmp_path / "m.gguf")
    answer = figures(f"generate {path} Hello --recipe +int8 --max-new-tokens 9 --min-p 0.1 --logprobs 2")
    assert len(answer["token_ids"]) == len(answer["logprobs"]) == 9 and answer["finish_reason"] == "length"
    assert (
        "offset = <uint6"
        in lowfp_(f"ir {EVERY_TYPE} --after import -o {tmp_path}/m.mlir") + (tmp_path / "m.mlir").read_text()
    )
    assert_same_bits(interpreted(tmp_path / "m.mlir"), interpreted(EVERY_TYPE))
    assert "original checkpoint" in lowfp_(f"export {path} -o {tmp_path}/out", exit_code=1)
