"""Other CPUs, under qemu-user on x86-64: `make test-emulated`."""

import os
import subprocess
import sys
from pathlib import Path

import integer_cases
import numpy as np
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, mlp, normal
from models import assorted_ops, small_cnn
from random_cnns import RandomCnn

import lowfp_compiler as lowfp
from lowfp_compiler import Recipe, Summation
from lowfp_compiler.codegen.llvm_ir import emit_llvm
from lowfp_compiler.codegen.native import emit_object
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.functions import MATH
from lowfp_compiler.driver.interface import call_interface
from lowfp_compiler.formats.catalog import FORMATS
from lowfp_compiler.runtime.abi import Frame
from lowfp_compiler.shapes import dims

BASE = 0x2000_0000
# The oldest core that qemu has for each target, so that an instruction too many is a crash.
ARM_CPUS = {"aarch64": "cortex-a72", "aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max"}


def run_on_arm(folder, target, interface, inputs, weights):
    """Lays one call out in a file, has an aarch64 program run it there, and reads the outputs back."""
    signature, image = interface.signature, bytearray(4096)
    sizes = signature.sizes(inputs)

    def place(content):
        image.extend(bytes(-len(image) % 64))
        image.extend(content)
        return BASE + len(image) - len(content)

    at = {port.name: place(inputs[port.name].tobytes()) for port in signature.inputs}
    results = {
        p.name: at[p.name] if p.name in interface.in_place else place(bytes(dims.evaluate(p.spec.nbytes, sizes)))
        for p in signature.outputs
    }
    frame = [0] * Frame.SYMBOLS + [*map(sizes.get, signature.symbols), *at.values(), *results.values()]
    frame[Frame.THREADS], frame[Frame.WEIGHTS] = 1, place(weights)
    frame[Frame.ARENA], frame[Frame.SCRATCH] = (
        place(bytes(dims.evaluate(n, sizes))) for n in (interface.arena, interface.scratch)
    )
    image[: 8 * len(frame)] = np.array(frame, np.int64).tobytes()
    (folder / "image").write_bytes(image)

    sources = Path(__file__).with_name("fixtures") / "run_image.c", folder / "model.o"
    options = f"-DENTRY={interface.entry}", f"-DBASE={BASE}UL", "-static", "-lm", "-o", folder / "run"
    subprocess.run(["aarch64-linux-gnu-gcc", *sources, *options], check=True)
    subprocess.run(["qemu-aarch64", "-cpu", ARM_CPUS[target], folder / "run", folder / "image"], check=True)
    after = (folder / "image").read_bytes()
    return {
        p.name: np.ndarray(dims.concrete(p.spec.shape, sizes), p.spec.element.storage, after, results[p.name] - BASE)
        for p in signature.outputs
    }


def assert_arm_equals_x86(folder, source, recipe, *feeds, target="aarch64"):
    host = lowfp.compile(source, recipe).compilation.executable
    arm = lowfp.compile(source, recipe, target=target).compilation
    program = arm.at("lower")
    graphs = nn.graphs(program.module)
    (folder / "model.o").write_bytes(emit_object(emit_llvm(program.module, arm.target), arm.target))
    # Each target packs its own weights, in its own layout.
    stored, weights = dict(program.weights), bytearray()
    if "prepare" in graphs:
        stored |= run_on_arm(folder, target, call_interface(graphs["prepare"], graphs), program.weights, b"")
    for op in program.main.all(nn.WeightOp):
        weights = weights.ljust(op.offset, b"\0") + stored[op.named].tobytes()
    for each in feeds:
        inputs = host.signature.with_state(host.signature.accept(each))
        found = run_on_arm(folder, target, call_interface(program.main, graphs), inputs, weights)
        for name, expected in host.run(inputs, threads=2).items():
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


def test_aarch64_networks(tmp_path):
    assert_arm_equals_x86(tmp_path, small_cnn(), "e4m3", {"x": normal(2, 3, 21, 13)})
    assert_arm_equals_x86(tmp_path, assorted_ops(), None, {"x": normal(13, 131), "ids": np.arange(13)})
    decoder, feeds = (
        write_checkpoint(tmp_path / "lm", *random_checkpoint("qwen3")),
        {"ids": np.arange(20), "past": 3, "capacity": 30, "keep": 2},
    )
    assert_arm_equals_x86(tmp_path, decoder, Recipe("e4m3", kv_cache="e4m3"), feeds)


@pytest.mark.parametrize("target", ARM_CPUS)
def test_aarch64_narrow_attention(target, tmp_path):
    decoder = write_checkpoint(tmp_path / "lm", *random_checkpoint(num_hidden_layers=1))
    feeds = [{"ids": np.arange(count), "past": 61, "capacity": 90, "keep": 1} for count in (1, 20)]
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
