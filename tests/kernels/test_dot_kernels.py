"""Each dot kernel is chosen where it should be, and is exact for every code."""

import re
from dataclasses import replace

import integer_cases
import ml_dtypes
import numpy as np
import pytest
from guards import guard_pages
from helpers import ALL_RUNNABLE_TARGETS, assert_exact, assert_same_bits, matmul_model, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe, Summation
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects.lowfp import ScaledMatmulOp
from lowfp_compiler.dialects.nn import WeightOp
from lowfp_compiler.formats.catalog import HIF8
from lowfp_compiler.kernels.matmul.tiling import best_dot_kernel

# One target for each set of instructions. The host is one of these too.
DOT_TARGETS = [name for name in ALL_RUNNABLE_TARGETS if name not in ("host", "x86-64-v2", "x86-64-v4-bf16")]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "target, recipe, dot, instruction",
    [
        ("x86-64-v3", "int8+act", "pmaddwd", "vpmaddwd"),
        ("x86-64-v3", "mxfp4+int8", "pmaddubsw-16", "vpmaddubsw"),
        ("x86-64-v4", "mxfp6+int8", "pmaddubsw", "vpmaddubsw"),
        ("x86-64-v3-vnni", "int4+int8", "vpdpbusd", "{vex}\tvpdpbusd"),
        ("x86-64-v4-vnni", "int8-block+int8", "vpdpbusd", "vpdpbusd"),
        ("x86-64-v4-bf16", "hif8+bf16", "vdpbf16ps", "vdpbf16ps"),
        ("x86-64-v4", "e4m3+bf16", "fma-pairs", "vfmadd"),
        ("x86-64-v4-amx", "int8+act", "amx-int8", "tdpbsud"),
        ("x86-64-v4-amx", "mxfp4+int8", "vpdpbusd", "vpdpbusd"),
        ("x86-64-v4-amx", "e4m3+amx", "amx-bf16", "tdpbf16ps"),
        ("x86-64-v3", "e4m3+amx", "fma-chains", "vfmadd"),
        ("aarch64", "nvfp4+int8", "fma-integers", "fmla"),
        ("aarch64-dotprod", "nvfp4+int8", "sdot", "sdot"),
        ("aarch64-i8mm", "int8+act", "smmla", "smmla"),
    ],
)
def test_each_target_uses_its_instruction(target, recipe, dot, instruction):
    model = lowfp.compile(matmul_model(normal(64, 64)), recipe, target=target)
    assert re.findall(r" dot (\S+) tile", model.ir("select-tiles")) == [dot]
    assert f"\t{instruction}" in model.ir("asm")


@pytest.mark.sweep(3)
@pytest.mark.parametrize("target", DOT_TARGETS)
@pytest.mark.parametrize("case", integer_cases.CASES, ids=str)
def test_extreme_codes_and_zero_points(case, target):
    graph, feeds, expected = integer_cases.build(case)
    with guard_pages(at_end=True):
        model = lowfp.compile(graph, target=target, threads=1)
        for each, wanted in zip(feeds, expected, strict=True):
            assert_same_bits(model.run(each)["y"], wanted)
    assert "accumulate i32" in model.ir()


@pytest.mark.long
@pytest.mark.skipif("x86-64-v4-vnni" not in ALL_RUNNABLE_TARGETS, reason="needs AVX-512 VNNI")
@pytest.mark.parametrize("case", integer_cases.CASES[1:5], ids=str)
def test_the_loops_for_avx_vnni(case, tmp_path):
    """AVX-512 VNNI has the same instruction on 256 bits, so it can run loops that were lowered for AVX-VNNI."""
    graph, feeds, expected = integer_cases.build(case)
    lowfp.compile(graph, target="x86-64-v3-vnni").save_ir(path := tmp_path / "m.mlir", "lower")
    path.write_text(path.read_text().replace('lowfp.target = "x86-64-v3-vnni"', 'lowfp.target = "x86-64-v4-vnni"'))
    model = lowfp.compile(path)
    for each, wanted in zip(feeds, expected, strict=True):
        assert_same_bits(model.run(each)["y"], wanted)


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe", ["mxfp4+int8", "nvfp4+int8", "int8-block+int8", "e4m3-block+bf16", "mxfp8+bf16", "e4m3-block+amx"]
)
def test_the_suffixes_give_the_same_bits_on_every_target(recipe):
    feeds = [{"x": normal(rows, 555)} for rows in (1, 19)]
    assert_exact(matmul_model(normal(555, 130)), *feeds, recipe=recipe, targets=ALL_RUNNABLE_TARGETS[1:], threads=[1])


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["mxfp6+int8", "hif8+bf16", "hif8", "e4m3+amx"])
def test_weights_packed_for_one_target_run_on_another(recipe, tmp_path):
    x, expected = normal(5, 200), lowfp.compile(mlp(), recipe)
    for packed_for in ("x86-64-v3", "aarch64-i8mm", "x86-64-v4-amx" if "amx" in recipe else "x86-64-v4-bf16"):
        lowfp.compile(mlp(), recipe, target=packed_for).save_ir(path := tmp_path / "m.mlir", "pack-weights")
        assert_same_bits(lowfp.compile(path, target=DOT_TARGETS[-1])(x), expected(x))
        assert_same_bits(lowfp.interpret(path, {"x": x})["y"], expected(x))


