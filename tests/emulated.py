"""Other CPUs, under qemu-user on x86-64: `make test-emulated`."""

import os
import subprocess
import sys
from pathlib import Path

import integer_cases
import numpy as np
import pytest
from c_programs import ARM_CPUS, CProgram
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, mlp, normal
from models import SMOLLM, assorted_ops, lstm, small_cnn
from random_cnns import RandomCnn

import lowfp_compiler as lowfp
from lowfp_compiler import Recipe, Summation
from lowfp_compiler.dialects.functions import MATH
from lowfp_compiler.files.hub import find_file
from lowfp_compiler.formats.catalog import FORMATS
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.runtime.abi import Status


def assert_arm_equals_x86(folder, source, recipe, *feeds, target="aarch64"):
    host = lowfp.compile(source, recipe)
    arm = CProgram(lowfp.compile(source, recipe, target=target), folder)
    for each, found in zip(feeds, arm.run(*feeds), strict=True):
        for name, expected in host.run(each).items():
            assert_same_bits(found[name], expected)


RECIPES = [None, "e4m3", "e5m2+act", "hif8+act", "e4m3-block+act", "mxfp4+act", "nvfp4", "int8+act"]
RECIPES += [Recipe("e4m3", "e4m3", Summation(name)) for name in ("hopper", "bf16", "bf16-dot", "bf16-amx", "f64")]


@pytest.mark.parametrize("recipe", RECIPES)
def test_aarch64_matmuls(recipe, tmp_path):
    assert_arm_equals_x86(tmp_path, mlp(), recipe, {"x": normal(1, 200)}, {"x": normal(27, 200)})


@pytest.mark.parametrize("target", ["aarch64-dotprod", "aarch64-i8mm"])
@pytest.mark.parametrize("case", integer_cases.CASES, ids=str)
def test_aarch64_integer_instructions(case, target, tmp_path):
    graph, feeds, _ = integer_cases.build(case)
    assert_arm_equals_x86(tmp_path, graph, None, *feeds, target=target)


@pytest.mark.parametrize("target", ARM_CPUS)
@pytest.mark.parametrize("recipe", ["nvfp4+int8", "hif4+int8", "e4m3+bf16"])
def test_aarch64_suffixes(recipe, target, tmp_path):
    assert_arm_equals_x86(tmp_path, mlp(), recipe, {"x": normal(1, 200)}, {"x": normal(27, 200)}, target=target)


@pytest.mark.parametrize(
    "target, emulator, feature",
    [
        ("x86-64-v2", "qemu-x86_64 -cpu Opteron_G1", "ssse3"),
        ("x86-64-v3", "qemu-x86_64 -cpu Nehalem", "fma"),
        ("x86-64-v3", "qemu-x86_64 -cpu Haswell,-xsave", "avx"),
        ("x86-64-v4-amx", "qemu-x86_64 -cpu Haswell", "avx512f"),
        ("aarch64-dotprod", "qemu-aarch64 -cpu cortex-a72", "dotprod"),
        ("aarch64-i8mm", "qemu-aarch64 -cpu neoverse-n1", "i8mm"),
    ],
)
def test_a_cpu_that_lacks_a_feature_gets_an_error(target, emulator, feature, tmp_path):
    program = CProgram(lowfp.compile(mlp(), "int8+int8", target=target), tmp_path, f"/usr/bin/{emulator}".split())
    status, message = program.failure({"x": normal(3, 200)})
    assert status == Status.WRONG_CPU and f"for a CPU with {feature}, which this one lacks" in message


@pytest.mark.hub
def test_aarch64_published_models(from_hub, tmp_path):
    minilm = from_hub(find_file, "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    feeds = lowfp.compile(minilm, "e4m3").sample_inputs({"batch_size": 1, "sequence_length": 5})
    assert_arm_equals_x86(tmp_path, minilm, "e4m3", feeds)
    from_hub(read_checkpoint, SMOLLM)
    calls = decoder_feeds(np.array([504, 3575]), 0, 3, 1), decoder_feeds(np.array([282]), 2, 3, 1)
    assert_arm_equals_x86(tmp_path, SMOLLM, "int8+int8", *calls, target="aarch64-dotprod")


def test_aarch64_networks(tmp_path):
    assert_arm_equals_x86(tmp_path, lstm(), "int8+int8", {"x": normal(7, 2, 24)})
    assert_arm_equals_x86(tmp_path, small_cnn(), "e4m3", {"x": normal(2, 3, 21, 13)})
    assert_arm_equals_x86(tmp_path, assorted_ops(), None, {"x": normal(13, 131), "ids": np.arange(13)})
    decoder, feeds = (
        write_checkpoint(tmp_path / "lm", *random_checkpoint("qwen3")),
        decoder_feeds(np.arange(20), 3, 30, 2),
    )
    assert_arm_equals_x86(tmp_path, decoder, Recipe("e4m3", kv_cache="e4m3"), feeds)


@pytest.mark.parametrize("target", ARM_CPUS)
def test_aarch64_narrow_attention(target, tmp_path):
    decoder = write_checkpoint(tmp_path / "lm", *random_checkpoint(num_hidden_layers=1))
    feeds = [decoder_feeds(np.arange(count), 61, 90, 1) for count in (1, 20)]
    assert_arm_equals_x86(tmp_path, decoder, "int8+int8+attn", *feeds, target=target)


@pytest.mark.filterwarnings("ignore:the recipe quantizes no layer")
@pytest.mark.parametrize("seed", range(int(os.environ.get("LOWFP_RANDOM_CNNS", 18))))
def test_aarch64_convolutions(seed, tmp_path):
    cnn, target = RandomCnn(seed), list(ARM_CPUS)[seed % len(ARM_CPUS)]
    assert_arm_equals_x86(tmp_path, cnn.model, "int8+int8" if cnn.is_quantized else None, {"x": cnn.x}, target=target)


def test_aarch64_functions_and_codecs(tmp_path):
    graph = lowfp.Graph()
    x = graph.input("x", ["n"], np.float16)
    for name, function in MATH.items():
        graph.output(name, graph.apply(name, *[x.widened()] * function.arity))
    for name, format in FORMATS.items():
        graph.output(name, x.cast(format).cast("f16"))
    assert_arm_equals_x86(tmp_path, graph, None, {"x": np.arange(2**16 - 3, dtype=np.uint16).view(np.float16)})


def test_the_whole_product_on_a_cpu_with_no_avx(tmp_path):
    script = """if True:
        import sys, numpy, lowfp_compiler as lowfp
        model = lowfp.compile(sys.argv[1], "hif8+act", threads=2)
        assert "avx" not in model.compilation.target.features
        pixels = numpy.load(sys.argv[2])["pixels"]
        assert model.verify({"pixels": pixels[:9]}).ok
        numpy.savez(sys.argv[3], logits=model(pixels), codes=lowfp.encode(pixels.astype("f2"), "e4m3"))"""
    paths = [Path(__file__).parents[1] / "examples" / name for name in ("digits.onnx", "digits_held_out.npz")]
    # OpenBLAS would follow a pinned core type into instructions that this CPU lacks.
    command = ["env", "-u", "OPENBLAS_CORETYPE", "qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", script]
    subprocess.run([*command, *paths, tmp_path / "out.npz"], check=True)
    found, pixels = np.load(tmp_path / "out.npz"), np.load(paths[1])["pixels"]
    assert_same_bits(found["logits"], lowfp.compile(paths[0], "hif8+act")(pixels))
    assert_same_bits(found["codes"], lowfp.encode(pixels.astype("f2"), "e4m3"))