@pytest.mark.sweep
@pytest.mark.parametrize("weights", ["e4m3", "e5m2", "hif8", "bf16"])
@pytest.mark.parametrize("accumulator", ["bf16-dot", "bf16-amx"])
def test_bfloat16_of_every_size(weights, accumulator):
    """Products and sums near the subnormals, which the instruction would flush, and near overflow."""
    rng = np.random.default_rng(0)
    matrix = normal(37, 40) * 2.0 ** rng.integers(-70 if weights == "bf16" else -30, 1, (37, 40))
    exponents = np.array([*range(-140, -80, 2), *range(-70, -40, 2), *range(100, 126, 2)])
    x = (normal(len(exponents), 37) * 2.0 ** exponents[:, None]).astype(np.float32)
    recipe, source = Recipe(weights, "bf16", Summation(accumulator)), matmul_model(matrix.astype(np.float32))
    found = assert_exact(
        source, {"x": x[20:21]}, {"x": x}, recipe=recipe, targets=["host", DOT_TARGETS[0]], threads=[1]
    )
    assert not found["y"][0].any() and found["y"][exponents == -50].all()
    assert lowfp.compile(source, recipe).verify({"x": x}).ok


@pytest.mark.parametrize("has_infinity", [False, True])
def test_every_hif8_code_survives_recoding(has_infinity):
    codes = [code for code, value in enumerate(HIF8.values) if np.isfinite(value) or (has_infinity and np.isinf(value))]
    graph = lowfp.Graph()
    graph.output("y", graph.input("x", ["rows", 1]) @ graph.weight("w", np.uint8([codes]), HIF8).widened())
    found = assert_exact(graph, {"x": [[1.0]]}, {"x": [[2.0], [1.0]]}, targets=DOT_TARGETS[:1], threads=[1])
    assert found["y"][1].tolist() == [HIF8.values[code] for code in codes]
    assert ("coding ranked" in lowfp.compile(graph, target="x86-64-v3").ir("pack-weights")) != has_infinity


@pytest.mark.parametrize("exponent", [-127, 0, 119, 127])
def test_one_row_of_mxfp8_under_any_scale(exponent):
    graph, codes = lowfp.Graph(), (normal(64, 64) * 100).astype(ml_dtypes.float8_e4m3fn)
    scales = graph.weight("scales", np.full((2, 64), exponent + 127, np.uint8), "e8m0")
    graph.output(
        "y", graph.input("x", ["rows", 64]) @ graph.assemble(graph.weight("w", codes), scales, (32, 1)).dequantize()
    )
    assert_exact(graph, {"x": normal(1, 64) * 2.0 ** -(exponent // 2)}, targets=DOT_TARGETS[:1], threads=[1])


@pytest.mark.parametrize(
    "asked, fitting",
    [("e4m3+int8", "e4m3+bf16"), ("hif8+int8", "hif8+bf16"), ("nvfp4+bf16", "nvfp4+int8"), ("int8+amx", "int8+int8")],
)
def test_a_pair_that_cannot_work_names_the_one_that_can(asked, fitting):
    with pytest.raises(LowfpError, match=re.escape(f"use {fitting}")):
        lowfp.compile(mlp(), asked)


@pytest.mark.long
def test_int8_activations_take_the_blocks_of_the_weights():
    recipe = Recipe(Quantizer("int4", (48, 1)), Quantizer("int8", "weights"), Summation("i32"))
    assert "x200xint8, block = [1, 48]" in lowfp.compile(mlp(), recipe).ir()
    with pytest.raises(LowfpError, match="only activations"):
        Recipe(Quantizer("int8", "weights"))


@pytest.mark.parametrize("cpu, dot", [("znver5", "vdpbf16ps"), ("emeraldrapids", "fma-pairs")])
def test_bfloat16_sums_take_the_kernel_that_is_faster_on_the_cpu(cpu, dot):
    program = lowfp.compile(matmul_model(normal(64, 64)), "e4m3+bf16", target="x86-64-v2").compilation.at("fuse-scales")
    (matmul,) = program.main.all(ScaledMatmulOp)
    assert best_dot_kernel(matmul, replace(find_target("x86-64-v4-bf16"), cpu=cpu)).name == dot


def test_spilled_vectors_are_aligned():
    model = lowfp.compile(matmul_model(normal(64, 64)), "mxfp4+int8", target="x86-64-v3")
    assert re.search(r"andq\s+\$-32, %rsp", model.ir("asm"))


def test_the_scales_of_a_panels_padding_are_not_subnormal():
    """Code 0 of E8M0 would be. These weights have 7 columns, in a panel of 16."""
    model = lowfp.compile(matmul_model(normal(32, 7)), "mxfp4+int8")
    (scales,) = [op for op in model.compilation.at("plan-memory").main.all(WeightOp) if op.spec.element.name == "e8m0"]
    assert model.executable.weights[scales.offset :][:16].all()
